//! The macro by which launch plans take their kernels' argument structs and constants from the C++ source.

mod translate;

use proc_macro::TokenStream;

/// Declares in Rust what a file under the crate's `kernels/` declares in C++.
///
/// `use_kernel!("norm/p_norm.cu": PNormArguments, P_TWO)` takes structs, `constexpr int`s and enumerators by name.
/// Constants become `usize`. A struct becomes a `#[repr(C)]` struct with the same fields and no methods:
///
/// | C++ | Rust |
/// | --- | --- |
/// | any pointer | `u64`, an address on the device |
/// | `i64` | `usize`, since these are sizes, strides and flags |
/// | `signed64` | `i64` |
/// | `int`, `float`, `double` | `i32`, `f32`, `f64` |
/// | any other name, such as `u32` or `Rows` | the same name, which must be in scope |
///
/// Anything else among the fields is an error. When the kernel is compiled, it checks the struct's name and size.
#[proc_macro]
pub fn use_kernel(input: TokenStream) -> TokenStream {
    let code = expand(&input.to_string()).unwrap_or_else(|message| format!("compile_error!({message:?});"));
    code.parse().expect("the translation is made of whole tokens")
}

fn expand(input: &str) -> Result<String, String> {
    let (file, names) = input.split_once(':').ok_or(r#"expected "family/file.cu": Name, ..."#)?;
    let file = file.trim().trim_matches('"');
    let folder = std::env::var("CARGO_MANIFEST_DIR").map_err(|error| format!("CARGO_MANIFEST_DIR: {error}"))?;
    let path = format!("{folder}/kernels/{file}");
    let source = std::fs::read_to_string(&path).map_err(|error| format!("cannot read {path}: {error}"))?;

    // Including the file makes cargo build again when it changes.
    let mut code = format!("const _: &str = include_str!({path:?});");
    for name in names.split(',').map(str::trim).filter(|name| !name.is_empty()) {
        code += &translate::item(&source, name).map_err(|reason| format!("`{name}` in {file}: {reason}"))?;
    }
    Ok(code)
}
