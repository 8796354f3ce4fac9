use crate::ops::prelude::*;

const CHECK: Check = Check("p_norm");

/// `y = (Σ |x · multiplier|ᵖ)^(1/p)` over the last axis, finite whenever the true norm is.
///
/// With an infinite `p` it is the largest magnitude, whose ties share the gradient equally. The gradient is 0 where `x` is 0.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[1, 2], &[3.0f32, -4.0])?;
/// let y = xma::p_norm(&stream, PNorm::new(x.view(), 2.0))?;
/// assert_eq!(y.to_f32_vec()?, [5.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct PNorm<'a> {
    /// `[..., width]`.
    pub x: View<'a>,
    /// Above 0, and may be infinite.
    pub p: f32,
    /// Scales `x`.
    pub multiplier: f32,
}

/// [`PNorm`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct PNormForward<'a> {
    /// The inputs.
    pub op: PNorm<'a>,
    /// `[...]`.
    pub y: ViewMut<'a>,
}

/// [`PNorm`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct PNormBackward<'a> {
    /// The inputs.
    pub op: PNorm<'a>,
    /// The gradient of `y`.
    pub dy: View<'a>,
    /// The gradient of `x`.
    pub dx: ViewMut<'a>,
}

/// Kernels for [`PNorm`]. `x` and `dx` have [`rows`](View::rows) and are not empty. `y` and `dy` are contiguous.
pub trait PNormKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<PNormForward<'_>>) -> Result<()>;
    /// Sets `dx`, working the norm out again.
    fn backward(&self, stream: &Stream, call: Checked<PNormBackward<'_>>) -> Result<()>;
}

impl<'a> PNorm<'a> {
    /// The `p`-norm of each row.
    pub fn new(x: View<'a>, p: f32) -> Self {
        Self { x, p, multiplier: 1.0 }
    }

    setters! {
        /// Scales `x`.
        multiplier: f32;
    }

    /// Validates the inputs and returns the shape of `y`: that of `x` without its last axis.
    pub fn output_shape(&self) -> Result<&[usize]> {
        CHECK.value("p", self.p, self.p > 0.0, "a number above 0, or infinity")?;
        CHECK.finite("multiplier", self.multiplier)?;
        Ok(CHECK.rows("x", &self.x)?.0)
    }

    /// Writes the norms to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> PNormForward<'a> {
        PNormForward { op: self, y }
    }

    /// Writes the gradient to `dx`.
    pub fn backward(self, dy: View<'a>, dx: ViewMut<'a>) -> PNormBackward<'a> {
        PNormBackward { op: self, dy, dx }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.x, Need::Rows)
    }
}

impl PNormForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        CHECK.floats("y", &call.y, call.op.output_shape()?)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.y.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::p_norm)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl PNormBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        CHECK.floats("dy", call.dy, call.op.output_shape()?)?;
        CHECK.floats("dx", &call.dx, call.op.x.shape())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.dx.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::p_norm)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for PNormForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, Need::Contiguous)
    }
}

impl<'a> Call<'a> for PNormBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::Contiguous)?;
        visit.output("dx", &mut self.dx, Need::Rows)
    }
}
