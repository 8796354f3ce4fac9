use crate::ops::prelude::*;
use crate::ops::write_empty_sum;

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
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct RmsNorm<'a> {
    /// `[..., width]`.
    pub x: View<'a>,
    /// Added to the mean square.
    pub eps: f32,
    /// `[width]`. Without it `y` is not scaled and `weight_offset` has no effect.
    pub weight: Option<View<'a>>,
    /// Of the shape of `x`.
    pub residual: Option<View<'a>>,
    /// Scales `x` before the residual is added.
    pub multiplier: f32,
    /// Added to the weight: 1 in Gemma.
    pub weight_offset: f32,
}

/// [`RmsNorm`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct RmsNormForward<'a> {
    /// The inputs.
    pub op: RmsNorm<'a>,
    /// The result, made from `sum` before that is rounded.
    pub y: ViewMut<'a>,
    /// f32, `[...]`. Backward needs it.
    pub rstd: Option<ViewMut<'a>>,
    /// The next block's residual.
    pub sum: Option<ViewMut<'a>>,
}

/// [`RmsNorm`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct RmsNormBackward<'a> {
    /// The inputs.
    pub op: RmsNorm<'a>,
    /// The gradient of `y`.
    pub dy: View<'a>,
    /// As forward wrote it.
    pub rstd: View<'a>,
    /// The gradient that arrives at `sum` from later ops.
    pub dsum: Option<View<'a>>,
    /// Whether `op.x` holds forward's `sum`.
    pub x_is_sum: bool,
    /// The gradient of `x`: `multiplier` times that of the residual.
    pub dx: ViewMut<'a>,
    /// The gradient of the residual.
    pub dresidual: Option<ViewMut<'a>>,
    /// The gradient of the weight.
    pub dweight: Option<ViewMut<'a>>,
    /// How `dweight` is written.
    pub dweight_write: Write,
}

/// Kernels for [`RmsNorm`]. There is at least one row. `weight`, `dweight` and `rstd` are contiguous, and the other
/// views have [`rows`](View::rows). A mean square outside f32's range must still give the right `y`.
pub trait RmsNormKernels {
    /// Sets `y`, and `rstd` and `sum` if given.
    fn forward(&self, stream: &Stream, call: Checked<RmsNormForward<'_>>) -> Result<()>;
    /// Sets `dx`, and `dresidual` and `dweight` if given.
    fn backward(&self, stream: &Stream, call: Checked<RmsNormBackward<'_>>) -> Result<()>;
}

impl<'a> RmsNorm<'a> {
    /// Normalises the rows of `x`.
    pub fn new(x: View<'a>, eps: f32) -> Self {
        Self { x, eps, weight: None, residual: None, multiplier: 1.0, weight_offset: 0.0 }
    }

    setters! {
        /// Scales each column of the result.
        weight: Some(View<'a>);
        /// Adds a residual first, which makes this `fused_residual_add_rmsnorm`.
        residual: Some(View<'a>);
        /// Scales `x` before the residual is added.
        multiplier: f32;
        /// Adds a number to the weight.
        weight_offset: f32;
    }

    /// Writes the result to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> RmsNormForward<'a> {
        RmsNormForward { op: self, y, rstd: None, sum: None }
    }

    /// Writes the gradient of `x` to `dx`.
    pub fn backward(self, dy: View<'a>, rstd: View<'a>, dx: ViewMut<'a>) -> RmsNormBackward<'a> {
        RmsNormBackward {
            op: self,
            dy,
            rstd,
            dsum: None,
            x_is_sum: false,
            dx,
            dresidual: None,
            dweight: None,
            dweight_write: Write::Set,
        }
    }

    fn check(&self) -> Check {
        Check(if self.residual.is_some() { "fused_residual_add_rmsnorm" } else { "rmsnorm" })
    }

    fn validate(&self) -> Result<(&[usize], usize)> {
        let check = self.check();
        let (leading, width) = check.rows("x", &self.x)?;
        check.floats("weight", self.weight, &[width])?;
        check.floats("residual", self.residual, self.x.shape())?;
        check.not_negative("eps", self.eps)?;
        check.finite("multiplier", self.multiplier)?;
        check.finite("weight_offset", self.weight_offset)?;
        Ok((leading, width))
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.x, Need::Rows)?;
        visit.input("residual", &mut self.residual, Need::Rows)?;
        visit.input("weight", &mut self.weight, Need::Contiguous)
    }
}

impl<'a> RmsNormForward<'a> {
    setters! {
        /// Also writes each row's `rstd`, for backward.
        rstd: Some(ViewMut<'a>);
        /// Also writes `x · multiplier + residual`.
        sum: Some(ViewMut<'a>);
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        let (check, (leading, _)) = (call.op.check(), call.op.validate()?);
        check.floats("y", &call.y, call.op.x.shape())?;
        check.floats("sum", &call.sum, call.op.x.shape())?;
        check.exactly("rstd", &call.rstd, DType::F32, leading)?;
        let stream = &call.begin(check.0, stream)?;
        if call.y.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::rmsnorm)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> RmsNormBackward<'a> {
    setters! {
        /// Adds the gradient that later ops send to `sum`.
        dsum: Some(View<'a>);
        /// Says that the op was built on forward's `sum` in place of `x`, with no residual. That reads one tensor
        /// less, and neither `x` nor the residual has to be kept. The multiplier then scales only `dx`.
        x_is_sum: bool;
        /// Also writes the residual's gradient. With a multiplier of 1 it equals `dx`.
        dresidual: Some(ViewMut<'a>);
        /// Also writes the weight's gradient.
        dweight: ViewMut<'a>, dweight_write;
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        let (check, (leading, width)) = (call.op.check(), call.op.validate()?);
        let shape = call.op.x.shape();
        check.floats("dy", call.dy, shape)?;
        check.floats("dsum", call.dsum, shape)?;
        check.exactly("rstd", call.rstd, DType::F32, leading)?;
        check.floats("dx", &call.dx, shape)?;
        check.floats("dresidual", &call.dresidual, shape)?;
        check.floats("dweight", &call.dweight, &[width])?;
        check.value(
            "x_is_sum",
            true,
            !call.x_is_sum || call.op.residual.is_none(),
            "false when there is a residual",
        )?;
        check.value(
            "weight",
            "None",
            call.dweight.is_none() || call.op.weight.is_some(),
            "a weight, since `dweight` is given",
        )?;
        let stream = &call.begin(check.0, stream)?;
        if call.dx.is_empty() {
            return write_empty_sum(stream, call.dweight, call.dweight_write);
        }
        let kernels = stream.kernels(Backend::rmsnorm)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for RmsNormForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, Need::Rows)?;
        visit.output("sum", &mut self.sum, Need::Rows)?;
        visit.output("rstd", &mut self.rstd, Need::Contiguous)
    }
}

impl<'a> Call<'a> for RmsNormBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::Rows)?;
        visit.input("dsum", &mut self.dsum, Need::Rows)?;
        visit.input("rstd", &mut self.rstd, Need::Contiguous)?;
        visit.output("dx", &mut self.dx, Need::Rows)?;
        visit.output("dresidual", &mut self.dresidual, Need::Rows)?;
        visit.written("dweight", &mut self.dweight, Need::Contiguous, self.dweight_write)
    }
}
