//! The benchmarks of the `cpu` backend.

mod suite;

fn main() -> std::process::ExitCode {
    suite::main("cpu")
}
