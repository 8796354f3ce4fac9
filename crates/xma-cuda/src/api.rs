//! Starting the driver, and turning its statuses into errors.

use std::sync::OnceLock;

use cudarc::driver::sys::{self, CUresult};
use xma_core::{Error, Result};

use crate::{BACKEND, libraries};

/// Calls a driver function, in an `unsafe` block, and names it in the error.
macro_rules! driver {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::api::check(stringify!($function), cudarc::driver::sys::$function($($argument),*))
    };
}
pub(crate) use driver;

pub(crate) fn check(function: &str, status: CUresult) -> Result<()> {
    if status == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut name = std::ptr::null();
    // SAFETY: a call has just returned, so the driver is loaded. The name is static.
    let name = unsafe {
        sys::cuGetErrorName(status, &mut name);
        if name.is_null() { "an unknown error".into() } else { std::ffi::CStr::from_ptr(name).to_string_lossy() }
    };
    Err(Error::device(BACKEND, format!("{function} failed with {name}")))
}

/// Starts the driver and returns the CUDA version that it supports. No other driver call may come first: cudarc
/// panics on a missing library or function.
pub(crate) fn start() -> Result<(i32, i32)> {
    static VERSION: OnceLock<Result<(i32, i32), String>> = OnceLock::new();
    let start = || {
        let version = libraries::driver_version().map_err(|tried| format!("no usable NVIDIA driver: {tried}"))?;
        // SAFETY: the library has been found.
        unsafe { driver!(cuInit(0)) }.map_err(|error| format!("the driver did not start ({error})"))?;
        Ok(version)
    };
    VERSION.get_or_init(start).clone().map_err(|reason| Error::unavailable(BACKEND, reason))
}

/// At least 1.
pub(crate) fn device_count() -> Result<usize> {
    start()?;
    let mut count = 0;
    // SAFETY: the driver has started.
    unsafe { driver!(cuDeviceGetCount(&mut count))? };
    if count > 0 { Ok(count as usize) } else { Err(Error::unavailable(BACKEND, "the driver reports no device")) }
}

/// While this lives, the thread may allocate and load although a graph is being captured.
pub(crate) struct RelaxedCapture(sys::CUstreamCaptureMode);

impl RelaxedCapture {
    pub fn new() -> Self {
        let mut guard = Self(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        guard.swap();
        guard
    }

    fn swap(&mut self) {
        // SAFETY: only made once a device is open, and the call touches only the mode.
        unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut self.0) };
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        self.swap();
    }
}
