//! An allocator that poisons what it hands out, guards its end, and can run out on request.

use std::sync::{Arc, Mutex, PoisonError};

use xma_core::backend::{Allocator, Backend, Storage};
use xma_core::{DType, Error, Result, Stream, Tensor};

use crate::Failure;
use crate::encoding::{GUARD, POISON};

const GUARD_BYTES: usize = 256;

pub(crate) struct Scratch {
    /// Kept alive, so that their guards can be read after the op.
    blocks: Mutex<Vec<(Arc<dyn Storage>, usize)>>,
    allocations_allowed: usize,
}

/// Hands out one existing block, which is how a tensor is put over a block whose guard is to be read.
struct Existing(Arc<dyn Storage>);

impl Scratch {
    pub fn new(allocations_allowed: usize) -> Arc<Self> {
        Arc::new(Self { blocks: Mutex::default(), allocations_allowed })
    }

    /// The bytes of the largest allocation.
    pub fn largest(&self) -> usize {
        self.blocks.lock().unwrap_or_else(PoisonError::into_inner).iter().map(|(_, bytes)| *bytes).max().unwrap_or(0)
    }

    pub fn check_guards(&self, stream: &Stream) -> Result<(), Failure> {
        let blocks = std::mem::take(&mut *self.blocks.lock().unwrap_or_else(PoisonError::into_inner));
        for (storage, bytes) in blocks {
            let stream = stream.with_allocator(Arc::new(Existing(storage)));
            let block = Tensor::empty(&stream, DType::U8, &[bytes + GUARD_BYTES])?;
            if block.view().narrow(0, bytes, GUARD_BYTES)?.to_vec::<u8>()? != [GUARD; GUARD_BYTES] {
                return Err(format!("memory past the end of {bytes} bytes of scratch was written").into());
            }
        }
        Ok(())
    }
}

// SAFETY: the memory is the backend's own, and nothing else uses it until the op has finished.
unsafe impl Allocator for Scratch {
    fn allocate(&self, backend: &dyn Backend, bytes: usize) -> Result<Arc<dyn Storage>> {
        let mut blocks = self.blocks.lock().unwrap_or_else(PoisonError::into_inner);
        if blocks.len() >= self.allocations_allowed {
            return Err(Error::out_of_memory(backend.device().backend, bytes));
        }
        let storage = backend.allocate(bytes + GUARD_BYTES)?;
        let mut contents = vec![POISON; bytes + GUARD_BYTES];
        contents[bytes..].fill(GUARD);
        // SAFETY: the range is the whole of a new allocation, of which there is no view yet.
        unsafe { backend.write(&*storage, 0, &contents)? };
        blocks.push((storage.clone(), bytes));
        Ok(storage)
    }
}

// SAFETY: `check_guards` asks once, for the block's own size, on the block's own stream, after its user has dropped it.
unsafe impl Allocator for Existing {
    fn allocate(&self, _: &dyn Backend, _: usize) -> Result<Arc<dyn Storage>> {
        Ok(self.0.clone())
    }
}
