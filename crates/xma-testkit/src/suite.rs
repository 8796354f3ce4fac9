use std::panic::{AssertUnwindSafe, catch_unwind};
use std::str::FromStr;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering};

use xma_core::{Error, Result, Stream};

use crate::case::Case;
use crate::check::{Open, check};
use crate::ops::{self, Op};
use crate::report::Outcome;
use crate::{Failure, Report};

/// How big the cases of a run may be. Each class includes the smaller ones.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Size {
    /// Few dtypes and tiny shapes, for sanitizers and simulators.
    Small,
    /// Wide rows, many rows, long scans and random cases too.
    Medium,
    /// Tensors past 2³¹ elements too. Needs about 40 GiB on the device.
    Huge,
}

impl Size {
    pub(crate) fn name(self) -> &'static str {
        ["small", "medium", "huge"][self as usize]
    }
}

impl FromStr for Size {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let found = [Self::Small, Self::Medium, Self::Huge].into_iter().find(|size| size.name() == name);
        found.ok_or_else(|| format!("{name:?} is not small, medium or huge"))
    }
}

/// Which cases to run, and how.
#[derive(Clone, Debug)]
#[must_use]
pub struct Suite {
    size: Size,
    op_prefix: String,
    case_part: String,
    skipped_parts: Vec<String>,
    seed: u64,
    threads: usize,
    verbose: bool,
}

impl Default for Suite {
    fn default() -> Self {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(12);
        Self {
            size: Size::Medium,
            op_prefix: String::new(),
            case_part: String::new(),
            skipped_parts: Vec::new(),
            seed: 0,
            threads,
            verbose: false,
        }
    }
}

impl Suite {
    /// Every op's small and medium cases, with seed 0.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the largest class of cases to run.
    pub fn size(self, size: Size) -> Self {
        Self { size, ..self }
    }

    /// Runs only the ops whose names start with `prefix`.
    pub fn op(self, prefix: &str) -> Self {
        Self { op_prefix: prefix.into(), ..self }
    }

    /// Runs only the cases whose names contain `part`.
    pub fn case(self, part: &str) -> Self {
        Self { case_part: part.into(), ..self }
    }

    /// Leaves out the cases whose names contain `part`, besides any left out already.
    pub fn skip(mut self, part: &str) -> Self {
        self.skipped_parts.push(part.into());
        self
    }

    /// Draws other values, and other random cases.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Sets how many cases run at once, each on a stream of its own.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: threads.max(1), ..self }
    }

    /// Names each case on standard error as it starts, to find one that crashes or hangs.
    pub fn verbose(self, verbose: bool) -> Self {
        Self { verbose, ..self }
    }

    /// Runs the cases. Each call of `open` must give a new stream. Fails only if the first cannot be opened.
    pub fn run(&self, open: impl Fn() -> Result<Stream> + Sync) -> Result<Report> {
        let device = open()?.device().clone();
        let cases = ops::cases(self.seed);
        let outcomes = Mutex::new(vec![Outcome::NotRun; cases.len()]);
        let run_class = |is_huge: bool, threads: usize| {
            let next = AtomicUsize::new(0);
            let work = || {
                let mut stream = None;
                loop {
                    let index = next.fetch_add(1, Ordering::Relaxed);
                    let Some((op, case)) = cases.get(index) else { break };
                    if self.includes(case) && (case.size == Size::Huge) == is_huge {
                        let outcome = self.run_case(op, case, &mut stream, &open);
                        outcomes.lock().expect("no panic while it is held")[index] = outcome;
                    }
                }
            };
            std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
        };
        run_class(false, self.threads);
        // Two huge cases at once would not fit.
        run_class(true, 1);
        let outcomes = outcomes.into_inner().expect("no panic while it is held");
        Ok(Report::new(device, self.size, self.seed, cases.iter().map(|(_, case)| case.op).zip(outcomes)))
    }

    fn includes(&self, case: &Case) -> bool {
        let is_named = case.op.starts_with(&self.op_prefix) && case.name.contains(&self.case_part);
        case.size <= self.size && is_named && !self.skipped_parts.iter().any(|part| case.name.contains(part))
    }

    /// The stream is kept only after a pass, since a failure may leave a fault pending on it.
    fn run_case(&self, op: &Op, case: &Case, kept: &mut Option<Stream>, open: Open<'_>) -> Outcome {
        if self.verbose {
            eprintln!("{}: {}", case.op, case.name);
        }
        let attempt = || {
            let stream = kept.take().map_or_else(open, Ok)?;
            check(op, case, self.seed, &stream, open)?;
            *kept = Some(stream);
            Ok(())
        };
        match catch_unwind(AssertUnwindSafe(attempt)).unwrap_or_else(|payload| Err(Failure::from_panic(payload))) {
            Ok(()) => Outcome::Passed,
            Err(Failure::Error(error @ Error::Unsupported { .. })) => Outcome::Unsupported(error.to_string()),
            Err(failure) => {
                Outcome::Failed(format!("{} (seed {})\n      {failure}\n      {case}", case.name, self.seed))
            }
        }
    }
}
