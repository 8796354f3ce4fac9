//! New tensors for a pass's outputs.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyTuple};

use crate::dlpack::Device;
use crate::torch::Import;

type Object<'py> = Bound<'py, PyAny>;

static DTYPE: Import = Import::new("torch", "dtype");
static IS_DETERMINISTIC: Import = Import::new("torch._C", "_get_deterministic_algorithms");
// Inductor's code allocates with these. They skip the argument parser and the dispatcher, which cost more than the rest.
static EMPTY_ON_CPU: Import = Import::new("torch._C._dynamo.guards", "_empty_strided_cpu");
static EMPTY_ON_GPU: Import = Import::new("torch._C._dynamo.guards", "_empty_strided_cuda");

/// On the device of `like`, and by default in its dtype. Whatever traces the call sees this.
pub fn new_empty<'py, S: Clone + IntoPyObject<'py>>(
    like: &Object<'py>,
    shape: &[S],
    dtype: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let py = like.py();
    let options = dtype.map(|dtype| [(intern!(py, "dtype"), dtype)].into_py_dict(py)).transpose()?;
    like.call_method(intern!(py, "new_empty"), (PyTuple::new(py, shape.iter().cloned())?,), options.as_ref())
}

/// The same for a plain tensor on `device`, which must be the current one.
pub fn new_plain<'py>(
    like: &Object<'py>,
    device: Device,
    shape: &[usize],
    dtype: Option<&Object<'py>>,
) -> PyResult<Object<'py>> {
    let py = like.py();
    let dtype = dtype.cloned().map_or_else(|| like.getattr(intern!(py, "dtype")), Ok)?;
    // Only `new_empty` fills the memory in deterministic mode, and explains a bad dtype.
    if IS_DETERMINISTIC.says_yes(py)? || !dtype.is_exact_instance(DTYPE.get(py)?) {
        return new_empty(like, shape, Some(&dtype));
    }
    let stride =
        |axis: usize| shape[axis + 1..].iter().fold(1usize, |stride, &size| stride.saturating_mul(size.max(1)));
    let (sizes, strides) = (PyTuple::new(py, shape)?, PyTuple::new(py, (0..shape.len()).map(stride))?);
    let empty = if device.is_cpu() { &EMPTY_ON_CPU } else { &EMPTY_ON_GPU };
    empty.get(py)?.call1((sizes, strides, dtype))
}
