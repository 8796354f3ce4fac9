use std::path::{Path, PathBuf};

use crate::rocm::Rocm;
use crate::shell::{Run, command, target};
use crate::{Result, tools};

#[derive(clap::Args)]
pub struct Arguments {
    /// Cargo features to add, such as rocm
    #[arg(long)]
    features: Option<String>,
}

pub fn run(arguments: &Arguments) -> Result {
    let mut options = vec!["--release"];
    options.extend(arguments.features.iter().flat_map(|features| ["--features", features]));
    println!("{}", build(&tools::maturin()?, &target().join("wheels"), &options)?.display());
    Ok(())
}

/// Leaves the new wheel as the only one in `folder`.
pub fn build(maturin: &Path, folder: &Path, options: &[&str]) -> Result<PathBuf> {
    std::fs::create_dir_all(folder)?;
    wheels(folder)?.into_iter().try_for_each(std::fs::remove_file)?;
    let mut maturin = command(maturin);
    if options.iter().any(|option| option.contains("rocm")) {
        // The wheel must share PyTorch's HIP runtime, so no copy is put in it.
        Rocm::find()?.for_building(&mut maturin).args(["build", "--auditwheel", "skip"]);
    } else {
        maturin.arg("build");
    }
    maturin.args(options).arg("--out").arg(folder).stdout(std::io::stderr()).run()?;
    Ok(wheels(folder)?.pop().ok_or("maturin wrote no wheel")?)
}

fn wheels(folder: &Path) -> Result<Vec<PathBuf>> {
    let paths = std::fs::read_dir(folder)?.flatten().map(|entry| entry.path());
    Ok(paths.filter(|path| path.extension().is_some_and(|extension| extension == "whl")).collect())
}
