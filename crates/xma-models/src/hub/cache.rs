//! One model's part of Hugging Face's cache, which its Python libraries read and write too.
//!
//! ```text
//! models--OWNER--NAME/blobs/HASH                 a file's contents; HASH.incomplete until they have been checked
//!                     snapshots/COMMIT/FILE      a link to a blob
//!                     refs/REVISION              the commit that a branch or tag last stood for
//! .locks/models--OWNER--NAME/HASH.lock           held while that blob is written
//! ```

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use etcetera::BaseStrategy;
use etcetera::base_strategy::Xdg;

use crate::files::replace_file;
use crate::{Error, Result};

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub(super) fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "ON", "YES", "TRUE"].contains(&value.to_uppercase().as_str()))
}

pub(super) fn path_variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    let in_home = || Some(etcetera::home_dir().ok()?.join(path.strip_prefix("~").ok()?));
    in_home().or(Some(path))
}

/// Hugging Face uses the XDG folder on every system. `hf_hub::hf_home` would take /tmp on Windows.
pub(super) fn hf_home() -> Option<PathBuf> {
    path_variable("HF_HOME").or_else(|| Some(Xdg::new().ok()?.cache_dir().join("huggingface")))
}

pub(super) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

pub(super) fn is_commit(text: &str) -> bool {
    is_hex(text, 40)
}

fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).map_err(Error::file("create", parent)))
}

pub(super) struct Cache {
    folder: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn of(name: &str) -> Result<Self> {
        let root = path_variable("HF_HUB_CACHE")
            .or_else(|| path_variable("HUGGINGFACE_HUB_CACHE"))
            .or_else(|| Some(hf_home()?.join("hub")))
            .ok_or_else(|| Error::model(Path::new(name), "has nowhere to be downloaded to: set HF_HOME"))?;
        let folder = format!("models--{}", name.replace('/', "--"));
        Ok(Self { folder: root.join(&folder), locks: root.join(".locks").join(folder) })
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    /// The commit that a revision last stood for.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.to_owned());
        }
        let noted = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(noted.trim().to_owned()).filter(|commit| is_commit(commit))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        let is_set = || self.commit(revision).is_some_and(|noted| noted == commit);
        if is_set() {
            return Ok(());
        }
        let _lock = self.lock("refs")?;
        let path = self.folder.join("refs").join(revision);
        create_parent(&path)?;
        replace_file(&path, &[commit.as_bytes()])
    }

    /// Waits for any other process that holds the lock. The system releases it when the file is closed.
    pub fn lock(&self, name: &str) -> Result<File> {
        let path = self.locks.join(format!("{name}.lock"));
        create_parent(&path)?;
        let lock = File::create(&path).map_err(Error::file("create", &path))?;
        // Some network file systems have no locks. The hash still catches two writers.
        _ = lock.lock();
        Ok(lock)
    }

    /// The bytes of a blob that have arrived so far, open for more.
    pub fn incomplete(&self, hash: &str) -> Result<(File, PathBuf)> {
        let path = self.blob(hash).with_extension("incomplete");
        create_parent(&path)?;
        let file = File::options().read(true).write(true).create(true).truncate(false).open(&path);
        Ok((file.map_err(Error::file("write", &path))?, path))
    }

    /// Puts a blob in a snapshot. Where there are no links, as on Windows by default, it moves there.
    pub fn link(&self, hash: &str, commit: &str, file: &str) -> Result<()> {
        let path = self.snapshot(commit).join(file);
        if path.exists() {
            return Ok(());
        }
        create_parent(&path)?;
        // A link whose blob was deleted may be in the way.
        _ = fs::remove_file(&path);
        let up = PathBuf::from_iter(Path::new(file).components().map(|_| ".."));
        let linked = symlink(&up.join("..").join("blobs").join(hash), &path);
        linked.or_else(|_| fs::rename(self.blob(hash), &path)).map_err(Error::file("write", &path))
    }
}

fn symlink(target: &Path, path: &Path) -> io::Result<()> {
    #[cfg(unix)]
    return std::os::unix::fs::symlink(target, path);
    #[cfg(windows)]
    return std::os::windows::fs::symlink_file(target, path);
}
