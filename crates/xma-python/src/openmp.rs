//! CPU work runs on PyTorch's own OpenMP threads. They spin for a while after each of its ops, and would otherwise take
//! cores from ours.

use std::any::Any;
use std::ffi::{CStr, c_int, c_uint, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Mutex, OnceLock, PoisonError};

use xma::cpu::Team;

type Body = unsafe extern "C" fn(*mut c_void);
/// `GOMP_parallel`, which the runtimes of GCC, LLVM and Intel all have.
type Parallel = unsafe extern "C" fn(body: Body, argument: *mut c_void, threads: c_uint, flags: c_uint);
type MaxThreads = unsafe extern "C" fn() -> c_int;

struct OpenMp {
    parallel: Parallel,
    max_threads: MaxThreads,
}

struct Region<'a> {
    work: &'a (dyn Fn() + Sync),
    /// A panic must not unwind into the runtime.
    panic: Mutex<Option<Box<dyn Any + Send>>>,
}

unsafe extern "C" fn body(region: *mut c_void) {
    // SAFETY: `run` passes a region that outlives every call.
    let region = unsafe { &*region.cast::<Region<'_>>() };
    if let Err(payload) = catch_unwind(AssertUnwindSafe(region.work)) {
        *region.panic.lock().unwrap_or_else(PoisonError::into_inner) = Some(payload);
    }
}

impl Team for OpenMp {
    fn size(&self) -> usize {
        // SAFETY: the function has no preconditions.
        unsafe { (self.max_threads)() }.max(1) as usize
    }

    /// Always the whole team: GCC's runtime ends the threads that a smaller one leaves out.
    fn run(&self, _: usize, work: &(dyn Fn() + Sync)) {
        let region = Region { work, panic: Mutex::new(None) };
        // SAFETY: the call returns only when every thread has left `body`.
        unsafe { (self.parallel)(body, (&raw const region).cast_mut().cast(), 0, 0) };
        if let Some(payload) = region.panic.into_inner().unwrap_or_else(PoisonError::into_inner) {
            resume_unwind(payload);
        }
    }
}

/// Does nothing unless the process has an OpenMP runtime among its global symbols, where importing PyTorch puts it.
pub fn share_threads() {
    static TEAM: OnceLock<OpenMp> = OnceLock::new();
    // SAFETY: the name ends in a zero.
    let find =
        |name: &CStr| Some(unsafe { libc::dlsym(libc::RTLD_DEFAULT, name.as_ptr()) }).filter(|found| !found.is_null());
    let (Some(parallel), Some(max_threads)) = (find(c"GOMP_parallel"), find(c"omp_get_max_threads")) else { return };
    // SAFETY: these are the functions' types, and Python never unloads a library.
    let team = unsafe {
        OpenMp {
            parallel: std::mem::transmute::<*mut c_void, Parallel>(parallel),
            max_threads: std::mem::transmute::<*mut c_void, MaxThreads>(max_threads),
        }
    };
    xma::cpu::use_team(TEAM.get_or_init(|| team));
}
