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
    pub fn warp(&self) -> usize {
        self.limits.platform.warp()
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

    /// Queues a kernel that gives each of `items` a warp.
    pub fn launch_warps<A>(&self, kernel: Kernel, items: usize, arguments: &A) -> Result<()> {
        self.launch(kernel, items.div_ceil(kernel.threads() / self.warp()), arguments)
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

    xma_core::accessors_to_self! {
        activation: ActivationKernels,
        adamw: AdamWKernels,
        add: AddKernels,
        append_kv: AppendKvKernels,
        attention: AttentionKernels,
        causal_conv1d: CausalConv1dKernels,
        clip: ClipKernels,
        combine_tokens: CombineTokensKernels,
        continuous_count: ContinuousCountKernels,
        copy: CopyKernels,
        cross_entropy: CrossEntropyKernels,
        dispatch_tokens: DispatchTokensKernels,
        embedding: EmbeddingKernels,
        fill: FillKernels,
        grouped_linear: GroupedLinearKernels,
        gru: GruKernels,
        linear_attention: LinearAttentionKernels,
        m2rnn: M2RnnKernels,
        matmul: MatmulKernels,
        merge_attention: MergeAttentionKernels,
        p_norm: PNormKernels,
        pack_sequence: PackSequenceKernels,
        paged_attention: PagedAttentionKernels,
        project: ProjectKernels,
        quantize_fp8: QuantizeFp8Kernels,
        rmsnorm: RmsNormKernels,
        rnn: RnnKernels,
        rope: RopeKernels,
        route: RouteKernels,
        router_loss: RouterLossKernels,
        sample: SampleKernels,
        sgd: SgdKernels,
        softmax: SoftmaxKernels,
        sort_by_expert: SortByExpertKernels,
        sum_rows: SumRowsKernels,
        swiglu: SwigluKernels,
    }
}
