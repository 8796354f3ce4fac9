//! The folder that holds a run, and the rules that keep one run from destroying another.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::flags::TrainFlags;

/// Holds the numbered folders of runs that were given no `--out`.
const DEFAULT_PARENT: &str = "runs";

pub struct RunDirectory {
    path: PathBuf,
    /// The system releases the lock when the process ends, however it ends.
    _lock: Option<File>,
}

impl RunDirectory {
    /// Makes the folder if need be, and claims it.
    pub fn claim(flags: &TrainFlags) -> Result<Self> {
        let path = match (&flags.out, last_number()) {
            (Some(path), _) => path.clone(),
            (None, Some(last)) if flags.resume => numbered(last),
            (None, last) => create_numbered(last.map_or(1, |last| last + 1))?,
        };
        let cannot_use = |cause| format!("cannot use {} as the output folder: {cause}", path.display());
        fs::create_dir_all(&path).map_err(cannot_use)?;
        let lock = File::options().append(true).create(true).open(path.join(".lock")).map_err(cannot_use)?;
        // Some network file systems have no locks, which is no reason not to train.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(format!("another run is using {}", path.display()).into());
        }
        let directory = Self { path, _lock: Some(lock) };
        if !flags.resume && !flags.overwrite && (directory.checkpoint().exists() || directory.curve().exists()) {
            let choices = "pass --resume to go on with it, --overwrite to replace it, or another --out";
            return Err(format!("{} already holds a run; {choices}", directory.path.display()).into());
        }
        Ok(directory)
    }

    /// The folder that a resumed run's first rank claims, for the others to read. They write nothing.
    pub fn of_first_rank(flags: &TrainFlags) -> Self {
        Self { path: flags.out.clone().unwrap_or_else(|| numbered(last_number().unwrap_or(1))), _lock: None }
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.path.join("checkpoint.safetensors")
    }

    /// Each build has its own built-in text, so a run keeps the one that it started on.
    pub fn built_in_text(&self) -> PathBuf {
        self.path.join("built-in-text.txt")
    }

    pub fn curve(&self) -> PathBuf {
        self.path.join("loss.svg")
    }
}

fn numbered(number: u64) -> PathBuf {
    Path::new(DEFAULT_PARENT).join(number.to_string())
}

fn last_number() -> Option<u64> {
    let entries = fs::read_dir(DEFAULT_PARENT).ok()?;
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok()).max().map(u64::from)
}

/// Two runs that start together get different folders.
fn create_numbered(mut number: u64) -> Result<PathBuf> {
    let cannot_create =
        |cause| format!("cannot create a folder in {DEFAULT_PARENT}: {cause}; choose another with --out");
    fs::create_dir_all(DEFAULT_PARENT).map_err(cannot_create)?;
    loop {
        match fs::create_dir(numbered(number)) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            created => return Ok(created.map(|()| numbered(number)).map_err(cannot_create)?),
        }
    }
}
