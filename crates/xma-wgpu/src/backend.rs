use std::sync::{Arc, Mutex};

use xma_core::backend::*;
use xma_core::internal::Graphs;
use xma_core::{Error, Result};

use crate::device::Device;
use crate::graph::Capture;
use crate::lock;
use crate::memory::{Memory, Part, Pool};
use crate::operand::Operand;
use crate::queue::{Dispatch, Queue};

pub(crate) struct Wgpu {
    pub device: Arc<Device>,
    pub queue: Arc<Mutex<Queue>>,
    pool: Arc<Pool>,
    pub capture: Mutex<Option<Capture>>,
}

impl Wgpu {
    pub fn new(device: Arc<Device>) -> Result<Self> {
        let queue = Arc::new(Mutex::new(Queue::new(Arc::clone(&device))?));
        Ok(Self { queue, device, pool: Arc::default(), capture: Mutex::default() })
    }

    /// Queues a dispatch that binds `memory`, or records it if this thread is capturing a graph.
    pub fn dispatch<'a>(&self, dispatch: Dispatch<'_>, memory: impl Iterator<Item = &'a Memory>) -> Result<()> {
        if let Some(capture) = lock(&self.capture).as_mut().filter(|capture| capture.is_on_this_thread()) {
            capture.record(dispatch, memory);
            return Ok(());
        }
        lock(&self.queue).dispatch(dispatch)
    }

    fn allocate_from_pool(&self, bytes: usize) -> Result<Memory> {
        match self.pool.allocate(&self.device, bytes) {
            Err(Error::OutOfMemory { .. }) => {
                self.pool.release();
                self.synchronize().and_then(|()| self.pool.allocate(&self.device, bytes))
            }
            other => other,
        }
    }
}

// SAFETY: the kernels bounds-check every index that they read from a tensor, and wgpu keeps a buffer alive for the work
// that uses it.
unsafe impl Backend for Wgpu {
    fn device(&self) -> &DeviceInfo {
        &self.device.info
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Storage>> {
        let mut capture = lock(&self.capture);
        let Some(capture) = capture.as_mut().filter(|capture| capture.is_on_this_thread()) else {
            return Ok(Arc::new(self.allocate_from_pool(bytes)?));
        };
        let memory = match capture.reuse(bytes) {
            Some(memory) => memory,
            None => self.allocate_from_pool(bytes).inspect(|memory| capture.adopt(memory))?,
        };
        Ok(Arc::new(memory))
    }

    unsafe fn write(&self, storage: &dyn Storage, offset: usize, bytes: &[u8]) -> Result<()> {
        // wgpu writes whole words, so a kernel merges the ragged ends with their neighbours.
        let (head, rest) = bytes.split_at((offset.next_multiple_of(4) - offset).min(bytes.len()));
        let (words, tail) = rest.split_at(rest.len() / 4 * 4);
        let first = offset + head.len();
        for Part { buffer, offset, within } in Memory::of(storage)?.parts(first..first + words.len()) {
            lock(&self.queue).write(buffer, offset, &words[within])?;
        }
        for (start, ragged) in [(offset, head), (offset + bytes.len() - tail.len(), tail)] {
            let bits = ragged.iter().rev().fold(0, |bits, &byte| bits << 8 | usize::from(byte));
            let launch =
                self.kernel("basic/copy", "set_bytes").writes("y", Operand::bytes(storage, start, ragged.len()));
            launch.count("bytes", bits).run_items(ragged.len())?;
        }
        Ok(())
    }

    unsafe fn read(&self, storage: &dyn Storage, offset: usize, bytes: &mut [u8]) -> Result<()> {
        let mut parts = Memory::of(storage)?.parts(offset..offset + bytes.len());
        parts.try_for_each(|Part { buffer, offset, within }| lock(&self.queue).read(buffer, offset, &mut bytes[within]))
    }

    fn synchronize(&self) -> Result<()> {
        lock(&self.queue).synchronize()
    }

    fn take_fault(&self) -> Option<Fault> {
        lock(&self.queue).take_fault()
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        Some(self)
    }

    xma_core::with_kernel_traits!(xma_core::accessors_to_self);
}
