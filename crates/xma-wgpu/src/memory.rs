//! A stream's buffers, pooled in size classes. The stream's work is ordered, so a freed buffer can be used again at once.

use std::any::Any;
use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use wgpu::BufferUsages;
use xma_core::backend::Storage;
use xma_core::{Error, Result, View};

use crate::device::Device;
use crate::{NAME, lock};

pub(crate) const USAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

/// A request past this is for more than any device has, whatever its limit for one buffer.
const ANY_DEVICE_BYTES: u64 = 1 << 42;

/// The buffers of one allocation: 64 GiB at WebGPU's default limits. A driver may grant memory that it does not have.
const MOST_BUFFERS: usize = 256;

/// One allocation. Past the device's `max_buffer_size` it goes on in further buffers.
/// A graph keeps a clone.
#[derive(Clone)]
pub(crate) struct Memory(Arc<Buffers>);

struct Buffers {
    /// At least one. All but the last have the same size.
    buffers: Vec<wgpu::Buffer>,
    /// Dangling for an application's own buffer.
    pool: Weak<Pool>,
}

/// One buffer's share of a range of bytes.
pub(crate) struct Part<'a> {
    pub buffer: &'a wgpu::Buffer,
    pub offset: usize,
    /// Counted from the start of the range.
    pub within: Range<usize>,
}

impl Memory {
    pub fn borrowed(buffer: wgpu::Buffer) -> Self {
        Self(Arc::new(Buffers { buffers: vec![buffer], pool: Weak::new() }))
    }

    pub fn is_sole_handle(&self) -> bool {
        Arc::strong_count(&self.0) == 1
    }

    pub fn of(storage: &dyn Storage) -> Result<&Self> {
        let foreign = || Error::device(NAME, "memory cannot be given by its address; use `Shared::borrow`");
        (storage as &dyn Any).downcast_ref().ok_or_else(foreign)
    }

    /// Those in whole words.
    pub fn bytes(&self) -> usize {
        self.0.buffers.iter().map(|buffer| buffer.size() as usize / 4 * 4).sum()
    }

    /// The buffer that holds a byte, and its offset there.
    pub fn locate(&self, byte: usize) -> (&wgpu::Buffer, usize) {
        let each = self.0.buffers[0].size() as usize;
        (&self.0.buffers[byte / each], byte % each)
    }

    /// From a byte to the end of its buffer.
    pub fn bytes_to_seam(&self, byte: usize) -> usize {
        let (buffer, offset) = self.locate(byte);
        buffer.size() as usize - offset
    }

    pub fn parts(&self, bytes: Range<usize>) -> impl Iterator<Item = Part<'_>> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let (buffer, offset) = (done < bytes.len()).then(|| self.locate(bytes.start + done))?;
            let within = done..bytes.len().min(done + buffer.size() as usize - offset);
            done = within.end;
            Some(Part { buffer, offset, within })
        })
    }
}

/// An application may lend one buffer twice.
impl PartialEq for Memory {
    fn eq(&self, other: &Self) -> bool {
        self.0.buffers[0] == other.0.buffers[0]
    }
}

impl Storage for Memory {
    fn address(&self) -> u64 {
        0
    }
}

impl Drop for Buffers {
    fn drop(&mut self) {
        let Some(pool) = self.pool.upgrade() else { return };
        for buffer in self.buffers.drain(..) {
            lock(&pool.free).entry(buffer.size()).or_default().push(buffer);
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
        // A binding must be able to start where a further buffer does.
        let alignment = device.binding_alignment() as u64;
        let each = if wanted <= limit { limit } else { limit / alignment * alignment }.max(1);
        if wanted > ANY_DEVICE_BYTES {
            return Err(Error::out_of_memory(NAME, bytes));
        } else if wanted.div_ceil(each) > MOST_BUFFERS as u64 {
            let what = format!("{bytes} bytes in {MOST_BUFFERS} buffers: the device's max_buffer_size is {limit}");
            return Err(Error::unsupported("allocate", NAME, what));
        }
        let buffer = |index: u64| {
            let needed = (wanted - index * each).min(each);
            let size = needed.next_multiple_of((needed.next_power_of_two() / 8).max(256)).min(each);
            let reused = lock(&self.free).get_mut(&size).and_then(Vec::pop);
            reused.map_or_else(|| device.buffer(size, USAGE), Ok)
        };
        let buffers = (0..wanted.div_ceil(each).max(1)).map(buffer).collect::<Result<_>>()?;
        Ok(Memory(Arc::new(Buffers { buffers, pool: Arc::downgrade(self) })))
    }

    /// Gives the unused buffers back to the device.
    pub fn release(&self) {
        lock(&self.free).clear();
    }
}

pub(crate) fn shares_memory(first: View<'_>, second: View<'_>) -> bool {
    let [first, second] = [first, second].map(|view| Memory::of(&**view.buffer().storage()).ok());
    first == second
}
