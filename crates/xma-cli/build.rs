//! Gathers the built-in text: the workspace's docs and sources, or this crate's own where it is built as a package.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

/// Keeps the default run near a minute however the project grows.
const MOST_BYTES: usize = 640 << 10;

fn gather(path: &Path, files: &mut Vec<PathBuf>) -> io::Result<()> {
    if path.is_dir() {
        fs::read_dir(path)?.try_for_each(|entry| gather(&entry?.path(), files))?;
    } else if path.is_file() && path.extension().is_some_and(|extension| extension == "md" || extension == "rs") {
        files.push(path.to_owned());
    }
    Ok(())
}

fn main() -> io::Result<()> {
    let in_workspace =
        ["../../README.md", "../../docs", "../xma-core/src", "../xma-cpu/src", "../xma/src", "../xma-models/src"];
    let is_packaged = Path::new("Cargo.toml.orig").exists();
    let roots = in_workspace.into_iter().filter(|_| !is_packaged).chain(["src", "tests"]);
    let mut files = Vec::new();
    for root in roots.filter(|root| Path::new(root).exists()) {
        println!("cargo::rerun-if-changed={root}");
        gather(Path::new(root), &mut files)?;
    }
    // Sorting by name before folder mixes the crates, so that the held-out end is like the rest.
    files.sort_by_key(|path| (path.file_name().map(ToOwned::to_owned), path.clone()));
    let mut text = files.iter().map(fs::read).collect::<io::Result<Vec<_>>>()?.join(&b'\n');
    text.retain(|&byte| byte != b'\r');
    text.truncate(MOST_BYTES);
    let out = env::var_os("OUT_DIR").ok_or_else(|| io::Error::other("cargo did not set OUT_DIR"))?;
    fs::write(Path::new(&out).join("built_in.txt"), text)
}
