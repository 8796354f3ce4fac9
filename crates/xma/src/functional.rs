//! Forward passes that allocate their results, in the dtype of their first input unless the op says otherwise.

pub use xma_core::ops::functions::*;

use crate::ops::*;
use crate::{DType, Result, Stream, Tensor, View, ViewMut};

fn filled(
    stream: &Stream,
    dtype: DType,
    shape: &[usize],
    fill: impl FnOnce(ViewMut<'_>) -> Result<()>,
) -> Result<Tensor> {
    let mut tensor = Tensor::empty(stream, dtype, shape)?;
    fill(tensor.view_mut())?;
    Ok(tensor)
}

/// A contiguous copy of `x` in `dtype`; see [`CopyInto`].
pub fn cast(stream: &Stream, x: View<'_>, dtype: DType) -> Result<Tensor> {
    filled(stream, dtype, x.shape(), |y| CopyInto::new(x, y).run(stream))
}

/// Runs [`ContinuousCount`]. The counts are i64.
pub fn continuous_count(stream: &Stream, op: ContinuousCount<'_>, bins: usize) -> Result<Tensor> {
    filled(stream, DType::I64, &[bins], |counts| op.forward(counts).run(stream))
}

/// Packs `[batch, length, ...]` into `[tokens, ...]`; see [`PackSequence`].
pub fn pack_sequence(
    stream: &Stream,
    x: View<'_>,
    cu_seqlens: View<'_>,
    tokens: usize,
    side: PaddingSide,
) -> Result<Tensor> {
    let shape = [&[tokens], x.shape().get(2..).unwrap_or_default()].concat();
    filled(stream, x.dtype(), &shape, |y| PackSequence::pack(x, cu_seqlens, y).padding_side(side).run(stream))
}

/// Unpacks `[tokens, ...]` into `[batch, length, ...]`; see [`PackSequence`].
pub fn unpack_sequence(
    stream: &Stream,
    x: View<'_>,
    cu_seqlens: View<'_>,
    length: usize,
    side: PaddingSide,
) -> Result<Tensor> {
    let shape = [&[cu_seqlens.len().saturating_sub(1), length], x.shape().get(1..).unwrap_or_default()].concat();
    filled(stream, x.dtype(), &shape, |y| PackSequence::unpack(x, cu_seqlens, y).padding_side(side).run(stream))
}

/// The results of [`rmsnorm`].
#[derive(Debug)]
#[non_exhaustive]
pub struct RmsNormOutput {
    /// The normalised rows.
    pub y: Tensor,
    /// Each row's reciprocal root mean square, for backward.
    pub rstd: Tensor,
    /// With a residual, `x · multiplier + residual` in the wider dtype of the two.
    pub sum: Option<Tensor>,
}

/// Runs [`RmsNorm`]. With a residual this is `fused_residual_add_rmsnorm`, and with a gate `gated_rmsnorm`.
pub fn rmsnorm(stream: &Stream, op: RmsNorm<'_>) -> Result<RmsNormOutput> {
    let (mut y, mut rstd, mut sum) = match op.residual {
        Some(_) => op.allocate(stream).map(|[y, rstd, sum]| (y, rstd, Some(sum)))?,
        None => op.allocate(stream).map(|[y, rstd]| (y, rstd, None))?,
    };
    op.forward(y.view_mut()).rstd(rstd.view_mut()).sum(sum.as_mut().map(Tensor::view_mut)).run(stream)?;
    Ok(RmsNormOutput { y, rstd, sum })
}

/// The results of [`layer_norm`].
#[derive(Debug)]
#[non_exhaustive]
pub struct LayerNormOutput {
    /// The normalised rows.
    pub y: Tensor,
    /// Each row's reciprocal standard deviation, for backward.
    pub rstd: Tensor,
}

/// Runs [`LayerNorm`].
pub fn layer_norm(stream: &Stream, op: LayerNorm<'_>) -> Result<LayerNormOutput> {
    let [mut y, mut rstd] = op.allocate(stream)?;
    op.forward(y.view_mut()).rstd(rstd.view_mut()).run(stream)?;
    Ok(LayerNormOutput { y, rstd })
}

/// The results of [`cross_entropy`] and [`fused_linear_cross_entropy`].
#[derive(Debug)]
#[non_exhaustive]
pub struct LossOutput {
    /// The f32 loss.
    pub loss: Tensor,
    /// What backward takes.
    pub saved: Tensor,
}

/// Runs [`CrossEntropy`].
pub fn cross_entropy(stream: &Stream, op: CrossEntropy<'_>) -> Result<LossOutput> {
    let [mut loss, mut saved] = op.allocate(stream)?;
    op.forward(loss.view_mut()).saved(saved.view_mut()).run(stream)?;
    Ok(LossOutput { loss, saved })
}

/// Runs [`FusedLinearCrossEntropy`] for training. For the loss alone, its own `forward` does a third of the work.
pub fn fused_linear_cross_entropy(stream: &Stream, op: FusedLinearCrossEntropy<'_>) -> Result<LossOutput> {
    let [mut loss, mut saved] = op.allocate(stream)?;
    op.forward(loss.view_mut()).saved(saved.view_mut()).run(stream)?;
    Ok(LossOutput { loss, saved })
}

/// The results of [`linear_log_probs`], each with an entry for every label.
#[derive(Debug)]
#[non_exhaustive]
pub struct LogProbsOutput {
    /// The label's f32 log-probability.
    pub log_probs: Tensor,
    /// The f32 entropy, in nats.
    pub entropy: Tensor,
    /// The likeliest class, as i32.
    pub top: Tensor,
}

/// Runs [`LinearLogProbs`].
pub fn linear_log_probs(stream: &Stream, op: LinearLogProbs<'_>) -> Result<LogProbsOutput> {
    let [mut log_probs, mut entropy, mut top] = op.allocate(stream)?;
    op.forward(log_probs.view_mut(), entropy.view_mut(), top.view_mut()).run(stream)?;
    Ok(LogProbsOutput { log_probs, entropy, top })
}

/// The results of [`m2rnn`].
#[derive(Debug)]
#[non_exhaustive]
pub struct M2RnnOutput {
    /// Each token's output.
    pub y: Tensor,
    /// The f32 state after each sequence.
    pub final_state: Tensor,
    /// What backward recomputes the states from.
    pub checkpoints: Tensor,
}

/// Runs [`M2Rnn`].
pub fn m2rnn(stream: &Stream, op: M2Rnn<'_>) -> Result<M2RnnOutput> {
    let [mut y, mut final_state, mut checkpoints] = op.allocate(stream)?;
    op.forward(y.view_mut()).final_state(final_state.view_mut()).checkpoints(checkpoints.view_mut()).run(stream)?;
    Ok(M2RnnOutput { y, final_state, checkpoints })
}

/// The results of [`rnn`], [`gru`], [`linear_attention`] and [`causal_conv1d`].
#[derive(Debug)]
#[non_exhaustive]
pub struct RecurrentOutput {
    /// Each token's output.
    pub y: Tensor,
    /// The f32 state after each sequence.
    pub final_state: Tensor,
}

/// Runs [`Rnn`].
pub fn rnn(stream: &Stream, op: Rnn<'_>) -> Result<RecurrentOutput> {
    let [mut y, mut final_state] = op.allocate(stream)?;
    op.forward(y.view_mut()).final_state(final_state.view_mut()).run(stream)?;
    Ok(RecurrentOutput { y, final_state })
}

/// Runs [`Gru`].
pub fn gru(stream: &Stream, op: Gru<'_>) -> Result<RecurrentOutput> {
    let [mut y, mut final_state] = op.allocate(stream)?;
    op.forward(y.view_mut()).final_state(final_state.view_mut()).run(stream)?;
    Ok(RecurrentOutput { y, final_state })
}

/// Runs [`LinearAttention`].
pub fn linear_attention(stream: &Stream, op: LinearAttention<'_>) -> Result<RecurrentOutput> {
    let [mut y, mut final_state] = op.allocate(stream)?;
    op.forward(y.view_mut()).final_state(final_state.view_mut()).run(stream)?;
    Ok(RecurrentOutput { y, final_state })
}

/// Runs [`GatedScan`].
pub fn gated_scan(stream: &Stream, op: GatedScan<'_>) -> Result<RecurrentOutput> {
    let [mut y, mut final_state] = op.allocate(stream)?;
    op.forward(y.view_mut()).final_state(final_state.view_mut()).run(stream)?;
    Ok(RecurrentOutput { y, final_state })
}

/// Runs [`CausalConv1d`].
pub fn causal_conv1d(stream: &Stream, op: CausalConv1d<'_>) -> Result<RecurrentOutput> {
    let [mut y, mut final_state] = op.allocate(stream)?;
    op.forward(y.view_mut()).final_state(final_state.view_mut()).run(stream)?;
    Ok(RecurrentOutput { y, final_state })
}

/// The results of [`attention`].
#[derive(Debug)]
#[non_exhaustive]
pub struct AttentionOutput {
    /// The attended values.
    pub y: Tensor,
    /// Each query's log-sum-exp, in f32, which backward needs.
    pub lse: Tensor,
}

impl AttentionOutput {
    pub(crate) fn empty(stream: &Stream, dtype: DType, shape: &[usize]) -> Result<Self> {
        let lse = Tensor::empty(stream, DType::F32, &shape[..shape.len() - 1])?;
        Ok(Self { y: Tensor::empty(stream, dtype, shape)?, lse })
    }
}

/// Runs [`Attention`].
pub fn attention(stream: &Stream, op: Attention<'_>) -> Result<AttentionOutput> {
    let [mut y, mut lse] = op.allocate(stream)?;
    op.forward(y.view_mut()).lse(lse.view_mut()).run(stream)?;
    Ok(AttentionOutput { y, lse })
}

/// The results of [`quantize_fp8`].
#[derive(Debug)]
#[non_exhaustive]
pub struct QuantizeFp8Output {
    /// The FP8 values.
    pub values: Tensor,
    /// Each block's f32 scale.
    pub scales: Tensor,
}

impl QuantizeFp8Output {
    /// Both, as [`AttentionFp8`] takes them.
    pub fn view(&self) -> Fp8Blocks<'_> {
        Fp8Blocks::new(self.values.view(), self.scales.view())
    }
}

/// Runs [`QuantizeFp8`].
pub fn quantize_fp8(stream: &Stream, op: QuantizeFp8<'_>) -> Result<QuantizeFp8Output> {
    let [mut values, mut scales] = op.allocate(stream)?;
    op.forward(values.view_mut(), scales.view_mut()).run(stream)?;
    Ok(QuantizeFp8Output { values, scales })
}

/// Runs [`AttentionFp8`], with `y` in f16 or bf16.
pub fn attention_fp8(stream: &Stream, op: AttentionFp8<'_>, dtype: DType) -> Result<AttentionOutput> {
    let AttentionShape { sequences, queries, heads, value, .. } = op.shape()?;
    let mut out = AttentionOutput::empty(stream, dtype, &[sequences, queries, heads, value])?;
    op.forward(out.y.view_mut()).lse(out.lse.view_mut()).run(stream)?;
    Ok(out)
}

/// The results of [`route`].
#[derive(Debug)]
#[non_exhaustive]
pub struct RouteOutput {
    /// Each token's experts, in i32.
    pub experts: Tensor,
    /// Their f32 weights.
    pub weights: Tensor,
}

/// Runs [`Route`].
pub fn route(stream: &Stream, op: Route<'_>) -> Result<RouteOutput> {
    let [mut experts, mut weights] = op.allocate(stream)?;
    op.forward(experts.view_mut(), weights.view_mut()).run(stream)?;
    Ok(RouteOutput { experts, weights })
}

/// The results of [`sort_by_expert`], all i32.
#[derive(Debug)]
#[non_exhaustive]
pub struct SortByExpertOutput {
    /// The choice at each sorted place.
    pub order: Tensor,
    /// The sorted place of each choice.
    pub places: Tensor,
    /// Where each expert's places start, and where the last one's end.
    pub offsets: Tensor,
}

/// Runs [`SortByExpert`] for this number of experts.
pub fn sort_by_expert(stream: &Stream, op: SortByExpert<'_>, experts: usize) -> Result<SortByExpertOutput> {
    let indices = |shape: &[usize]| Tensor::empty(stream, DType::I32, shape);
    let (mut order, mut places, mut offsets) =
        (indices(&[op.experts.len()])?, indices(op.experts.shape())?, indices(&[experts.saturating_add(1)])?);
    op.forward(order.view_mut(), places.view_mut(), offsets.view_mut()).run(stream)?;
    Ok(SortByExpertOutput { order, places, offsets })
}

/// The results of [`moe`].
#[derive(Debug)]
#[non_exhaustive]
pub struct MoeOutput {
    /// Each token's output.
    pub y: Tensor,
    /// The router's logits and choices, and what backward takes.
    pub saved: MoeSaved,
}

/// Runs [`Moe`].
pub fn moe(stream: &Stream, op: Moe<'_>) -> Result<MoeOutput> {
    let [mut y] = op.allocate(stream)?;
    let saved = op.forward(y.view_mut()).run(stream)?;
    Ok(MoeOutput { y, saved })
}

/// The results of [`swiglu_mlp`].
#[derive(Debug)]
#[non_exhaustive]
pub struct SwigluMlpOutput {
    /// The result.
    pub y: Tensor,
    /// What backward needs. [`SwigluMlp::forward`] need not write it.
    pub hidden: Tensor,
}

/// Runs [`SwigluMlp`].
pub fn swiglu_mlp(stream: &Stream, op: SwigluMlp<'_>) -> Result<SwigluMlpOutput> {
    let [mut y, mut hidden] = op.allocate(stream)?;
    op.forward(y.view_mut()).hidden(hidden.view_mut()).run(stream)?;
    Ok(SwigluMlpOutput { y, hidden })
}

/// Runs [`GlobalNorm`].
pub fn global_norm(stream: &Stream, op: GlobalNorm<'_>) -> Result<Tensor> {
    filled(stream, DType::F32, &[], |norm| op.forward(norm).run(stream))
}

/// Scales `gradients` in place so that their joint norm is at most `max_norm`, and returns the norm that they had.
pub fn clip_grad_norm(stream: &Stream, gradients: &mut [ViewMut<'_>], max_norm: f32) -> Result<Tensor> {
    let norm = global_norm(stream, GlobalNorm::new(gradients.iter().map(ViewMut::view)))?;
    Clip::new(norm.view(), max_norm).apply(gradients.iter_mut().map(ViewMut::reborrow)).run(stream)?;
    Ok(norm)
}
