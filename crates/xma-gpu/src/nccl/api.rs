//! The functions of nccl.h that are used, which RCCL has under the same names.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use crate::Library;

pub type Handle = *mut c_void;

pub const SUCCESS: c_int = 0;
pub const IN_PROGRESS: c_int = 7;
pub const BYTES: c_int = 1;
pub const F32: c_int = 7;
pub const SUM: c_int = 0;

/// The first version whose calls can return without blocking, as NCCL writes 2.14.0.
const OLDEST: c_int = 21400;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// `ncclConfig_t` of the oldest version. Later ones give their own fields defaults.
#[repr(C)]
pub struct Config {
    size: usize,
    magic: c_uint,
    version: c_int,
    blocking: c_int,
    /// Padding then, and a field since, for which this value is "not set".
    unset: c_int,
}

impl Config {
    /// A call that blocked could not be given up.
    pub const NOT_BLOCKING: Self =
        Self { size: size_of::<Self>(), magic: 0xcafe_beef, version: OLDEST, blocking: 0, unset: c_int::MIN };
}

macro_rules! functions {
    ($($field:ident = $name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[derive(Clone, Copy)]
        pub struct Api {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl Api {
            /// Every function does nothing, and succeeds.
            #[cfg(test)]
            pub const IDLE: Self = Self {$($field: {
                extern "C" fn idle($(_: $argument),*) -> $result {
                    SUCCESS as _
                }
                idle
            },)*};

            fn find(library: Library) -> Result<Self, String> {
                // SAFETY: the types are those of nccl.h.
                unsafe { Ok(Self { $($field: library.function(stringify!($name))?,)* }) }
            }
        }
    };
}

functions! {
    unique_id = ncclGetUniqueId(*mut UniqueId) -> c_int;
    create = ncclCommInitRankConfig(*mut Handle, c_int, UniqueId, c_int, *mut Config) -> c_int;
    abort = ncclCommAbort(Handle) -> c_int;
    status = ncclCommGetAsyncError(Handle, *mut c_int) -> c_int;
    start_batch = ncclGroupStart() -> c_int;
    end_batch = ncclGroupEnd() -> c_int;
    all_reduce = ncclAllReduce(u64, u64, usize, c_int, c_int, Handle, Handle) -> c_int;
    send = ncclSend(u64, usize, c_int, c_int, Handle, Handle) -> c_int;
    receive = ncclRecv(u64, usize, c_int, c_int, Handle, Handle) -> c_int;
    error_name = ncclGetErrorString(c_int) -> *const c_char;
    last_warning = ncclGetLastError(Handle) -> *const c_char;
}

impl Api {
    pub fn load(library: Library) -> Result<Self, String> {
        let mut version = 0;
        // SAFETY: the type is that of nccl.h.
        unsafe { library.function::<unsafe extern "C" fn(*mut c_int) -> c_int>("ncclGetVersion")?(&mut version) };
        if version < OLDEST {
            return Err(format!("its version is {version}, and {OLDEST} is the oldest that will do"));
        }
        Self::find(library)
    }

    /// Whether a call has finished, unless it has failed.
    pub fn is_finished(&self, status: c_int) -> Result<bool, String> {
        if let SUCCESS | IN_PROGRESS = status {
            return Ok(status == SUCCESS);
        }
        // SAFETY: both return terminated strings that the library keeps, and neither needs a communicator.
        let [name, warning] = unsafe {
            [(self.error_name)(status), (self.last_warning)(std::ptr::null_mut())]
                .map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        Err(format!("NCCL failed with {name}. {warning}").trim_end().to_owned())
    }
}
