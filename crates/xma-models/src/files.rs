use std::fs::File;
use std::io::Write;
use std::path::Path;

use crate::{Error, Result};

/// Writes `parts` to `<path>.partial`, flushes that to the disk and renames it. So a crash or a full disk leaves the
/// old contents or the new ones.
pub fn replace_file(path: &Path, parts: &[&[u8]]) -> Result<()> {
    let folder = path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."));
    let write = || {
        // The name is fixed so that the next write takes the place of what a killed one left.
        let mut partial = tempfile::Builder::new()
            .prefix(path.file_name().unwrap_or_default())
            .suffix(".partial")
            .rand_bytes(0)
            .make_in(folder, |partial| File::create(partial))?;
        parts.iter().try_for_each(|part| partial.as_file_mut().write_all(part))?;
        partial.as_file().sync_all()?;
        partial.persist(path)?;
        // This keeps renames in order through a power cut. Not every system can flush a folder.
        _ = File::open(folder).and_then(|folder| folder.sync_all());
        Ok(())
    };
    write().map_err(Error::file("write", path))
}
