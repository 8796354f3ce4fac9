//! A list of checks, each of which passes, fails or says why it was not run.

use std::time::Instant;

use crate::Result;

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
        println!("\n== {name}");
        let (start, outcome) = (Instant::now(), work());
        self.0.push((name.into(), outcome, start.elapsed().as_secs()));
    }

    /// Runs `work` with a tool, or says why there is none.
    pub fn with_tool<T>(&mut self, name: &str, tool: impl FnOnce() -> Result<T>, work: impl FnOnce(T) -> Result) {
        self.step(name, || tool().map_or_else(|error| Outcome::NeedsTool(error.to_string()), |tool| work(tool).into()));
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
