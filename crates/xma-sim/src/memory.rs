//! Memory that starts as NaN and has a guard on each side.

use std::alloc::{Layout, alloc, dealloc};
use std::collections::BTreeMap;
use std::ptr::NonNull;

/// NaN in every float type, and -1 as an index.
pub(crate) const POISON: u8 = 0xff;
/// Also NaN throughout in bf16 and f32, but not the NaN that a kernel would copy from poison.
const GUARD: [u8; 2] = [0xa5, 0xff];
const GUARD_BYTES: usize = 512;

pub(crate) struct Guarded {
    base: NonNull<u8>,
    layout: Layout,
}

// SAFETY: it owns its memory.
unsafe impl Send for Guarded {}

impl Guarded {
    pub fn new(bytes: usize) -> Option<Self> {
        let layout = Layout::from_size_align(bytes.checked_add(2 * GUARD_BYTES)?, 256).ok()?;
        // SAFETY: the size is not zero.
        let memory = Self { base: NonNull::new(unsafe { alloc(layout) })?, layout };
        // SAFETY: the guards lie in the allocation.
        memory.guards().into_iter().for_each(|guard| unsafe { guard.write([GUARD; GUARD_BYTES / 2]) });
        memory.poison();
        Some(memory)
    }

    fn len(&self) -> usize {
        self.layout.size() - 2 * GUARD_BYTES
    }

    pub fn start(&self) -> *mut u8 {
        self.base.as_ptr().wrapping_add(GUARD_BYTES)
    }

    fn guards(&self) -> [*mut [[u8; 2]; GUARD_BYTES / 2]; 2] {
        [self.base.as_ptr().cast(), self.start().wrapping_add(self.len()).cast()]
    }

    pub fn poison(&self) {
        // SAFETY: the range lies in the allocation.
        unsafe { self.start().write_bytes(POISON, self.len()) };
    }

    pub fn check(&self) -> Result<(), String> {
        // SAFETY: the guards lie in the allocation.
        match self.guards().map(|guard| unsafe { *guard == [GUARD; GUARD_BYTES / 2] }) {
            [true, true] => Ok(()),
            [_, end_intact] => {
                Err(format!("a write went {} {} bytes", if end_intact { "before" } else { "past" }, self.len()))
            }
        }
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        // SAFETY: allocated in `new` with this layout.
        unsafe { dealloc(self.base.as_ptr(), self.layout) };
    }
}

/// A simulated device's memory.
#[derive(Default)]
pub struct Memory {
    blocks: BTreeMap<u64, Guarded>,
    used: usize,
}

impl Memory {
    /// The size of the device.
    pub const BYTES: usize = 4 << 30;

    /// An empty device.
    pub const fn new() -> Self {
        Self { blocks: BTreeMap::new(), used: 0 }
    }

    /// The address of a new block, or `None` if the device is full.
    pub fn allocate(&mut self, bytes: usize) -> Option<u64> {
        let block = (bytes <= Self::BYTES - self.used).then(|| Guarded::new(bytes))??;
        let address = block.start().expose_provenance() as u64;
        self.used += bytes;
        self.blocks.insert(address, block);
        Some(address)
    }

    /// Frees a block. `false` means that there was none at `address`.
    pub fn free(&mut self, address: u64) -> bool {
        self.blocks.remove(&address).map(|block| self.used -= block.len()).is_some()
    }

    /// Whether a range lies within one block.
    pub fn holds(&self, address: u64, bytes: usize) -> bool {
        self.blocks
            .range(..=address)
            .next_back()
            .is_some_and(|(start, block)| address + bytes as u64 <= start + block.len() as u64)
    }

    /// Fails if anything has written to a guard.
    pub fn check(&self) -> Result<(), String> {
        self.blocks.values().try_for_each(Guarded::check).map_err(|fault| format!("{fault} of device memory"))
    }
}
