//! candle's storage while a kernel fills it.

use candle_core::op::BackpropOp;
use candle_core::{DType, Device, Layout, Shape, Storage, Tensor};
use xma::{Buffer, Error, Result, Stream, ViewMut};

use crate::device;

pub struct Output {
    buffer: Buffer,
    storage: Storage,
    shape: Shape,
}

impl Output {
    pub fn new(stream: &Stream, device: &Device, dtype: DType, shape: &[usize]) -> Result<Self> {
        // Strides skip empty axes, so the others must not overflow either.
        let size = dtype.size_in_bytes();
        if shape.iter().try_fold(size, |bytes, &len| bytes.checked_mul(len.max(1))).is_none() {
            return Err(Error::out_of_memory(stream.device().backend, usize::MAX));
        }
        let shape = Shape::from_dims(shape);
        let (storage, address) = device::allocate(device, dtype, shape.elem_count())?;
        // SAFETY: the memory is new, is reached only through the buffer while that lives, and is freed in stream order.
        let buffer = unsafe { Buffer::from_raw(stream, address, shape.elem_count() * size) };
        Ok(Self { buffer, storage, shape })
    }

    pub fn dtype(&self) -> DType {
        self.storage.dtype()
    }

    pub fn view_mut(&mut self) -> Result<ViewMut<'_>> {
        let dtype = device::kernel_dtype(self.dtype())?;
        ViewMut::new(&mut self.buffer, dtype, 0, self.shape.dims(), Layout::contiguous(&self.shape).stride())
    }

    /// Call this once the work that writes it is queued.
    pub fn finish(self) -> (Storage, Shape) {
        match self.storage {
            #[cfg(feature = "cuda")]
            Storage::Cuda(mut storage) => {
                // It succeeded when this storage was allocated.
                _ = crate::cuda::mark_written(&mut storage);
                (Storage::Cuda(storage), self.shape)
            }
            storage => (storage, self.shape),
        }
    }

    /// A tensor outside candle's graph.
    pub fn into_constant(self) -> Tensor {
        let (storage, shape) = self.finish();
        Tensor::from_storage(storage, shape, BackpropOp::none(), false)
    }
}
