//! PyTorch's tensors as views.

use std::fmt;

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use xma::{Buffer, DType, Error, Result, View, ViewMut};

use crate::queue::Queue;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Place {
    Cpu,
    Gpu(usize),
    Other(String),
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Gpu(index) => write!(f, "cuda:{index}"),
            Self::Other(name) => f.write_str(name),
        }
    }
}

/// What an op needs of a `torch.Tensor`, read while the GIL is held.
pub struct TorchTensor {
    address: u64,
    /// PyTorch's name, for a dtype that no op takes.
    dtype: Result<DType, String>,
    shape: Vec<usize>,
    strides: Vec<usize>,
    place: Place,
    buffer: Option<Buffer>,
}

fn dtype_of(tensor: &Bound<'_, PyAny>) -> PyResult<Result<DType, String>> {
    const NAMES: [(&str, DType); 8] = [
        ("bfloat16", DType::BF16),
        ("float32", DType::F32),
        ("float16", DType::F16),
        ("int64", DType::I64),
        ("int32", DType::I32),
        // XMA's counts, and offsets made from them. A value past 2³¹ is out of range under either name.
        ("uint32", DType::I32),
        ("uint8", DType::U8),
        ("float8_e4m3fn", DType::F8E4M3),
    ];
    static KNOWN: PyOnceLock<Vec<(Py<PyAny>, DType)>> = PyOnceLock::new();
    let py = tensor.py();
    let known = KNOWN.get_or_try_init(py, || {
        let torch = py.import("torch")?;
        NAMES.iter().map(|&(name, dtype)| Ok((torch.getattr(name)?.unbind(), dtype))).collect::<PyResult<_>>()
    })?;
    let dtype = tensor.getattr(intern!(py, "dtype"))?;
    Ok(known.iter().find(|(object, _)| dtype.is(object)).map(|&(_, known)| known).ok_or_else(|| dtype.to_string()))
}

impl FromPyObject<'_, '_> for TorchTensor {
    type Error = PyErr;

    fn extract(tensor: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let py = tensor.py();
        let Some(is_cuda) = tensor.getattr_opt(intern!(py, "is_cuda"))? else {
            return Err(PyTypeError::new_err(format!("expected a tensor, not {}", tensor.get_type().name()?)));
        };
        let place = if is_cuda.is_truthy()? {
            Place::Gpu(tensor.call_method0(intern!(py, "get_device"))?.extract()?)
        } else if tensor.getattr(intern!(py, "is_cpu"))?.is_truthy()? {
            Place::Cpu
        } else {
            Place::Other(tensor.getattr("device")?.to_string())
        };
        Ok(Self {
            address: tensor.call_method0(intern!(py, "data_ptr"))?.extract()?,
            dtype: dtype_of(&tensor)?,
            shape: tensor.getattr(intern!(py, "shape"))?.extract()?,
            strides: tensor.call_method0(intern!(py, "stride"))?.extract()?,
            place,
            buffer: None,
        })
    }
}

impl TorchTensor {
    fn borrow(&self, queue: &Queue, op: &'static str, name: &'static str) -> Result<(Buffer, DType)> {
        let refuse = |given: String, expected: &str| Error::invalid_argument(op, name, given, expected);
        let dtype = (self.dtype.clone()).map_err(|dtype| {
            refuse(format!("dtype {dtype}"), "float32, float16 or bfloat16, or int32, uint32 or int64 for indices")
        })?;
        if self.place != queue.place {
            return Err(refuse(format!("device {}", self.place), &format!("{}, as the first tensor has", queue.place)));
        }
        let reach =
            || self.shape.iter().zip(&self.strides).map(|(size, stride)| (size - 1) * stride).sum::<usize>() + 1;
        let bytes = if self.shape.contains(&0) { 0 } else { reach() * dtype.size() };
        if bytes > 0 && self.address == 0 {
            return Err(refuse("no memory".into(), "a plain tensor whose storage has not been freed"));
        }
        // SAFETY: PyTorch keeps a tensor's elements within its storage, on the device checked above. The caller holds
        // the tensor until the work is queued, and PyTorch frees memory in the order of the current stream.
        Ok((unsafe { Buffer::from_raw(&queue.stream, self.address, bytes) }, dtype))
    }
}

/// A tensor that is required or optional.
pub trait Operand {
    type Input<'a>
    where
        Self: 'a;
    type Output<'a>
    where
        Self: 'a;

    fn input(&mut self, queue: &Queue, op: &'static str, name: &'static str) -> Result<Self::Input<'_>>;
    fn output(&mut self, queue: &Queue, op: &'static str, name: &'static str) -> Result<Self::Output<'_>>;
}

impl Operand for TorchTensor {
    type Input<'a> = View<'a>;
    type Output<'a> = ViewMut<'a>;

    fn input(&mut self, queue: &Queue, op: &'static str, name: &'static str) -> Result<View<'_>> {
        let (buffer, dtype) = self.borrow(queue, op, name)?;
        View::new(self.buffer.insert(buffer), dtype, 0, &self.shape, &self.strides)
    }

    fn output(&mut self, queue: &Queue, op: &'static str, name: &'static str) -> Result<ViewMut<'_>> {
        let (buffer, dtype) = self.borrow(queue, op, name)?;
        if self.place == Place::Cpu {
            crate::pages::prefer_huge(self.address, self.shape.iter().product::<usize>() * dtype.size());
        }
        ViewMut::new(self.buffer.insert(buffer), dtype, 0, &self.shape, &self.strides)
    }
}

impl Operand for Option<TorchTensor> {
    type Input<'a> = Option<View<'a>>;
    type Output<'a> = Option<ViewMut<'a>>;

    fn input(&mut self, queue: &Queue, op: &'static str, name: &'static str) -> Result<Self::Input<'_>> {
        self.as_mut().map(|tensor| tensor.input(queue, op, name)).transpose()
    }

    fn output(&mut self, queue: &Queue, op: &'static str, name: &'static str) -> Result<Self::Output<'_>> {
        self.as_mut().map(|tensor| tensor.output(queue, op, name)).transpose()
    }
}
