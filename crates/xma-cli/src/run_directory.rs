//! The folder that holds a run, and the rules that keep one run from destroying another.

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use xma_models::internal::replace_file;
use xma_models::{Checkpoint, Text};

use crate::Result;
use crate::flags::TrainFlags;

/// Holds the numbered folders of runs that were given no `--out`.
const DEFAULT_PARENT: &str = "runs";
const CHECKPOINT: &str = "checkpoint.safetensors";
const CURVE: &str = "loss.svg";
const LOCK: &str = ".lock";
/// Each build has its own built-in text, so a run keeps the one that it started on.
const TEXT: &str = "built-in-text.txt";
/// A new run's text waits here until its first checkpoint has replaced that of the old run.
const NEXT_TEXT: &str = "built-in-text.next.txt";

pub struct RunDirectory {
    path: PathBuf,
    /// The system releases the lock when the process ends, however it ends.
    _lock: Option<File>,
}

impl RunDirectory {
    /// Makes the folder if need be, and claims it.
    pub fn claim(flags: &TrainFlags) -> Result<Self> {
        let path = match &flags.out {
            _ if flags.resume => resumed(flags)?,
            Some(path) => path.clone(),
            None => create_numbered(numbers().max().map_or(1, |last| last + 1))?,
        };
        let cannot_use = |cause| format!("cannot use {} as the output folder: {cause}", path.display());
        fs::create_dir_all(&path).map_err(cannot_use)?;
        let lock = File::options().append(true).create(true).open(path.join(LOCK)).map_err(cannot_use)?;
        // Some network file systems have no locks, which is no reason not to train.
        if let Err(TryLockError::WouldBlock) = lock.try_lock() {
            return Err(format!("another run is using {}", path.display()).into());
        }
        let directory = Self { path, _lock: Some(lock) };
        if !flags.resume && !flags.overwrite && (directory.checkpoint().exists() || directory.curve().exists()) {
            let choices = "pass --resume to go on with it, --overwrite to replace it, or another --out";
            return Err(format!("{} already holds a run; {choices}", directory.path.display()).into());
        }
        directory.settle_text()?;
        Ok(directory)
    }

    /// The folder that a resumed run's first rank claims, for the others to read. They write nothing.
    pub fn of_first_rank(flags: &TrainFlags) -> Result<Self> {
        Ok(Self { path: if flags.resume { resumed(flags)? } else { PathBuf::new() }, _lock: None })
    }

    pub fn checkpoint(&self) -> PathBuf {
        self.path.join(CHECKPOINT)
    }

    pub fn curve(&self) -> PathBuf {
        self.path.join(CURVE)
    }

    pub fn held_out(&self) -> PathBuf {
        self.path.join("held-out.json")
    }

    /// The run's copy of the built-in text, if it has one.
    pub fn kept_text(&self, checkpoint: &Checkpoint) -> Result<Option<Text>> {
        // The first rank may not have settled the text yet.
        let next = Text::read(&self.path.join(NEXT_TEXT)).ok().filter(|text| checkpoint.is_of(text));
        let settled = || Some(self.path.join(TEXT)).filter(|path| path.exists()).map(|path| Text::read(&path));
        Ok(next.map(Ok).or_else(settled).transpose()?)
    }

    /// Calls `save` for a new run's first checkpoint. Wherever this fails or is killed, the folder has the whole of the
    /// old run or of the new one.
    pub fn replace_run(&self, built_in: Option<&[u8]>, save: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
        built_in.map_or(Ok(()), |text| replace_file(&self.path.join(NEXT_TEXT), &[text]))?;
        let saved = save(&self.checkpoint());
        if saved.is_ok() {
            // Those of a replaced run would pass for this one's. Usually there are none.
            _ = fs::remove_file(self.held_out());
            _ = fs::remove_file(self.curve());
        }
        let settled = self.settle_text();
        saved.and(settled)
    }

    /// Gives a waiting text its name if the checkpoint is of it, and removes it otherwise.
    fn settle_text(&self) -> Result<()> {
        let next = self.path.join(NEXT_TEXT);
        if !next.exists() {
            return Ok(());
        }
        let settled = match self.checkpoint().exists().then(|| Checkpoint::read(&self.checkpoint())) {
            // It may be needed once the checkpoint can be read.
            Some(Err(_)) => Ok(()),
            Some(Ok(checkpoint)) if checkpoint.is_of(&Text::read(&next)?) => fs::rename(&next, self.path.join(TEXT)),
            _ => fs::remove_file(&next),
        };
        Ok(settled.map_err(|cause| format!("cannot move {}: {cause}", next.display()))?)
    }
}

/// The folder of the run that `--resume` means.
fn resumed(flags: &TrainFlags) -> Result<PathBuf> {
    let Some(path) = &flags.out else {
        let last = numbers().filter(|&number| numbered(number).join(CHECKPOINT).exists()).max();
        let problem = format!("there is no run to resume: no folder in {DEFAULT_PARENT} has a checkpoint");
        return Ok(last.map(numbered).ok_or(problem + "; name another with --out")?);
    };
    // A run that was killed before its first save has left only its lock, and starts again.
    let was_begun = path.join(LOCK).exists() && !path.join(CURVE).exists();
    if path.join(CHECKPOINT).exists() || was_begun {
        return Ok(path.clone());
    }
    let advice = "check --out, or leave out --resume to start one";
    Err(format!("there is no run to resume: {} does not exist; {advice}", path.join(CHECKPOINT).display()).into())
}

fn numbered(number: u64) -> PathBuf {
    Path::new(DEFAULT_PARENT).join(number.to_string())
}

fn numbers() -> impl Iterator<Item = u64> {
    let entries = fs::read_dir(DEFAULT_PARENT).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().to_str()?.parse::<u32>().ok()).map(u64::from)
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
