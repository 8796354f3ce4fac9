//! Each op's launch plan. docs/kernels.md says how a plan gets its kernel's arguments.

pub(crate) mod basic {
    pub(crate) mod add;
    pub(crate) mod copy;
    pub(crate) mod embedding;
    pub(crate) mod matmul;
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
    pub(crate) mod activation;
    pub(crate) mod swiglu;
}

pub(crate) mod loss {
    pub(crate) mod cross_entropy;
    pub(crate) mod linear_loss;
    pub(crate) mod logits;
}

pub(crate) mod recurrent {
    pub(crate) mod causal_conv1d;
    pub(crate) mod gated_scan;
    pub(crate) mod linear_attention;
    pub(crate) mod m2rnn;
    pub(crate) mod rnn;
    pub(crate) mod sequences;
    pub(crate) mod steps;
}

pub(crate) mod attention {
    pub(crate) mod append_kv;
    pub(crate) mod attention;
    pub(crate) mod merge_attention;
    pub(crate) mod paged_attention;
    pub(crate) mod quantize_fp8;
    pub(crate) mod rope;
}

pub(crate) mod moe {
    pub(crate) mod continuous_count;
    pub(crate) mod dispatch_tokens;
    pub(crate) mod grouped_linear;
    pub(crate) mod moe_step;
    pub(crate) mod route;
    pub(crate) mod sort_by_expert;
}

pub(crate) mod quantized;

pub(crate) mod optim {
    pub(crate) mod adamw;
    pub(crate) mod clip;
    pub(crate) mod many_tensors;
    pub(crate) mod sgd;
}

pub use attention::attention::Problem as AttentionProblem;
pub use basic::matmul::{Grouping, Product};

pub use gate::activation::activation_code;
pub use loss::cross_entropy::LossArguments;

/// What every op's module uses.
mod prelude {
    pub(super) use xma_core::backend::*;
    pub(super) use xma_core::ops::*;
    pub(super) use xma_core::{DType, Result, Stream, Tensor, View};

    pub(super) use crate::arguments::{
        ABSENT, AnyFloats, Divisor, Elementwise, Extent, Indices, Operand, Rows, is_regular, pack_of,
    };
    pub(super) use crate::backend::Gpu;
    pub(super) use crate::faults::FaultFlag;
    pub(super) use crate::kernel::kernel;
    pub(super) use crate::{Kernel, KernelStruct, use_kernel};
}
