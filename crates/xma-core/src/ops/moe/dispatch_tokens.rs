use crate::backend::Fault;
use crate::ops::CombineTokens;
use crate::ops::prelude::*;

const CHECK: Check = Check("dispatch_tokens");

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
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct DispatchTokens<'a> {
    /// `[tokens, width]`.
    pub x: View<'a>,
    /// i32 or i64 `[tokens · top_k]`, as [`SortByExpert`](crate::ops::SortByExpert) writes it.
    pub order: View<'a>,
    /// Choices of each token.
    pub top_k: usize,
    /// `[tokens, top_k]`: constants, which get no gradient. Without them each is 1.
    pub weights: Option<View<'a>>,
}

/// [`DispatchTokens`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct DispatchTokensForward<'a> {
    /// The inputs.
    pub op: DispatchTokens<'a>,
    /// `[tokens · top_k, width]`.
    pub y: ViewMut<'a>,
}

/// [`DispatchTokens`] with its gradients.
#[derive(Debug)]
#[must_use]
pub struct DispatchTokensBackward<'a> {
    op: DispatchTokens<'a>,
    dy: View<'a>,
    places: View<'a>,
    dx: ViewMut<'a>,
}

/// Kernels for [`DispatchTokens`].
pub trait DispatchTokensKernels {
    /// Sets `y`. It and `x` have [`rows`](View::rows) and are not empty; the rest are contiguous.
    fn forward(&self, stream: &Stream, call: Checked<DispatchTokensForward<'_>>) -> Result<()>;
}

impl<'a> DispatchTokens<'a> {
    /// Gathers the rows of `x`.
    pub fn new(x: View<'a>, order: View<'a>, top_k: usize) -> Self {
        Self { x, order, top_k, weights: None }
    }

    setters! {
        /// Scales each choice's row.
        weights: Some(View<'a>);
    }

    /// Validates the inputs and returns the shape of `y`.
    pub fn output_shape(&self) -> Result<[usize; 2]> {
        let ([tokens], width) = CHECK.rows("x", &self.x)? else {
            return Err(CHECK.wrong_shape("x", self.x.shape(), "[tokens, width]"));
        };
        CHECK.value("top_k", self.top_k, self.top_k > 0, "at least 1")?;
        CHECK.index("order", self.order)?;
        CHECK.shape("order", self.order, &[tokens.saturating_mul(self.top_k)])?;
        CHECK.floats("weights", self.weights, &[*tokens, self.top_k]).map(|()| [self.order.len(), width])
    }

    /// For backends: what a bad entry of `order` raises.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("order", "choices from 0 to one less than their number")
    }

    /// Writes the rows to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> DispatchTokensForward<'a> {
        DispatchTokensForward { op: self, y }
    }

    /// Writes the gradient of `x`, given `places`, the inverse of `order`, as `[tokens, top_k]`.
    pub fn backward(self, dy: View<'a>, places: View<'a>, dx: ViewMut<'a>) -> DispatchTokensBackward<'a> {
        DispatchTokensBackward { op: self, dy, places, dx }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.x, Need::Rows)?;
        visit.input("order", &mut self.order, Need::Contiguous)?;
        visit.input("weights", &mut self.weights, Need::Contiguous)
    }
}

impl DispatchTokensForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        CHECK.floats("y", &call.y, &call.op.output_shape()?)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.y.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::dispatch_tokens)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl DispatchTokensBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let mut call = self;
        CHECK.floats("dy", call.dy, &call.op.output_shape()?)?;
        CHECK.index("places", call.places)?;
        CHECK.shape("places", call.places, &[call.op.x.shape()[0], call.op.top_k])?;
        CHECK.floats("dx", &call.dx, call.op.x.shape())?;
        let stream = &call.begin(CHECK.0, stream)?;
        CombineTokens::new(call.dy, call.places).weights(call.op.weights).forward(call.dx).run(stream)
    }
}

impl<'a> Call<'a> for DispatchTokensForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, Need::Rows)
    }
}

impl<'a> Call<'a> for DispatchTokensBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::Any)?;
        visit.input("places", &mut self.places, Need::Any)?;
        visit.output("dx", &mut self.dx, Need::Any)
    }
}
