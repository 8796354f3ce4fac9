//! Translates the shaders that a run saved in a folder to MSL and HLSL, and fails if the run left a kernel out.
//!
//! A run saves them when `XMA_WGPU_SAVE_SHADERS` names the folder. The HLSL is left beside them, for a compiler.

use std::collections::BTreeSet;
use std::error::Error;
use std::path::Path;

use naga::back::{hlsl, msl};
use naga::valid::{Capabilities, ValidationFlags, Validator};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

/// Marks the variants that Metal and DX12 are never given.
const ONLY_FOR_VULKAN: &str = "enable wgpu_cooperative_matrix;";

/// These are for bf16 matrices, which lavapipe lacks.
const ONLY_ON_HARDWARE: [&str; 3] = [
    "recurrent.gated.keys_on_matrices.key_gradients",
    "recurrent.gated.prepare_on_matrices.prepare",
    "recurrent.linear_attention.scan_in_chunks",
];

/// The name, without its extension, and the text of each WGSL file. A dot follows the name of a subfolder.
fn shaders_in(folder: &Path) -> Result<Vec<(String, String)>> {
    let mut shaders = Vec::new();
    for entry in folder.read_dir().map_err(|error| format!("{}: {error}", folder.display()))? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type()?.is_dir() {
            let within = shaders_in(&entry.path())?;
            shaders.extend(within.into_iter().map(|(file, source)| (format!("{name}.{file}"), source)));
        } else if let Some(name) = name.strip_suffix(".wgsl") {
            shaders.push((name.to_owned(), std::fs::read_to_string(entry.path())?));
        }
    }
    Ok(shaders)
}

/// Returns the HLSL.
fn translate(source: &str) -> Result<String> {
    let module = naga::front::wgsl::parse_str(source)?;
    let info = Validator::new(ValidationFlags::all(), Capabilities::SUBGROUP).validate(&module)?;

    let options = msl::Options { lang_version: (2, 4), ..Default::default() };
    let (_, written) = msl::write_string(&module, &info, &options, &Default::default())?;
    written.entry_point_names.into_iter().try_for_each(|entry| entry.map(drop))?;

    let options = hlsl::Options { shader_model: hlsl::ShaderModel::V6_0, ..Default::default() };
    let mut text = String::new();
    let written = hlsl::Writer::new(&mut text, &options, &Default::default()).write(&module, &info, None)?;
    written.entry_point_names.into_iter().try_for_each(|entry| entry.map(drop))?;
    Ok(text)
}

fn main() -> Result {
    let folder = std::env::args_os().nth(1).ok_or("usage: translate FOLDER")?;
    let mut missing = BTreeSet::new();
    for (file, source) in shaders_in(&Path::new(env!("CARGO_MANIFEST_DIR")).join("shaders"))? {
        let kernels = source.lines().filter_map(|line| line.strip_prefix("fn ")?.strip_suffix("(group: u32) {"));
        missing.extend(kernels.map(|kernel| format!("{file}.{kernel}")).filter(|name| !name.starts_with("prelude.")));
    }
    missing.retain(|kernel| !ONLY_ON_HARDWARE.contains(&kernel.as_str()));
    let (kernels, shaders) = (missing.len(), shaders_in(folder.as_ref())?);
    let mut translated = 0;
    for (name, source) in &shaders {
        if !source.contains(ONLY_FOR_VULKAN) {
            let hlsl = translate(source).map_err(|error| format!("{name}: {error}"))?;
            std::fs::write(Path::new(&folder).join(format!("{name}.hlsl")), hlsl)?;
            translated += 1;
        }
        missing.remove(name.rsplit_once('.').map_or("", |(kernel, _hash)| kernel));
    }
    if !missing.is_empty() {
        return Err(format!("the run never compiled {missing:?}").into());
    }
    println!("{translated} variants of {} kernels translate to MSL and HLSL", kernels - 1);
    Ok(())
}
