use std::sync::Arc;

use crate::backend::Storage;
use crate::{Result, Stream};

/// Device memory that belongs to one stream and is freed in that stream's order.
///
/// Most programs use [`Tensor`](crate::Tensor). A `Buffer` is for memory that another library owns.
pub struct Buffer {
    // Dropped before the stream that it is freed on.
    storage: Arc<dyn Storage>,
    stream: Stream,
    address: u64,
    bytes: usize,
}

struct Foreign(u64);

impl Storage for Foreign {
    fn address(&self) -> u64 {
        self.0
    }
}

impl Buffer {
    pub(crate) fn allocate(stream: &Stream, bytes: usize) -> Result<Self> {
        let storage = if bytes == 0 { Arc::new(Foreign(0)) } else { stream.allocate(bytes)? };
        Ok(Self { address: storage.address(), storage, stream: stream.outside_ops(), bytes })
    }

    /// Borrows memory that someone else owns. It is never freed here.
    ///
    /// # Safety
    /// `bytes` bytes at `address` must be memory of the stream's device, and stay so until the buffer is dropped and
    /// the work queued on it has finished, a graph's replays included. While an op writes an element, nothing else may read or write it, through
    /// this buffer, another buffer or another stream; while an op reads one, nothing may write it.
    pub unsafe fn from_raw(stream: &Stream, address: u64, bytes: usize) -> Self {
        Self { storage: Arc::new(Foreign(address)), stream: stream.outside_ops(), address, bytes }
    }

    /// The size in bytes.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// The stream that this buffer belongs to.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// The backend's own handle. A clone keeps the memory alive.
    pub fn storage(&self) -> &Arc<dyn Storage> {
        &self.storage
    }

    /// Every pointer that a kernel gets comes from here.
    pub(crate) fn address(&self) -> u64 {
        if crate::recording::is_in_graph() {
            self.storage.note_use_in_graph();
        }
        self.address
    }
}

impl std::fmt::Debug for Buffer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Buffer({} bytes on {})", self.bytes, self.stream.device())
    }
}
