use std::sync::Arc;
use std::time::Duration;

use xma_core::backend::*;
use xma_core::internal::{FusedProductKernels, Graphs};
use xma_core::{Result, Stream, distributed};

use crate::arguments::Extent;
use crate::faults::FaultFlag;
use crate::overrides::Overrides;
use crate::pool::Pool;
use crate::{Driver, Kernel, KernelStruct, Launch, Limits};

/// A stream that runs the shared kernels through `driver`.
pub fn open(driver: Arc<dyn Driver>) -> Stream {
    // SAFETY: there are no overrides.
    unsafe { open_with(driver, |_| Vec::new()) }
}

/// The same, with the backend's own kernels first, in the order given. They launch through the `Gpu` that they get.
///
/// # Safety
/// The overrides suit the driver's device, and queue their work on its stream.
pub unsafe fn open_with(driver: Arc<dyn Driver>, overrides: impl FnOnce(Gpu) -> Vec<Box<dyn Overrides>>) -> Stream {
    let (limits, pool) = (driver.limits(), Pool::new(Arc::clone(&driver)));
    let shared = || Gpu { driver: Arc::clone(&driver), limits, pool: Arc::clone(&pool), overrides: Vec::new() };
    Stream::new(Gpu { overrides: overrides(shared()), ..shared() })
}

pub struct Gpu {
    pub(crate) driver: Arc<dyn Driver>,
    pub(crate) limits: Limits,
    pub(crate) pool: Arc<Pool>,
    overrides: Vec<Box<dyn Overrides>>,
}

impl Gpu {
    pub fn limits(&self) -> &Limits {
        &self.limits
    }

    pub fn warp(&self) -> usize {
        self.limits.platform.warp()
    }

    /// The argument by which a kernel reports `fault`.
    pub fn fault_flag(&self, fault: Fault) -> FaultFlag {
        self.driver.faults().argument(fault)
    }

    /// Offers work to each override in order. Returns whether one has queued it.
    pub(crate) fn offer(&self, mut take: impl FnMut(&dyn Overrides) -> Result<bool>) -> Result<bool> {
        for overrides in &self.overrides {
            if take(&**overrides)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// The kernels of the first override that has some.
    pub(crate) fn overridden<'s, K>(&'s self, find: impl Fn(&'s dyn Overrides) -> Option<K>) -> Option<K> {
        self.overrides.iter().find_map(|overrides| find(&**overrides))
    }

    /// Queues a kernel on at most `blocks` blocks, or clusters if it has them.
    ///
    /// Callers fill the arguments from views that xma-core has checked, and from scratch of the size that the kernel's
    /// comment gives. That is what makes the launch sound, so other crates reach this only through `unsafe` functions.
    pub(crate) fn launch(&self, kernel: Kernel, blocks: usize, arguments: &impl KernelStruct) -> Result<()> {
        let blocks = blocks.clamp(1, self.limits.blocks / kernel.cluster()) * kernel.cluster();
        // SAFETY: see above.
        unsafe { self.driver.launch(&Launch::new(kernel, blocks as u32, arguments)) }
    }

    /// Compiles kernels side by side, before their launches would in turn. Each has named its argument.
    pub fn compile(&self, kernels: impl IntoIterator<Item = Kernel>) {
        self.driver.compile(&Vec::from_iter(kernels));
    }

    /// Queues a kernel that gives each of `items` a warp.
    pub(crate) fn launch_warps(&self, kernel: Kernel, items: usize, arguments: &impl KernelStruct) -> Result<()> {
        self.launch(kernel, items.div_ceil(kernel.threads() / self.warp()), arguments)
    }

    /// Queues a kernel that gives each thread `pack` elements of `extent`.
    pub(crate) fn launch_packs(
        &self,
        kernel: Kernel,
        extent: Extent,
        pack: usize,
        arguments: &impl KernelStruct,
    ) -> Result<()> {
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

    fn fused_products(&self) -> Option<&dyn FusedProductKernels> {
        self.overridden(Overrides::fused_products)
    }

    fn attention_fp8(&self) -> Option<&dyn AttentionFp8Kernels> {
        self.overridden(Overrides::attention_fp8)
    }

    xma_core::with_kernel_traits!(xma_core::accessors_to_self);
}
