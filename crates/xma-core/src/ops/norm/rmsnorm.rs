use crate::ops::prelude::*;

/// RMS normalisation over the last axis, with an optional residual added first.
///
/// ```text
/// sum  = x · multiplier + residual
/// rstd = 1 / √(mean(sum²) + eps)
/// y    = sum · rstd · (weight + weight_offset)
/// ```
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[1, 2], &[1.0f32, -3.0])?;
/// let residual = Tensor::full(&stream, DType::F32, &[1, 2], 1.0)?;
/// let op = RmsNorm::new(x.view(), 1e-6).residual(residual.view());
/// let out = xma::rmsnorm(&stream, op)?;
/// assert!((out.y.to_f32_vec()?[0] - 1.0).abs() < 1e-5);
///
/// let dy = Tensor::full(&stream, DType::F32, &[1, 2], 1.0)?;
/// let mut dx = Tensor::zeros(&stream, DType::F32, &[1, 2])?;
/// op.backward(dy.view(), out.rstd.view(), dx.view_mut()).run(&stream)?;
/// assert!((dx.to_f32_vec()?[0] - 0.5).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("rmsnorm", residual = "fused_residual_add_rmsnorm")]
pub struct RmsNorm<'a> {
    #[input([.., width])]
    x: View<'a>,
    /// Added to the mean square.
    #[option(NOT_NEGATIVE)]
    eps: f32,
    /// Scales each column of the result. Without it `weight_offset` has no effect.
    #[input([width], Contiguous)]
    weight: Option<View<'a>>,
    /// Added first, which makes this `fused_residual_add_rmsnorm`.
    #[input([.., width])]
    residual: Option<View<'a>>,
    /// Scales `x` before the residual is added.
    #[option(default = 1.0, FINITE)]
    multiplier: f32,
    /// Added to the weight: 1 in Gemma.
    #[option(default = 0.0, FINITE)]
    weight_offset: f32,
}

#[forward(kernel = rmsnorm)]
pub struct RmsNormForward<'a> {
    op: RmsNorm<'a>,
    /// The result, made from `sum` before that is rounded.
    #[output([.., width])]
    y: ViewMut<'a>,
    /// Backward needs it.
    #[saved([..], dtype = f32, Contiguous)]
    rstd: Option<ViewMut<'a>>,
    /// `x · multiplier + residual`: the next block's residual.
    #[output([.., width], dtype = wider(x, residual) | float)]
    sum: Option<ViewMut<'a>>,
}

#[backward(kernel = rmsnorm, rules)]
pub struct RmsNormBackward<'a> {
    op: RmsNorm<'a>,
    #[gradient]
    dy: View<'a>,
    #[saved]
    rstd: View<'a>,
    #[gradient]
    dsum: Option<View<'a>>,
    /// Says that the op was built on forward's `sum` in place of `x`, with no residual. That reads one tensor less, and
    /// neither `x` nor the residual has to be kept. The multiplier then scales only `dx`.
    #[option(default = false)]
    x_is_sum: bool,
    /// It is `multiplier` times that of the residual.
    #[gradient(dtype = dy | float)]
    dx: ViewMut<'a>,
    #[gradient(chosen)]
    dresidual: Option<ViewMut<'a>>,
    #[gradient(adds)]
    dweight: Option<ViewMut<'a>>,
}

/// Kernels for [`RmsNorm`]. There is at least one row. `weight`, `dweight` and `rstd` are contiguous, and the other
/// views have [`rows`](View::rows). A mean square outside f32's range must still give the right `y`.
pub trait RmsNormKernels {
    /// Sets `y`, and `rstd` and `sum` if given.
    fn forward(&self, stream: &Stream, call: Checked<RmsNormForward<'_>>) -> Result<()>;
    /// Sets `dx`, and `dresidual` and `dweight` if given.
    fn backward(&self, stream: &Stream, call: Checked<RmsNormBackward<'_>>) -> Result<()>;
}

impl RmsNormBackward<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        let (check, RmsNorm { residual, weight, .. }) = (sizes.check(), self.op);
        check.value("x_is_sum", true, !self.x_is_sum || residual.is_none(), "false when there is a residual")?;
        check.value("weight", "None", self.dweight.is_none() || weight.is_some(), "a weight, since `dweight` is given")
    }
}
