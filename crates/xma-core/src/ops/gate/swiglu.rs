use crate::ops::prelude::*;
use crate::ops::{Activation, SwigluPackedBackward, SwigluPackedForward};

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
#[op("swiglu")]
pub struct Swiglu<'a> {
    #[input([..])]
    gate: View<'a>,
    /// The gated values.
    #[input([..])]
    up: View<'a>,
    /// The function applied to the gate.
    #[option(default = Activation::Silu)]
    activation: Activation,
}

#[forward(kernel = swiglu)]
pub struct SwigluForward<'a> {
    op: Swiglu<'a>,
    #[output([..], dtype = wider(gate, up) | float)]
    y: ViewMut<'a>,
}

#[backward(kernel = swiglu)]
pub struct SwigluBackward<'a> {
    op: Swiglu<'a>,
    #[gradient]
    dy: View<'a>,
    #[gradient]
    dgate: ViewMut<'a>,
    #[gradient]
    dup: ViewMut<'a>,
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
