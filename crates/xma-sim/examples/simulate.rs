//! Runs part of the conformance suite in the simulator, for work on a kernel.
//!
//! `cargo run --release -p xma-sim --example simulate -- nvidia|cdna|rdna [OP_PREFIX [CASE_PART [small|medium]]]`

use std::process::ExitCode;

use xma_gpu::Platform;
use xma_sim::Simulator;
use xma_testkit::Suite;

fn main() -> Result<ExitCode, Box<dyn std::error::Error>> {
    let argument = |place, default: &str| std::env::args().nth(place).unwrap_or(default.into());
    let simulator = match &*argument(1, "") {
        "nvidia" => Simulator::new(Platform::Nvidia, 227 << 10),
        "cdna" => Simulator::new(Platform::Cdna, 64 << 10),
        "rdna" => Simulator::new(Platform::Rdna, 64 << 10),
        other => return Err(format!("the first argument is {other:?}; expected nvidia, cdna or rdna").into()),
    };
    let suite = Suite::new().op(&argument(2, "")).case(&argument(3, "")).size(argument(4, "small").parse()?);
    let report = suite.run(|| simulator.open())?;
    println!("{report}");
    Ok(if report.passed_but_for_known_gaps() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
