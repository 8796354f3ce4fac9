use crate::backend::Fault;
use crate::ops::CombineTokens;
use crate::ops::prelude::*;

/// `y[place] = weights[order[place]] · x[order[place] / top_k]`: a token's row for each of its choices, in sorted order.
///
/// An entry of `order` out of range gives a row of NaN, and is reported by a later call.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[2, 1], &[10.0f32, 20.0])?;
/// let order = Tensor::from_slice(&stream, &[4], &[0, 3, 1, 2])?;
/// let rows = xma::dispatch_tokens(&stream, DispatchTokens::new(x.view(), order.view(), 2))?;
/// assert_eq!(rows.to_f32_vec()?, [10.0, 20.0, 10.0, 20.0]);
///
/// let weights = Tensor::from_slice(&stream, &[2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
/// let op = DispatchTokens::new(x.view(), order.view(), 2).weights(weights.view());
/// assert_eq!(xma::dispatch_tokens(&stream, op)?.to_f32_vec()?, [10.0, 80.0, 20.0, 60.0]);
///
/// let places = Tensor::from_slice(&stream, &[2, 2], &[0, 2, 3, 1])?;
/// let mut dx = Tensor::empty(&stream, x.dtype(), x.shape())?;
/// op.backward(rows.view(), places.view(), dx.view_mut()).run(&stream)?;
/// assert_eq!(dx.to_f32_vec()?, [30.0, 140.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("dispatch_tokens")]
pub struct DispatchTokens<'a> {
    #[input([tokens?, width])]
    x: View<'a>,
    /// As [`SortByExpert`](crate::ops::SortByExpert) writes it.
    #[input([tokens * top_k], dtype = index, Contiguous)]
    order: View<'a>,
    /// Choices of each token.
    #[option(AT_LEAST_ONE)]
    top_k: usize,
    /// Scale each choice's row. They are constants, which get no gradient. 1 if absent.
    #[input([tokens?, top_k], Contiguous)]
    weights: Option<View<'a>>,
}

#[forward(kernel = dispatch_tokens, own_output_shape)]
pub struct DispatchTokensForward<'a> {
    op: DispatchTokens<'a>,
    #[output([tokens * top_k, width])]
    y: ViewMut<'a>,
}

#[backward]
pub struct DispatchTokensBackward<'a> {
    op: DispatchTokens<'a>,
    #[gradient]
    dy: View<'a>,
    /// The inverse of `order`.
    #[input([tokens?, top_k], dtype = index)]
    places: View<'a>,
    #[gradient]
    dx: ViewMut<'a>,
}

/// Kernels for [`DispatchTokens`].
pub trait DispatchTokensKernels {
    /// Sets `y`. It and `x` have [`rows`](View::rows) and are not empty; the rest are contiguous.
    fn forward(&self, stream: &Stream, call: Checked<DispatchTokensForward<'_>>) -> Result<()>;
}

impl DispatchTokens<'_> {
    /// Validates the inputs and returns the shape of `y`.
    pub fn output_shape(&self) -> Result<[usize; 2]> {
        self.sizes().map(|sizes| [self.order.len(), sizes.size("width")])
    }

    /// For backends: what a bad entry of `order` raises.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("order", "choices from 0 to one less than their number")
    }
}

impl DispatchTokensBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(mut self, stream: &Stream) -> Result<()> {
        let stream = &self.begin(stream)?;
        CombineTokens::new(self.dy, self.places).weights(self.op.weights).forward(self.dx).run(stream)
    }
}
