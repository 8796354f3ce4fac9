//! A pool of aligned blocks, so that a repeated step meets no page faults.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

use xma_core::backend::Storage;
use xma_core::{Error, Result};

use crate::pages::{HUGE_PAGE, Region};

const ALIGNMENT: usize = 64;
/// A larger block goes straight back to the system.
const LARGEST_POOLED: usize = 1 << 30;
/// Idle memory is kept up to this much, or up to the most that was ever in use if that is more.
const IDLE_ALLOWANCE: usize = 256 << 20;
/// Blocks of these sizes are cut from shared regions, since they would fill no huge page alone.
const SHARING: Range<usize> = 128 << 10..2 * HUGE_PAGE;
const SHARED_REGION: usize = 16 * HUGE_PAGE;

struct Block {
    address: usize,
    bytes: usize,
    _region: Arc<Region>,
}

#[derive(Default)]
pub struct Pool(Mutex<Blocks>);

#[derive(Default)]
struct Blocks {
    idle: HashMap<usize, Vec<Block>>,
    idle_bytes: usize,
    used_bytes: usize,
    peak_bytes: usize,
    /// The latest shared region, and how much of it has been handed out.
    shared: (Weak<Region>, usize),
}

impl Blocks {
    fn new_block(&mut self, bytes: usize, used: usize) -> Option<Block> {
        let (region, offset) = match self.shared.0.upgrade() {
            _ if bytes < SHARING.start => (Arc::new(Region::new(bytes, used, ALIGNMENT)?), 0),
            _ if bytes >= SHARING.end => (Arc::new(Region::new(bytes, used, HUGE_PAGE)?), 0),
            Some(region) if self.shared.1 + bytes <= SHARED_REGION => (region, self.shared.1),
            _ => (Arc::new(Region::new(SHARED_REGION, SHARED_REGION, HUGE_PAGE)?), 0),
        };
        if SHARING.contains(&bytes) {
            self.shared = (Arc::downgrade(&region), offset + bytes);
        }
        Some(Block { address: region.start + offset, bytes, _region: region })
    }

    /// A block of a size class, for a request of `used` bytes.
    fn take(&mut self, bytes: usize, used: usize) -> Option<Block> {
        if let Some(block) = self.idle.get_mut(&bytes).and_then(Vec::pop) {
            self.idle_bytes -= bytes;
            return Some(block);
        }
        if self.idle_bytes > self.peak_bytes.max(IDLE_ALLOWANCE) {
            self.release_idle();
        }
        self.new_block(bytes, used).or_else(|| {
            self.release_idle();
            self.new_block(bytes, used)
        })
    }

    fn release_idle(&mut self) {
        self.idle.clear();
        self.idle_bytes = 0;
    }
}

impl Pool {
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        let mut blocks = self.lock();
        let block = size_class(bytes).and_then(|class| blocks.take(class, bytes));
        let block = block.ok_or_else(|| Error::out_of_memory(crate::NAME, bytes))?;
        blocks.used_bytes += block.bytes;
        blocks.peak_bytes = blocks.peak_bytes.max(blocks.used_bytes);
        let address = block.address as u64;
        Ok(Allocation { address, block: Some(block), pool: Arc::clone(self) })
    }

    fn lock(&self) -> MutexGuard<'_, Blocks> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Rounds up so that similar sizes share blocks: by at most an eighth, or a 64th in a shared region, where the rest of a
/// block takes memory too.
fn size_class(bytes: usize) -> Option<usize> {
    if bytes > LARGEST_POOLED {
        return Some(bytes);
    }
    let steps = if SHARING.contains(&bytes) { 128 } else { 16 };
    bytes.checked_next_multiple_of((bytes.next_power_of_two() / steps).max(ALIGNMENT))
}

/// A block on loan from a pool.
pub struct Allocation {
    address: u64,
    block: Option<Block>,
    pool: Arc<Pool>,
}

impl Storage for Allocation {
    fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        let Some(block) = self.block.take() else { return };
        let mut blocks = self.pool.lock();
        blocks.used_bytes -= block.bytes;
        if block.bytes <= LARGEST_POOLED {
            blocks.idle_bytes += block.bytes;
            blocks.idle.entry(block.bytes).or_default().push(block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_are_aligned_and_reused() {
        let pool = Arc::<Pool>::default();
        let address = pool.allocate(100_000).unwrap().address();
        assert_eq!(address % 64, 0);
        let again = pool.allocate(100_001).unwrap();
        assert_eq!(again.address(), address);
        assert_ne!(pool.allocate(100_000).unwrap().address(), address);
    }

    #[test]
    fn blocks_of_a_shared_region_do_not_overlap() {
        let (pool, bytes) = (Arc::<Pool>::default(), 3 << 20);
        let blocks = Vec::from_iter((0..12).map(|_| pool.allocate(bytes).unwrap()));
        let mut starts = Vec::from_iter(blocks.iter().map(Allocation::address));
        assert_eq!(starts[1], starts[0] + bytes as u64);
        starts.sort_unstable();
        assert!(starts.windows(2).all(|pair| pair[1] >= pair[0] + bytes as u64));
    }

    #[test]
    fn absurd_sizes_are_errors() {
        let pool = Arc::<Pool>::default();
        for bytes in [1 << (usize::BITS - 2), isize::MAX as usize, usize::MAX] {
            assert!(matches!(pool.allocate(bytes), Err(Error::OutOfMemory { .. })));
        }
        assert!(pool.allocate(1).is_ok());
    }
}
