//! `xma_rs._native`: runs the ops on PyTorch's tensors, in place.
//!
//! Tensors are read through DLPack and allocated through their Python methods, so nothing here links against libtorch.

mod dlpack;
mod dtype;
#[cfg(target_os = "linux")]
mod openmp;
mod optimizers;
mod pass;
mod quantize;
mod queue;
mod symbol;
mod tensor;
mod torch;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::optimizers::{adamw, sgd};
    #[pymodule_export]
    use crate::pass::{Pass, passes};
    #[pymodule_export]
    use crate::quantize::{quantize, quantized_layout};
    #[pymodule_export]
    use crate::queue::check;

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
