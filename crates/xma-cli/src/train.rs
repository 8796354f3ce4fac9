use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use xma::Stream;
use xma::distributed::{self, Group, Launch};
use xma_models::internal::replace_file;
use xma_models::{Checkpoint, Text, Trainer};

use crate::flags::TrainFlags;
use crate::held_out::HeldOut;
use crate::interrupt::Interrupt;
use crate::progress::{Meter, Progress, recent_loss};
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
    let mut held_out =
        if is_first { HeldOut::read(&directory.held_out(), trainer.steps_taken())? } else { HeldOut::default() };
    if !was_finished {
        take_steps(flags, &mut trainer, &directory, &mut held_out, is_first)?;
    }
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
    let loss = Meter::new().score(&trainer, || false)?.expect("nothing stops it");
    held_out.losses.push((trainer.steps_taken(), loss));
    let path = directory.curve();
    if !was_finished || !path.metadata().is_ok_and(|file| file.len() > 0) {
        replace_file(&path, &[curve::svg(trainer.losses()?, &held_out.losses).as_bytes()])?;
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
    let claim = || if rank == 0 { RunDirectory::claim(flags) } else { RunDirectory::of_first_rank(flags) };
    // A new run claims its folder only once it is known to be valid, so that a mistake leaves nothing behind.
    let claimed = flags.resume.then(claim).transpose()?;
    let saved = claimed.as_ref().map(RunDirectory::checkpoint);
    let checkpoint = saved.as_deref().filter(|path| path.exists()).map(Checkpoint::read).transpose()?;
    let text = match (&claimed, &checkpoint, &flags.data) {
        (Some(directory), Some(checkpoint), None) => directory.kept_text(checkpoint)?.unwrap_or(text),
        _ => text,
    };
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
        match trainer.any_rank(rank == 0 && !flags.no_save)? {
            true if rank == 0 => {
                let built_in = flags.data.is_none().then_some(BUILT_IN_TEXT);
                directory.replace_run(built_in, |path| Ok(trainer.save(path)?))?;
            }
            true => trainer.save(&directory.checkpoint())?,
            false => {}
        }
    }
    Ok((trainer, directory, was_finished))
}

/// Trains to the end. After Ctrl-C or SIGTERM it saves the run, and ends the process.
fn take_steps(
    flags: &TrainFlags,
    trainer: &mut Trainer,
    directory: &RunDirectory,
    held_out: &mut HeldOut,
    is_first: bool,
) -> Result<()> {
    let interrupt = if flags.no_save { Interrupt::default() } else { Interrupt::hold()? };
    let keep = |held_out: &HeldOut| if flags.no_save { Ok(()) } else { held_out.write(&directory.held_out()) };
    if is_first && flags.eval_every.is_some() {
        held_out.every = flags.eval_every;
        keep(held_out)?;
    }
    let (mut progress, mut saved_step) = (Progress::new(trainer)?, trainer.steps_taken());
    let mut next_save = Instant::now() + DEFAULT_SAVE_INTERVAL;
    loop {
        let step = trainer.steps_taken();
        if held_out.is_due(step) && !trainer.is_finished() {
            let (loss, _) = progress.aside(trainer, |trainer, meter| meter.score(trainer, || interrupt.has_come()))?;
            if let Some(loss) = loss {
                held_out.losses.push((step, loss));
                keep(held_out)?;
                let training = recent_loss(trainer)?;
                progress.meter.note(format!("step {step}: training loss {training:.4}, held-out loss {loss:.4}"));
            }
        }
        let is_due = flags.save_every.map_or(Instant::now() >= next_save, |every| step % every == 0);
        let wants_save = is_first && !flags.no_save && (is_due || trainer.is_finished());
        if trainer.any_rank(wants_save || interrupt.has_come())? {
            if step > saved_step {
                let (_, took) = progress.aside(trainer, |trainer, _| Ok(trainer.save(&directory.checkpoint())?))?;
                next_save = Instant::now() + DEFAULT_SAVE_INTERVAL.max(TRAINING_PER_SAVING * took);
                saved_step = step;
            }
            if trainer.any_rank(interrupt.has_come())? {
                drop(progress);
                let path = directory.checkpoint();
                note(format_args!("stopped at step {step}, which {} holds; --resume goes on", path.display()));
                return Err(interrupt.obey());
            }
        }
        if trainer.is_finished() {
            return Ok(());
        }
        trainer.step()?;
        progress.update(trainer)?;
    }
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
