//! The support tables, which say only what the recorded runs of the conformance suite say.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::Deserialize;

use crate::Result;
use crate::shell::root;

const START: &str = "<!-- support-matrix:start -->";
const END: &str = "<!-- support-matrix:end -->";

#[derive(clap::Args)]
pub struct Arguments {
    /// Writes nothing, and fails if either table is out of date
    #[arg(long)]
    pub check: bool,
}

#[derive(Deserialize)]
struct Record {
    label: String,
    note: Option<String>,
    device: String,
    driver: String,
    commit: String,
    size: String,
    ops: BTreeMap<String, Tally>,
}

#[derive(Deserialize)]
struct Tally {
    status: String,
    passed: usize,
    failed: usize,
    unsupported: usize,
    not_run: usize,
}

pub fn runs_folder() -> PathBuf {
    root().join("docs/runs")
}

pub fn run(arguments: &Arguments) -> Result {
    let records = records()?;
    let brief = op_table(&records, |tally| tally.status.clone());
    let full = format!("{}\n{}", op_table(&records, with_counts), run_table(&records));
    for (file, table) in [("docs/support-matrix.md", full), ("README.md", brief)] {
        let old = std::fs::read_to_string(root().join(file)).map_err(|error| format!("{file}: {error}"))?;
        let new = replace_table(&old, &table).ok_or(format!("{file} lacks the lines {START} and {END}"))?;
        if arguments.check && new != old {
            return Err(format!("{file} does not match docs/runs/; run `cargo xtask support`").into());
        } else if new != old {
            std::fs::write(root().join(file), new)?;
        }
    }
    Ok(())
}

fn records() -> Result<Vec<Record>> {
    let mut records = Vec::new();
    for entry in std::fs::read_dir(runs_folder())? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "json") {
            let record = serde_json::from_slice::<Record>(&std::fs::read(&path)?);
            records.push(record.map_err(|error| format!("{}: {error}", path.display()))?);
        }
    }
    records.sort_by_key(|record| (record.label.clone(), record.device.clone(), record.commit.clone()));
    Ok(records)
}

fn replace_table(page: &str, table: &str) -> Option<String> {
    let (before, rest) = page.split_once(START)?;
    let (_, after) = rest.split_once(END)?;
    Some(format!("{before}{START}\n{table}{END}{after}"))
}

fn with_counts(tally: &Tally) -> String {
    let all = tally.passed + tally.failed + tally.unsupported + tally.not_run;
    if tally.not_run == all { tally.status.clone() } else { format!("{} ({}/{all})", tally.status, tally.passed) }
}

fn table(heading: Vec<String>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let rule = vec!["---".to_owned(); heading.len()];
    [heading, rule].into_iter().chain(rows).map(|cells| format!("| {} |\n", cells.join(" | "))).collect()
}

/// An op that a record does not know was not run there.
fn op_table(records: &[Record], cell: impl Fn(&Tally) -> String) -> String {
    let ops: BTreeSet<_> = records.iter().flat_map(|record| record.ops.keys()).collect();
    let rows = ops.into_iter().map(|op| {
        let cells = records.iter().map(|record| record.ops.get(op).map_or("not run".into(), &cell));
        [format!("`{op}`")].into_iter().chain(cells).collect()
    });
    table(["op".into()].into_iter().chain(records.iter().map(|record| record.label.clone())).collect(), rows)
}

fn run_table(records: &[Record]) -> String {
    let rows = records.iter().map(|Record { label, note, device, driver, commit, size, .. }| {
        [label, device, driver, commit, size]
            .map(String::clone)
            .into_iter()
            .chain([note.clone().unwrap_or_default()])
            .collect()
    });
    table(["run", "device", "driver", "commit", "largest cases", "note"].map(String::from).into(), rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn record(label: &str, op: &str, status: &str) -> Record {
        let tally = Tally { status: status.into(), passed: 3, failed: 1, unsupported: 0, not_run: 2 };
        let [device, driver, commit, size] = [const { String::new() }; 4];
        Record { label: label.into(), note: None, device, driver, commit, size, ops: [(op.into(), tally)].into() }
    }

    #[test]
    fn an_op_that_a_record_lacks_was_not_run() {
        let table = op_table(&[record("cpu", "add", "fail"), record("cuda", "copy", "fail")], with_counts);
        assert!(table.ends_with("| `add` | fail (3/6) | not run |\n| `copy` | not run | fail (3/6) |\n"), "{table}");
    }

    #[test]
    fn only_the_text_between_the_markers_is_replaced() {
        let page = format!("before\n{START}\nold\n{END}\nafter");
        assert_eq!(replace_table(&page, "new\n"), Some(page.replace("old", "new")));
        assert_eq!(replace_table("no markers", "new\n"), None);
    }
}
