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

#[macro_use]
mod tables;

pub(crate) mod basic {
    pub(crate) mod add;
    pub(crate) mod copy;
    pub(crate) mod embedding;
    pub(crate) mod fill;
    pub(crate) mod hidden;
    pub(crate) mod linear;
    pub(crate) mod matmul;
    pub(crate) mod pack_sequence;
    pub(crate) mod project;
    pub(crate) mod sample;
    pub(crate) mod sum_rows;
}

pub(crate) mod norm {
    pub(crate) mod layer_norm;
    pub(crate) mod p_norm;
    pub(crate) mod rmsnorm;
    pub(crate) mod softmax;
}

pub(crate) mod gate {
    pub(crate) mod activation;
    pub(crate) mod swiglu;
    pub(crate) mod swiglu_mlp;
    pub(crate) mod swiglu_mlp_packed;
    pub(crate) mod swiglu_packed;
}

pub(crate) mod loss {
    pub(crate) mod cross_entropy;
    pub(crate) mod cross_entropy_one_pass;
    pub(crate) mod fused_linear_cross_entropy;
    pub(crate) mod kept_logits;
    pub(crate) mod linear_log_probs;
    pub(crate) mod linear_loss_pass;
}

pub(crate) mod recurrent {
    pub(crate) mod causal_conv1d;
    pub(crate) mod gated_kernels;
    pub(crate) mod gated_scan;
    pub(crate) mod gates;
    pub(crate) mod gru;
    pub(crate) mod linear_attention;
    pub(crate) mod m2rnn;
    pub(crate) mod rnn;
    pub(crate) mod sequences;
    pub(crate) mod steps;
}

pub(crate) mod attention {
    pub(crate) mod append_kv;
    pub(crate) mod attention;
    pub(crate) mod attention_fp8;
    pub(crate) mod dropout;
    pub(crate) mod merge_attention;
    pub(crate) mod paged_attention;
    pub(crate) mod quantize_fp8;
    pub(crate) mod rope;
    pub(crate) mod rope_qk;
}

pub(crate) mod moe {
    pub(crate) mod combine_tokens;
    pub(crate) mod continuous_count;
    pub(crate) mod dispatch_tokens;
    pub(crate) mod down_projection;
    pub(crate) mod grouped_linear;
    pub(crate) mod moe;
    pub(crate) mod moe_step;
    pub(crate) mod route;
    pub(crate) mod router_loss;
    pub(crate) mod sort_by_expert;
    pub(crate) mod up_projection;
}

pub(crate) mod quantized {
    pub(crate) mod dequantize;
    pub(crate) mod linear;
    pub(crate) mod moe_step;
    pub(crate) mod weight;
}

pub(crate) mod optim {
    pub(crate) mod adamw;
    pub(crate) mod clip;
    pub(crate) mod sgd;
}

#[allow(missing_docs, reason = "internal")]
pub(crate) mod fused_products;

pub use attention::append_kv::{AppendKv, AppendKvForward, KvCacheMut};
pub use attention::attention::{Attention, AttentionBackward, AttentionForward, AttentionShape};
pub use attention::attention_fp8::{AttentionFp8, AttentionFp8Forward, Fp8Blocks};
pub use attention::merge_attention::MergeAttention;
pub use attention::paged_attention::{PagedAttention, PagedAttentionForward, PagedAttentionShape};
pub use attention::quantize_fp8::{QuantizeFp8, QuantizeFp8Forward};
pub use attention::rope::{Rope, RopeBackward, RopeForward, Rotary};
pub use attention::rope_qk::{RopeQk, RopeQkBackward, RopeQkForward};
pub use basic::add::{Add, AddForward};
pub use basic::copy::CopyInto;
pub use basic::embedding::{Embedding, EmbeddingBackward, EmbeddingForward};
pub use basic::fill::Fill;
pub use basic::hidden::Hidden;
pub use basic::linear::{Linear, LinearBackward, LinearForward};
pub use basic::matmul::{Matmul, MatmulBackward, MatmulForward};
pub use basic::pack_sequence::{PackSequence, PaddingSide};
pub use basic::project::{HeadOptions, Project, ProjectForward, Projected};
pub use basic::sample::{Sample, SampleForward};
pub use basic::sum_rows::{SumRows, SumRowsForward};
pub use gate::activation::{Activate, ActivateBackward, ActivateForward, Activation};
pub use gate::swiglu::{Swiglu, SwigluBackward, SwigluForward};
pub use gate::swiglu_mlp::{SwigluMlp, SwigluMlpBackward, SwigluMlpForward};
pub use gate::swiglu_packed::{GateLayout, SwigluPacked, SwigluPackedBackward, SwigluPackedForward};
pub use loss::cross_entropy::{CrossEntropy, CrossEntropyBackward, CrossEntropyForward, LossOptions, Reduction};
pub use loss::cross_entropy_one_pass::CrossEntropyOnePass;
pub use loss::fused_linear_cross_entropy::{
    FusedLinearCrossEntropy, FusedLinearCrossEntropyBackward, FusedLinearCrossEntropyForward,
};
pub use loss::linear_log_probs::{LinearLogProbs, LinearLogProbsBackward, LinearLogProbsForward};
pub use moe::combine_tokens::{CombineTokens, CombineTokensBackward, CombineTokensForward};
pub use moe::continuous_count::{ContinuousCount, ContinuousCountForward};
pub use moe::dispatch_tokens::{DispatchTokens, DispatchTokensBackward, DispatchTokensForward};
pub use moe::grouped_linear::{GroupedLinear, GroupedLinearBackward, GroupedLinearForward};
pub use moe::moe::{Moe, MoeBackward, MoeForward, MoeSaved};
pub use moe::moe_step::{MoeStep, MoeStepForward};
pub use moe::route::{Route, RouteBackward, RouteForward, Scoring};
pub use moe::router_loss::{RouterLoss, RouterLossBackward, RouterLossForward};
pub use moe::sort_by_expert::{SortByExpert, SortByExpertForward};
pub use norm::layer_norm::{LayerNorm, LayerNormBackward, LayerNormForward};
pub use norm::p_norm::{PNorm, PNormBackward, PNormForward};
pub use norm::rmsnorm::{RmsNorm, RmsNormBackward, RmsNormForward};
pub use norm::softmax::{Softmax, SoftmaxBackward, SoftmaxForward};
pub use optim::adamw::{AdamW, AdamWParameter, AdamWStep};
pub use optim::clip::{Clip, ClipApply, GlobalNorm, GlobalNormForward};
pub use optim::sgd::{Sgd, SgdParameter, SgdStep};
pub use quantized::dequantize::{Dequantize, DequantizeForward};
pub use quantized::linear::{QuantizedLinear, QuantizedLinearBackward, QuantizedLinearForward};
pub use quantized::moe_step::{QuantizedMoeStep, QuantizedMoeStepForward};
pub use quantized::weight::{Quantized, Weight};
pub use recurrent::causal_conv1d::{CausalConv1d, CausalConv1dBackward, CausalConv1dForward, CausalConv1dShape};
pub use recurrent::gated_scan::{GatedScan, GatedScanBackward, GatedScanForward, GatedStep, GatedStepForward};
pub use recurrent::gru::{Gru, GruBackward, GruForward};
pub use recurrent::linear_attention::{
    LinearAttention, LinearAttentionBackward, LinearAttentionForward, LinearAttentionShape,
};
pub use recurrent::m2rnn::{M2Rnn, M2RnnBackward, M2RnnForward, M2RnnShape};
pub use recurrent::rnn::{Rnn, RnnBackward, RnnForward, RnnShape};
pub use recurrent::steps::{
    CausalConv1dStep, CausalConv1dStepForward, GruStep, GruStepForward, M2RnnStep, M2RnnStepForward, RnnStep,
    RnnStepForward,
};

/// What only backends need; public as part of [`crate::backend`].
pub(crate) mod kernels {
    pub use super::attention::append_kv::AppendKvKernels;
    pub use super::attention::attention::{AttentionKernels, attention_offsets_faults};
    pub use super::attention::attention_fp8::AttentionFp8Kernels;
    pub use super::attention::dropout::{Dropout, DropoutMask};
    pub use super::attention::merge_attention::MergeAttentionKernels;
    pub use super::attention::paged_attention::{PagedAttentionFaults, PagedAttentionKernels};
    pub use super::attention::quantize_fp8::QuantizeFp8Kernels;
    pub use super::attention::rope::RopeKernels;
    pub use super::attention::rope_qk::RopeQkKernels;
    pub use super::basic::add::AddKernels;
    pub use super::basic::copy::CopyKernels;
    pub use super::basic::embedding::EmbeddingKernels;
    pub use super::basic::fill::FillKernels;
    pub use super::basic::matmul::{MatmulKernels, MatrixLayout};
    pub use super::basic::pack_sequence::PackSequenceKernels;
    pub use super::basic::project::ProjectKernels;
    pub use super::basic::sample::SampleKernels;
    pub use super::basic::sum_rows::SumRowsKernels;
    pub use super::gate::activation::ActivationKernels;
    pub use super::gate::swiglu::SwigluKernels;
    pub use super::loss::cross_entropy::{CrossEntropyKernels, LossGradient, LossReduce, LossRows};
    pub use super::loss::cross_entropy_one_pass::LossOnePass;
    pub use super::loss::linear_loss_pass::{FewRows, LinearLossKernels, LossEntropy, LossOrder, RowSummaries};
    pub use super::moe::combine_tokens::CombineTokensKernels;
    pub use super::moe::continuous_count::ContinuousCountKernels;
    pub use super::moe::dispatch_tokens::DispatchTokensKernels;
    pub use super::moe::grouped_linear::GroupedLinearKernels;
    pub use super::moe::moe_step::RoutedStep;
    pub use super::moe::route::RouteKernels;
    pub use super::moe::router_loss::{RouterLossKernels, RouterLossMarks, RouterLossRows};
    pub use super::moe::sort_by_expert::SortByExpertKernels;
    pub use super::norm::p_norm::PNormKernels;
    pub use super::norm::rmsnorm::RmsNormKernels;
    pub use super::norm::softmax::SoftmaxKernels;
    pub use super::optim::adamw::{AdamWCoefficients, AdamWKernels};
    pub use super::optim::clip::ClipKernels;
    pub use super::optim::sgd::SgdKernels;
    pub use super::quantized::dequantize::QuantizedKernels;
    pub use super::recurrent::causal_conv1d::CausalConv1dKernels;
    pub use super::recurrent::gated_kernels::{
        GatedScanKernels, Gates, GatesBackward, GatesForward, Pool, QK_NORM_EPS, Scan, ScanBackward, ScanForward,
        ScanShape,
    };
    pub use super::recurrent::gru::GruKernels;
    pub use super::recurrent::linear_attention::LinearAttentionKernels;
    pub use super::recurrent::m2rnn::M2RnnKernels;
    pub use super::recurrent::rnn::RnnKernels;
    pub use super::recurrent::sequences::offsets_fault;
    pub use super::recurrent::steps::{StepKernels, slots_fault};
}

/// Hands `callback` each [`Backend`](crate::backend::Backend) accessor that every backend of ours has, with its trait.
#[doc(hidden)]
#[macro_export]
macro_rules! with_kernel_traits {
    ($($callback:ident)::+) => { $($callback)::+! {
        activation: ActivationKernels, adamw: AdamWKernels, add: AddKernels, append_kv: AppendKvKernels,
        attention: AttentionKernels, causal_conv1d: CausalConv1dKernels, clip: ClipKernels,
        combine_tokens: CombineTokensKernels, continuous_count: ContinuousCountKernels, copy: CopyKernels,
        cross_entropy: CrossEntropyKernels, dispatch_tokens: DispatchTokensKernels, embedding: EmbeddingKernels,
        fill: FillKernels, gated_scan: GatedScanKernels, grouped_linear: GroupedLinearKernels, gru: GruKernels,
        linear_attention: LinearAttentionKernels, linear_loss: LinearLossKernels, m2rnn: M2RnnKernels,
        matmul: MatmulKernels, quantized: QuantizedKernels,
        merge_attention: MergeAttentionKernels, p_norm: PNormKernels, pack_sequence: PackSequenceKernels,
        paged_attention: PagedAttentionKernels, project: ProjectKernels, quantize_fp8: QuantizeFp8Kernels,
        rmsnorm: RmsNormKernels, rnn: RnnKernels, rope: RopeKernels, rope_qk: RopeQkKernels, route: RouteKernels,
        router_loss: RouterLossKernels, sample: SampleKernels, sgd: SgdKernels, softmax: SoftmaxKernels,
        sort_by_expert: SortByExpertKernels, steps: StepKernels, sum_rows: SumRowsKernels, swiglu: SwigluKernels,
    }};
}

// The ops that adapters find by name, with their passes.
declarations! {
    activation: ActivateForward, ActivateBackward;
    add: AddForward;
    append_kv: AppendKvForward;
    attention: AttentionForward, AttentionBackward;
    attention_fp8: FlatAttentionFp8Forward;
    causal_conv1d: CausalConv1dForward, CausalConv1dBackward;
    causal_conv1d_step: CausalConv1dStepForward;
    combine_tokens: CombineTokensForward, CombineTokensBackward;
    continuous_count: ContinuousCountForward;
    copy: CopyInto;
    cross_entropy: CrossEntropyForward, CrossEntropyBackward;
    cross_entropy_in_place: OnePassInPlace;
    cross_entropy_one_pass: OnePass;
    dequantize: DequantizeForward;
    dispatch_tokens: DispatchTokensForward, DispatchTokensBackward;
    down_projection: DownProjectionForward, DownProjectionBackward;
    embedding: EmbeddingForward, EmbeddingBackward;
    fill: Fill;
    fused_linear_cross_entropy: FusedLinearCrossEntropyForward, FusedLinearCrossEntropyBackward;
    gated_scan: GatedScanForward, GatedScanBackward;
    gated_step: GatedStepForward;
    grouped_linear: GroupedLinearForward, GroupedLinearBackward;
    gru: GruForward, GruBackward;
    gru_step: GruStepForward;
    layer_norm: LayerNormForward, LayerNormBackward;
    linear: LinearForward, LinearBackward;
    linear_attention: LinearAttentionForward, LinearAttentionBackward;
    linear_log_probs: LinearLogProbsForward, LinearLogProbsBackward;
    m2rnn: M2RnnForward, M2RnnBackward;
    m2rnn_step: M2RnnStepForward;
    matmul: MatmulForward, MatmulBackward;
    merge_attention: MergeAttention;
    moe: MoeForward, MoeBackward;
    moe_step: MoeStepForward;
    p_norm: PNormForward, PNormBackward;
    pack_sequence: Pack;
    packed_swiglu_mlp: PackedSwigluMlpForward, PackedSwigluMlpBackward;
    paged_attention: PagedAttentionForward;
    quantize_fp8: QuantizeFp8Forward;
    quantized_linear: QuantizedLinearForward, QuantizedLinearBackward;
    rmsnorm: RmsNormForward, RmsNormBackward;
    rnn: RnnForward, RnnBackward;
    rnn_step: RnnStepForward;
    rope: RopeForward, RopeBackward;
    rope_qk: RopeQkForward, RopeQkBackward;
    route: RouteForward, RouteBackward;
    router_loss: RouterLossForward, RouterLossBackward;
    sample: SampleForward;
    softmax: SoftmaxForward, SoftmaxBackward;
    sort_by_expert: SortByExpertForward;
    sum_rows: SumRowsForward;
    swiglu: SwigluForward, SwigluBackward;
    swiglu_mlp: SwigluMlpForward, SwigluMlpBackward;
    swiglu_packed: SwigluPackedForward, SwigluPackedBackward;
    unpack_sequence: Unpack;
    up_projection: UpProjectionForward, UpProjectionBackward;
}

// The functions of `xma` whose ops have one output.
functions! {
    activate(Activate), add(Add), combine_tokens(CombineTokens), dispatch_tokens(DispatchTokens), embedding(Embedding),
    grouped_linear(GroupedLinear), linear(Linear), matmul(Matmul), p_norm(PNorm), paged_attention(PagedAttention),
    rope(Rope), router_loss(RouterLoss), sample(Sample), softmax(Softmax), swiglu(Swiglu), swiglu_packed(SwigluPacked),
    dequantize(Dequantize), quantized_linear(QuantizedLinear),
}

/// What every op's module uses.
mod prelude {
    pub(super) use xma_macros::{backward, forward, op};

    pub(super) use super::Write;
    pub(super) use crate::backend::{Backend, Checked};
    pub(super) use crate::signature::*;
    pub(super) use crate::{DType, Result, Stream, Tensor, View, ViewMut};
}

use attention::attention_fp8::FlatAttentionFp8Forward;
use basic::pack_sequence::{Pack, Unpack};
use gate::swiglu_mlp_packed::{PackedSwigluMlpBackward, PackedSwigluMlpForward};
use loss::cross_entropy_one_pass::{OnePass, OnePassInPlace};
use moe::down_projection::{DownProjectionBackward, DownProjectionForward};
use moe::up_projection::{UpProjectionBackward, UpProjectionForward};

/// Whether a result replaces what its buffer holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Write {
    /// Overwrite. The old values are never read.
    #[default]
    Set,
    /// Add in f32 and round once.
    Add,
}

/// The scale of attention's scores: `1 / √key` unless one is given.
fn score_scale(scale: Option<f32>, q: crate::View<'_>) -> f32 {
    scale.unwrap_or_else(|| (q.shape().last().copied().unwrap_or(1) as f32).sqrt().recip())
}
