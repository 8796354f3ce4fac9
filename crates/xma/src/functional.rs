//! Forward passes that allocate their results, in the dtype of their first input.

use crate::ops::{
    Activate, Add, Clip, CopyInto, CrossEntropy, Embedding, FusedLinearCrossEntropy, GlobalNorm, Linear, M2Rnn, Matmul,
    RmsNorm, Swiglu, SwigluPacked,
};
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

/// Runs [`Add`].
pub fn add(stream: &Stream, op: Add<'_>) -> Result<Tensor> {
    filled(stream, op.a.dtype(), op.a.shape(), |y| op.forward(y).run(stream))
}

/// Runs [`Activate`].
pub fn activate(stream: &Stream, op: Activate<'_>) -> Result<Tensor> {
    filled(stream, op.x.dtype(), op.x.shape(), |y| op.forward(y).run(stream))
}

/// Runs [`Swiglu`].
pub fn swiglu(stream: &Stream, op: Swiglu<'_>) -> Result<Tensor> {
    filled(stream, op.gate.dtype(), op.gate.shape(), |y| op.forward(y).run(stream))
}

/// Runs [`SwigluPacked`].
pub fn swiglu_packed(stream: &Stream, op: SwigluPacked<'_>) -> Result<Tensor> {
    filled(stream, op.x.dtype(), &op.output_shape()?, |y| op.forward(y).run(stream))
}

/// Runs [`Embedding`].
pub fn embedding(stream: &Stream, op: Embedding<'_>) -> Result<Tensor> {
    filled(stream, op.table.dtype(), &op.output_shape()?, |y| op.forward(y).run(stream))
}

/// Runs [`Matmul`].
pub fn matmul(stream: &Stream, op: Matmul<'_>) -> Result<Tensor> {
    filled(stream, op.a.dtype(), &op.output_shape()?, |y| op.forward(y).run(stream))
}

/// Runs [`Linear`].
pub fn linear(stream: &Stream, op: Linear<'_>) -> Result<Tensor> {
    filled(stream, op.x.dtype(), &op.output_shape()?, |y| op.forward(y).run(stream))
}

/// The results of [`rmsnorm`].
#[derive(Debug)]
#[non_exhaustive]
pub struct RmsNormOutput {
    /// The normalised rows.
    pub y: Tensor,
    /// Each row's reciprocal root mean square, for backward.
    pub rstd: Tensor,
    /// With a residual, `x · multiplier + residual` in the residual's dtype.
    pub sum: Option<Tensor>,
}

/// Runs [`RmsNorm`]. With a residual this is `fused_residual_add_rmsnorm`.
pub fn rmsnorm(stream: &Stream, op: RmsNorm<'_>) -> Result<RmsNormOutput> {
    let shape = op.x.shape();
    let mut y = Tensor::empty(stream, op.x.dtype(), shape)?;
    let mut rstd = Tensor::empty(stream, DType::F32, &shape[..shape.len().saturating_sub(1)])?;
    let mut sum = op.residual.map(|residual| Tensor::empty(stream, residual.dtype(), shape)).transpose()?;
    op.forward(y.view_mut()).rstd(rstd.view_mut()).sum(sum.as_mut().map(Tensor::view_mut)).run(stream)?;
    Ok(RmsNormOutput { y, rstd, sum })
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

impl LossOutput {
    fn empty(stream: &Stream, shape: &[usize], saved_len: usize) -> Result<Self> {
        Ok(Self {
            loss: Tensor::empty(stream, DType::F32, shape)?,
            saved: Tensor::empty(stream, DType::F32, &[saved_len])?,
        })
    }
}

/// Runs [`CrossEntropy`].
pub fn cross_entropy(stream: &Stream, op: CrossEntropy<'_>) -> Result<LossOutput> {
    let mut out = LossOutput::empty(stream, op.output_shape()?, op.saved_len())?;
    op.forward(out.loss.view_mut()).saved(out.saved.view_mut()).run(stream)?;
    Ok(out)
}

/// Runs [`FusedLinearCrossEntropy`] for training. For the loss alone, its own `forward` does a third of the work.
pub fn fused_linear_cross_entropy(stream: &Stream, op: FusedLinearCrossEntropy<'_>) -> Result<LossOutput> {
    let mut out = LossOutput::empty(stream, op.output_shape()?, op.saved_len())?;
    op.forward(out.loss.view_mut()).saved(out.saved.view_mut()).run(stream)?;
    Ok(out)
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
    let shape = op.shape()?;
    let mut y = Tensor::empty(stream, op.q.dtype(), &op.output_shape()?)?;
    let mut final_state = Tensor::empty(stream, DType::F32, &shape.state())?;
    let mut checkpoints = Tensor::empty(stream, DType::F32, &shape.checkpoints())?;
    op.forward(y.view_mut()).final_state(final_state.view_mut()).checkpoints(checkpoints.view_mut()).run(stream)?;
    Ok(M2RnnOutput { y, final_state, checkpoints })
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
