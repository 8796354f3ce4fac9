use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use serde_json::json;
use xma_core::backend::DeviceInfo;

use crate::Size;
use crate::gaps::{lacks, may_lack};

/// Failures listed for one op. One fault usually fails many cases.
const FAILURES_SHOWN: usize = 20;

#[derive(Clone, Debug)]
pub(crate) enum Outcome {
    Passed,
    Failed(String),
    Unsupported(String),
    NotRun,
}

#[derive(Debug, Default)]
struct Tally {
    passed: usize,
    failures: Vec<String>,
    unsupported: Vec<String>,
    not_run: usize,
}

impl Tally {
    fn status(&self) -> &'static str {
        if !self.failures.is_empty() {
            "fail"
        } else if !self.unsupported.is_empty() {
            "unsupported"
        } else if self.passed > 0 {
            "pass"
        } else {
            "not run"
        }
    }
}

/// What a run found. It displays as a line for each op, the failures, and the totals.
#[derive(Debug)]
pub struct Report {
    device: DeviceInfo,
    size: Size,
    seed: u64,
    ops: BTreeMap<&'static str, Tally>,
}

impl Report {
    pub(crate) fn new(
        device: DeviceInfo,
        size: Size,
        seed: u64,
        outcomes: impl Iterator<Item = (&'static str, Outcome)>,
    ) -> Self {
        let mut ops = BTreeMap::<_, Tally>::new();
        for (op, outcome) in outcomes {
            let tally = ops.entry(op).or_default();
            match outcome {
                Outcome::Passed => tally.passed += 1,
                Outcome::Failed(failure) => tally.failures.push(failure),
                Outcome::Unsupported(what) => tally.unsupported.push(what),
                Outcome::NotRun => tally.not_run += 1,
            }
        }
        Self { device, size, seed, ops }
    }

    fn total(&self, count: impl Fn(&Tally) -> usize) -> usize {
        self.ops.values().map(count).sum()
    }

    /// The number of cases that passed.
    pub fn passed(&self) -> usize {
        self.total(|tally| tally.passed)
    }

    /// The number of cases that failed.
    pub fn failed(&self) -> usize {
        self.total(|tally| tally.failures.len())
    }

    /// The number of cases that the backend says it cannot run.
    pub fn unsupported(&self) -> usize {
        self.total(|tally| tally.unsupported.len())
    }

    /// Whether there were cases to run, and every one of them passed.
    pub fn all_supported_and_passed(&self) -> bool {
        self.passed() > 0 && self.failed() + self.unsupported() == 0
    }

    /// The same, except that the ops which XMA's own backend of this name is known to lack must be unsupported.
    pub fn passed_but_for_known_gaps(&self) -> bool {
        let is_as_listed = |(op, tally): (&&str, &Tally)| match tally.status() {
            "not run" => true,
            "unsupported" if may_lack(self.device.backend, op) => true,
            status => status == if lacks(self.device.backend, op) { "unsupported" } else { "pass" },
        };
        self.passed() + self.unsupported() > 0 && self.ops.iter().all(is_as_listed)
    }

    /// The run as JSON for `docs/runs/`. `label` heads its column of the support matrix, and `note` explains it.
    pub fn record(&self, commit: &str, label: Option<&str>, note: Option<&str>) -> String {
        let ops = self.ops.iter().map(|(op, tally)| {
            let (failed, unsupported) = (tally.failures.len(), tally.unsupported.len());
            let entry = json!({
                "status": tally.status(), "passed": tally.passed, "failed": failed,
                "unsupported": unsupported, "not_run": tally.not_run,
            });
            (op.to_string(), entry)
        });
        let DeviceInfo { backend, name, driver, .. } = &self.device;
        let record = json!({
            "backend": backend, "label": label.unwrap_or(backend), "note": note, "device": name, "driver": driver,
            "commit": commit, "size": self.size.name(), "seed": self.seed, "ops": serde_json::Map::from_iter(ops),
        });
        format!("{record:#}\n")
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let DeviceInfo { name, driver, .. } = &self.device;
        writeln!(f, "{} ({name}; {driver}), cases up to {}, seed {}", self.device, self.size.name(), self.seed)?;
        for (op, Tally { failures, .. }) in &self.ops {
            failures.iter().take(FAILURES_SHOWN).try_for_each(|failure| writeln!(f, "FAILED {op}: {failure}"))?;
            if failures.len() > FAILURES_SHOWN {
                writeln!(f, "FAILED {op}: {} more", failures.len() - FAILURES_SHOWN)?;
            }
        }
        for (op, tally) in &self.ops {
            write!(f, "{op:<28}{:<13}{:>4} passed", tally.status(), tally.passed)?;
            let others = [
                (tally.failures.len(), "failed"),
                (tally.unsupported.len(), "unsupported"),
                (tally.not_run, "not run"),
            ];
            others
                .iter()
                .filter(|(count, _)| *count > 0)
                .try_for_each(|(count, what)| write!(f, ", {count} {what}"))?;
            writeln!(f)?;
            BTreeSet::from_iter(&tally.unsupported).iter().try_for_each(|what| writeln!(f, "    {what}"))?;
        }
        let skipped = self.unsupported() + self.total(|tally| tally.not_run);
        write!(f, "{} passed, {} failed, {skipped} skipped", self.passed(), self.failed())
    }
}
