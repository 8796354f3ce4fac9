use crate::ops::prelude::*;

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
#[op("softmax")]
pub struct Softmax<'a> {
    /// The logits. Backward does not read them, so there the op may be built on `y`.
    #[input([.., width])]
    x: View<'a>,
    /// Scales the logits.
    #[option(default = 1.0, FINITE)]
    multiplier: f32,
}

#[forward(kernel = softmax)]
pub struct SoftmaxForward<'a> {
    op: Softmax<'a>,
    /// The probabilities.
    #[output([.., width])]
    y: ViewMut<'a>,
}

#[backward(kernel = softmax, x = y)]
pub struct SoftmaxBackward<'a> {
    op: Softmax<'a>,
    #[gradient]
    dy: View<'a>,
    #[saved]
    y: View<'a>,
    #[gradient]
    dx: ViewMut<'a>,
}

/// Kernels for [`Softmax`]. Every view has [`rows`](View::rows) and is not empty.
pub trait SoftmaxKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<SoftmaxForward<'_>>) -> Result<()>;
    /// Sets `dx = multiplier · y · (dy − Σ y · dy)`.
    fn backward(&self, stream: &Stream, call: Checked<SoftmaxBackward<'_>>) -> Result<()>;
}
