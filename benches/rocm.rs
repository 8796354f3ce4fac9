//! The benchmarks of the `rocm` backend.

mod suite;

fn main() -> std::process::ExitCode {
    suite::main("rocm")
}
