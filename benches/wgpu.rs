//! The benchmarks of the `wgpu` backend.

mod suite;

fn main() -> std::process::ExitCode {
    suite::main("wgpu")
}
