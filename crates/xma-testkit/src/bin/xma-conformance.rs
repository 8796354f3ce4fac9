//! Runs the conformance suite on one device. It needs nothing beside it, so it can be copied to a machine with a GPU.

use std::error::Error;
use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Parser;
use xma_testkit::{Size, Suite};

/// Checks a backend against the f64 references.
#[derive(Parser)]
struct Arguments {
    /// The device: cpu, cuda, cuda:1 and so on
    #[arg(long, default_value = "auto")]
    backend: String,
    /// The largest cases to run: small, medium or huge
    #[arg(long, default_value = "medium")]
    size: Size,
    /// Only the ops whose names start with this
    #[arg(long, value_name = "PREFIX")]
    op: Option<String>,
    /// Only the cases whose names contain this
    #[arg(long, value_name = "PART")]
    case: Option<String>,
    /// Leaves out the cases whose names contain this; may be repeated
    #[arg(long, value_name = "PART")]
    skip: Vec<String>,
    /// Draws other values and other random cases
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Cases to run at once
    #[arg(long)]
    threads: Option<usize>,
    /// Names each case as it starts
    #[arg(long)]
    verbose: bool,
    /// Fails if the backend does not support a case, or does support an op that it is listed as lacking
    #[arg(long)]
    require_support: bool,
    /// Writes the run to this file, for docs/runs/
    #[arg(long, value_name = "FILE", conflicts_with_all = ["case", "skip"])]
    record: Option<PathBuf>,
    /// The record's heading in the support matrix [default: the backend]
    #[arg(long, requires = "record")]
    label: Option<String>,
    /// A sentence that goes with the record
    #[arg(long, requires = "record")]
    note: Option<String>,
}

fn run(arguments: Arguments) -> Result<bool, Box<dyn Error>> {
    let mut suite = Suite::new().size(arguments.size).seed(arguments.seed).verbose(arguments.verbose);
    suite = suite.op(&arguments.op.unwrap_or_default()).case(&arguments.case.unwrap_or_default());
    suite = arguments.skip.iter().fold(suite, |suite, part| suite.skip(part));
    if let Some(threads) = arguments.threads {
        suite = suite.threads(threads);
    }
    let report = suite.run(|| xma::open(&arguments.backend))?;
    // A closed pipe must not cost the record or the exit code.
    _ = writeln!(std::io::stdout(), "{report}");
    if report.passed() + report.failed() + report.unsupported() == 0 {
        return Err("no case is left by --op, --case and --skip".into());
    }
    if let Some(path) = arguments.record {
        // `cargo xtask matrix` sets it while building.
        let commit = option_env!("XMA_COMMIT").unwrap_or("unknown");
        let record = report.record(commit, arguments.label.as_deref(), arguments.note.as_deref());
        std::fs::write(&path, record).map_err(|error| format!("cannot write {}: {error}", path.display()))?;
    }
    Ok(if arguments.require_support { report.passed_but_for_known_gaps() } else { report.failed() == 0 })
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(true) => ExitCode::SUCCESS,
        Ok(false) => ExitCode::FAILURE,
        Err(error) => {
            eprintln!("error: {error}");
            // So that a caller can tell a device that is not there from one that is wrong.
            ExitCode::from(if matches!(error.downcast_ref(), Some(xma::Error::Unavailable { .. })) { 3 } else { 2 })
        }
    }
}
