use crate::ops::prelude::*;

choices! {
    /// An elementwise function.
    #[non_exhaustive]
    Activation("activation") {
        /// `x`.
        Identity = "identity",
        /// `x · sigmoid(x)`.
        Silu = "silu",
        /// `x · Φ(x)`, with the exact normal distribution function.
        Gelu = "gelu",
        /// `x · (1 + tanh(√(2/π) · (x + 0.044715 x³))) / 2`.
        GeluTanh = "gelu_tanh",
        /// `max(x, 0)`. NaN stays NaN, and the slope at 0 is 0.
        Relu = "relu",
        /// `1 / (1 + e⁻ˣ)`.
        Sigmoid = "sigmoid",
        /// `tanh(x)`.
        Tanh = "tanh",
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
#[op("activation")]
pub struct Activate<'a> {
    #[input([..])]
    x: View<'a>,
    /// The function.
    activation: Activation,
}

#[forward(kernel = activation)]
pub struct ActivateForward<'a> {
    op: Activate<'a>,
    #[output([..])]
    y: ViewMut<'a>,
}

#[backward(kernel = activation)]
pub struct ActivateBackward<'a> {
    op: Activate<'a>,
    #[gradient]
    dy: View<'a>,
    #[gradient]
    dx: ViewMut<'a>,
}

/// Kernels for [`Activate`]. Every view has [`rows`](View::rows) and is not empty.
pub trait ActivationKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<ActivateForward<'_>>) -> Result<()>;
    /// Sets `dx`.
    fn backward(&self, stream: &Stream, call: Checked<ActivateBackward<'_>>) -> Result<()>;
}
