use crate::Result;
use crate::rocm::Rocm;
use crate::shell::{Run, backend_feature, build_executable, cargo, command, publish};

#[derive(clap::Args)]
pub struct Arguments {
    /// The backend, whose first device is used
    #[arg(long, default_value = "cpu")]
    backend: String,
    /// Only builds the executable, for another machine, and prints its path. Run it there with `--bench`
    #[arg(long)]
    build_only: bool,
    /// Criterion's arguments, such as a pattern of the names to run
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    rest: Vec<String>,
}

pub fn run(Arguments { backend, build_only, rest }: &Arguments) -> Result {
    let mut build = cargo(&["bench", "--no-run", "--package", "xma-benches", "--bench", backend]);
    let rocm = Rocm::for_device(backend)?;
    rocm.iter().for_each(|rocm| _ = rocm.for_building(&mut build));
    let executable = build_executable(build.args(["--features", &backend_feature(backend)]), backend)?;
    if *build_only {
        return publish(&executable, &format!("xma-bench-{backend}"));
    }
    let mut bench = command(executable);
    rocm.iter().for_each(|rocm| _ = rocm.for_running(&mut bench));
    bench.arg("--bench").args(rest).run()
}
