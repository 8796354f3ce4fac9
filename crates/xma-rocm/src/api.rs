//! Calling HIP. hip-sys has HIP 5.4's bindings, so only calls and constants that have not changed since are used.

use std::ffi::{CStr, c_char, c_int};

pub(crate) use hip_sys::hiprt as sys;
use xma_core::{Error, Result};

use crate::BACKEND;

pub(crate) const OUT_OF_MEMORY: c_int = sys::hipError_t::hipErrorOutOfMemory as c_int;

/// Calls a HIP function, in an `unsafe` block, and gives its status as a number: later versions return codes that are
/// not in hip-sys's enum.
macro_rules! status {
    ($function:ident($($argument:expr),*)) => {{
        let typed: unsafe extern "C" fn($(status!(@any $argument)),*) -> $crate::api::sys::hipError_t = $crate::api::sys::$function;
        $crate::api::ReturnsNumber::returning_number(typed)($($argument),*)
    }};
    (@any $argument:expr) => { _ };
}
pub(crate) use status;

/// Like [`status`], with an error that names the function.
macro_rules! hip {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::api::check(stringify!($function), status!($function($($argument),*)))
    };
}
pub(crate) use hip;

pub(crate) trait ReturnsNumber {
    type Function;
    fn returning_number(self) -> Self::Function;
}

macro_rules! returns_number {
    () => {};
    ($first:ident $(, $rest:ident)*) => {
        impl<$first, $($rest),*> ReturnsNumber for unsafe extern "C" fn($first, $($rest),*) -> sys::hipError_t {
            type Function = unsafe extern "C" fn($first, $($rest),*) -> c_int;

            fn returning_number(self) -> Self::Function {
                // SAFETY: the function is C's, and returns an int.
                unsafe { std::mem::transmute::<Self, Self::Function>(self) }
            }
        }
        returns_number!($($rest),*);
    };
}
returns_number!(A, B, C, D, E, F, G, H, I, J, K);

pub(crate) fn check(function: &str, status: c_int) -> Result<()> {
    type Named<T> = unsafe extern "C" fn(T) -> *const c_char;
    if status == 0 {
        return Ok(());
    }
    // SAFETY: the function takes an int, and returns a static string for any value.
    let name = unsafe {
        CStr::from_ptr(std::mem::transmute::<Named<sys::hipError_t>, Named<c_int>>(sys::hipGetErrorName)(status))
    };
    Err(Error::device(BACKEND, format!("{function} failed with {}", name.to_string_lossy())))
}
