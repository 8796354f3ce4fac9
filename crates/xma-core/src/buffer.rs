use std::sync::Arc;

use crate::backend::Storage;
use crate::{Result, Stream};

/// Device memory that belongs to one stream and is freed in that stream's order.
///
/// Most programs use [`Tensor`](crate::Tensor). A `Buffer` is for memory that another library owns.
#[derive(Debug)]
pub struct Buffer(Allocation);

/// The memory under a view. Only its owner, a [`Buffer`], can make new views of it: other parts may be being written.
///
/// ```compile_fail
/// # use xma::{DType, Tensor, View};
/// # let mut x = Tensor::zeros(&xma::open("cpu").unwrap(), DType::F32, &[2]).unwrap();
/// let (head, tail) = x.view_mut().split(0, 1).unwrap();
/// let also_tail = View::new(head.view().buffer(), DType::F32, 1, &[1], &[1]);
/// ```
pub struct Allocation {
    // Dropped before the stream that it is freed on.
    storage: Arc<dyn Storage>,
    stream: Stream,
    address: u64,
    bytes: usize,
    is_borrowed: bool,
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
        Ok(Self(Allocation {
            address: storage.address(),
            storage,
            stream: stream.outside_ops(),
            bytes,
            is_borrowed: false,
        }))
    }

    /// Borrows memory that someone else owns. It is never freed here.
    ///
    /// # Safety
    /// `bytes` bytes at `address` must be memory of the stream's device, and stay so until the buffer is dropped and
    /// the work queued on it has finished, a graph's replays included. While an op writes an element, nothing outside
    /// that op may read or write it; while an op reads one, nothing may write it. An op itself refuses an output that
    /// overlaps another of its operands.
    pub unsafe fn from_raw(stream: &Stream, address: u64, bytes: usize) -> Self {
        let (storage, stream) = (Arc::new(Foreign(address)), stream.outside_ops());
        Self(Allocation { storage, stream, address, bytes, is_borrowed: true })
    }
}

impl std::ops::Deref for Buffer {
    type Target = Allocation;

    fn deref(&self) -> &Allocation {
        &self.0
    }
}

impl Allocation {
    /// Whether it came from [`Buffer::from_raw`], so that another buffer may have the same memory.
    pub(crate) fn is_borrowed(&self) -> bool {
        self.is_borrowed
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
    #[inline]
    pub(crate) fn address(&self) -> u64 {
        if crate::recording::is_in_graph() {
            self.stream.note_use_in_graph(&self.storage);
        }
        self.address
    }
}

impl std::fmt::Debug for Allocation {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} bytes on {}", self.bytes, self.stream.device())
    }
}
