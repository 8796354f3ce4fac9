use std::str::FromStr;

use crate::ops::prelude::*;
use crate::ops::{Activation, Swiglu, with_width};

const CHECK: Check = Check("swiglu_packed");

/// How one tensor's last axis holds both the gate and the gated values.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum GateLayout {
    /// `gate, up, gate, up, ...`
    Interleaved,
    /// All of `gate`, then all of `up`, as in Hugging Face checkpoints.
    Halves,
}

impl GateLayout {
    /// The name that [`str::parse`] takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Interleaved => "interleaved",
            Self::Halves => "halves",
        }
    }
}

impl FromStr for GateLayout {
    type Err = crate::Error;

    fn from_str(name: &str) -> Result<Self> {
        crate::check::by_name("layout", name, &[Self::Interleaved, Self::Halves], Self::name)
    }
}

/// [`Swiglu`] on one tensor `[..., 2 · width]` that holds both inputs. The result is `[..., width]`.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[1, 4], &[1.0f32, 2.0, 3.0, 4.0])?;
/// let op = SwigluPacked::new(x.view()).layout(GateLayout::Halves).activation(Activation::Relu);
/// assert_eq!(xma::swiglu_packed(&stream, op)?.to_f32_vec()?, [3.0, 8.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct SwigluPacked<'a> {
    /// Gate and up.
    pub x: View<'a>,
    /// How they are packed.
    pub layout: GateLayout,
    /// The function applied to the gate.
    pub activation: Activation,
}

/// [`SwigluPacked`] with its output.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct SwigluPackedForward<'a> {
    /// The inputs.
    pub op: SwigluPacked<'a>,
    /// The result.
    pub y: ViewMut<'a>,
}

/// [`SwigluPacked`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct SwigluPackedBackward<'a> {
    /// The inputs.
    pub op: SwigluPacked<'a>,
    /// The incoming gradient.
    pub dy: View<'a>,
    /// The gradient of `x`, packed the same way.
    pub dx: ViewMut<'a>,
}

impl<'a> SwigluPacked<'a> {
    /// Interleaved gate and up, with SiLU.
    pub fn new(x: View<'a>) -> Self {
        Self { x, layout: GateLayout::Interleaved, activation: Activation::Silu }
    }

    setters! {
        /// Says how gate and up are packed.
        layout: GateLayout;
        /// Replaces SiLU.
        activation: Activation;
    }

    /// Validates the inputs and returns the shape of `y`.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        CHECK.float("x", self.x)?;
        match self.x.shape() {
            [leading @ .., both] if both % 2 == 0 => Ok(with_width(leading, both / 2)),
            shape => Err(CHECK.wrong_shape("x", shape, "[..., 2 * width]: an even last axis")),
        }
    }

    /// Writes the result to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> SwigluPackedForward<'a> {
        SwigluPackedForward { op: self, y }
    }

    /// Writes the gradient to `dx`.
    pub fn backward(self, dy: View<'a>, dx: ViewMut<'a>) -> SwigluPackedBackward<'a> {
        SwigluPackedBackward { op: self, dy, dx }
    }

    /// The axis and the place at which the halves meet.
    fn middle(&self) -> (usize, usize) {
        let last = self.x.shape().len() - 1;
        (last, self.x.shape()[last] / 2)
    }

    fn halves(self) -> Result<Swiglu<'a>> {
        let (axis, at) = self.middle();
        let (gate, up) = self.x.split(axis, at)?;
        Ok(Swiglu::new(gate, up).activation(self.activation))
    }
}

impl SwigluPackedForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.floats("y", &call.y, &call.op.output_shape()?)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.op.layout == GateLayout::Halves || call.y.is_empty() {
            return call.op.halves()?.forward(call.y).run(stream);
        }
        let kernels = stream.kernels(Backend::swiglu)?;
        call.dispatch(stream, &stand_ins, |call| kernels.interleaved_forward(stream, call))
    }
}

impl SwigluPackedBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.floats("dy", call.dy, &call.op.output_shape()?)?;
        CHECK.floats("dx", &call.dx, call.op.x.shape())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.op.layout == GateLayout::Halves || call.dy.is_empty() {
            let (axis, at) = call.op.middle();
            let (dgate, dup) = call.dx.split(axis, at)?;
            return call.op.halves()?.backward(call.dy, dgate, dup).run(stream);
        }
        let kernels = stream.kernels(Backend::swiglu)?;
        call.dispatch(stream, &stand_ins, |call| kernels.interleaved_backward(stream, call))
    }
}

impl<'a> Call<'a> for SwigluPackedForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.op.x, Need::Rows)?;
        visit.output("y", &mut self.y, Need::Rows)
    }
}

impl<'a> Call<'a> for SwigluPackedBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.op.x, Need::Rows)?;
        visit.input("dy", &mut self.dy, Need::Rows)?;
        visit.output("dx", &mut self.dx, Need::Rows)
    }
}
