use std::fs::File;
use std::io::Write;
use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use xma::Stream;
use xma::distributed::{self, Group, Launch};
use xma_models::{Checkpoint, Text, Trainer};

use crate::flags::TrainFlags;
use crate::progress::{Progress, recent_loss};
use crate::run_directory::RunDirectory;
use crate::{IS_QUIET, Result, curve, devices, note, print};

const BUILT_IN_TEXT: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/built_in.txt"));
const DEFAULT_SAVE_INTERVAL: Duration = Duration::from_secs(30);
/// A large model is saved less often, so that saving takes a small share of the time.
const TRAINING_PER_SAVING: u32 = 20;
const PROMPT_BYTES: usize = 64;
const SAMPLE_BYTES: usize = 400;
const SAMPLE_TEMPERATURE: f32 = 0.7;

pub fn run(flags: &TrainFlags) -> Result<()> {
    let text = match &flags.data {
        Some(path) => Text::read(path)?,
        None => Text::new("the built-in text", BUILT_IN_TEXT.to_vec())?,
    };
    let (stream, group) = open(flags)?;
    let is_first = group.as_ref().is_none_or(|group| group.rank() == 0);
    IS_QUIET.store(!is_first, Ordering::Relaxed);
    let (mut trainer, directory, was_finished) = start(flags, &stream, group, text)?;
    let mut held_out = if was_finished { Vec::new() } else { take_steps(flags, &mut trainer, &directory, is_first)? };
    if !is_first {
        return Ok(());
    }
    if let Some(bytes) = stream.peak_memory().or_else(peak_resident_bytes).filter(|_| !was_finished) {
        note(format_args!("peak memory: {} MiB", bytes >> 20));
    }
    if trainer.replays_a_graph() {
        note("each step after the first was replayed as one graph");
    }
    note("scoring the held-out text");
    let (loss, path) = (trainer.validation_loss()?, directory.curve());
    held_out.push((trainer.steps_taken(), loss));
    if !was_finished || !path.metadata().is_ok_and(|file| file.len() > 0) {
        let svg = curve::svg(trainer.losses()?, &held_out);
        std::fs::write(&path, svg).map_err(|cause| format!("cannot write {}: {cause}", path.display()))?;
    }
    if !flags.no_save {
        note(format_args!("checkpoint: {}", directory.checkpoint().display()));
    }
    note(format_args!("loss curve: {}", path.display()));
    print(format_args!("sample:\n{}\n", sample(&trainer)?))?;
    print(format_args!("validation loss {loss:.4} nats/byte"))
}

/// The device, and the other ranks if a launcher has started several.
fn open(flags: &TrainFlags) -> Result<(Stream, Option<Group>)> {
    let Some(mut launch) = Launch::from_env()?.filter(|launch| launch.ranks > 1) else {
        return Ok((xma::open(&flags.device)?, None));
    };
    launch.timeout = flags.timeout.map_or(launch.timeout, |seconds| Duration::from_secs(seconds.get().into()));
    let stream = distributed::open(&flags.device, &launch)?;
    let group = Group::join(&stream, &launch)?;
    Ok((stream, Some(group)))
}

/// A new or resumed run, its folder, and whether it was finished already.
fn start(
    flags: &TrainFlags,
    stream: &Stream,
    group: Option<Group>,
    text: Text,
) -> Result<(Trainer, RunDirectory, bool)> {
    let (rank, ranks) = group.as_ref().map_or((0, 1), |group| (group.rank(), group.ranks()));
    let claim = || if rank == 0 { RunDirectory::claim(flags) } else { Ok(RunDirectory::of_first_rank(flags)) };
    // A new run claims its folder only once it is known to be valid, so that a mistake leaves nothing behind.
    let claimed = flags.resume.then(claim).transpose()?;
    let saved = claimed.as_ref().map(RunDirectory::checkpoint);
    let checkpoint = saved.as_deref().filter(|path| path.exists()).map(Checkpoint::read).transpose()?;
    let kept = claimed.as_ref().filter(|_| checkpoint.is_some() && flags.data.is_none());
    let kept = kept.map(RunDirectory::built_in_text).filter(|path| path.exists());
    let text = kept.map_or(Ok(text), |path| Text::read(&path))?;
    let settings = flags.settings(stream.device(), &text, checkpoint.as_ref().map(Checkpoint::settings), ranks);
    let mut trainer = match (group, &checkpoint) {
        (Some(group), checkpoint) => Trainer::data_parallel(group, text, settings, checkpoint.as_ref())?,
        (None, Some(checkpoint)) => Trainer::resume(stream, text, settings, checkpoint)?,
        (None, None) => Trainer::new(stream, text, settings)?,
    };
    let directory = claimed.map_or_else(claim, Ok)?;

    let (text, count) = (trainer.text(), trainer.model().parameter_count());
    note(format_args!("device: {}", devices::describe(stream.device())));
    note(format_args!("text: {}, {} bytes and {} held out", text.name(), text.training().len(), text.held_out().len()));
    let (dtype, steps, batch, context) = (settings.dtype, settings.steps, settings.batch, settings.context);
    note(format_args!("model: {count} parameters in {dtype}, {steps} steps of {batch} x {context} bytes"));
    if ranks > 1 {
        note(format_args!("ranks: {ranks}, each with {} of the sequences", batch / ranks));
    }
    match (saved, checkpoint) {
        (Some(path), Some(checkpoint)) => {
            note(format_args!("resuming {} at step {}", path.display(), checkpoint.step()))
        }
        (Some(path), None) => note(format_args!("there is no {} yet; starting at step 0", path.display())),
        (None, _) => {}
    }
    let was_finished = trainer.is_finished();
    if trainer.steps_taken() == 0 {
        // The first checkpoint follows one step, so that `--overwrite` loses nothing to a run that cannot start.
        trainer.step()?;
        if rank == 0 && !flags.no_save && flags.data.is_none() {
            keep_text(trainer.text(), &directory.built_in_text())?;
        }
        if trainer.any_rank(rank == 0 && !flags.no_save)? {
            trainer.save(&directory.checkpoint())?;
        }
        // The curve of a replaced run would pass for this one's. Usually there is none.
        if rank == 0 {
            let _ = std::fs::remove_file(directory.curve());
        }
    }
    Ok((trainer, directory, was_finished))
}

/// It reaches the disk before the checkpoint that needs it.
fn keep_text(text: &Text, path: &Path) -> Result<()> {
    let bytes = [text.training(), text.held_out()].concat();
    let written = File::create(path).and_then(|mut file| file.write_all(&bytes).and_then(|()| file.sync_all()));
    Ok(written.map_err(|cause| format!("cannot write {}: {cause}", path.display()))?)
}

/// Trains to the end, and returns the held-out losses that were measured on the way.
fn take_steps(
    flags: &TrainFlags,
    trainer: &mut Trainer,
    directory: &RunDirectory,
    is_first: bool,
) -> Result<Vec<(usize, f64)>> {
    let (mut progress, mut held_out) = (Progress::new(trainer)?, Vec::new());
    let mut next_save = Instant::now() + DEFAULT_SAVE_INTERVAL;
    while !trainer.is_finished() {
        trainer.step()?;
        let step = trainer.steps_taken();
        let is_due = |every: NonZeroUsize| step % every == 0;
        progress.update(trainer)?;
        let wants_save = trainer.is_finished() || flags.save_every.map_or(Instant::now() >= next_save, is_due);
        if trainer.any_rank(is_first && wants_save && !flags.no_save)? {
            let (_, took) = progress.aside(trainer, |trainer| trainer.save(&directory.checkpoint()))?;
            next_save = Instant::now() + DEFAULT_SAVE_INTERVAL.max(TRAINING_PER_SAVING * took);
        }
        if is_first && flags.eval_every.is_some_and(is_due) && !trainer.is_finished() {
            let (training, loss) =
                (recent_loss(trainer)?, progress.aside(trainer, |trainer| trainer.validation_loss())?.0);
            progress.note(format!("step {step}: training loss {training:.4}, held-out loss {loss:.4}"));
            held_out.push((step, loss));
        }
    }
    Ok(held_out)
}

/// The most memory that this process has had, where the system tells.
fn peak_resident_bytes() -> Option<usize> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?;
    line.trim().strip_suffix(" kB")?.parse::<usize>().ok().map(|kibibytes| kibibytes << 10)
}

/// What the model writes after the end of the training text, made safe for a terminal.
fn sample(trainer: &Trainer) -> Result<String> {
    let prompt = trainer.text().training().rchunks(PROMPT_BYTES).next().unwrap_or_default();
    let bytes = trainer.model().sample(prompt, SAMPLE_BYTES, SAMPLE_TEMPERATURE, trainer.settings().seed)?;
    let printable = |c: char| if c.is_control() && !matches!(c, '\n' | '\t') { char::REPLACEMENT_CHARACTER } else { c };
    // Dropping NULs makes the Latin letters of UTF-16 readable.
    Ok(String::from_utf8_lossy(&bytes).chars().filter(|c| !matches!(c, '\r' | '\0')).map(printable).collect())
}
