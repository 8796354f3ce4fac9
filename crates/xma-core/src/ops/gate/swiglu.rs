use crate::ops::prelude::*;
use crate::ops::{Activation, SwigluPackedBackward, SwigluPackedForward};

const CHECK: Check = Check("swiglu");

/// `y = activation(gate) · up`, with SiLU unless another activation is set.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let gate = Tensor::full(&stream, DType::F32, &[1], 1.0)?;
/// let up = Tensor::full(&stream, DType::F32, &[1], 2.0)?;
/// let y = xma::swiglu(&stream, Swiglu::new(gate.view(), up.view()))?;
/// assert!((y.to_f32_vec()?[0] - 2.0 / (1.0 + (-1f32).exp())).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Swiglu<'a> {
    /// The gate, of any shape.
    pub gate: View<'a>,
    /// The gated values, of the same shape.
    pub up: View<'a>,
    /// The function applied to the gate.
    pub activation: Activation,
}

/// [`Swiglu`] with its output.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct SwigluForward<'a> {
    /// The inputs.
    pub op: Swiglu<'a>,
    /// The result.
    pub y: ViewMut<'a>,
}

/// [`Swiglu`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct SwigluBackward<'a> {
    /// The inputs.
    pub op: Swiglu<'a>,
    /// The incoming gradient.
    pub dy: View<'a>,
    /// The gradient of `gate`.
    pub dgate: ViewMut<'a>,
    /// The gradient of `up`.
    pub dup: ViewMut<'a>,
}

/// Kernels for [`Swiglu`] and [`SwigluPacked`](crate::ops::SwigluPacked), whose halves arrive as a plain `Swiglu`.
/// Every view has [`rows`](View::rows) and is not empty.
pub trait SwigluKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<SwigluForward<'_>>) -> Result<()>;
    /// Sets `dgate` and `dup`.
    fn backward(&self, stream: &Stream, call: Checked<SwigluBackward<'_>>) -> Result<()>;
    /// Sets `y`, where `x` alternates gate and up.
    fn interleaved_forward(&self, stream: &Stream, call: Checked<SwigluPackedForward<'_>>) -> Result<()>;
    /// Sets `dx`, where `x` alternates gate and up.
    fn interleaved_backward(&self, stream: &Stream, call: Checked<SwigluPackedBackward<'_>>) -> Result<()>;
}

impl<'a> Swiglu<'a> {
    /// Gates `up` with `silu(gate)`.
    pub fn new(gate: View<'a>, up: View<'a>) -> Self {
        Self { gate, up, activation: Activation::Silu }
    }

    setters! {
        /// Replaces SiLU.
        activation: Activation;
    }

    /// Writes the result to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> SwigluForward<'a> {
        SwigluForward { op: self, y }
    }

    /// Writes the gradients to `dgate` and `dup`.
    pub fn backward(self, dy: View<'a>, dgate: ViewMut<'a>, dup: ViewMut<'a>) -> SwigluBackward<'a> {
        SwigluBackward { op: self, dy, dgate, dup }
    }

    fn validate(&self) -> Result<&[usize]> {
        CHECK.float("gate", self.gate)?;
        CHECK.floats("up", self.up, self.gate.shape())?;
        Ok(self.gate.shape())
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("gate", &mut self.gate, Need::Rows)?;
        visit.input("up", &mut self.up, Need::Rows)
    }
}

impl SwigluForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.floats("y", &call.y, call.op.validate()?)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.y.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::swiglu)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl SwigluBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        let shape = call.op.validate()?;
        CHECK.floats("dy", call.dy, shape)?;
        CHECK.floats("dgate", &call.dgate, shape)?;
        CHECK.floats("dup", &call.dup, shape)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.dy.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::swiglu)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for SwigluForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, Need::Rows)
    }
}

impl<'a> Call<'a> for SwigluBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::Rows)?;
        visit.output("dgate", &mut self.dgate, Need::Rows)?;
        visit.output("dup", &mut self.dup, Need::Rows)
    }
}
