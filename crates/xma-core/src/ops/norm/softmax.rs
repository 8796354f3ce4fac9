use crate::ops::prelude::*;

const CHECK: Check = Check("softmax");

/// `y = softmax(x · multiplier)` over the last axis.
///
/// -inf in `x` stays masked under any multiplier, and a row that is masked throughout gives zeros.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[1, 3], &[1.0, f32::NEG_INFINITY, 1.0])?;
/// let y = xma::softmax(&stream, Softmax::new(x.view()))?;
/// assert_eq!(y.to_f32_vec()?, [0.5, 0.0, 0.5]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Softmax<'a> {
    /// `[..., width]`.
    pub x: View<'a>,
    /// Scales the logits.
    pub multiplier: f32,
}

/// [`Softmax`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct SoftmaxForward<'a> {
    /// The inputs.
    pub op: Softmax<'a>,
    /// The probabilities.
    pub y: ViewMut<'a>,
}

/// [`Softmax`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct SoftmaxBackward<'a> {
    /// The inputs.
    pub op: Softmax<'a>,
    /// The gradient of `y`.
    pub dy: View<'a>,
    /// As forward wrote it.
    pub y: View<'a>,
    /// The gradient of `x`.
    pub dx: ViewMut<'a>,
}

/// Kernels for [`Softmax`]. Every view has [`rows`](View::rows) and is not empty.
pub trait SoftmaxKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<SoftmaxForward<'_>>) -> Result<()>;
    /// Sets `dx = multiplier · y · (dy − Σ y · dy)`.
    fn backward(&self, stream: &Stream, call: Checked<SoftmaxBackward<'_>>) -> Result<()>;
}

impl<'a> Softmax<'a> {
    /// The softmax of each row.
    pub fn new(x: View<'a>) -> Self {
        Self { x, multiplier: 1.0 }
    }

    setters! {
        /// Scales the logits.
        multiplier: f32;
    }

    fn validate(&self) -> Result<&[usize]> {
        CHECK.rows("x", &self.x)?;
        CHECK.finite("multiplier", self.multiplier)?;
        Ok(self.x.shape())
    }

    /// Writes the probabilities to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> SoftmaxForward<'a> {
        SoftmaxForward { op: self, y }
    }

    /// Writes the gradient to `dx`. It does not read `x`, so the op may be built on `y` in its place.
    pub fn backward(self, dy: View<'a>, y: View<'a>, dx: ViewMut<'a>) -> SoftmaxBackward<'a> {
        SoftmaxBackward { op: self, dy, y, dx }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.x, Need::Rows)
    }
}

impl SoftmaxForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        CHECK.floats("y", &call.y, call.op.validate()?)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.y.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::softmax)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl SoftmaxBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        let shape = call.op.validate()?;
        CHECK.floats("dy", call.dy, shape)?;
        CHECK.floats("y", call.y, shape)?;
        CHECK.floats("dx", &call.dx, shape)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.dx.is_empty() {
            return Ok(());
        }
        call.op.x = call.y;
        let kernels = stream.kernels(Backend::softmax)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for SoftmaxForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, Need::Rows)
    }
}

impl<'a> Call<'a> for SoftmaxBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::Rows)?;
        visit.input("y", &mut self.y, Need::Rows)?;
        visit.output("dx", &mut self.dx, Need::Rows)
    }
}
