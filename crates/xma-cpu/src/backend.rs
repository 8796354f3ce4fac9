use std::ptr;
use std::sync::{Arc, Mutex, PoisonError};

use xma_core::Result;
use xma_core::backend::*;

use crate::memory::Pool;

/// One stream. Work runs in the call that queues it, so there is nothing to wait for.
pub struct Cpu {
    device: DeviceInfo,
    pool: Arc<Pool>,
    fault: Mutex<Option<Fault>>,
}

impl Cpu {
    pub fn new(device: DeviceInfo) -> Self {
        Self { device, pool: Arc::default(), fault: Mutex::new(None) }
    }

    /// Keeps the first fault until it is taken.
    pub fn raise(&self, fault: Fault) {
        self.fault.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(fault);
    }
}

// SAFETY: memory is the host's, kernels write only through their `ViewMut`s, and no work outlives its call.
unsafe impl Backend for Cpu {
    fn device(&self) -> &DeviceInfo {
        &self.device
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Storage>> {
        Ok(Arc::new(self.pool.allocate(bytes)?))
    }

    unsafe fn write(&self, storage: &dyn Storage, offset: usize, bytes: &[u8]) -> Result<()> {
        // SAFETY: the caller keeps the range within the storage, and nothing else is using it.
        unsafe { ptr::copy(bytes.as_ptr(), (storage.address() as *mut u8).add(offset), bytes.len()) };
        Ok(())
    }

    unsafe fn read(&self, storage: &dyn Storage, offset: usize, bytes: &mut [u8]) -> Result<()> {
        // SAFETY: the caller keeps the range within the storage, and nothing is writing it.
        unsafe { ptr::copy((storage.address() as *const u8).add(offset), bytes.as_mut_ptr(), bytes.len()) };
        Ok(())
    }

    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    fn take_fault(&self) -> Option<Fault> {
        self.fault.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    xma_core::with_kernel_traits!(xma_core::accessors_to_self);
}
