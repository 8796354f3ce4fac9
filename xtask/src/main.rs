//! The project's own commands.

mod bench;
mod format;
mod installs;
mod kernels;
mod lavapipe;
mod matrix;
mod rocm;
mod semver;
mod shell;
mod steps;
mod support;
mod test;
mod tools;
mod wheel;

use std::process::ExitCode;

use clap::Parser;

type Result<T = ()> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Tests, benchmarks and packages XMA.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Runs every test that this machine can, and names those that it cannot
    Test(test::Arguments),
    /// Formats the Rust and the kernels
    Format(format::Arguments),
    /// Runs the conformance suite on one backend, and prints a line for each op
    Matrix(matrix::Arguments),
    /// Writes docs/support-matrix.md and the README's table from the records in docs/runs/
    Support(support::Arguments),
    /// Compiles every GPU kernel for real targets, with no GPU, and reports registers and spills
    Kernels(kernels::Arguments),
    /// Runs one backend's benchmarks
    Bench(bench::Arguments),
    /// Builds the PyTorch package into target/wheels/
    Wheel(wheel::Arguments),
    /// Installs the last commit outside the checkout, with cargo and pip in each way, and runs it
    Installs,
    /// Builds and runs the last release's documented programs against today's code
    Semver,
    /// Prints the path of an optional tool, which is fetched if need be
    Tool { tool: tools::Tool },
}

fn main() -> ExitCode {
    let outcome = match Task::parse() {
        Task::Test(arguments) => test::run(&arguments),
        Task::Format(arguments) => format::run(&arguments),
        Task::Matrix(arguments) => matrix::run(&arguments),
        Task::Support(arguments) => support::run(&arguments),
        Task::Kernels(arguments) => kernels::run(&arguments),
        Task::Bench(arguments) => bench::run(&arguments),
        Task::Wheel(arguments) => wheel::run(&arguments),
        Task::Installs => installs::run(),
        Task::Semver => semver::run(),
        Task::Tool { tool } => tool.path().map(|path| println!("{}", path.display())),
    };
    outcome.map_or_else(
        |error| {
            eprintln!("error: {error}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}
