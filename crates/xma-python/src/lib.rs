//! `xma_rs._native`: runs the ops on PyTorch's tensors, in place.
//!
//! Tensors are read through DLPack and allocated through Python functions, so nothing here links against libtorch.

mod dlpack;
mod dtype;
mod gradients;
#[cfg(target_os = "linux")]
mod openmp;
mod optimizers;
mod outputs;
mod pass;
mod quantize;
mod queue;
mod record;
mod route;
mod symbol;
mod tensor;
mod torch;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::gradients::{Gradients, run_backward};
    #[pymodule_export]
    use crate::optimizers::{adamw, sgd};
    #[pymodule_export]
    use crate::pass::{Pass, passes};
    #[pymodule_export]
    use crate::quantize::{quantize, quantized_layout};
    #[pymodule_export]
    use crate::queue::check;
    #[pymodule_export]
    use crate::record::{record, recorded_forward};
    #[pymodule_export]
    use crate::route::needs;

    #[pymodule_export]
    const NEEDS_GRADIENTS: u8 = crate::route::NEEDS_GRADIENTS;
    #[pymodule_export]
    const NEEDS_DISPATCHER: u8 = crate::route::NEEDS_DISPATCHER;
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
