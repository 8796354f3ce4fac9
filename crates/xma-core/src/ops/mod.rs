//! The ops, as builders over views.
//!
//! `Op::new(inputs)` takes options, then `forward(outputs)` or `backward(gradients)` names the caller's buffers, and
//! `run(&stream)` validates everything and queues the work. A gradient of `x` is called `dx`.
//!
//! `backward` takes the incoming gradient, then what forward saved, then the gradients of the inputs in their own order.
//! Those of weights are optional, and say whether they set or add. In the ops built on a matrix product, so is every
//! gradient; [`Embedding`]'s only one is required. A `multiplier` applies to an input, and a `scale` to a product. The
//! examples use the `xma` crate, whose functions allocate an op's results.
//!
//! Unless an op says otherwise, each float tensor may be f32, f16 or bf16 whatever the others are, arithmetic is in
//! f32, outputs are overwritten, and any view is accepted.

/// Builder methods that set a field of the same name.
macro_rules! setters {
    () => {};
    ($(#[$doc:meta])* $name:ident: Some($type:ty); $($rest:tt)*) => {
        $(#[$doc])*
        pub fn $name(mut self, $name: impl Into<Option<$type>>) -> Self {
            self.$name = $name.into();
            self
        }
        setters!($($rest)*);
    };
    ($(#[$doc:meta])* $name:ident: $type:ty, $write:ident; $($rest:tt)*) => {
        $(#[$doc])*
        pub fn $name(mut self, $name: impl Into<Option<$type>>, write: Write) -> Self {
            (self.$name, self.$write) = ($name.into(), write);
            self
        }
        setters!($($rest)*);
    };
    ($(#[$doc:meta])* $name:ident: $type:ty; $($rest:tt)*) => {
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.$name = $name;
            self
        }
        setters!($($rest)*);
    };
}

mod activation;
mod adamw;
mod add;
mod append_kv;
mod attention;
mod attention_fp8;
mod causal_conv1d;
mod clip;
mod combine_tokens;
mod continuous_count;
mod copy;
mod cross_entropy;
mod cross_entropy_one_pass;
mod dispatch_tokens;
mod embedding;
mod experts;
mod fill;
mod fused_linear_cross_entropy;
mod fusions;
mod grouped_linear;
mod gru;
mod linear;
mod linear_attention;
mod m2rnn;
pub(crate) mod matmul;
mod merge_attention;
mod moe;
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
mod sample;
mod sequences;
mod sgd;
mod softmax;
mod sort_by_expert;
mod sum_rows;
mod swiglu;
mod swiglu_mlp;
mod swiglu_packed;

pub use activation::{Activate, ActivateBackward, ActivateForward, Activation};
pub use adamw::{AdamW, AdamWParameter, AdamWStep};
pub use add::{Add, AddForward};
pub use append_kv::{AppendKv, AppendKvForward, KvCacheMut};
pub use attention::{Attention, AttentionBackward, AttentionForward, AttentionShape};
pub use attention_fp8::{AttentionFp8, AttentionFp8Forward, Fp8Blocks};
pub use causal_conv1d::{CausalConv1d, CausalConv1dBackward, CausalConv1dForward, CausalConv1dShape};
pub use clip::{Clip, ClipApply, GlobalNorm, GlobalNormForward};
pub use combine_tokens::{CombineTokens, CombineTokensBackward, CombineTokensForward};
pub use continuous_count::{ContinuousCount, ContinuousCountForward};
pub use copy::CopyInto;
pub use cross_entropy::{CrossEntropy, CrossEntropyBackward, CrossEntropyForward, LossOptions, Reduction};
pub use cross_entropy_one_pass::CrossEntropyOnePass;
pub use dispatch_tokens::{DispatchTokens, DispatchTokensBackward, DispatchTokensForward};
pub use embedding::{Embedding, EmbeddingBackward, EmbeddingForward};
#[doc(hidden)]
pub use experts::{DownSaved, ExpertGradients, Experts, Nonlinearity};
pub use fill::Fill;
pub use fused_linear_cross_entropy::{
    FusedLinearCrossEntropy, FusedLinearCrossEntropyBackward, FusedLinearCrossEntropyForward,
};
#[doc(hidden)]
pub use fusions::Choices;
pub use grouped_linear::{GroupedLinear, GroupedLinearBackward, GroupedLinearForward};
pub use gru::{Gru, GruBackward, GruForward};
pub use linear::{Linear, LinearBackward, LinearForward};
pub use linear_attention::{LinearAttention, LinearAttentionBackward, LinearAttentionForward, LinearAttentionShape};
pub use m2rnn::{M2Rnn, M2RnnBackward, M2RnnForward, M2RnnShape};
pub use matmul::{Matmul, MatmulBackward, MatmulForward};
pub use merge_attention::MergeAttention;
pub use moe::{Moe, MoeBackward, MoeForward, MoeSaved};
pub use p_norm::{PNorm, PNormBackward, PNormForward};
pub use pack_sequence::{PackSequence, PaddingSide};
pub use paged_attention::{PagedAttention, PagedAttentionForward, PagedAttentionShape};
pub use project::{Project, ProjectForward, Projected};
pub use quantize_fp8::{QuantizeFp8, QuantizeFp8Forward};
pub use rmsnorm::{RmsNorm, RmsNormBackward, RmsNormForward};
pub use rnn::{Rnn, RnnBackward, RnnForward, RnnShape};
pub use rope::{Rope, RopeBackward, RopeForward, Rotary};
pub use route::{Route, RouteBackward, RouteForward};
pub use router_loss::{RouterLoss, RouterLossBackward, RouterLossForward};
pub use sample::{Sample, SampleForward};
pub use sgd::{Sgd, SgdParameter, SgdStep};
pub use softmax::{Softmax, SoftmaxBackward, SoftmaxForward};
pub use sort_by_expert::{SortByExpert, SortByExpertForward};
pub use sum_rows::{SumRows, SumRowsForward};
pub use swiglu::{Swiglu, SwigluBackward, SwigluForward};
pub use swiglu_mlp::{SwigluMlp, SwigluMlpBackward, SwigluMlpForward};
pub use swiglu_packed::{GateLayout, SwigluPacked, SwigluPackedBackward, SwigluPackedForward};

/// What only backends need; public as part of [`crate::backend`].
pub(crate) mod kernels {
    pub use super::activation::ActivationKernels;
    pub use super::adamw::{AdamWCoefficients, AdamWKernels};
    pub use super::add::AddKernels;
    pub use super::append_kv::AppendKvKernels;
    pub use super::attention::{AttentionKernels, attention_offsets_faults};
    pub use super::attention_fp8::AttentionFp8Kernels;
    pub use super::causal_conv1d::CausalConv1dKernels;
    pub use super::clip::ClipKernels;
    pub use super::combine_tokens::CombineTokensKernels;
    pub use super::continuous_count::ContinuousCountKernels;
    pub use super::copy::CopyKernels;
    pub use super::cross_entropy::{CrossEntropyKernels, LossGradient, LossReduce, LossRows};
    pub use super::cross_entropy_one_pass::LossOnePass;
    pub use super::dispatch_tokens::DispatchTokensKernels;
    pub use super::embedding::EmbeddingKernels;
    pub use super::fill::FillKernels;
    #[doc(hidden)]
    pub use super::fusions::{Fusions, Gate, GateGradient, LinearLoss, RoutedSum};
    pub use super::grouped_linear::GroupedLinearKernels;
    pub use super::gru::GruKernels;
    pub use super::linear_attention::LinearAttentionKernels;
    pub use super::m2rnn::M2RnnKernels;
    pub use super::matmul::{MatmulKernels, MatrixLayout};
    pub use super::merge_attention::MergeAttentionKernels;
    pub use super::p_norm::PNormKernels;
    pub use super::pack_sequence::PackSequenceKernels;
    pub use super::paged_attention::{PagedAttentionFaults, PagedAttentionKernels};
    pub use super::project::ProjectKernels;
    pub use super::quantize_fp8::QuantizeFp8Kernels;
    pub use super::rmsnorm::RmsNormKernels;
    pub use super::rnn::RnnKernels;
    pub use super::rope::RopeKernels;
    pub use super::route::RouteKernels;
    pub use super::router_loss::{RouterLossKernels, RouterLossRows};
    pub use super::sample::SampleKernels;
    pub use super::sequences::offsets_fault;
    pub use super::sgd::SgdKernels;
    pub use super::softmax::SoftmaxKernels;
    pub use super::sort_by_expert::SortByExpertKernels;
    pub use super::sum_rows::SumRowsKernels;
    pub use super::swiglu::SwigluKernels;
}

/// What every op's module uses.
mod prelude {
    pub(super) use super::Write;
    pub(super) use crate::backend::{Backend, Checked};
    pub(super) use crate::check::Check;
    pub(super) use crate::dispatch::{Call, Need, StandIns, Visit};
    pub(super) use crate::{DType, Result, Stream, Tensor, View, ViewMut};
}

use crate::{Result, Stream, ViewMut};

/// Whether a result replaces what its buffer holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Write {
    /// Overwrite. The old values are never read.
    #[default]
    Set,
    /// Add in f32 and round once.
    Add,
}

/// Writes a sum that has no terms.
fn write_empty_sum(stream: &Stream, output: Option<ViewMut<'_>>, write: Write) -> Result<()> {
    match output {
        Some(output) if write == Write::Set => Fill::new(output, 0.0).run(stream),
        _ => Ok(()),
    }
}

/// `leading` with one more axis.
fn with_width(leading: &[usize], width: usize) -> Vec<usize> {
    [leading, &[width]].concat()
}
