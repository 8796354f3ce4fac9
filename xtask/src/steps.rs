//! A list of checks, each of which passes, fails or says why it was not run.

use std::fs::File;
use std::path::Path;
use std::time::Instant;

use crate::Result;
use crate::shell::{log_to, say};

pub enum Outcome {
    Passed,
    Failed(String),
    NeedsTool(String),
    NeedsHardware(String),
}

impl From<Result> for Outcome {
    fn from(result: Result) -> Self {
        result.map_or_else(|error| Self::Failed(error.to_string()), |()| Self::Passed)
    }
}

#[derive(Default)]
pub struct Steps(Vec<(String, Outcome, u64)>);

impl Steps {
    pub fn step(&mut self, name: &str, work: impl FnOnce() -> Outcome) {
        say(&format!("\n== {name}"));
        let (start, outcome) = (Instant::now(), work());
        self.0.push((name.into(), outcome, start.elapsed().as_secs()));
    }

    /// Runs `work` with a tool, or says why there is none.
    pub fn with_tool<T>(&mut self, name: &str, tool: impl FnOnce() -> Result<T>, work: impl FnOnce(T) -> Result) {
        self.step(name, || tool().map_or_else(|error| Outcome::NeedsTool(error.to_string()), |tool| work(tool).into()));
    }

    /// Runs two lists of steps at once. The second's output waits in `log` until both have ended.
    pub fn at_once(
        &mut self,
        first: impl FnOnce(&mut Self),
        second: impl FnOnce(&mut Self) + Send,
        log: &Path,
    ) -> Result {
        let (file, mut others) = (File::create(log)?, Self::default());
        std::thread::scope(|scope| {
            scope.spawn(|| {
                log_to(file);
                second(&mut others);
            });
            first(self);
            say(&format!("\n== waiting for the steps that write to {}", log.display()));
        });
        self.0.extend(others.0);
        Ok(std::io::copy(&mut File::open(log)?, &mut std::io::stdout()).map(drop)?)
    }

    pub fn conclude(self, no_skips: bool) -> Result {
        println!("\n== summary");
        let mut failures = 0;
        for (name, outcome, seconds) in self.0 {
            let (fails, text) = match outcome {
                Outcome::Passed => (false, format!("pass     {name} ({seconds} s)")),
                Outcome::Failed(why) => (true, format!("FAIL     {name}: {why}")),
                Outcome::NeedsTool(why) => (no_skips, format!("not run  {name}: {why}")),
                Outcome::NeedsHardware(why) => (false, format!("not run  {name}: {why}")),
            };
            println!("{text}");
            failures += usize::from(fails);
        }
        if failures == 0 { Ok(()) } else { Err(format!("{failures} of the steps failed or had to run").into()) }
    }
}
