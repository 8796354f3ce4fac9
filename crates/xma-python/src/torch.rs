//! The objects of PyTorch's that calls need, each looked up once.

use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;

/// An attribute of a module.
pub struct Import {
    module: &'static str,
    name: &'static str,
    found: PyOnceLock<Py<PyAny>>,
}

impl Import {
    pub const fn new(module: &'static str, name: &'static str) -> Self {
        Self { module, name, found: PyOnceLock::new() }
    }

    #[inline]
    pub fn get<'py>(&self, py: Python<'py>) -> PyResult<&Bound<'py, PyAny>> {
        let find = || py.import(self.module)?.getattr(self.name).map(Bound::unbind);
        Ok(self.found.get_or_try_init(py, find)?.bind(py))
    }

    /// Calls it with no arguments.
    pub fn says_yes(&self, py: Python<'_>) -> PyResult<bool> {
        self.get(py)?.call0()?.is_truthy()
    }
}
