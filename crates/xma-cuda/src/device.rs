//! What all streams of a device share: its context, its compiled kernels and cuBLASLt. It lives as long as the process.

use std::collections::BTreeMap;
use std::ffi::{CStr, CString};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};

use cudarc::driver::sys::CUdevice_attribute::*;
use cudarc::driver::sys::{self, CUcontext, CUdevice, CUfunction};
use xma_core::backend::DeviceInfo;
use xma_core::{Error, Result};
use xma_gpu::{Faults, Kernel, Limits, Loaded, Platform, shared_bytes_of};

use crate::api::{self, RelaxedCapture, driver};
use crate::blas::Blas;
use crate::{BACKEND, Compiler};

pub(crate) struct Device {
    pub info: DeviceInfo,
    pub limits: Limits,
    pub blas: Option<Blas>,
    /// Whether a kernel may be launched to overlap the one before. Graphs can hold that from CUDA 12.3 on.
    pub overlaps_kernels: bool,
    pub is_hopper: bool,
    handle: CUdevice,
    /// Retained on first use, so that listing the devices takes none of their memory.
    context: OnceLock<Result<CUcontext>>,
    compiler: Compiler,
    kernels: Loaded<(CUfunction, usize)>,
    borrowed_faults: OnceLock<Result<Arc<Faults>>>,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// Keeps a device's context current on this thread, and puts back the one that was.
pub(crate) struct Current {
    pushed: bool,
}

impl Drop for Current {
    fn drop(&mut self) {
        if self.pushed {
            // SAFETY: undoes `Device::enter`.
            unsafe { sys::cuCtxPopCurrent_v2(&mut ptr::null_mut()) };
        }
    }
}

impl Device {
    pub fn get(index: usize) -> Result<&'static Self> {
        static DEVICES: Mutex<BTreeMap<usize, &'static Device>> = Mutex::new(BTreeMap::new());
        let mut devices = DEVICES.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(device) = devices.get(&index) {
            return Ok(device);
        }
        let device = Box::leak(Box::new(Self::new(index)?));
        Ok(devices.entry(index).or_insert(device))
    }

    fn new(index: usize) -> Result<Self> {
        let (version, count) = (api::start()?, api::device_count()?);
        if index >= count {
            return Err(Error::unavailable(BACKEND, format!("there is no device {index}; the driver reports {count}")));
        }
        let (mut handle, mut name, mut memory) = (0, [0; 256], 0);
        // SAFETY: the driver has started, and the name's buffer has the length given and stays terminated.
        let name = unsafe {
            driver!(cuDeviceGet(&mut handle, index as i32))?;
            driver!(cuDeviceTotalMem_v2(&mut memory, handle))?;
            driver!(cuDeviceGetName(name.as_mut_ptr(), 255, handle))?;
            CStr::from_ptr(name.as_ptr()).to_string_lossy()
        };
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the handle is a device's.
            unsafe { driver!(cuDeviceGetAttribute(&mut value, which, handle)) }.map(|()| value as usize)
        };
        let architecture = match (
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
            attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
        ) {
            (9, 0) => "sm_90a".to_owned(),
            (major @ 8.., minor) => format!("sm_{major}{minor}"),
            (major, minor) => {
                return Err(Error::unavailable(
                    BACKEND,
                    format!("{name} has compute capability {major}.{minor}, and 8.0 is the oldest that will do"),
                ));
            }
        };
        let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty() && value != "0");
        let shared_only = is_set("XMA_CUDA_SHARED_KERNELS");
        let is_hopper = architecture == "sm_90a" && !shared_only;
        let limits = Limits {
            platform: Platform::Nvidia,
            processors: attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            cluster_blocks: if is_hopper { 8 } else { 1 },
            blocks: Limits::MOST_BLOCKS,
        };

        let compiler = Compiler::new(&architecture, Some(version))?;
        let (blas, products) = match (!shared_only && !is_set("XMA_CUDA_OWN_GEMM")).then(|| Blas::find(version)) {
            None if shared_only => (None, "shared kernels only".to_owned()),
            None => (None, "our own GEMM".to_owned()),
            Some(Err(tried)) => (None, format!("our own GEMM, for want of cuBLASLt ({tried})")),
            Some(Ok((blas, version))) => (Some(blas), format!("cuBLASLt {version}")),
        };
        let nvrtc = compiler.version();
        let mut nvrtc = format!("NVRTC {}.{}", nvrtc.0, nvrtc.1);
        if compiler.target() != architecture {
            nvrtc += &format!(" for {}", compiler.target());
        }
        let software = format!("CUDA driver {}.{}, {nvrtc}, {products}", version.0, version.1);
        let info = DeviceInfo::new(BACKEND, index, name, software).memory(memory as u64);
        Ok(Self {
            info,
            limits,
            blas,
            overlaps_kernels: is_hopper && version >= (12, 3),
            is_hopper,
            handle,
            context: OnceLock::new(),
            compiler,
            kernels: Loaded::default(),
            borrowed_faults: OnceLock::new(),
        })
    }

    /// Every driver call on the device's memory or streams is made while the result lives.
    pub fn enter(&self) -> Result<Current> {
        let mut current = ptr::null_mut();
        // SAFETY: the handle is a device's, and its primary context is never released.
        unsafe {
            let context = self
                .context
                .get_or_init(|| driver!(cuDevicePrimaryCtxRetain(&mut current, self.handle)).map(|()| current))
                .clone()?;
            driver!(cuCtxGetCurrent(&mut current))?;
            if current != context {
                driver!(cuCtxPushCurrent_v2(context))?;
            }
            Ok(Current { pushed: current != context })
        }
    }

    pub fn compile(&self, kernels: &[Kernel]) {
        self.kernels.each_new(kernels, |kernel| drop(self.enter().and_then(|current| self.function(&current, kernel))));
    }

    /// The kernel's function, and the bytes of shared memory that a block needs.
    pub fn function(&self, _: &Current, kernel: &Kernel) -> Result<(CUfunction, usize)> {
        self.kernels.get_or_load(kernel, || {
            let (cubin, _relaxed) = (self.compiler.cubin(kernel)?, RelaxedCapture::new());
            let shared_bytes = shared_bytes_of(&cubin).map_err(|message| Error::device(BACKEND, message))?;
            let name = CString::new(kernel.name()).map_err(|error| Error::device(BACKEND, error))?;
            let (mut module, mut function) = (ptr::null_mut(), ptr::null_mut());
            let most_shared = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the context is current, the cubin is whole, and the module is never unloaded.
            unsafe {
                driver!(cuModuleLoadData(&mut module, cubin.as_ptr().cast()))?;
                driver!(cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
                driver!(cuFuncSetAttribute(function, most_shared, shared_bytes as i32))?;
                if self.is_hopper {
                    let past_eight = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED;
                    driver!(cuFuncSetAttribute(function, past_eight, 1))?;
                }
                if let Some(percent) = kernel.carveout().filter(|_| self.overlaps_kernels) {
                    let carveout = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT;
                    driver!(cuFuncSetAttribute(function, carveout, percent))?;
                }
            }
            Ok((function, shared_bytes))
        })
    }

    /// A new flag in mapped host memory, to be freed with `cuMemFreeHost`.
    pub fn new_faults(&self) -> Result<Arc<Faults>> {
        let (_current, _relaxed) = (self.enter()?, RelaxedCapture::new());
        let (mut host, mut address) = (ptr::null_mut(), 0);
        // SAFETY: the context is current, and the memory outlives every stream that shares the flag.
        unsafe {
            driver!(cuMemHostAlloc(&mut host, size_of::<u32>(), sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            driver!(cuMemHostGetDevicePointer_v2(&mut address, host, 0))?;
            let host = NonNull::new(host.cast()).ok_or_else(|| Error::out_of_memory(BACKEND, size_of::<u32>()))?;
            Ok(Arc::new(Faults::new(host, address)))
        }
    }

    /// The flag of all borrowed streams, which is never freed.
    pub fn borrowed_faults(&self) -> Result<Arc<Faults>> {
        self.borrowed_faults.get_or_init(|| self.new_faults()).clone()
    }
}
