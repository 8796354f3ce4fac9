//! `xma_rs._native`: runs the ops on PyTorch's tensors, in place.
//!
//! The Python side allocates every output, and no output overlaps another argument. Tensors are read through their
//! Python attributes, so nothing here links against libtorch.

mod ops;
mod queue;
mod tensor;

use pyo3::prelude::*;

#[pymodule]
mod _native {
    #[pymodule_export]
    use crate::ops::{
        cross_entropy, cross_entropy_backward, fused_linear_cross_entropy, fused_linear_cross_entropy_backward, m2rnn,
        m2rnn_backward, rmsnorm, rmsnorm_backward, swiglu, swiglu_backward, swiglu_packed, swiglu_packed_backward,
    };
    #[pymodule_export]
    use crate::queue::{Queue, add_library_directory};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");

    #[pymodule_export]
    const CHECKPOINT_INTERVAL: usize = xma::ops::M2RnnShape::CHECKPOINT_INTERVAL;
}
