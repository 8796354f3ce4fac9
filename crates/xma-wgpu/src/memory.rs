//! A stream's buffers, pooled in size classes. The stream's work is ordered, so a freed buffer can be used again at once.

use std::any::Any;
use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};

use wgpu::BufferUsages;
use xma_core::backend::Storage;
use xma_core::{Error, Result};

use crate::device::Device;
use crate::{NAME, lock};

pub(crate) const USAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

/// A request past this is for more than any device has, whatever its limit for one buffer.
const ANY_DEVICE_BYTES: u64 = 1 << 42;

pub(crate) struct Memory {
    pub buffer: wgpu::Buffer,
    /// Dangling for an application's own buffer.
    pub pool: Weak<Pool>,
}

impl Memory {
    pub fn buffer_of(storage: &dyn Storage) -> Result<&wgpu::Buffer> {
        let memory = (storage as &dyn Any).downcast_ref::<Self>();
        let foreign = || Error::device(NAME, "memory cannot be given by its address; use `Shared::borrow`");
        memory.map(|memory| &memory.buffer).ok_or_else(foreign)
    }
}

impl Storage for Memory {
    fn address(&self) -> u64 {
        0
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        if let Some(pool) = self.pool.upgrade() {
            lock(&pool.free).entry(self.buffer.size()).or_default().push(self.buffer.clone());
        }
    }
}

#[derive(Default)]
pub(crate) struct Pool {
    free: Mutex<HashMap<u64, Vec<wgpu::Buffer>>>,
}

impl Pool {
    pub fn allocate(self: &Arc<Self>, device: &Device, bytes: usize) -> Result<Memory> {
        let (wanted, limit) = (bytes as u64, device.limits.max_buffer_size / 4 * 4);
        if wanted > ANY_DEVICE_BYTES {
            return Err(Error::out_of_memory(NAME, bytes));
        } else if wanted > limit {
            let what = format!("a buffer of {bytes} bytes: the device's max_buffer_size is {limit}");
            return Err(Error::unsupported("allocate", NAME, what));
        }
        let size = wanted.next_multiple_of((wanted.next_power_of_two() / 8).max(256)).min(limit);
        let reused = lock(&self.free).get_mut(&size).and_then(Vec::pop);
        let buffer = reused.map_or_else(|| device.buffer(size, USAGE), Ok)?;
        Ok(Memory { buffer, pool: Arc::downgrade(self) })
    }

    /// Gives the unused buffers back to the device.
    pub fn release(&self) {
        lock(&self.free).clear();
    }
}
