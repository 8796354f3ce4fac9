use crate::backend::Fault;
use crate::ops::prelude::*;
use crate::ops::with_width;

const CHECK: Check = Check("route");

/// Chooses each token's `top_k` experts, best first, and weighs them by a softmax over the chosen logits.
///
/// Ties go to the lower index. NaN ranks above every number, and makes its token's weights NaN.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let logits = Tensor::from_slice(&stream, &[1, 4], &[0.0f32, 3.0, 1.0, 3.0])?;
/// let out = xma::route(&stream, Route::new(logits.view(), 2))?;
/// assert_eq!(out.experts.to_vec::<i32>()?, [1, 3]);
/// assert_eq!(out.weights.to_f32_vec()?, [0.5, 0.5]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Route<'a> {
    /// `[..., experts]`.
    pub logits: View<'a>,
    /// From 1 to the number of experts.
    pub top_k: usize,
}

/// [`Route`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct RouteForward<'a> {
    /// The inputs.
    pub op: Route<'a>,
    /// i32 `[..., top_k]`.
    pub experts: ViewMut<'a>,
    /// `[..., top_k]`.
    pub weights: ViewMut<'a>,
}

/// [`Route`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct RouteBackward<'a> {
    /// The inputs.
    pub op: Route<'a>,
    /// The gradient of the weights.
    pub dweights: View<'a>,
    /// As forward wrote them.
    pub experts: View<'a>,
    /// The gradient of the logits: 0 for those not chosen.
    pub dlogits: ViewMut<'a>,
}

/// Kernels for [`Route`]. `logits` and `dlogits` have [`rows`](View::rows) and are not empty; the rest are contiguous.
pub trait RouteKernels {
    /// Sets `experts` and `weights`.
    fn forward(&self, stream: &Stream, call: Checked<RouteForward<'_>>) -> Result<()>;
    /// Sets all of `dlogits`. A bad expert makes its token's row NaN and raises [`Route::fault`].
    fn backward(&self, stream: &Stream, call: Checked<RouteBackward<'_>>) -> Result<()>;
}

impl<'a> Route<'a> {
    /// Sends each token to `top_k` experts.
    pub fn new(logits: View<'a>, top_k: usize) -> Self {
        Self { logits, top_k }
    }

    /// Validates the inputs and returns the shape of the choices and of their weights: `[..., top_k]`.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        let (leading, experts) = CHECK.rows("logits", &self.logits)?;
        CHECK.fits_i32("logits", experts, "experts")?;
        CHECK.value(
            "top_k",
            self.top_k,
            (1..=experts).contains(&self.top_k),
            "a number from 1 to the number of experts",
        )?;
        Ok(with_width(leading, self.top_k))
    }

    /// For backends: what a bad choice of expert raises.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("experts", "experts from 0 to one less than their number")
    }

    /// Writes the choices and their weights.
    pub fn forward(self, experts: ViewMut<'a>, weights: ViewMut<'a>) -> RouteForward<'a> {
        RouteForward { op: self, experts, weights }
    }

    /// Writes the gradient of the logits.
    pub fn backward(self, dweights: View<'a>, experts: View<'a>, dlogits: ViewMut<'a>) -> RouteBackward<'a> {
        RouteBackward { op: self, dweights, experts, dlogits }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("logits", &mut self.logits, Need::Rows)
    }
}

impl RouteForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        let shape = call.op.output_shape()?;
        CHECK.exactly("experts", &call.experts, DType::I32, &shape)?;
        CHECK.floats("weights", &call.weights, &shape)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.experts.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::route)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl RouteBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        let shape = call.op.output_shape()?;
        CHECK.floats("dweights", call.dweights, &shape)?;
        CHECK.exactly("experts", call.experts, DType::I32, &shape)?;
        CHECK.floats("dlogits", &call.dlogits, call.op.logits.shape())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.dlogits.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::route)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for RouteForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("experts", &mut self.experts, Need::Contiguous)?;
        visit.output("weights", &mut self.weights, Need::Contiguous)
    }
}

impl<'a> Call<'a> for RouteBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dweights", &mut self.dweights, Need::Contiguous)?;
        visit.input("experts", &mut self.experts, Need::Contiguous)?;
        visit.output("dlogits", &mut self.dlogits, Need::Rows)
    }
}
