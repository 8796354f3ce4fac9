use std::path::{Path, PathBuf};
use std::process::Command;

use crate::shell::{Run, build_executable, cargo, command};
use crate::{Result, tools};

const NVIDIA: &[&str] = &["sm_80", "sm_90a"];
pub const AMD: &[&str] = &["gfx90a", "gfx942", "gfx1100"];

#[derive(clap::Args)]
pub struct Arguments {
    /// Such as sm_89 or gfx1101 [default: sm_80 sm_90a gfx90a gfx942 gfx1100]
    targets: Vec<String>,
    /// Only the kernels whose names contain this
    #[arg(long, value_name = "PART")]
    only: Option<String>,
    /// Keeps the machine code in this folder, for a disassembler
    #[arg(long, value_name = "DIR")]
    save: Option<PathBuf>,
    /// Compiles with this NVRTC of CUDA 12, such as 12.8 [default: CUDA 13's]
    #[arg(long, value_name = "VERSION")]
    nvrtc: Option<String>,
}

pub fn run(Arguments { targets, only, save, nvrtc }: &Arguments) -> Result {
    let targets =
        if targets.is_empty() { [NVIDIA, AMD].concat() } else { targets.iter().map(String::as_str).collect() };
    let mut build = cargo(&["build", "--package", "xma-sim", "--example", "compile_kernels"]);
    let mut check = compile(&build_executable(&mut build, "compile_kernels")?, &targets, nvrtc.as_deref())?;
    check.args(only.iter().flat_map(|part| ["--only", part]));
    if let Some(folder) = save {
        std::fs::create_dir_all(folder)?;
        check.arg("--save").arg(std::path::absolute(folder)?);
    }
    check.run()
}

/// The command that compiles for `targets`. Fails if a compiler that they need cannot be fetched.
pub fn compile(executable: &Path, targets: &[&str], nvrtc_12: Option<&str>) -> Result<Command> {
    let mut check = command(executable);
    if targets.iter().any(|target| target.starts_with("sm_")) {
        check.env("XMA_CUDA_LIBRARY_PATH", nvrtc_12.map_or_else(tools::nvrtc, tools::nvrtc_12)?);
    }
    if targets.iter().any(|target| target.starts_with("gfx")) {
        check.env("XMA_ROCM_LIBRARY_PATH", tools::hip()?.join("lib"));
    }
    check.args(targets);
    Ok(check)
}

/// hipRTC crashes on a target that it does not know, so the backend must refuse that first.
pub fn check_unknown_target(executable: &Path) -> Result {
    let output = compile(executable, &["gfx1199"], None)?.output()?;
    let message = String::from_utf8_lossy(&output.stderr);
    let refused = output.status.code() == Some(1) && message.contains("does not know gfx1199");
    if refused { Ok(()) } else { Err(format!("an unknown target ended with {}: {message}", output.status).into()) }
}
