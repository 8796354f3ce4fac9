//! PyTorch's tensors as views.

use pyo3::exceptions::PyTypeError;
use pyo3::prelude::*;
use smallvec::SmallVec;
use xma::{Buffer, DType, Error, Result, View, ViewMut};

use crate::dlpack::{Description, Exchange};
use crate::dtype::{dtype_of, from_dlpack, of_size, refused_dtype};
use crate::queue::{Queue, raised};

/// A tensor's shape or strides.
pub type Axes<S = usize> = SmallVec<[S; 4]>;

/// What an op needs of a `torch.Tensor`, read while the GIL is held.
pub struct TorchTensor {
    buffer: Buffer,
    pub dtype: DType,
    pub shape: Axes,
    strides: Axes,
}

impl TorchTensor {
    pub fn read(tensor: &Bound<'_, PyAny>, queue: &Queue, op: &'static str, name: &'static str) -> PyResult<Self> {
        let description = Self::describe(tensor, queue, op, name)?;
        let dtype = from_dlpack(description.dtype).ok_or_else(|| refused_dtype(tensor, op, name))?;
        Self::borrow(description, dtype, queue).ok_or_else(|| no_memory(op, name))
    }

    /// For an op that only moves the elements, whatever their dtype.
    pub fn read_bits(tensor: &Bound<'_, PyAny>, queue: &Queue, op: &'static str, name: &'static str) -> PyResult<Self> {
        let description = Self::describe(tensor, queue, op, name)?;
        let dtype = of_size(description.dtype.bytes())?;
        Self::borrow(description, dtype, queue).ok_or_else(|| no_memory(op, name))
    }

    /// For a new tensor on the queue's device, whose elements are of the size of `dtype`'s.
    pub fn allocated(tensor: &Bound<'_, PyAny>, queue: &Queue, dtype: DType) -> PyResult<Self> {
        let description = Exchange::get(tensor.py())?.describe(tensor)?;
        let borrowed = Self::borrow(description, dtype, queue);
        let borrowed = borrowed.ok_or_else(|| PyTypeError::new_err("PyTorch made an output that has no memory"))?;
        if queue.device.is_cpu() {
            xma::cpu::prefer_huge_pages(borrowed.buffer.storage().address(), borrowed.buffer.bytes());
        }
        Ok(borrowed)
    }

    #[inline]
    fn describe<'a>(
        tensor: &'a Bound<'_, PyAny>,
        queue: &Queue,
        op: &'static str,
        name: &'static str,
    ) -> PyResult<Description<'a>> {
        match Exchange::get(tensor.py())?.describe(tensor) {
            Ok(description) if description.device == queue.device => Ok(description),
            refused => Err(explained(tensor, queue, op, name, refused.err()).unwrap_or_else(|error| error)),
        }
    }

    #[inline]
    fn borrow(
        Description { address, shape, strides, .. }: Description<'_>,
        dtype: DType,
        queue: &Queue,
    ) -> Option<Self> {
        let reach = || shape.iter().zip(strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>() + 1;
        let bytes = if shape.contains(&0) { 0 } else { reach() * dtype.size() };
        if bytes > 0 && address == 0 {
            return None;
        }
        // SAFETY: PyTorch keeps a tensor's elements within its storage, which is on the queue's device. The caller holds
        // the tensor until the work is queued, and PyTorch frees memory in the order of the current stream.
        let buffer = unsafe { Buffer::from_raw(&queue.stream, address, bytes) };
        Some(Self { buffer, dtype, shape: Axes::from_slice(shape), strides: Axes::from_slice(strides) })
    }

    /// Takes a contiguous vector of words as f32 of this shape.
    pub fn see_as(&mut self, shape: Axes, op: &'static str, name: &'static str) -> PyResult<()> {
        let len: usize = shape.iter().product();
        if self.shape[..] != [len] || self.buffer.bytes() != len * DType::F32.size() {
            let given = format!("shape {:?}", self.shape);
            return Err(raised(Error::invalid_argument(op, name, given, "what forward saved")));
        }
        self.dtype = DType::F32;
        self.strides = (1..=shape.len()).map(|next| shape[next..].iter().product()).collect();
        self.shape = shape;
        Ok(())
    }

    #[inline(always)]
    pub fn input(&self) -> Result<View<'_>> {
        View::new(&self.buffer, self.dtype, 0, &self.shape, &self.strides)
    }

    #[inline(always)]
    pub fn output(&mut self) -> Result<ViewMut<'_>> {
        ViewMut::new(&mut self.buffer, self.dtype, 0, &self.shape, &self.strides)
    }
}

#[cold]
fn no_memory(op: &'static str, name: &'static str) -> PyErr {
    raised(Error::invalid_argument(op, name, "no memory", "a plain tensor whose storage has not been freed"))
}

/// Why an argument is not a tensor that the queue can use. DLPack's own `error` names neither it nor the op.
#[cold]
fn explained(
    tensor: &Bound<'_, PyAny>,
    queue: &Queue,
    op: &'static str,
    name: &'static str,
    error: Option<PyErr>,
) -> PyResult<PyErr> {
    dtype_of(tensor, op, name)?;
    let place = queue.device.gpu().map_or("cpu".into(), |index| format!("cuda:{index}"));
    let device = tensor.getattr("device")?.to_string();
    match error {
        Some(error) if device == place => Ok(error),
        _ => {
            let expected = format!("{place}, as the first tensor has");
            Ok(raised(Error::invalid_argument(op, name, format!("device {device}"), expected)))
        }
    }
}
