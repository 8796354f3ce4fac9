//! The kernels: one module for each op, named as in `xma-core`.

mod copy;
mod fill;
mod runs;

/// What every op's module uses.
mod prelude {
    pub(super) use xma_core::backend::*;
    pub(super) use xma_core::ops::*;
    pub(super) use xma_core::{DType, Result, Stream, Tensor, View, ViewMut};

    pub(super) use crate::backend::Cpu;
    pub(super) use crate::parallel::{self, piece};
    pub(super) use crate::row::{Row, RowMut, Rows, RowsMut};
    pub(super) use crate::simd::{LANES, Register, Vector, steps};
}
