//! Each op's launches. Its kernels are in the file of the same name under shaders/.

pub(crate) mod basic {
    pub(crate) mod copy;
    pub(crate) mod embedding;
    pub(crate) mod matmul;
    pub(crate) mod matmul_cooperative;
    pub(crate) mod pack_sequence;
    pub(crate) mod project;
    pub(crate) mod sample;
    pub(crate) mod sum_rows;
}

pub(crate) mod norm {
    pub(crate) mod p_norm;
    pub(crate) mod rmsnorm;
    pub(crate) mod softmax;
}

pub(crate) mod gate {
    pub(crate) mod elementwise;
}

pub(crate) mod loss {
    pub(crate) mod cross_entropy;
    pub(crate) mod linear_loss;
}

pub(crate) mod recurrent {
    pub(crate) mod bands;
    pub(crate) mod causal_conv1d;
    pub(crate) mod chunks;
    pub(crate) mod gated_scan;
    pub(crate) mod linear_attention;
    pub(crate) mod m2rnn;
    pub(crate) mod rnn;
    pub(crate) mod sequences;
    pub(crate) mod steps;
    pub(crate) mod strips;
}

pub(crate) mod attention {
    pub(crate) mod attention;
    pub(crate) mod flash;
    pub(crate) mod paged_attention;
    pub(crate) mod paged_decode;
    pub(crate) mod quantize_fp8;
    pub(crate) mod rope;
}

pub(crate) mod moe {
    pub(crate) mod continuous_count;
    pub(crate) mod dispatch_tokens;
    pub(crate) mod route;
    pub(crate) mod sort_by_expert;
}

pub(crate) mod quantized;

pub(crate) mod optim {
    pub(crate) mod clip;
    pub(crate) mod optimizers;
}

mod prelude {
    pub(super) use xma_core::backend::*;
    pub(super) use xma_core::ops::*;
    pub(super) use xma_core::{DType, Result, Stream, Tensor, View, ViewMut};

    pub(super) use crate::backend::Wgpu;
    pub(super) use crate::launch::{LOOP_BUDGET, Launch, THREADS, rows_and_width};
    pub(super) use crate::operand::{Operand, Scratch};
    pub(super) use crate::ops::recurrent::sequences::Sequences;
    pub(super) use crate::pieces::ANY_AXES;

    pub(super) fn view_of<'a>(output: &'a Option<ViewMut<'_>>) -> Option<View<'a>> {
        output.as_ref().map(ViewMut::view)
    }
}
