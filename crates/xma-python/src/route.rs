//! Decides whether an eager call can go straight to its kernel.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyFloat, PyInt, PyList, PyString, PyTuple};

use crate::torch::Import;

/// Autograd must record the call.
pub const NEEDS_GRADIENTS: u8 = 1;
/// Something traces, transforms or records ops, or a tensor is more than plain memory.
pub const NEEDS_DISPATCHER: u8 = 2;
/// An argument may carry a derivative that would be lost: a tangent, or the gradient of a number.
pub const NEEDS_CHECKS: u8 = 4;

static TENSOR: Import = Import::new("torch", "Tensor");
static PARAMETER: Import = Import::new("torch.nn", "Parameter");
static IS_GRAD_ENABLED: Import = Import::new("torch", "is_grad_enabled");
static FORWARD_AD: Import = Import::new("torch.autograd", "forward_ad");
/// Each says whether something wants to see every op.
static OBSERVERS: [Import; 5] = [
    Import::new("torch._C", "_len_torch_dispatch_stack"),
    Import::new("torch._C", "_is_torch_function_mode_enabled"),
    Import::new("torch._C", "_are_functorch_transforms_active"),
    Import::new("torch._C", "_is_tracing"),
    Import::new("torch._C._autograd", "_profiler_enabled"),
];

/// What a call needs besides its kernel, as a sum of the constants above. `numbers` has a bit for each argument that is
/// declared as a float.
#[pyfunction]
pub fn needs(arguments: &Bound<'_, PyTuple>, numbers: u64) -> PyResult<u8> {
    let py = arguments.py();
    let has_gradients = IS_GRAD_ENABLED.says_yes(py)?;
    let mut needs = 0;
    if FORWARD_AD.get(py)?.getattr(intern!(py, "_current_level"))?.extract::<i64>()? >= 0 {
        needs |= NEEDS_CHECKS;
    }
    for observer in &OBSERVERS {
        if observer.says_yes(py)? {
            return Ok(NEEDS_DISPATCHER | NEEDS_CHECKS);
        }
    }
    for (place, argument) in arguments.iter_borrowed().enumerate().filter(|(_, argument)| !is_setting(argument)) {
        needs |= needs_of(&argument, has_gradients && needs & NEEDS_GRADIENTS == 0)?;
        if numbers >> place & 1 == 1 {
            needs |= NEEDS_CHECKS;
        }
    }
    Ok(needs)
}

pub fn is_setting(argument: &Bound<'_, PyAny>) -> bool {
    argument.is_none()
        || argument.is_exact_instance_of::<PyInt>()
        || argument.is_exact_instance_of::<PyFloat>()
        || argument.is_exact_instance_of::<PyBool>()
        || argument.is_exact_instance_of::<PyString>()
}

fn needs_of(argument: &Bound<'_, PyAny>, asks_for_gradients: bool) -> PyResult<u8> {
    let (py, kind) = (argument.py(), argument.get_type_ptr().cast());
    if kind == TENSOR.get(py)?.as_ptr() || kind == PARAMETER.get(py)?.as_ptr() {
        if argument.getattr(intern!(py, "is_meta"))?.is_truthy()?
            || argument.call_method0(intern!(py, "is_neg"))?.is_truthy()?
            || argument.call_method0(intern!(py, "_is_zerotensor"))?.is_truthy()?
        {
            return Ok(NEEDS_DISPATCHER);
        }
        let needs_gradients = asks_for_gradients && argument.getattr(intern!(py, "requires_grad"))?.is_truthy()?;
        return Ok(if needs_gradients { NEEDS_GRADIENTS } else { 0 });
    }
    if let Ok(list) = argument.cast_exact::<PyList>() {
        return list.iter().try_fold(0, |needs, entry| Ok(needs | needs_of(&entry, asks_for_gradients)?));
    }
    Ok(if argument.is_instance(TENSOR.get(py)?)? { NEEDS_DISPATCHER } else { 0 })
}
