//! Each op's launches. Its kernels are in the file of the same name under shaders/.

mod attention;
mod bands;
mod causal_conv1d;
mod clip;
mod continuous_count;
mod copy;
mod cross_entropy;
mod dispatch_tokens;
mod elementwise;
mod embedding;
mod linear_attention;
mod m2rnn;
mod matmul;
mod optimizers;
mod p_norm;
mod pack_sequence;
mod paged_attention;
mod project;
mod quantize_fp8;
mod rmsnorm;
mod rnn;
mod rope;
mod route;
mod sample;
mod softmax;
mod sort_by_expert;
mod sum_rows;

mod prelude {
    pub(super) use xma_core::backend::*;
    pub(super) use xma_core::ops::*;
    pub(super) use xma_core::{DType, Result, Stream, Tensor, View, ViewMut};

    pub(super) use crate::backend::Wgpu;
    pub(super) use crate::launch::{LOOP_BUDGET, Launch, THREADS, rows_and_width};
    pub(super) use crate::operand::{Operand, Scratch};
    pub(super) use crate::sequences::Sequences;

    pub(super) fn view_of<'a>(output: &'a Option<ViewMut<'_>>) -> Option<View<'a>> {
        output.as_ref().map(ViewMut::view)
    }
}
