use std::str::FromStr;

use crate::ops::prelude::*;

const CHECK: Check = Check("activation");

/// An elementwise function.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Activation {
    /// `x`.
    Identity,
    /// `x · sigmoid(x)`.
    Silu,
    /// `x · Φ(x)`, with the exact normal distribution function.
    Gelu,
    /// `x · (1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2`.
    GeluTanh,
    /// `max(x, 0)`. NaN stays NaN, and the slope at 0 is 0.
    Relu,
    /// `1 / (1 + e⁻ˣ)`.
    Sigmoid,
    /// `tanh(x)`.
    Tanh,
}

impl Activation {
    /// Every activation.
    pub const ALL: &[Self] =
        &[Self::Identity, Self::Silu, Self::Gelu, Self::GeluTanh, Self::Relu, Self::Sigmoid, Self::Tanh];

    /// The name that [`str::parse`] takes, such as `gelu_tanh`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Identity => "identity",
            Self::Silu => "silu",
            Self::Gelu => "gelu",
            Self::GeluTanh => "gelu_tanh",
            Self::Relu => "relu",
            Self::Sigmoid => "sigmoid",
            Self::Tanh => "tanh",
        }
    }
}

impl FromStr for Activation {
    type Err = crate::Error;

    fn from_str(name: &str) -> Result<Self> {
        crate::check::by_name("activation", name, Self::ALL, Self::name)
    }
}

/// `y = activation(x)`.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[2], &[-1.0f32, 2.0])?;
/// let y = xma::activate(&stream, Activate::new(x.view(), Activation::Relu))?;
/// assert_eq!(y.to_f32_vec()?, [0.0, 2.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Activate<'a> {
    /// The input, of any shape.
    pub x: View<'a>,
    /// The function.
    pub activation: Activation,
}

/// [`Activate`] with its output.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct ActivateForward<'a> {
    /// The inputs.
    pub op: Activate<'a>,
    /// The result.
    pub y: ViewMut<'a>,
}

/// [`Activate`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct ActivateBackward<'a> {
    /// The inputs.
    pub op: Activate<'a>,
    /// The incoming gradient.
    pub dy: View<'a>,
    /// The gradient of `x`.
    pub dx: ViewMut<'a>,
}

/// Kernels for [`Activate`]. Every view has [`rows`](View::rows) and is not empty.
pub trait ActivationKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<ActivateForward<'_>>) -> Result<()>;
    /// Sets `dx`.
    fn backward(&self, stream: &Stream, call: Checked<ActivateBackward<'_>>) -> Result<()>;
}

impl<'a> Activate<'a> {
    /// Applies `activation` to each element.
    pub fn new(x: View<'a>, activation: Activation) -> Self {
        Self { x, activation }
    }

    /// Writes the result to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> ActivateForward<'a> {
        ActivateForward { op: self, y }
    }

    /// Writes the gradient to `dx`.
    pub fn backward(self, dy: View<'a>, dx: ViewMut<'a>) -> ActivateBackward<'a> {
        ActivateBackward { op: self, dy, dx }
    }
}

impl ActivateForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.float("x", call.op.x)?;
        CHECK.floats("y", &call.y, call.op.x.shape())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.y.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::activation)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl ActivateBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.float("x", call.op.x)?;
        CHECK.floats("dy", call.dy, call.op.x.shape())?;
        CHECK.floats("dx", &call.dx, call.op.x.shape())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.dx.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::activation)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for ActivateForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.op.x, Need::Rows)?;
        visit.output("y", &mut self.y, Need::Rows)
    }
}

impl<'a> Call<'a> for ActivateBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.op.x, Need::Rows)?;
        visit.input("dy", &mut self.dy, Need::Rows)?;
        visit.output("dx", &mut self.dx, Need::Rows)
    }
}
