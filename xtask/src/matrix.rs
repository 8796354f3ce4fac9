use std::path::PathBuf;

use crate::shell::{Run, backend_feature, build_executable, cargo, command, publish};
use crate::{Result, support};

#[derive(clap::Args)]
pub struct Arguments {
    /// The device: cpu, cuda, cuda:1 and so on
    #[arg(long, default_value = "cpu")]
    backend: String,
    /// The largest cases to run: small, medium or huge
    #[arg(long, default_value = "medium")]
    size: String,
    /// Only the ops whose names start with this
    #[arg(long, value_name = "PREFIX")]
    op: Option<String>,
    /// Saves the run as docs/runs/NAME.json, and writes the support matrix again
    #[arg(long, value_name = "NAME")]
    record: Option<String>,
    /// Only builds the suite's binary, for another machine, and prints its path
    #[arg(long, conflicts_with = "record")]
    build_only: bool,
    /// More arguments of the suite, after `--`; see `-- --help`
    #[arg(last = true)]
    rest: Vec<String>,
}

pub fn run(arguments: &Arguments) -> Result {
    let executable = build(&arguments.backend)?;
    if arguments.build_only {
        return publish(&executable, "xma-conformance");
    }
    let mut suite = command(executable);
    suite.args(["--backend", &arguments.backend, "--size", &arguments.size]).args(&arguments.rest);
    suite.args(arguments.op.iter().flat_map(|prefix| ["--op", prefix]));
    let Some(name) = &arguments.record else { return suite.run() };
    // A run that fails is recorded too.
    let outcome = suite.arg("--record").arg(support::runs_folder().join(format!("{name}.json"))).run();
    support::run(&support::Arguments { check: false }).and(outcome)
}

fn build(backend: &str) -> Result<PathBuf> {
    let features = format!("cli,{}", backend_feature(backend));
    let mut build = cargo(&["build", "--release", "--package", "xma-testkit", "--features", &features]);
    if let Ok(commit) = commit() {
        build.env("XMA_COMMIT", commit);
    }
    build_executable(&mut build, "xma-conformance")
}

/// Marked if any code differs from the commit.
fn commit() -> Result<String> {
    let hash = command("git").args(["rev-parse", "--short=10", "HEAD"]).read()?;
    let changes = command("git").args(["status", "--porcelain", "--", "crates", "spec", "Cargo.*"]).read()?;
    Ok(if changes.is_empty() { hash } else { format!("{hash}-modified") })
}
