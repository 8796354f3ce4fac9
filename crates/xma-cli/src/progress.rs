use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use xma_models::Trainer;

use crate::{IS_QUIET, Result, note};

/// A bar on a terminal, and a line now and then anywhere else. Only a redraw waits for the device.
pub struct Progress {
    bar: ProgressBar,
    start: Instant,
    /// The time since `start` that did not go on steps.
    aside: Duration,
    first_step: usize,
    drawn: Instant,
}

impl Progress {
    pub fn new(trainer: &mut Trainer) -> Result<Self> {
        // Waits for earlier steps, so that their time is not counted.
        trainer.losses()?;
        let style = ProgressStyle::with_template("{wide_bar} {msg}")?;
        let bar = ProgressBar::new(trainer.settings().steps as u64).with_style(style);
        if IS_QUIET.load(Ordering::Relaxed) {
            bar.set_draw_target(ProgressDrawTarget::hidden());
        }
        Ok(Self {
            bar,
            start: Instant::now(),
            aside: Duration::ZERO,
            first_step: trainer.steps_taken(),
            drawn: Instant::now(),
        })
    }

    pub fn update(&mut self, trainer: &mut Trainer) -> Result<()> {
        let interval = Duration::from_millis(if self.bar.is_hidden() { 5000 } else { 200 });
        if self.drawn.elapsed() < interval && !trainer.is_finished() {
            return Ok(());
        }
        let (settings, step) = (*trainer.settings(), trainer.steps_taken());
        let loss = recent_loss(trainer)?;
        let per_step = self.start.elapsed().saturating_sub(self.aside).as_secs_f64() / (step - self.first_step) as f64;
        let rate = (settings.batch * settings.context) as f64 / per_step;
        let time = match settings.steps - step {
            0 => format!("took {}", clock(self.start.elapsed().as_secs_f64())),
            left => format!("{} left", clock(left as f64 * per_step)),
        };
        let status = format!("step {step}/{}  loss {loss:.3}  {rate:.0} tokens/s  {time}", settings.steps);
        if self.bar.is_hidden() || trainer.is_finished() {
            self.bar.finish_and_clear();
            note(status);
        } else {
            self.bar.set_position(step as u64);
            self.bar.set_message(status);
        }
        self.drawn = Instant::now();
        Ok(())
    }

    /// Does work that does not count against the rate, and also returns how long it took.
    pub fn aside<T>(
        &mut self,
        trainer: &mut Trainer,
        work: impl FnOnce(&mut Trainer) -> xma_models::Result<T>,
    ) -> Result<(T, Duration)> {
        trainer.losses()?;
        let start = Instant::now();
        let (result, took) = (work(trainer)?, start.elapsed());
        self.aside += took;
        Ok((result, took))
    }

    /// Prints a line above the bar.
    pub fn note(&self, line: String) {
        self.bar.suspend(|| note(line));
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// The mean training loss of the last few steps.
pub fn recent_loss(trainer: &mut Trainer) -> Result<f32> {
    let recent = trainer.losses()?.rchunks(20).next().unwrap_or_default();
    Ok(recent.iter().sum::<f32>() / recent.len() as f32)
}

fn clock(seconds: f64) -> String {
    match seconds.round() as u64 {
        seconds @ ..3600 => format!("{}:{:02}", seconds / 60, seconds % 60),
        seconds => format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60),
    }
}
