//! A stream's memory. Work on a stream runs in order, so a block can be reused as soon as it is dropped.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use xma_core::backend::Storage;
use xma_core::{Error, Result};

use crate::Driver;

pub(crate) struct Pool {
    driver: Arc<dyn Driver>,
    keeps_blocks: bool,
    /// Addresses by size.
    idle: Mutex<HashMap<usize, Vec<u64>>>,
}

struct Block {
    pool: Arc<Pool>,
    address: u64,
    bytes: usize,
}

/// Sizes are rounded up by at most an eighth, so that similar requests share blocks.
fn size_class(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 16).max(512))
}

impl Pool {
    pub fn new(driver: Arc<dyn Driver>) -> Arc<Self> {
        Arc::new(Self { keeps_blocks: driver.pools_memory(), driver, idle: Mutex::default() })
    }

    pub fn allocate(self: &Arc<Self>, wanted: usize) -> Result<Arc<dyn Storage>> {
        let class = if self.keeps_blocks { size_class(wanted) } else { wanted };
        let reused = self.idle().get_mut(&class).and_then(Vec::pop);
        let (address, bytes) = match reused.map_or_else(|| self.driver.allocate(class), Ok) {
            Err(Error::OutOfMemory { .. }) => {
                self.release_idle();
                (self.driver.allocate(wanted)?, wanted)
            }
            address => (address?, class),
        };
        Ok(Arc::new(Block { pool: Arc::clone(self), address, bytes }))
    }

    fn idle(&self) -> MutexGuard<'_, HashMap<usize, Vec<u64>>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn release_idle(&self) {
        let idle = std::mem::take(&mut *self.idle());
        // SAFETY: idle blocks have no owner.
        idle.into_values().flatten().for_each(|address| unsafe { self.driver.free(address) });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.release_idle();
    }
}

impl Storage for Block {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        if self.pool.keeps_blocks && self.bytes == size_class(self.bytes) {
            self.pool.idle().entry(self.bytes).or_default().push(self.address);
        } else {
            // SAFETY: this was the block's only owner.
            unsafe { self.pool.driver.free(self.address) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::size_class;

    #[test]
    fn classes_waste_little_and_are_stable() {
        for bytes in [1, 511, 513, 100_000, (1 << 30) + 1, (3 << 32) - 7] {
            let class = size_class(bytes);
            assert!(class >= bytes && class <= (bytes + bytes / 8).max(bytes + 511), "{bytes} -> {class}");
            assert_eq!(size_class(class), class);
        }
    }
}
