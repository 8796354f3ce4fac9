//! PyTorch's dtypes as ours.

use pyo3::exceptions::PyTypeError;
use pyo3::intern;
use pyo3::prelude::*;
use xma::{DType, Error};

use crate::dlpack::DataType;
use crate::queue::raised;
use crate::torch::Import;

static DTYPES: [(Import, DataType, DType); 8] = [
    (Import::new("torch", "bfloat16"), DataType::bfloat(16), DType::BF16),
    (Import::new("torch", "float32"), DataType::float(32), DType::F32),
    (Import::new("torch", "float16"), DataType::float(16), DType::F16),
    (Import::new("torch", "int64"), DataType::int(64), DType::I64),
    (Import::new("torch", "int32"), DataType::int(32), DType::I32),
    // XMA's counts, and offsets made from them. A value past 2³¹ is out of range under either name.
    (Import::new("torch", "uint32"), DataType::uint(32), DType::I32),
    (Import::new("torch", "uint8"), DataType::uint(8), DType::U8),
    (Import::new("torch", "float8_e4m3fn"), DataType::FLOAT8_E4M3FN, DType::F8E4M3),
];

pub fn torch_dtype(py: Python<'_>, dtype: DType) -> PyResult<Option<&Bound<'_, PyAny>>> {
    DTYPES.iter().find(|(.., known)| *known == dtype).map(|(object, ..)| object.get(py)).transpose()
}

pub fn from_dlpack(dtype: DataType) -> Option<DType> {
    DTYPES.iter().find(|(_, known, _)| *known == dtype).map(|&(.., dtype)| dtype)
}

/// Takes a tensor that may have no memory.
pub fn dtype_of(tensor: &Bound<'_, PyAny>, op: &'static str, name: &'static str) -> PyResult<DType> {
    let py = tensor.py();
    let dtype = tensor.getattr_opt(intern!(py, "dtype"))?;
    let Some(dtype) = dtype.filter(|_| tensor.hasattr(intern!(py, "is_cuda")).unwrap_or(false)) else {
        return Err(PyTypeError::new_err(format!(
            "{op}: `{name}`: expected a tensor, not {}",
            tensor.get_type().name()?
        )));
    };
    for (object, _, known) in &DTYPES {
        if dtype.is(object.get(py)?) {
            return Ok(*known);
        }
    }
    Err(refused_dtype(tensor, op, name))
}

#[cold]
pub fn refused_dtype(tensor: &Bound<'_, PyAny>, op: &'static str, name: &'static str) -> PyErr {
    let expected = "float32, float16 or bfloat16, or int32, uint32 or int64 for indices";
    match tensor.getattr("dtype") {
        Ok(dtype) => raised(Error::invalid_argument(op, name, format!("dtype {dtype}"), expected)),
        Err(error) => error,
    }
}

/// A dtype of this size, for an op that only moves elements.
pub fn of_size(bytes: usize) -> PyResult<DType> {
    let dtype = [DType::U8, DType::F16, DType::I32, DType::I64].into_iter().find(|dtype| dtype.size() == bytes);
    dtype.ok_or_else(|| PyTypeError::new_err(format!("elements of {bytes} bytes cannot be moved")))
}
