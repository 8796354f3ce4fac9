//! Each op's launch plan. A struct called `Arguments` mirrors the argument of the kernel that it is passed to.

mod activation;
mod adamw;
mod add;
mod append_kv;
mod attention;
mod causal_conv1d;
mod clip;
mod continuous_count;
mod copy;
mod cross_entropy;
mod dispatch_tokens;
mod embedding;
mod grouped_linear;
mod linear_attention;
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
mod sample;
mod sgd;
mod softmax;
mod sort_by_expert;
mod sum_rows;
mod swiglu;

pub use activation::activation_code;
pub use attention::Problem as AttentionProblem;
pub use cross_entropy::Arguments as LossArguments;
pub use matmul::{Grouping, Product};
pub use sum_rows::sum_rows;

/// What every op's module uses.
mod prelude {
    pub(super) use xma_core::backend::*;
    pub(super) use xma_core::ops::*;
    pub(super) use xma_core::{DType, Result, Stream, Tensor, View};

    pub(super) use crate::Kernel;
    pub(super) use crate::arguments::{
        ABSENT, AnyFloats, Elementwise, Extent, Indices, Operand, Rows, is_regular, pack_of,
    };
    pub(super) use crate::backend::Gpu;
    pub(super) use crate::faults::FaultArgument;
    pub(super) use crate::kernel::kernel;
}
