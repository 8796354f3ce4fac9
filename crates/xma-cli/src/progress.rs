use std::ops::ControlFlow;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use indicatif::{ProgressBar, ProgressDrawTarget, ProgressStyle};
use xma_models::Trainer;

use crate::{IS_QUIET, Result, note};

/// A bar on a terminal, and a line now and then anywhere else.
pub struct Meter {
    bar: ProgressBar,
    drawn: Instant,
}

impl Meter {
    const LENGTH: u64 = 1000;

    pub fn new() -> Self {
        let style = ProgressStyle::with_template("{wide_bar} {msg}").expect("the template is valid");
        let bar = ProgressBar::new(Self::LENGTH).with_style(style);
        if IS_QUIET.load(Ordering::Relaxed) {
            bar.set_draw_target(ProgressDrawTarget::hidden());
        }
        Self { bar, drawn: Instant::now() }
    }

    pub fn is_due(&self) -> bool {
        self.drawn.elapsed() >= Duration::from_millis(if self.bar.is_hidden() { 5000 } else { 200 })
    }

    /// `share` is how much of the work is done.
    pub fn show(&mut self, share: f64, status: String) {
        if self.bar.is_hidden() {
            note(status);
        } else {
            self.bar.set_position((share * Self::LENGTH as f64) as u64);
            self.bar.set_message(status);
        }
        self.drawn = Instant::now();
    }

    /// Prints a line above the bar.
    pub fn note(&self, line: String) {
        self.bar.suspend(|| note(line));
    }

    /// The held-out loss, unless `should_stop` says so first.
    pub fn score(&mut self, trainer: &Trainer, should_stop: impl Fn() -> bool) -> Result<Option<f64>> {
        let start = Instant::now();
        Ok(trainer.validation_loss_with(|share| {
            if share > 0.0 && self.is_due() {
                let left = clock(start.elapsed().as_secs_f64() * (1.0 - share) / share);
                self.show(share, format!("scoring the held-out text: {:.0}%  {left} left", 100.0 * share));
            }
            if should_stop() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?)
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

/// That of a run's steps. Only a redraw waits for the device.
pub struct Progress {
    pub meter: Meter,
    start: Instant,
    /// The time since `start` that did not go on steps.
    aside: Duration,
    first_step: usize,
}

impl Progress {
    pub fn new(trainer: &mut Trainer) -> Result<Self> {
        // Waits for earlier steps, so that their time is not counted.
        trainer.losses()?;
        Ok(Self {
            meter: Meter::new(),
            start: Instant::now(),
            aside: Duration::ZERO,
            first_step: trainer.steps_taken(),
        })
    }

    pub fn update(&mut self, trainer: &mut Trainer) -> Result<()> {
        if !self.meter.is_due() && !trainer.is_finished() {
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
        if trainer.is_finished() {
            self.meter.note(status);
        } else {
            self.meter.show(step as f64 / settings.steps as f64, status);
        }
        Ok(())
    }

    /// Does work that does not count against the rate, and also returns how long it took.
    pub fn aside<T>(
        &mut self,
        trainer: &mut Trainer,
        work: impl FnOnce(&mut Trainer, &mut Meter) -> Result<T>,
    ) -> Result<(T, Duration)> {
        trainer.losses()?;
        let start = Instant::now();
        let (result, took) = (work(trainer, &mut self.meter)?, start.elapsed());
        self.aside += took;
        Ok((result, took))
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
