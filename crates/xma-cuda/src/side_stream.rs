//! The stream on which NCCL's transfers run beside the kernels.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::{self, CUevent, CUresult, CUstream};
use xma_core::Result;
use xma_gpu::{AcceptLibrary, Mark, SideStream, find_library};

use crate::api::{check, driver};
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

struct Event(&'static Device, CUevent);

// SAFETY: as above.
unsafe impl Send for Event {}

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

    fn record(&self, stream: CUstream) -> Result<Event> {
        let (_current, mut raw) = (self.device.enter()?, ptr::null_mut());
        // SAFETY: the context is current.
        unsafe {
            driver!(cuEventCreate(&mut raw, sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32))?;
            let event = Event(self.device, raw);
            driver!(cuEventRecord(raw, stream)).map(|()| event)
        }
    }

    fn order(&self, first: CUstream, then: CUstream) -> Result<()> {
        let (_current, event) = (self.device.enter()?, self.record(first)?);
        // SAFETY: the context is current, and the driver keeps an event for as long as a stream waits for it.
        unsafe { driver!(cuStreamWaitEvent(then, event.1, 0)) }
    }
}

impl Event {
    fn is_passed(&self) -> Result<bool> {
        let _current = self.0.enter()?;
        // SAFETY: the context is current.
        match unsafe { sys::cuEventQuery(self.1) } {
            CUresult::CUDA_ERROR_NOT_READY => Ok(false),
            status => check("cuEventQuery", status).map(|()| true),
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

    fn mark(&self) -> Result<Mark> {
        self.record(self.raw).map(|event| Box::new(move || event.is_passed()) as _)
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        let _current = self.0.enter();
        // SAFETY: the event is this one's.
        unsafe { sys::cuEventDestroy_v2(self.1) };
    }
}

impl Drop for CudaSideStream {
    fn drop(&mut self) {
        let _current = self.device.enter();
        // SAFETY: the stream is this one's, and the driver lets its work finish.
        unsafe { sys::cuStreamDestroy_v2(self.raw) };
    }
}
