//! A stand-in for the HIP runtime, hipRTC and the code object manager, so that xma-rocm's own host code runs with no GPU.
//!
//! `XMA_SIM_TARGET` names the device (`gfx942` by default). Work waits in its stream until it is full or something waits, as
//! on a busy GPU, so a missing wait or an early free shows. `cargo xtask matrix --backend rocm` sets it up.
//!
//! Every function has the name, the arguments and the safety terms of the one that it stands in for.

mod compiler;
mod device;
mod stream;

use std::ffi::c_int;

const SUCCESS: c_int = 0;
const INVALID_VALUE: c_int = 1;
const OUT_OF_MEMORY: c_int = 2;
const INVALID_DEVICE: c_int = 101;
const INVALID_IMAGE: c_int = 200;
const LAUNCH_FAILURE: c_int = 719;
const CAPTURE_UNSUPPORTED: c_int = 900;

/// Exports C functions that return a status. Their bodies are `unsafe`, and give `Ok(())` or an error code.
macro_rules! export {
    ($(fn $name:ident($($argument:tt: $type:ty),*) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        #[allow(unused_unsafe)]
        unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            // SAFETY: the caller keeps the terms of the real function.
            $crate::status(|| unsafe { $body; Ok(()) })
        }
    )*};
}
use export;

fn status(body: impl FnOnce() -> Result<(), c_int>) -> c_int {
    body().err().unwrap_or(SUCCESS)
}

fn require(holds: bool, otherwise: c_int) -> Result<(), c_int> {
    if holds { Ok(()) } else { Err(otherwise) }
}

/// Says why on standard error, since a status cannot.
fn explained(code: c_int) -> impl Fn(String) -> c_int {
    move |reason| {
        eprintln!("stand-in HIP: {reason}");
        code
    }
}

fn handle<T>(object: T) -> *mut T {
    Box::into_raw(Box::new(object))
}
