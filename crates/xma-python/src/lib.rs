//! `xma_rs._native`: runs the ops on PyTorch's tensors, in place.
//!
//! The Python side allocates every output, and no output overlaps another argument. Tensors are read through their
//! Python attributes, so nothing here links against libtorch.

#[cfg(target_os = "linux")]
mod openmp;
mod ops;
mod pages;
mod queue;
mod tensor;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::queue::{Queue, add_library_directory};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const FP8_BLOCK: usize = xma::ops::QuantizeFp8::BLOCK;

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::ops::add_to(module)
    }
}
