//! What a backend implements: [`Backend`] for memory and ordering, and one trait per op.

use std::any::Any;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use crate::buffer::Allocation;
use crate::distributed::{Communicator, Launch};
use crate::internal::{FusedProductKernels, Graphs};
pub use crate::layout::{MAX_RANK, Rows};
pub use crate::ops::kernels::*;
use crate::{Error, Result, Stream};

macro_rules! optional_kernels {
    ($($op:ident: $kernels:ident,)*) => {$(
        #[doc = concat!("The kernels of `", stringify!($op), "`.")]
        fn $op(&self) -> Option<&dyn $kernels> {
            None
        }
    )*};
}

/// One ordered queue on one device. An op whose accessor is left at its default is reported as unsupported.
///
/// # Safety
/// The kernels that the accessors return must be able to use the memory that `allocate` returns. They may write only
/// the elements of the `ViewMut`s that they are given, whatever values the tensors hold. Memory must stay valid for
/// queued work after its [`Storage`] is dropped.
pub unsafe trait Backend: Send + Sync + 'static {
    /// The device that runs the work.
    fn device(&self) -> &DeviceInfo;

    /// At least one byte of memory, aligned to 64 bytes, with unspecified but readable contents.
    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Storage>>;

    /// Queues a copy from the host. `bytes` is not used after the call returns.
    ///
    /// # Safety
    /// The range must lie in `storage`, which is memory of this device, and no view of it may be in use.
    unsafe fn write(&self, storage: &dyn Storage, offset: usize, bytes: &[u8]) -> Result<()>;

    /// Waits for the queued work and copies to the host.
    ///
    /// # Safety
    /// The range must lie in `storage`, which is memory of this device, and no writable view of it may be in use.
    unsafe fn read(&self, storage: &dyn Storage, offset: usize, bytes: &mut [u8]) -> Result<()>;

    /// Waits for the queued work.
    fn synchronize(&self) -> Result<()>;

    /// Returns and clears a fault that finished work has raised. Called before every op, so it must not wait.
    fn take_fault(&self) -> Option<Fault>;

    /// The device's time over what `work` queues. The default uses the host's clock between two waits.
    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.synchronize()?;
        let start = Instant::now();
        work()?;
        self.synchronize()?;
        Ok(start.elapsed())
    }

    /// Connects `stream`, which is this backend's, to the other processes of a valid launch.
    fn join(&self, _stream: &Stream, _launch: &Launch) -> Result<Box<dyn Communicator>> {
        Err(Error::unsupported("join", self.device().backend, "work across processes, which needs CUDA or ROCm"))
    }

    /// How work is recorded for replay, if it can be.
    #[doc(hidden)]
    fn graphs(&self) -> Option<&dyn Graphs> {
        None
    }

    /// The most bytes that [`allocate`](Self::allocate) has held from the device at once, if that is counted.
    #[doc(hidden)]
    fn peak_memory(&self) -> Option<usize> {
        None
    }

    /// Steps of composite ops that the backend can take whole.
    #[doc(hidden)]
    fn fused_products(&self) -> Option<&dyn FusedProductKernels> {
        None
    }

    optional_kernels!(attention_fp8: AttentionFp8Kernels,);
    crate::with_kernel_traits!(optional_kernels);
}

/// The [`Backend`] accessors of a backend that has every kernel trait itself: `with_kernel_traits!(accessors_to_self)`.
#[doc(hidden)]
#[macro_export]
macro_rules! accessors_to_self {
    ($($op:ident: $kernels:ident,)*) => {$(
        fn $op(&self) -> Option<&dyn $crate::backend::$kernels> {
            Some(self)
        }
    )*};
}

/// A backend's handle to an allocation. Dropping it frees the memory in stream order.
pub trait Storage: Any + Send + Sync {
    /// Where the memory starts on the device, or 0 on a backend without addresses.
    fn address(&self) -> u64;

    /// Called when a graph's work takes the address. A backend that records launches must keep the memory for the graph.
    fn note_use_in_graph(&self) {}
}

/// A source of memory that stands in for the backend's own; see [`Stream::with_allocator`].
///
/// # Safety
/// The memory must meet the terms of [`Backend::allocate`] for `backend`, and must not be used for anything else until
/// its `Storage` is dropped and the work queued by then has finished with it.
pub unsafe trait Allocator: Send + Sync {
    /// At least `bytes` bytes on `backend`'s device.
    fn allocate(&self, backend: &dyn Backend, bytes: usize) -> Result<Arc<dyn Storage>>;
}

/// What a device is. It displays as the name that opens it, such as `cuda:0`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DeviceInfo {
    /// The backend's name, such as `cpu` or `cuda`.
    pub backend: &'static str,
    /// The device's place among the backend's devices.
    pub index: usize,
    /// The product name.
    pub name: String,
    /// The driver and compiler, or the instruction set and threads, in use.
    pub driver: String,
    /// The device's own memory in bytes, if it has any.
    pub memory: Option<u64>,
}

impl DeviceInfo {
    /// A device with no memory of its own.
    pub fn new(backend: &'static str, index: usize, name: impl Into<String>, driver: impl Into<String>) -> Self {
        Self { backend, index, name: name.into(), driver: driver.into(), memory: None }
    }

    /// Sets the size of the device's memory.
    pub fn memory(self, bytes: u64) -> Self {
        Self { memory: Some(bytes), ..self }
    }
}

impl fmt::Display for DeviceInfo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.backend, self.index)
    }
}

/// A bad value that a kernel met. Made by [`Stream::fault`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Fault {
    pub(crate) op: &'static str,
    pub(crate) argument: &'static str,
    pub(crate) expected: &'static str,
}

impl From<Fault> for Error {
    fn from(Fault { op, argument, expected }: Fault) -> Self {
        Self::InvalidValue { op, argument, expected }
    }
}

/// Arguments that have been validated and laid out as the op's trait promises. Only this crate can make one.
#[derive(Debug)]
pub struct Checked<T>(pub(crate) T);

impl<T> Checked<T> {
    /// The arguments themselves, to pass their outputs on to other ops.
    pub fn into_inner(self) -> T {
        self.0
    }
}

impl<T> Deref for Checked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}
