//! A stream's memory. Work on a stream runs in order, so a block can be reused as soon as it is dropped, unless a
//! graph may run on it again.

use std::collections::{HashMap, HashSet};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use xma_core::backend::Storage;
use xma_core::{Error, Result};

use crate::Driver;

pub(crate) struct Pool {
    driver: Arc<dyn Driver>,
    keeps_blocks: bool,
    state: Mutex<State>,
    held_bytes: AtomicUsize,
    peak_bytes: AtomicUsize,
}

#[derive(Default)]
struct State {
    /// Addresses by size.
    idle: HashMap<usize, Vec<u64>>,
    /// Blocks handed out so far.
    serial: u64,
    /// While a graph is being recorded, the serial number that names it. Its own blocks have later ones.
    recording: Option<u64>,
    /// The addresses that each live graph uses.
    graphs: HashMap<u64, HashSet<u64>>,
    /// Dropped, but used by a graph, or dropped during a recording, when nothing can be freed.
    reserved: Vec<Memory>,
}

#[derive(Clone, Copy)]
struct Memory {
    address: u64,
    bytes: usize,
    serial: u64,
}

struct Block {
    pool: Arc<Pool>,
    memory: Memory,
}

/// Keeps the memory that a graph uses from being given to anything else.
pub(crate) struct Reservation {
    pool: Arc<Pool>,
    graph: u64,
}

/// Sizes are rounded up by at most an eighth, so that similar requests share blocks.
fn size_class(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 16).max(512))
}

impl State {
    /// A graph that is being recorded reuses its own dropped blocks, since its launches keep their order.
    fn take(&mut self, bytes: usize) -> Option<u64> {
        let is_spare =
            |memory: &Memory| memory.bytes == bytes && self.recording.is_some_and(|first| memory.serial >= first);
        match self.recording.and_then(|_| self.reserved.iter().rposition(is_spare)) {
            Some(spare) => Some(self.reserved.remove(spare).address),
            None => self.idle.get_mut(&bytes)?.pop(),
        }
    }
}

impl Pool {
    pub fn new(driver: Arc<dyn Driver>) -> Arc<Self> {
        let (state, held_bytes, peak_bytes) = Default::default();
        Arc::new(Self { keeps_blocks: driver.pools_memory(), driver, state, held_bytes, peak_bytes })
    }

    pub fn allocate(self: &Arc<Self>, wanted: usize) -> Result<Arc<dyn Storage>> {
        let class = if self.keeps_blocks { size_class(wanted) } else { wanted };
        let (reused, serial, is_recording) = {
            let mut state = self.state();
            state.serial += 1;
            (state.take(class), state.serial - 1, state.recording.is_some())
        };
        let (address, bytes) = match reused.map_or_else(|| self.fresh(class), Ok) {
            // Freeing waits for the stream, which would end a recording.
            Err(Error::OutOfMemory { .. }) if !is_recording => {
                self.release_idle();
                (self.fresh(wanted)?, wanted)
            }
            address => (address?, class),
        };
        Ok(Arc::new(Block { pool: Arc::clone(self), memory: Memory { address, bytes, serial } }))
    }

    pub fn peak_bytes(&self) -> usize {
        self.peak_bytes.load(Relaxed)
    }

    /// Runs `record`, and reserves every block whose address it took.
    pub fn reserving<T>(self: &Arc<Self>, record: impl FnOnce() -> Result<T>) -> Result<(T, Reservation)> {
        let mut state = self.state();
        if state.recording.is_some() {
            return Err(Error::unsupported("capture", self.driver.device().backend, "a graph within a graph"));
        }
        let graph = state.serial;
        (state.recording, state.serial) = (Some(graph), graph + 1);
        drop(state);
        let reservation = Reservation { pool: Arc::clone(self), graph };
        let recorded = record()?;
        self.state().recording = None;
        self.release_reserved();
        Ok((recorded, reservation))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fresh(&self, bytes: usize) -> Result<u64> {
        let address = self.driver.allocate(bytes)?;
        self.peak_bytes.fetch_max(self.held_bytes.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        Ok(address)
    }

    /// The memory must have no owner, and no graph that uses it.
    fn free(&self, address: u64, bytes: usize) {
        self.held_bytes.fetch_sub(bytes, Relaxed);
        // SAFETY: see above.
        unsafe { self.driver.free(address) };
    }

    fn give_back(&self, memory: Memory) {
        let mut state = self.state();
        if state.recording.is_some() || state.graphs.values().any(|used| used.contains(&memory.address)) {
            state.reserved.push(memory);
        } else if self.keeps_blocks && memory.bytes == size_class(memory.bytes) {
            state.idle.entry(memory.bytes).or_default().push(memory.address);
        } else {
            drop(state);
            self.free(memory.address, memory.bytes);
        }
    }

    fn release_reserved(&self) {
        let reserved = std::mem::take(&mut self.state().reserved);
        reserved.into_iter().for_each(|memory| self.give_back(memory));
    }

    fn release_idle(&self) {
        let idle = std::mem::take(&mut self.state().idle);
        for (bytes, addresses) in idle {
            addresses.into_iter().for_each(|address| self.free(address, bytes));
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.release_idle();
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut state = self.pool.state();
        state.graphs.remove(&self.graph);
        state.recording.take_if(|graph| *graph == self.graph);
        drop(state);
        self.pool.release_reserved();
    }
}

impl Storage for Block {
    fn address(&self) -> u64 {
        self.memory.address
    }

    fn note_use_in_graph(&self) {
        let mut state = self.pool.state();
        if let Some(graph) = state.recording {
            state.graphs.entry(graph).or_default().insert(self.memory.address);
        }
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        self.pool.give_back(self.memory);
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
