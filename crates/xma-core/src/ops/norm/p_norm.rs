use crate::ops::prelude::*;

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
#[op("p_norm")]
pub struct PNorm<'a> {
    #[input([.., width])]
    x: View<'a>,
    /// Above 0, and may be infinite.
    #[option(Rule(|p| p > 0.0, "a number above 0, or infinity"))]
    p: f32,
    /// Scales `x`.
    #[option(default = 1.0, FINITE)]
    multiplier: f32,
}

#[forward(kernel = p_norm, own_output_shape)]
pub struct PNormForward<'a> {
    op: PNorm<'a>,
    /// The norms.
    #[output([..], dtype = f32 | float, chosen, Contiguous)]
    y: ViewMut<'a>,
}

#[backward(kernel = p_norm)]
pub struct PNormBackward<'a> {
    op: PNorm<'a>,
    #[gradient]
    dy: View<'a>,
    #[gradient]
    dx: ViewMut<'a>,
}

/// Kernels for [`PNorm`]. `x` and `dx` have [`rows`](View::rows) and are not empty. `y` and `dy` are contiguous.
pub trait PNormKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<PNormForward<'_>>) -> Result<()>;
    /// Sets `dx`, working the norm out again.
    fn backward(&self, stream: &Stream, call: Checked<PNormBackward<'_>>) -> Result<()>;
}

impl PNorm<'_> {
    /// Validates the inputs and returns the shape of `y`: that of `x` without its last axis.
    pub fn output_shape(&self) -> Result<&[usize]> {
        Ok(self.sizes()?.group("tokens").unwrap_or_default())
    }
}
