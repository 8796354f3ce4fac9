//! What a backend implements: [`Backend`] for memory and ordering, and one trait per op.

use std::any::Any;
use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use crate::distributed::{Communicator, Launch};
pub use crate::layout::{MAX_RANK, Rows};
pub use crate::ops::kernels::*;
use crate::{Error, Result, Stream};

/// Queues recorded work again.
#[doc(hidden)]
pub type Replay = Box<dyn FnMut() -> Result<()> + Send + Sync>;

/// A backend that can record work.
#[doc(hidden)]
pub trait Graphs {
    /// Records what `work` queues, without running it. Until the result is dropped, none of the backend's memory that
    /// was in use during `work` is given to anything else.
    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Replay>;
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
    fn fusions(&self) -> Option<&dyn Fusions> {
        None
    }

    /// The kernels of `activation`.
    fn activation(&self) -> Option<&dyn ActivationKernels> {
        None
    }

    /// The kernels of `adamw`.
    fn adamw(&self) -> Option<&dyn AdamWKernels> {
        None
    }

    /// The kernels of `add`.
    fn add(&self) -> Option<&dyn AddKernels> {
        None
    }

    /// The kernels of `append_kv`.
    fn append_kv(&self) -> Option<&dyn AppendKvKernels> {
        None
    }

    /// The kernels of `attention`.
    fn attention(&self) -> Option<&dyn AttentionKernels> {
        None
    }

    /// The kernels of `attention_fp8`.
    fn attention_fp8(&self) -> Option<&dyn AttentionFp8Kernels> {
        None
    }

    /// The kernels of `causal_conv1d`.
    fn causal_conv1d(&self) -> Option<&dyn CausalConv1dKernels> {
        None
    }

    /// The kernels of `clip`.
    fn clip(&self) -> Option<&dyn ClipKernels> {
        None
    }

    /// The kernels of `combine_tokens`.
    fn combine_tokens(&self) -> Option<&dyn CombineTokensKernels> {
        None
    }

    /// The kernels of `continuous_count`.
    fn continuous_count(&self) -> Option<&dyn ContinuousCountKernels> {
        None
    }

    /// The kernels of `copy`.
    fn copy(&self) -> Option<&dyn CopyKernels> {
        None
    }

    /// The kernels of `cross_entropy`.
    fn cross_entropy(&self) -> Option<&dyn CrossEntropyKernels> {
        None
    }

    /// The kernels of `dispatch_tokens`.
    fn dispatch_tokens(&self) -> Option<&dyn DispatchTokensKernels> {
        None
    }

    /// The kernels of `embedding`.
    fn embedding(&self) -> Option<&dyn EmbeddingKernels> {
        None
    }

    /// The kernels of `fill`.
    fn fill(&self) -> Option<&dyn FillKernels> {
        None
    }

    /// The kernels of `grouped_linear`.
    fn grouped_linear(&self) -> Option<&dyn GroupedLinearKernels> {
        None
    }

    /// The kernels of `gru`.
    fn gru(&self) -> Option<&dyn GruKernels> {
        None
    }

    /// The kernels of `linear_attention`.
    fn linear_attention(&self) -> Option<&dyn LinearAttentionKernels> {
        None
    }

    /// The kernels of `m2rnn`.
    fn m2rnn(&self) -> Option<&dyn M2RnnKernels> {
        None
    }

    /// The kernels of `matmul`.
    fn matmul(&self) -> Option<&dyn MatmulKernels> {
        None
    }

    /// The kernels of `merge_attention`.
    fn merge_attention(&self) -> Option<&dyn MergeAttentionKernels> {
        None
    }

    /// The kernels of `p_norm`.
    fn p_norm(&self) -> Option<&dyn PNormKernels> {
        None
    }

    /// The kernels of `pack_sequence`.
    fn pack_sequence(&self) -> Option<&dyn PackSequenceKernels> {
        None
    }

    /// The kernels of `paged_attention`.
    fn paged_attention(&self) -> Option<&dyn PagedAttentionKernels> {
        None
    }

    /// The kernels of `project`.
    fn project(&self) -> Option<&dyn ProjectKernels> {
        None
    }

    /// The kernels of `quantize_fp8`.
    fn quantize_fp8(&self) -> Option<&dyn QuantizeFp8Kernels> {
        None
    }

    /// The kernels of `rmsnorm`.
    fn rmsnorm(&self) -> Option<&dyn RmsNormKernels> {
        None
    }

    /// The kernels of `rnn`.
    fn rnn(&self) -> Option<&dyn RnnKernels> {
        None
    }

    /// The kernels of `rope`.
    fn rope(&self) -> Option<&dyn RopeKernels> {
        None
    }

    /// The kernels of `route`.
    fn route(&self) -> Option<&dyn RouteKernels> {
        None
    }

    /// The kernels of `router_loss`.
    fn router_loss(&self) -> Option<&dyn RouterLossKernels> {
        None
    }

    /// The kernels of `sample`.
    fn sample(&self) -> Option<&dyn SampleKernels> {
        None
    }

    /// The kernels of `sgd`.
    fn sgd(&self) -> Option<&dyn SgdKernels> {
        None
    }

    /// The kernels of `softmax`.
    fn softmax(&self) -> Option<&dyn SoftmaxKernels> {
        None
    }

    /// The kernels of `sort_by_expert`.
    fn sort_by_expert(&self) -> Option<&dyn SortByExpertKernels> {
        None
    }

    /// The kernels of `sum_rows`.
    fn sum_rows(&self) -> Option<&dyn SumRowsKernels> {
        None
    }

    /// The kernels of `swiglu`.
    fn swiglu(&self) -> Option<&dyn SwigluKernels> {
        None
    }
}

/// The [`Backend`] accessors of the ops whose kernel traits the backend implements itself.
#[doc(hidden)]
#[macro_export]
macro_rules! accessors_to_self {
    ($($op:ident: $kernels:ident,)*) => {$(
        fn $op(&self) -> Option<&dyn $kernels> {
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
