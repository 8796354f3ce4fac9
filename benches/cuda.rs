//! The benchmarks of the `cuda` backend.

mod suite;

fn main() -> std::process::ExitCode {
    suite::main("cuda")
}
