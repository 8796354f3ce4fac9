//! The shared kernels' [`Driver`] on a CUDA stream.

use std::ptr;
use std::sync::Arc;
use std::time::Duration;

use cudarc::driver::sys::{self, CUevent, CUresult, CUstream};
use xma_core::backend::DeviceInfo;

use xma_core::{Error, Result, Stream};
use xma_gpu::overrides::{Overrides, Product};
use xma_gpu::{Driver, Faults, Graph, Launch, Limits, SideStream};

use crate::api::{RelaxedCapture, check, driver};
use crate::device::Device;
use crate::side_stream::CudaSideStream;
use crate::{BACKEND, hopper};

pub(crate) struct CudaStream {
    device: &'static Device,
    raw: CUstream,
    faults: Arc<Faults>,
    /// Whether the stream and the flag are this one's to free.
    owned: bool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaStream {}
// SAFETY: as above.
unsafe impl Sync for CudaStream {}

impl CudaStream {
    pub fn create(device: &'static Device) -> Result<Self> {
        let (_current, mut raw) = (device.enter()?, ptr::null_mut());
        // SAFETY: the context is current.
        unsafe { driver!(cuStreamCreate(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))? };
        Ok(Self { device, raw, faults: device.new_faults()?, owned: true })
    }

    pub fn borrow(device: &'static Device, raw: CUstream) -> Result<Self> {
        Ok(Self { device, raw, faults: device.borrowed_faults()?, owned: false })
    }

    /// Work goes to cuBLASLt, then to Hopper's kernels, and then to the shared ones.
    pub fn open(self) -> Stream {
        let (device, driver) = (self.device, Arc::new(self));
        let cublas: Box<dyn Overrides> = Box::new(Cublas(Arc::clone(&driver)));
        let overrides = |gpu| if device.is_hopper { vec![cublas, hopper::kernels(gpu, device)] } else { vec![cublas] };
        // SAFETY: both are made for this device, and queue their work on this stream.
        unsafe { xma_gpu::open_with(driver, overrides) }
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        if let (true, Ok(_current)) = (self.owned, self.device.enter()) {
            // SAFETY: once the stream is idle nothing can use it or its flag.
            unsafe {
                sys::cuStreamSynchronize(self.raw);
                sys::cuStreamDestroy_v2(self.raw);
                sys::cuMemFreeHost(self.faults.host_address().cast());
            }
        }
    }
}

/// Lives only while its device's context is current.
struct Event(CUevent);

impl Event {
    fn new() -> Result<Self> {
        let mut event = ptr::null_mut();
        // SAFETY: a context is current.
        unsafe { driver!(cuEventCreate(&mut event, 0)) }.map(|()| Self(event))
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: the event is this one's.
        unsafe { sys::cuEventDestroy_v2(self.0) };
    }
}

struct CudaGraph<'a> {
    stream: &'a CudaStream,
    executable: sys::CUgraphExec,
}

impl Graph for CudaGraph<'_> {
    unsafe fn replay(&self) -> Result<()> {
        let _current = self.stream.device.enter()?;
        // SAFETY: promised by the caller.
        unsafe { driver!(cuGraphLaunch(self.executable, self.stream.raw)) }
    }
}

impl Drop for CudaGraph<'_> {
    fn drop(&mut self) {
        let _current = self.stream.device.enter();
        // SAFETY: the graph is this one's, and the driver lets a launch in flight finish.
        unsafe { sys::cuGraphExecDestroy(self.executable) };
    }
}

// SAFETY: a CUDA stream runs its work in order, and each call makes the device's context current first.
unsafe impl Driver for CudaStream {
    fn device(&self) -> &DeviceInfo {
        &self.device.info
    }

    fn limits(&self) -> Limits {
        self.device.limits
    }

    fn faults(&self) -> &Faults {
        &self.faults
    }

    fn allocate(&self, bytes: usize) -> Result<u64> {
        let (_current, _relaxed, mut address) = (self.device.enter()?, RelaxedCapture::new(), 0);
        // SAFETY: the context is current.
        match unsafe { sys::cuMemAlloc_v2(&mut address, bytes) } {
            CUresult::CUDA_ERROR_OUT_OF_MEMORY => Err(Error::out_of_memory(BACKEND, bytes)),
            status => check("cuMemAlloc", status).map(|()| address),
        }
    }

    unsafe fn free(&self, address: u64) {
        if let Ok(_current) = self.device.enter() {
            // SAFETY: promised by the caller, and the queued work is finished first.
            unsafe {
                sys::cuStreamSynchronize(self.raw);
                sys::cuMemFree_v2(address);
            }
        }
    }

    unsafe fn upload(&self, address: u64, bytes: &[u8]) -> Result<()> {
        let (_current, host, mut memory_type) = (self.device.enter()?, bytes.as_ptr().cast(), 0);
        // SAFETY: promised by the caller. The driver stages pageable memory before it returns; it reads memory that
        // someone has pinned later, so that is waited for.
        unsafe {
            driver!(cuMemcpyHtoDAsync_v2(address, host, bytes.len(), self.raw))?;
            let (mut wanted, mut into) =
                (sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_MEMORY_TYPE, (&raw mut memory_type).cast());
            driver!(cuPointerGetAttributes(1, &mut wanted, &mut into, host as u64))?;
        }
        if memory_type == 0u32 { Ok(()) } else { self.synchronize() }
    }

    unsafe fn download(&self, address: u64, bytes: &mut [u8]) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: promised by the caller, and the copy is waited for.
        unsafe { driver!(cuMemcpyDtoHAsync_v2(bytes.as_mut_ptr().cast(), address, bytes.len(), self.raw))? };
        self.synchronize()
    }

    fn compile(&self, kernels: &[xma_gpu::Kernel]) {
        self.device.compile(kernels);
    }

    unsafe fn launch(&self, launch: &Launch<'_>) -> Result<()> {
        let current = self.device.enter()?;
        let (function, shared_bytes) = self.device.function(&current, &launch.kernel)?;
        // SAFETY: attributes are plain data.
        let [mut overlap, mut cluster]: [sys::CUlaunchAttribute; 2] = unsafe { std::mem::zeroed() };
        overlap.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        overlap.value.programmaticStreamSerializationAllowed = 1;
        cluster.id = sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
        cluster.value.clusterDim.x = launch.cluster;
        cluster.value.clusterDim.y = 1;
        cluster.value.clusterDim.z = 1;
        // Every kernel awaits the one before it by itself: see entry.cuh.
        let overlaps = self.device.overlaps_kernels && launch.kernel.starts_early();
        let mut both = [overlap, cluster];
        let attributes = &mut both[usize::from(!overlaps)..1 + usize::from(launch.cluster > 1)];
        let config = sys::CUlaunchConfig {
            gridDimX: launch.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: launch.kernel.threads() as u32,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: shared_bytes as u32,
            hStream: self.raw,
            attrs: attributes.as_mut_ptr(),
            numAttrs: attributes.len() as u32,
        };
        // SAFETY: promised by the caller. The driver only reads the arguments.
        let status =
            unsafe { sys::cuLaunchKernelEx(&config, function, &mut launch.arguments.cast_mut(), ptr::null_mut()) };
        check(launch.kernel.name(), status)
    }

    fn synchronize(&self) -> Result<()> {
        let _current = self.device.enter()?;
        // SAFETY: the context is current.
        unsafe { driver!(cuStreamSynchronize(self.raw)) }
    }

    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        let _current = self.device.enter()?;
        let (start, end, mut milliseconds) = (Event::new()?, Event::new()?, 0.0);
        // SAFETY: the context is current.
        unsafe { driver!(cuEventRecord(start.0, self.raw))? };
        work()?;
        // SAFETY: as above.
        unsafe {
            driver!(cuEventRecord(end.0, self.raw))?;
            driver!(cuEventSynchronize(end.0))?;
            driver!(cuEventElapsedTime(&mut milliseconds, start.0, end.0))?;
        }
        Ok(Duration::from_secs_f32(milliseconds.max(0.0) / 1e3))
    }

    fn side_stream(&self) -> Result<Option<Box<dyn SideStream>>> {
        Ok(Some(Box::new(CudaSideStream::beside(self.device, self.raw)?)))
    }

    fn capture(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Box<dyn Graph + '_>> {
        let (_current, mut graph, mut executable) = (self.device.enter()?, ptr::null_mut(), ptr::null_mut());
        // SAFETY: the context is current.
        unsafe {
            driver!(cuStreamBeginCapture_v2(self.raw, sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED))?
        };
        let queued = work();
        // SAFETY: as above. The capture is ended whatever `work` did.
        unsafe {
            let ended = driver!(cuStreamEndCapture(self.raw, &mut graph));
            let made = queued.and(ended).and_then(|()| driver!(cuGraphInstantiateWithFlags(&mut executable, graph, 0)));
            if !graph.is_null() {
                sys::cuGraphDestroy(graph);
            }
            made.map(|()| Box::new(CudaGraph { stream: self, executable }) as _)
        }
    }
}

/// cuBLASLt on one stream.
struct Cublas(Arc<CudaStream>);

impl Overrides for Cublas {
    fn product(&self, product: &Product<'_>) -> Result<bool> {
        let CudaStream { device, raw, .. } = *self.0;
        let (Some(blas), None) = (&device.blas, product.groups) else { return Ok(false) };
        // SAFETY: there are no groups, and only this stream is given this override.
        unsafe { blas.matmul(&device.enter()?, raw, product) }
    }

    fn outruns_grouped_products(&self) -> bool {
        self.0.device.blas.is_some()
    }
}
