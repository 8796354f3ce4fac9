//! Checks the events and graphs of a backend's first device: `check_driver cuda|rocm`. Exits with 3 if there is none.

use std::process::ExitCode;

fn main() -> ExitCode {
    let opened = match std::env::args().nth(1).as_deref() {
        Some("cuda") => xma_cuda::driver(0),
        #[cfg(feature = "rocm")]
        Some("rocm") => xma_rocm::driver(0),
        other => {
            eprintln!("error: the backend is {other:?}; expected cuda, or rocm with the feature of that name");
            return ExitCode::from(2);
        }
    };
    match opened {
        Ok(driver) => {
            xma_sim::check_driver(driver);
            println!("driver: 1 passed, 0 failed");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            ExitCode::from(3)
        }
    }
}
