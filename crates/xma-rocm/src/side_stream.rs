//! The stream on which RCCL's transfers run beside the kernels.

use std::ffi::{c_int, c_void};
use std::ptr;

use xma_core::Result;
use xma_gpu::{AcceptLibrary, Mark, SideStream, find_library};

use crate::api::{check, hip, status, sys};
use crate::compiler::library_folders;
use crate::device::Device;

const NOT_READY: c_int = sys::hipError_t::hipErrorNotReady as c_int;

pub(crate) struct HipSideStream {
    device: &'static Device,
    main: sys::hipStream_t,
    raw: sys::hipStream_t,
}

// SAFETY: HIP's handles may be used from any thread.
unsafe impl Send for HipSideStream {}
// SAFETY: as above.
unsafe impl Sync for HipSideStream {}

struct Event(&'static Device, sys::hipEvent_t);

// SAFETY: as above.
unsafe impl Send for Event {}

impl HipSideStream {
    pub fn beside(device: &'static Device, main: sys::hipStream_t) -> Result<Self> {
        let (_current, mut raw) = (device.enter()?, ptr::null_mut());
        // SAFETY: the device is current.
        unsafe { hip!(hipStreamCreateWithFlags(&mut raw, sys::hipStreamNonBlocking))? };
        Ok(Self { device, main, raw })
    }

    fn record(&self, stream: sys::hipStream_t) -> Result<Event> {
        let (_current, mut raw) = (self.device.enter()?, ptr::null_mut());
        // SAFETY: the device is current.
        unsafe {
            let event = hip!(hipEventCreate(&mut raw)).map(|()| Event(self.device, raw))?;
            hip!(hipEventRecord(raw, stream)).map(|()| event)
        }
    }

    fn order(&self, first: sys::hipStream_t, then: sys::hipStream_t) -> Result<()> {
        let (_current, event) = (self.device.enter()?, self.record(first)?);
        // SAFETY: the device is current, and HIP keeps an event for as long as a stream waits for it.
        unsafe { hip!(hipStreamWaitEvent(then, event.1, 0)) }
    }
}

impl Event {
    fn is_passed(&self) -> Result<bool> {
        let _current = self.0.enter()?;
        // SAFETY: the device is current.
        match unsafe { status!(hipEventQuery(self.1)) } {
            NOT_READY => Ok(false),
            other => check("hipEventQuery", other).map(|()| true),
        }
    }
}

impl SideStream for HipSideStream {
    fn find_library(&self, accept: AcceptLibrary<'_>) -> Result<(), String> {
        let [preferred, usual] = library_folders();
        find_library(&["librccl.so.1"], &preferred, &usual, accept)
            .map_err(|tried| format!("{tried}. Add its folder to XMA_ROCM_LIBRARY_PATH"))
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
        unsafe { status!(hipEventDestroy(self.1)) };
    }
}

impl Drop for HipSideStream {
    fn drop(&mut self) {
        let _current = self.device.enter();
        // SAFETY: the stream is this one's, and HIP lets its work finish.
        unsafe { status!(hipStreamDestroy(self.raw)) };
    }
}
