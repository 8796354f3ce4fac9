//! The kernels: one module for each op, named as in `xma-core`.

mod activation;
mod adamw;
mod add;
mod clip;
mod copy;
mod cross_entropy;
mod embedding;
mod fill;
mod m2rnn;
mod matmul;
mod rmsnorm;
mod runs;
mod sum_rows;
mod swiglu;

/// What every op's module uses.
mod prelude {
    pub(super) use xma_core::backend::*;
    pub(super) use xma_core::ops::*;
    pub(super) use xma_core::{DType, Result, Stream, Tensor, View, ViewMut};

    pub(super) use crate::backend::Cpu;
    pub(super) use crate::block::{Block, BlockMut};
    pub(super) use crate::parallel::{self, piece};
    pub(super) use crate::row::{Row, RowMut, Rows, RowsMut};
    pub(super) use crate::simd::{LANES, Register, Vector, steps};
    pub(super) use crate::sum::{self, LongSum};
}
