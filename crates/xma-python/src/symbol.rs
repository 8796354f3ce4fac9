//! Sizes that may be PyTorch's `SymInt`s, so that one shape rule serves eager calls and `torch.compile`.

use std::fmt;
use std::rc::Rc;

use pyo3::prelude::*;
use pyo3::types::PyInt;
use xma::internal::{Operator, Size};

#[derive(Clone)]
pub enum Symbolic {
    Known(usize),
    /// An error of the arithmetic is raised when the size is used.
    Symbol(Rc<PyResult<Py<PyAny>>>),
}

impl FromPyObject<'_, '_> for Symbolic {
    type Error = PyErr;

    fn extract(size: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        match size.is_instance_of::<PyInt>() {
            true => size.extract().map(Self::Known),
            false => Ok(Self::Symbol(Rc::new(Ok(size.to_owned().unbind())))),
        }
    }
}

impl<'py> IntoPyObject<'py> for Symbolic {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        match self {
            Self::Known(size) => Ok(PyInt::new(py, size).into_any()),
            Self::Symbol(symbol) => (*symbol).as_ref().map(|size| size.bind(py).clone()).map_err(|e| e.clone_ref(py)),
        }
    }
}

impl fmt::Debug for Symbolic {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Python::attach(|py| write!(f, "{}", self.clone().into_pyobject(py).map_err(|_| fmt::Error)?))
    }
}

impl Size for Symbolic {
    fn constant(size: usize) -> Self {
        Self::Known(size)
    }

    fn known(&self) -> Option<usize> {
        if let Self::Known(size) = self { Some(*size) } else { None }
    }

    fn apply(&self, operator: Operator, other: &Self) -> Self {
        if let Some((a, b)) = self.known().zip(other.known()) {
            return Self::Known(a.apply(operator, &b));
        }
        Self::Symbol(Rc::new(Python::attach(|py| {
            let (a, b) = (self.clone().into_pyobject(py)?, other.clone().into_pyobject(py)?);
            let result = match operator {
                Operator::Add => a.add(b),
                Operator::Subtract => a.sub(b),
                Operator::Multiply => a.mul(b),
                Operator::Divide => a.floor_div(b),
                Operator::Max => py.import("torch")?.call_method1("sym_max", (a, b)),
                Operator::Equal => Ok(PyInt::new(py, u8::from(a.eq(b)?)).into_any()),
            };
            result.map(Bound::unbind)
        })))
    }
}
