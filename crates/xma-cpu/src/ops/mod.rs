//! The kernels: one module for each op, named as in `xma-core`.

mod activation;
mod adamw;
mod add;
mod append_kv;
mod attention;
mod causal_conv1d;
mod clip;
mod combine_tokens;
mod continuous_count;
mod copy;
mod cross_entropy;
mod dispatch_tokens;
mod embedding;
mod fill;
mod grouped_linear;
mod gru;
mod linear_attention;
mod logits;
mod m2rnn;
mod matmul;
mod merge_attention;
mod p_norm;
mod pack_sequence;
mod paged_attention;
mod project;
mod quantize_fp8;
mod rmsnorm;
mod rnn;
mod rope;
mod route;
mod router_loss;
mod runs;
mod sample;
mod segments;
mod sequences;
mod sgd;
mod softmax;
mod sort_by_expert;
mod sum_rows;
mod swiglu;

/// What every op's module uses.
mod prelude {
    pub(super) use xma_core::backend::*;
    pub(super) use xma_core::ops::*;
    pub(super) use xma_core::{DType, Result, Stream, Tensor, View, ViewMut};

    pub(super) use super::segments::Segments;
    pub(super) use crate::backend::Cpu;
    pub(super) use crate::block::{Block, BlockMut};
    pub(super) use crate::parallel::{self, piece, split};
    pub(super) use crate::row::{Row, RowMut, Rows, RowsMut};
    pub(super) use crate::simd::{LANES, Register, Vector, padded, steps};
    pub(super) use crate::sum::{self, LongSum};
    pub(super) use crate::sweep::At;
}
