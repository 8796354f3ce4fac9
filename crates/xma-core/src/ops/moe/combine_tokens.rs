use crate::backend::Fault;
use crate::ops::DispatchTokens;
use crate::ops::prelude::*;

const CHECK: Check = Check("combine_tokens");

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
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct CombineTokens<'a> {
    /// `[tokens · top_k, width]`: the experts' outputs, in sorted order.
    pub x: View<'a>,
    /// i32 or i64 `[tokens, top_k]`, as [`SortByExpert`](crate::ops::SortByExpert) writes them.
    pub places: View<'a>,
    /// `[tokens, top_k]`. 1 if absent.
    pub weights: Option<View<'a>>,
}

/// [`CombineTokens`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct CombineTokensForward<'a> {
    /// The inputs.
    pub op: CombineTokens<'a>,
    /// `[tokens, width]`.
    pub y: ViewMut<'a>,
}

/// [`CombineTokens`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct CombineTokensBackward<'a> {
    /// The inputs.
    pub op: CombineTokens<'a>,
    /// The gradient of `y`.
    pub dy: View<'a>,
    /// The inverse of `places`.
    pub order: View<'a>,
    /// The gradient of `x`.
    pub dx: ViewMut<'a>,
    /// The gradient of the weights.
    pub dweights: Option<ViewMut<'a>>,
}

/// Kernels for [`CombineTokens`]. `x`, `y` and `dy` have [`rows`](View::rows) and are not empty; the rest are contiguous.
pub trait CombineTokensKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<CombineTokensForward<'_>>) -> Result<()>;
    /// Sets `dweights[token, j] = dy[token] · x[places[token, j]]`, which is always given. `dx` is written already.
    fn backward(&self, stream: &Stream, call: Checked<CombineTokensBackward<'_>>) -> Result<()>;
}

impl<'a> CombineTokens<'a> {
    /// Adds up each token's rows.
    pub fn new(x: View<'a>, places: View<'a>) -> Self {
        Self { x, places, weights: None }
    }

    setters! {
        /// Weighs each choice.
        weights: Some(View<'a>);
    }

    /// Validates the inputs and returns the shape of `y`.
    pub fn output_shape(&self) -> Result<[usize; 2]> {
        let (_, width) = CHECK.rows("x", &self.x)?;
        CHECK.index("places", self.places)?;
        let &[tokens, (1..)] = self.places.shape() else {
            return Err(CHECK.wrong_shape("places", self.places.shape(), "[tokens, top_k] with at least one choice"));
        };
        CHECK.shape("x", self.x, &[self.places.len(), width])?;
        CHECK.floats("weights", self.weights, self.places.shape()).map(|()| [tokens, width])
    }

    /// For backends: what a bad place raises.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("places", "places from 0 to one less than the number of rows")
    }

    /// Writes the sums to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> CombineTokensForward<'a> {
        CombineTokensForward { op: self, y }
    }

    /// Writes the gradient of `x`, given `order`, the inverse of `places`.
    pub fn backward(self, dy: View<'a>, order: View<'a>, dx: ViewMut<'a>) -> CombineTokensBackward<'a> {
        CombineTokensBackward { op: self, dy, order, dx, dweights: None }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.x, Need::Rows)?;
        visit.input("places", &mut self.places, Need::Contiguous)?;
        visit.input("weights", &mut self.weights, Need::Contiguous)
    }
}

impl CombineTokensForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        CHECK.floats("y", &call.y, &call.op.output_shape()?)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.y.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::combine_tokens)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> CombineTokensBackward<'a> {
    setters! {
        /// Also writes the gradient of the weights.
        dweights: Some(ViewMut<'a>);
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        let CombineTokens { x, places, weights } = call.op;
        CHECK.floats("dy", call.dy, &call.op.output_shape()?)?;
        CHECK.index("order", call.order)?;
        CHECK.shape("order", call.order, &[places.len()])?;
        CHECK.floats("dx", &call.dx, x.shape())?;
        CHECK.floats("dweights", &call.dweights, places.shape())?;
        let stream = &call.begin(CHECK.0, stream)?;
        DispatchTokens::new(call.dy, call.order, places.shape()[1])
            .weights(weights)
            .forward(call.dx.reborrow())
            .run(stream)?;
        if call.dweights.is_none() || x.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::combine_tokens)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for CombineTokensForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, Need::Rows)
    }
}

impl<'a> Call<'a> for CombineTokensBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::Rows)?;
        visit.input("order", &mut self.order, Need::Any)?;
        visit.output("dx", &mut self.dx, Need::Any)?;
        visit.output("dweights", &mut self.dweights, Need::Contiguous)
    }
}
