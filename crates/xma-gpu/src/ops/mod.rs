//! Each op's launch plan. A struct called `Arguments` mirrors the argument of the kernel that it is passed to.

mod activation;
mod adamw;
mod add;
mod clip;
mod copy;
mod cross_entropy;
mod embedding;
mod m2rnn;
mod matmul;
mod rmsnorm;
mod sum_rows;
mod swiglu;

/// What every op's module uses.
mod prelude {
    pub(super) use xma_core::backend::*;
    pub(super) use xma_core::ops::*;
    pub(super) use xma_core::{DType, Result, Stream, Tensor, View};

    pub(super) use crate::Kernel;
    pub(super) use crate::arguments::{ABSENT, AnyFloats, Elementwise, Extent, Indices, Operand, Rows, pack_of};
    pub(super) use crate::backend::Gpu;
    pub(super) use crate::faults::FaultArgument;
    pub(super) use crate::kernel::kernel;
}
