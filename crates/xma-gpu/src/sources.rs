//! The kernels' sources, which are embedded in the library and compiled at run time.

use std::sync::LazyLock;

use include_dir::{Dir, include_dir};

/// The path and text of each file. Kernels include a header by this path.
pub type Sources = LazyLock<Vec<(&'static str, &'static str)>>;

/// Everything under kernels/.
pub static SOURCES: Sources = LazyLock::new(|| sources_in(include_dir!("$CARGO_MANIFEST_DIR/kernels")));

/// The files in the subfolders of `root`.
pub fn sources_in(root: Dir<'static>) -> Vec<(&'static str, &'static str)> {
    let files = root.dirs().flat_map(Dir::files);
    files.filter_map(|file| Some((file.path().to_str()?, file.contents_utf8()?))).collect()
}
