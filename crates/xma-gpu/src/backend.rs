use std::sync::Arc;
use std::time::Duration;

use xma_core::backend::*;
use xma_core::{Result, Stream, distributed};

use crate::arguments::Extent;
use crate::fast_paths::FastPaths;
use crate::pool::Pool;
use crate::{Driver, Kernel, Launch, Limits};

/// A stream that runs the shared kernels through `driver`.
pub fn open(driver: Arc<dyn Driver>) -> Stream {
    open_with(driver, |_| None)
}

/// The same, with the backend's own kernels first. They launch through the `Gpu` that they are given.
pub fn open_with(driver: Arc<dyn Driver>, fast_paths: impl FnOnce(Gpu) -> Option<Box<dyn FastPaths>>) -> Stream {
    let (limits, pool) = (driver.limits(), Pool::new(Arc::clone(&driver)));
    let shared = || Gpu { driver: Arc::clone(&driver), limits, pool: Arc::clone(&pool), fast_paths: None };
    Stream::new(Gpu { fast_paths: fast_paths(shared()), ..shared() })
}

pub struct Gpu {
    pub driver: Arc<dyn Driver>,
    pub limits: Limits,
    pub(crate) pool: Arc<Pool>,
    pub(crate) fast_paths: Option<Box<dyn FastPaths>>,
}

impl Gpu {
    pub fn wave(&self) -> usize {
        self.limits.platform.wave()
    }

    /// Whether a fast path has taken the work.
    pub(crate) fn offer(&self, take: impl FnOnce(&dyn FastPaths) -> Result<bool>) -> Result<bool> {
        self.fast_paths.as_deref().map_or(Ok(false), take)
    }

    /// Queues a kernel on at most `blocks` blocks, or clusters if it has them.
    ///
    /// Callers pass the `#[repr(C)]` mirror of the kernel's argument, filled from views that xma-core has checked and
    /// from scratch of the size that the kernel's comment gives. That is what makes the launch sound.
    pub fn launch<A>(&self, kernel: Kernel, blocks: usize, arguments: &A) -> Result<()> {
        let launch = Launch::new(
            kernel,
            (blocks.clamp(1, self.limits.blocks / kernel.cluster()) * kernel.cluster()) as u32,
            arguments,
        );
        // SAFETY: see above.
        unsafe { self.driver.launch(&launch) }
    }

    /// Queues a kernel that gives each of `items` a wave.
    pub fn launch_waves<A>(&self, kernel: Kernel, items: usize, arguments: &A) -> Result<()> {
        self.launch(kernel, items.div_ceil(kernel.threads() / self.wave()), arguments)
    }

    /// Queues a kernel that gives each thread `pack` elements of `extent`.
    pub(crate) fn launch_packs<A>(&self, kernel: Kernel, extent: Extent, pack: usize, arguments: &A) -> Result<()> {
        self.launch(kernel, (extent.rows * extent.width.div_ceil(pack)).div_ceil(kernel.threads()), arguments)
    }
}

// SAFETY: the kernels bounds-check every index that they read from a tensor, and the pool reuses memory in stream order.
unsafe impl Backend for Gpu {
    fn device(&self) -> &DeviceInfo {
        self.driver.device()
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Storage>> {
        self.pool.allocate(bytes)
    }

    unsafe fn write(&self, storage: &dyn Storage, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: promised by the caller.
        unsafe { self.driver.upload(storage.address() + offset as u64, bytes) }
    }

    unsafe fn read(&self, storage: &dyn Storage, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: promised by the caller.
        unsafe { self.driver.download(storage.address() + offset as u64, bytes) }
    }

    fn synchronize(&self) -> Result<()> {
        self.driver.synchronize().and_then(|()| self.driver.faults().take_failure())
    }

    fn take_fault(&self) -> Option<Fault> {
        self.driver.faults().take()
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.driver.time(work)
    }

    fn join(&self, stream: &Stream, launch: &distributed::Launch) -> Result<Box<dyn distributed::Communicator>> {
        crate::nccl::join(&self.driver, stream, launch)
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        Some(self)
    }

    fn peak_memory(&self) -> Option<usize> {
        Some(self.pool.peak_bytes())
    }

    fn fusions(&self) -> Option<&dyn Fusions> {
        self.fast_paths.as_deref().map(|fast_paths| fast_paths as _)
    }

    fn attention_fp8(&self) -> Option<&dyn AttentionFp8Kernels> {
        self.fast_paths.as_deref().map(|fast_paths| fast_paths as _)
    }

    fn activation(&self) -> Option<&dyn ActivationKernels> {
        Some(self)
    }

    fn adamw(&self) -> Option<&dyn AdamWKernels> {
        Some(self)
    }

    fn add(&self) -> Option<&dyn AddKernels> {
        Some(self)
    }

    fn append_kv(&self) -> Option<&dyn AppendKvKernels> {
        Some(self)
    }

    fn attention(&self) -> Option<&dyn AttentionKernels> {
        Some(self)
    }

    fn causal_conv1d(&self) -> Option<&dyn CausalConv1dKernels> {
        Some(self)
    }

    fn clip(&self) -> Option<&dyn ClipKernels> {
        Some(self)
    }

    fn combine_tokens(&self) -> Option<&dyn CombineTokensKernels> {
        Some(self)
    }

    fn continuous_count(&self) -> Option<&dyn ContinuousCountKernels> {
        Some(self)
    }

    fn copy(&self) -> Option<&dyn CopyKernels> {
        Some(self)
    }

    fn cross_entropy(&self) -> Option<&dyn CrossEntropyKernels> {
        Some(self)
    }

    fn dispatch_tokens(&self) -> Option<&dyn DispatchTokensKernels> {
        Some(self)
    }

    fn embedding(&self) -> Option<&dyn EmbeddingKernels> {
        Some(self)
    }

    fn fill(&self) -> Option<&dyn FillKernels> {
        Some(self)
    }

    fn grouped_linear(&self) -> Option<&dyn GroupedLinearKernels> {
        Some(self)
    }

    fn gru(&self) -> Option<&dyn GruKernels> {
        Some(self)
    }

    fn linear_attention(&self) -> Option<&dyn LinearAttentionKernels> {
        Some(self)
    }

    fn m2rnn(&self) -> Option<&dyn M2RnnKernels> {
        Some(self)
    }

    fn matmul(&self) -> Option<&dyn MatmulKernels> {
        Some(self)
    }

    fn merge_attention(&self) -> Option<&dyn MergeAttentionKernels> {
        Some(self)
    }

    fn p_norm(&self) -> Option<&dyn PNormKernels> {
        Some(self)
    }

    fn pack_sequence(&self) -> Option<&dyn PackSequenceKernels> {
        Some(self)
    }

    fn paged_attention(&self) -> Option<&dyn PagedAttentionKernels> {
        Some(self)
    }

    fn project(&self) -> Option<&dyn ProjectKernels> {
        Some(self)
    }

    fn quantize_fp8(&self) -> Option<&dyn QuantizeFp8Kernels> {
        Some(self)
    }

    fn rmsnorm(&self) -> Option<&dyn RmsNormKernels> {
        Some(self)
    }

    fn rnn(&self) -> Option<&dyn RnnKernels> {
        Some(self)
    }

    fn rope(&self) -> Option<&dyn RopeKernels> {
        Some(self)
    }

    fn route(&self) -> Option<&dyn RouteKernels> {
        Some(self)
    }

    fn router_loss(&self) -> Option<&dyn RouterLossKernels> {
        Some(self)
    }

    fn sample(&self) -> Option<&dyn SampleKernels> {
        Some(self)
    }

    fn sgd(&self) -> Option<&dyn SgdKernels> {
        Some(self)
    }

    fn softmax(&self) -> Option<&dyn SoftmaxKernels> {
        Some(self)
    }

    fn sort_by_expert(&self) -> Option<&dyn SortByExpertKernels> {
        Some(self)
    }

    fn sum_rows(&self) -> Option<&dyn SumRowsKernels> {
        Some(self)
    }

    fn swiglu(&self) -> Option<&dyn SwigluKernels> {
        Some(self)
    }
}
