//! Holds the crates' interfaces to those of an earlier commit.

use crate::rocm::Rocm;
use crate::shell::{Run, command};
use crate::{Result, tools};

/// xma-gpu serves only this workspace's backends, and xma-cli is no library.
const PROMISED: &[&str] =
    &["xma", "xma-core", "xma-cpu", "xma-cuda", "xma-rocm", "xma-wgpu", "xma-models", "xma-candle"];

#[derive(clap::Args)]
pub struct Arguments {
    /// The commit whose users must not break
    #[arg(default_value = "origin/main")]
    baseline: String,
    /// Only these crates
    #[arg(long, short)]
    package: Vec<String>,
}

pub fn run(Arguments { baseline, package }: &Arguments) -> Result {
    // Before the checker is built, which takes minutes.
    let found = command("git").args(["rev-parse", "--verify", "--quiet", &format!("{baseline}^{{commit}}")]).read();
    found.map_err(|_| format!("git knows no commit {baseline:?}; name one, as in `cargo xtask semver main`"))?;
    if let Some(name) = package.iter().find(|name| !PROMISED.contains(&name.as_str())) {
        return Err(format!("{name} has no stable interface; those that have are {}", PROMISED.join(", ")).into());
    }
    let (checker, rocm) = (tools::semver_checks()?, Rocm::find()?);
    let wanted = PROMISED.iter().filter(|name| package.is_empty() || package.iter().any(|given| given == *name));
    let outcomes = wanted.map(|name| {
        let mut check = command(&checker);
        // Additions are allowed, whatever the version numbers say.
        check.args(["semver-checks", "--release-type", "minor", "--baseline-rev", baseline, "--package", name]);
        // Its `cuda` feature needs nvcc.
        rocm.for_building(&mut check).args((*name == "xma-candle").then_some("--default-features")).run()
    });
    // Every crate is checked before a failure is returned.
    let outcomes: Vec<_> = outcomes.collect();
    outcomes.into_iter().collect()
}
