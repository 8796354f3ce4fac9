use std::ptr::NonNull;
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Mutex, PoisonError};

use xma_core::backend::Fault;
use xma_core::{Error, Result};

use crate::use_kernel;

use_kernel!("tile/memory.cuh": FaultFlag);

/// A word of host memory that kernels set when they meet a bad value, and what each of its codes means.
pub struct Faults {
    flag: NonNull<AtomicU32>,
    device_address: u64,
    /// Code `n` is entry `n - 1`.
    meanings: Mutex<Vec<Fault>>,
    /// What the host knows to have spoilt the queued work.
    failure: Mutex<Option<Error>>,
}

// SAFETY: the pointer is only used as a shared atomic.
unsafe impl Send for Faults {}
// SAFETY: as above.
unsafe impl Sync for Faults {}

impl Faults {
    /// Clears the word and starts to watch it.
    ///
    /// # Safety
    /// `flag` is aligned host memory that kernels reach at `device_address`, and it outlives the result.
    pub unsafe fn new(flag: NonNull<u32>, device_address: u64) -> Self {
        // SAFETY: promised by the caller.
        unsafe { flag.write(0) };
        Self { flag: flag.cast(), device_address, meanings: Mutex::default(), failure: Mutex::default() }
    }

    /// The word's place on the host, for freeing it.
    pub fn host_address(&self) -> *mut u32 {
        self.flag.as_ptr().cast()
    }

    pub(crate) fn argument(&self, fault: Fault) -> FaultFlag {
        let mut meanings = self.meanings.lock().unwrap_or_else(PoisonError::into_inner);
        let place = meanings.iter().position(|&known| known == fault).unwrap_or_else(|| {
            meanings.push(fault);
            meanings.len() - 1
        });
        FaultFlag { flag: self.device_address, code: place + 1 }
    }

    /// Makes the stream's next synchronisation fail.
    pub(crate) fn fail(&self, error: Error) {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
    }

    pub(crate) fn take_failure(&self) -> Result<()> {
        self.failure.lock().unwrap_or_else(PoisonError::into_inner).take().map_or(Ok(()), Err)
    }

    pub(crate) fn take(&self) -> Option<Fault> {
        // SAFETY: promised to `new`.
        let flag = unsafe { self.flag.as_ref() };
        if flag.load(Ordering::Relaxed) == 0 {
            return None;
        }
        let place = (flag.swap(0, Ordering::Relaxed) as usize).checked_sub(1)?;
        self.meanings.lock().unwrap_or_else(PoisonError::into_inner).get(place).copied()
    }
}
