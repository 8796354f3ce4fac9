use crate::backend::Fault;
use crate::ops::DispatchTokens;
use crate::ops::prelude::*;

/// `y[token] = Σ weights[token, j] · x[places[token, j]]`, summed in f32 in the order of `j`.
///
/// A place out of range makes its token's row NaN, and is reported by a later call.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let rows = Tensor::from_slice(&stream, &[4, 1], &[1.0f32, 2.0, 4.0, 8.0])?;
/// let places = Tensor::from_slice(&stream, &[2, 2], &[0, 2, 3, 1])?;
/// let y = xma::combine_tokens(&stream, CombineTokens::new(rows.view(), places.view()))?;
/// assert_eq!(y.to_f32_vec()?, [5.0, 10.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("combine_tokens")]
pub struct CombineTokens<'a> {
    /// The experts' outputs, in sorted order.
    #[input([tokens * top_k, width])]
    x: View<'a>,
    /// As [`SortByExpert`](crate::ops::SortByExpert) writes them.
    #[input([tokens?, top_k], dtype = index, Contiguous)]
    places: View<'a>,
    /// Weigh each choice. 1 if absent.
    #[input([tokens?, top_k], Contiguous)]
    weights: Option<View<'a>>,
}

#[forward(kernel = combine_tokens, own_output_shape)]
pub struct CombineTokensForward<'a> {
    op: CombineTokens<'a>,
    #[output([tokens?, width])]
    y: ViewMut<'a>,
}

#[backward]
pub struct CombineTokensBackward<'a> {
    op: CombineTokens<'a>,
    #[gradient]
    dy: View<'a>,
    /// The inverse of `places`.
    #[input([tokens * top_k], dtype = index, Any)]
    order: View<'a>,
    #[gradient(Any)]
    dx: ViewMut<'a>,
    #[gradient]
    dweights: Option<ViewMut<'a>>,
}

/// Kernels for [`CombineTokens`]. `x`, `y` and `dy` have [`rows`](View::rows) and are not empty; the rest are contiguous.
pub trait CombineTokensKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<CombineTokensForward<'_>>) -> Result<()>;
    /// Sets `dweights[token, j] = dy[token] · x[places[token, j]]`, which is always given. `dx` is written already.
    fn backward(&self, stream: &Stream, call: Checked<CombineTokensBackward<'_>>) -> Result<()>;
}

impl CombineTokens<'_> {
    /// Validates the inputs and returns the shape of `y`.
    pub fn output_shape(&self) -> Result<[usize; 2]> {
        self.sizes().map(|sizes| [sizes.size("tokens"), sizes.size("width")])
    }

    /// For backends: what a bad place raises.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("places", "places from 0 to one less than the number of rows")
    }
}

impl CombineTokensBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(mut self, stream: &Stream) -> Result<()> {
        let stream = &self.begin(stream)?;
        let dispatch = DispatchTokens::new(self.dy, self.order, self.op.places.shape()[1]).weights(self.op.weights);
        dispatch.forward(self.dx.reborrow()).run(stream)?;
        if self.dweights.is_none() || self.dx.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::combine_tokens)?;
        self.dispatch(stream, &StandIns::default(), |call| kernels.backward(stream, call))
    }
}
