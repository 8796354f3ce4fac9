//! Makes one WGSL module of a kernel and of the parts of the prelude that it uses.
//!
//! WGSL has no includes, no generics, and no way to hand a buffer to a function. So a launch declares what its kernel
//! may name: each tensor `x` gets its own copy of prelude/tensor.wgsl, such as `x_get`, and each number is a field of
//! `args`. Only the declarations that the kernel reaches are kept, so the kernels of one file can differ in both.

use std::collections::{BTreeMap, HashMap};

use include_dir::{Dir, File, include_dir};

use crate::generators;
use crate::unroll::unroll;

/// The files of shaders/prelude that any kernel may draw on.
const PRELUDE: &[&str] = &[
    "activations",
    "attention",
    "bands",
    "caches",
    "chunks",
    "dropout",
    "elements",
    "entry",
    "flash",
    "gated",
    "logits",
    "long",
    "math",
    "matrices",
    "packs",
    "products",
    "quantized",
    "quotient",
    "rotary",
    "rows",
    "sequences",
    "strips",
];
const REDUCE_IN_SUBGROUPS: &str = include_str!("../shaders/prelude/reduce_in_subgroups.wgsl");
const REDUCE_IN_MEMORY: &str = include_str!("../shaders/prelude/reduce_in_memory.wgsl");
const TENSOR: &str = include_str!("../shaders/prelude/tensor.wgsl");
const TENSOR_NARROW: &str = include_str!("../shaders/prelude/tensor_narrow.wgsl");
const TENSOR_WIDE: &str = include_str!("../shaders/prelude/tensor_wide.wgsl");
const COOPERATIVE: &str = "enable f16;\nenable wgpu_cooperative_matrix;\n";
const BUFFERS: &str = include_str!("../shaders/prelude/buffers.wgsl");

/// A function of a file in shaders/ that does the work of one workgroup.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub file: &'static str,
    pub function: &'static str,
    /// A further file, where several define the same functions in different ways.
    pub library: Option<&'static str>,
}

static SHADERS: Dir<'_> = include_dir!("$CARGO_MANIFEST_DIR/shaders");

fn source_of<'a>(file: &str) -> Option<&'a str> {
    SHADERS.get_file(format!("{file}.wgsl")).and_then(File::contents_utf8)
}

fn prelude<'a>() -> impl Iterator<Item = &'a str> {
    PRELUDE.iter().filter_map(|name| source_of(&format!("prelude/{name}")))
}

/// How a kernel uses a buffer. Each includes those before it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Access {
    Read,
    Write,
    /// For elements that share a word, and for counters.
    Atomic,
}

/// What a compiled kernel knows of a tensor.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(crate) struct Form {
    pub name: &'static str,
    /// The bytes of an element, if they are fixed.
    pub size: Option<usize>,
    pub is_bf16: Option<bool>,
    /// Whether it is moved 16 bytes at a time.
    pub is_wide: bool,
    /// The place among the buffers.
    pub buffer: Option<usize>,
}

/// All that a compiled kernel depends on.
#[derive(PartialEq, Eq, Hash)]
pub(crate) struct Variant {
    pub kernel: Kernel,
    pub constants: Vec<(&'static str, usize)>,
    pub tensors: Vec<Form>,
    /// The name and the WGSL type.
    pub numbers: Vec<(&'static str, &'static str)>,
    pub buffers: Vec<Access>,
    /// Whether the last buffer holds the flags.
    pub has_flags: bool,
    pub is_tuned: bool,
    /// Whether several threads may write one element.
    pub is_contended: bool,
}

impl Variant {
    pub fn link(&self, has_subgroups: bool) -> String {
        let (reduce, declared) = (if has_subgroups { REDUCE_IN_SUBGROUPS } else { REDUCE_IN_MEMORY }, self.declare());
        let files = self.kernel.library.into_iter().chain([self.kernel.file]);
        let sources = prelude().chain([reduce, &declared]).chain(files.filter_map(source_of));
        let known: HashMap<_, _> = sources.flat_map(declarations).collect();
        let mut kept = BTreeMap::new();
        keep("kernel", &known, &mut kept);
        keep(if kept.contains_key("subgroup") { "main_with_subgroups" } else { "main" }, &known, &mut kept);
        let (loops, code): (Vec<_>, Vec<_>) =
            kept.into_values().partition(|text| text.starts_with(generators::KEYWORD));
        let linked = unroll(&generators::expand(&code.join("\n"), &loops), &self.constants);
        // The size of a cooperative matrix is part of its type's name.
        match self.constant("MATRIX") {
            Some(edge) => COOPERATIVE.to_owned() + &linked.replace("MATRIXxMATRIX", &format!("{edge}x{edge}")),
            None => linked,
        }
    }

    pub fn constant(&self, wanted: &str) -> Option<usize> {
        self.constants.iter().find(|(name, _)| *name == wanted).map(|&(_, value)| value)
    }

    /// What the launch declares.
    fn declare(&self) -> String {
        let places = self.tensors.iter().map(|tensor| (tensor.name, "Place"));
        let fields: String =
            places.chain(self.numbers.iter().copied()).map(|(name, ty)| format!("{name}: {ty}, ")).collect();
        let mut parts = vec![format!("struct Arguments {{ {fields}}}")];
        parts.push(format!("fn kernel(group: u32) {{ {}(group); }}", self.kernel.function));
        parts.extend(self.constants.iter().map(|(name, value)| format!("const {name} = {value}u;")));

        let binding = |buffer: usize| (buffer + 1).to_string();
        let prefix = |buffer: usize| {
            let is_wide = self.tensors.iter().any(|tensor| tensor.is_wide && tensor.buffer == Some(buffer));
            let form = match (self.buffers[buffer], is_wide) {
                (Access::Read, false) => "read",
                (Access::Write, false) => "write",
                (Access::Atomic, false) => "atomic",
                (Access::Read, true) => "wide_read",
                (_, true) => "wide_write",
            };
            format!("{form}{}", binding(buffer))
        };
        let forms = BUFFERS.replace("MERGE", if self.is_contended { "exchange" } else { "flip" });
        parts.extend((0..self.buffers.len()).map(|buffer| forms.replace("BINDING", &binding(buffer))));
        let buffer = self.buffers.len().checked_sub(1).filter(|_| self.has_flags);
        let flags = Form { name: "flags", size: Some(4), buffer, ..Form::default() };
        for &Form { name, size, is_bf16, is_wide, buffer } in self.tensors.iter().chain([&flags]) {
            let tensor = ([TENSOR, if is_wide { TENSOR_WIDE } else { TENSOR_NARROW }].concat().replace("NAME", name))
                .replace("SIZE", &size.map_or(format!("size_of(args.{name})"), |size| format!("{size}u")))
                .replace("IS_BF16", &is_bf16.map_or(format!("is_bf16(args.{name})"), |is_bf16| is_bf16.to_string()))
                .replace("BUFFER", &buffer.map_or("absent".into(), prefix));
            parts.push(tensor.replace("GIVEN", &buffer.is_some().to_string()));
        }
        parts.join("\n")
    }
}

pub(crate) fn is_in_name(character: char) -> bool {
    character.is_ascii_alphanumeric() || character == '_'
}

/// The name and the text of each declaration. One starts at the left margin, and has its name on that line.
fn declarations(source: &str) -> Vec<(&str, &str)> {
    let (mut starts, mut start) = (Vec::new(), 0);
    for line in source.split_inclusive('\n') {
        if line.starts_with(|first: char| first.is_ascii_alphabetic() || first == '@' || first == '/') {
            let before_name = ["//", generators::KEYWORD, "fn ", "const ", "struct ", "alias ", "> "]
                .iter()
                .find_map(|mark| line.split_once(mark));
            let name = before_name
                .filter(|_| !line.starts_with('/'))
                .and_then(|(_, rest)| rest.split(|c| !is_in_name(c)).next());
            starts.push((name, start));
        }
        start += line.len();
    }
    let ends = starts.iter().skip(1).map(|&(_, start)| start).chain([source.len()]);
    starts.iter().zip(ends).filter_map(|(&(name, start), end)| Some((name?, &source[start..end]))).collect()
}

/// Keeps a declaration and all that it names. An unknown name is left for the compiler to report.
fn keep<'a>(name: &'a str, known: &HashMap<&'a str, &'a str>, kept: &mut BTreeMap<&'a str, &'a str>) {
    let Some(&text) = known.get(name) else { return };
    if kept.insert(name, text).is_some() {
        return;
    }
    for code in text.lines().filter_map(|line| line.split("//").next()) {
        for word in code.split_inclusive(|c| !is_in_name(c)) {
            let used = word.trim_end_matches(|c| !is_in_name(c));
            // A variable or a field may have the name of a function.
            let is_called = |text: &str| text.starts_with("fn ") || text.starts_with(generators::KEYWORD);
            if known.get(used).is_some_and(|text| !is_called(text) || word.ends_with('(')) {
                keep(used, known, kept);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_file_of_the_prelude_hides_a_name_of_another() {
        let mut names = std::collections::HashSet::new();
        for (name, _) in prelude().flat_map(declarations) {
            assert!(names.insert(name), "{name} is declared twice");
        }
    }

    #[test]
    fn only_what_a_kernel_reaches_is_kept() {
        let source = "// fn a\nfn a() {\n    let c = b(); // d()\n}\nfn b() -> u32 { return e; }\nfn c() {}\nfn d() {}\nvar<private> e: u32;";
        let mut kept = BTreeMap::new();
        keep("a", &declarations(source).into_iter().collect(), &mut kept);
        assert_eq!(kept.into_keys().collect::<Vec<_>>(), ["a", "b", "e"]);
    }
}
