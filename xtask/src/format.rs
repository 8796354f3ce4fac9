//! Formats the Rust and the kernels. WGSL has no formatter, so only its width is checked.

use std::path::PathBuf;

use crate::shell::{Run, cargo, command, root};
use crate::{Result, tools};

const COLUMNS: usize = 120;

#[derive(clap::Args)]
pub struct Arguments {
    /// Fails on a file that is not formatted, and changes nothing
    #[arg(long)]
    check: bool,
}

fn sources(extensions: &[&str]) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in walkdir::WalkDir::new(root().join("crates")) {
        let path = entry?.into_path();
        if path.extension().is_some_and(|extension| extensions.iter().any(|wanted| extension == *wanted)) {
            found.push(path);
        }
    }
    Ok(found)
}

pub fn run(&Arguments { check }: &Arguments) -> Result {
    cargo(&["fmt", "--all"]).args(check.then_some("--check")).run()?;
    let kernels = sources(&["cu", "cuh", "hpp", "cpp"])?;
    let mode: &[&str] = if check { &["--dry-run", "--Werror"] } else { &["-i"] };
    command(tools::clang_format()?).args(mode).args(&kernels).run()?;

    let mut too_wide = Vec::new();
    for path in kernels.into_iter().chain(sources(&["wgsl"])?) {
        for (index, line) in std::fs::read_to_string(&path)?.lines().enumerate() {
            if line.chars().count() > COLUMNS {
                too_wide.push(format!("{}:{}", path.display(), index + 1));
            }
        }
    }
    if too_wide.is_empty() { Ok(()) } else { Err(format!("over {COLUMNS} columns:\n{}", too_wide.join("\n")).into()) }
}
