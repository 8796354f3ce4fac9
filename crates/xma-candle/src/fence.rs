//! Orders an op among the work of other threads, on a device from `Device::new_cuda`.
//!
//! That device queues on `CU_STREAM_PER_THREAD`, which is another stream on each thread. cudarc takes it for one
//! stream, so it records no events, and it frees a tensor on the stream of whichever thread drops it. Left at that, an op
//! could read an input before it is written, or after it is freed, and its results could be read too early.
//!
//! Work on the legacy default stream waits for every thread's stream, and each of those then waits for it. So an event
//! is recorded there before an op and after it. The host does not wait.

use std::sync::Arc;

use candle_core::Device;
use candle_core::cuda::cudarc::driver::sys::{CUresult, CUstreamCaptureStatus};
use candle_core::cuda::cudarc::driver::{CudaStream, DriverError};
use xma::{Error, Result};

/// `CU_STREAM_PER_THREAD` in cuda.h.
const PER_THREAD: usize = 2;

/// What this thread queues while it lives follows all earlier work of any thread, and precedes all later work.
pub struct Fence {
    legacy: Arc<CudaStream>,
}

impl Fence {
    /// `None` unless each thread has its own stream, and while this thread captures a graph, when nothing runs.
    pub fn new(device: &Device) -> Result<Option<Self>> {
        let Device::Cuda(device) = device else { return Ok(None) };
        let stream = device.cuda_stream();
        if stream.cu_stream() as usize != PER_THREAD
            || stream.capture_status().map_err(failed)? != CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE
        {
            return Ok(None);
        }
        let legacy = stream.context().default_stream();
        // Asking fails while another thread captures. So would the event, which would also spoil that capture.
        legacy.capture_status().map_err(failed)?;
        legacy.record_event(None).map_err(failed)?;
        Ok(Some(Self { legacy }))
    }
}

impl Drop for Fence {
    /// An op that fails may have queued work too. The device's next call returns an error that is met here.
    fn drop(&mut self) {
        self.legacy.context().record_err(self.legacy.record_event(None));
    }
}

fn failed(error: DriverError) -> Error {
    let why = match error.0 {
        CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT => {
            "one of them is capturing a graph; make that thread's device with `Device::new_cuda_with_stream`".into()
        }
        _ => error.to_string(),
    };
    Error::device("cuda", format!("an op cannot be ordered among other threads' work: {why}"))
}
