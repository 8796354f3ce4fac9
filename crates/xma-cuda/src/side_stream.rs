//! The stream on which NCCL's transfers run beside the kernels.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::{self, CUstream};
use xma_core::Result;
use xma_gpu::{AcceptLibrary, Callback, SideStream, find_library};

use crate::api::driver;
use crate::device::Device;
use crate::libraries::Folders;

pub(crate) struct CudaSideStream {
    device: &'static Device,
    main: CUstream,
    raw: CUstream,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for CudaSideStream {}
// SAFETY: as above.
unsafe impl Sync for CudaSideStream {}

impl CudaSideStream {
    /// It has the highest priority, so that a transfer does not wait for a long kernel's blocks to run out.
    pub fn beside(device: &'static Device, main: CUstream) -> Result<Self> {
        let (_current, mut raw, mut lowest, mut highest) = (device.enter()?, ptr::null_mut(), 0, 0);
        // SAFETY: the context is current.
        unsafe {
            driver!(cuCtxGetStreamPriorityRange(&mut lowest, &mut highest))?;
            driver!(cuStreamCreateWithPriority(&mut raw, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32, highest))?;
        }
        Ok(Self { device, main, raw })
    }

    fn order(&self, first: CUstream, then: CUstream) -> Result<()> {
        let (_current, mut event) = (self.device.enter()?, ptr::null_mut());
        // SAFETY: the context is current, and the driver keeps an event for as long as a stream waits for it.
        unsafe {
            driver!(cuEventCreate(&mut event, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            let ordered =
                driver!(cuEventRecord(event, first)).and_then(|()| driver!(cuStreamWaitEvent(then, event, 0)));
            sys::cuEventDestroy_v2(event);
            ordered
        }
    }
}

impl SideStream for CudaSideStream {
    fn find_library(&self, accept: AcceptLibrary<'_>) -> Result<(), String> {
        let Folders { preferred, usual } = Folders::current();
        find_library(&["libnccl.so.2"], &preferred, &usual, accept)
            .map_err(|tried| format!("{tried}. Add its folder to XMA_CUDA_LIBRARY_PATH"))
    }

    fn raw(&self) -> *mut c_void {
        self.raw.cast()
    }

    fn on_device(&self, work: &mut dyn FnMut()) -> Result<()> {
        self.device.enter().map(|_current| work())
    }

    fn follow(&self) -> Result<()> {
        self.order(self.main, self.raw)
    }

    fn rejoin(&self) -> Result<()> {
        self.order(self.raw, self.main)
    }

    fn then(&self, callback: Callback) -> Result<()> {
        unsafe extern "C" fn run(callback: *mut c_void) {
            // SAFETY: it is the box that is leaked below, and this is called once.
            unsafe { Box::from_raw(callback.cast::<Callback>())() }
        }
        let _current = self.device.enter()?;
        // SAFETY: the device is current, and `run` takes what it is given.
        unsafe { driver!(cuLaunchHostFunc(self.raw, Some(run), Box::into_raw(Box::new(callback)).cast())) }
    }
}

impl Drop for CudaSideStream {
    fn drop(&mut self) {
        let _current = self.device.enter();
        // SAFETY: the stream is this one's, and the driver lets its work finish.
        unsafe { sys::cuStreamDestroy_v2(self.raw) };
    }
}
