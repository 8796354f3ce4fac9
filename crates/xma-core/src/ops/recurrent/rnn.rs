use super::sequences::{Tokens, pass_through};
use crate::ops::prelude::*;
use crate::ops::write_empty_sum;

const CHECK: Check = Check("rnn");

/// `y = state = tanh(state · weight + x)`, for each head.
///
/// Tokens and shared heads are as in [`M2Rnn`](crate::ops::M2Rnn). `x`, `y` and their gradients share a dtype.
/// The state is carried in f32.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[1, 2, 1, 1], &[1.0f32, 0.0])?;
/// let weight = Tensor::full(&stream, DType::F32, &[1, 1, 1], 0.5)?;
/// let out = xma::rnn(&stream, Rnn::new(x.view(), weight.view()))?;
/// assert!((out.final_state.to_f32_vec()?[0] - (0.5 * 1f32.tanh()).tanh()).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Rnn<'a> {
    /// `[..., heads, size]`.
    pub x: View<'a>,
    /// `[heads, size, size]`.
    pub weight: View<'a>,
    /// `[sequences, heads, size]`. Zero if absent.
    pub state: Option<View<'a>>,
    /// i32 or i64 `[sequences + 1]`: where each packed sequence starts, and where the last ends.
    pub cu_seqlens: Option<View<'a>>,
    /// Each step's whole state gradient is clamped to this magnitude, elementwise.
    pub gradient_clipping: Option<f32>,
}

/// [`Rnn`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct RnnForward<'a> {
    /// The inputs.
    pub op: Rnn<'a>,
    /// `[..., heads, size]`.
    pub y: ViewMut<'a>,
    /// The state after each sequence.
    pub final_state: Option<ViewMut<'a>>,
}

/// [`Rnn`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct RnnBackward<'a> {
    /// The inputs.
    pub op: Rnn<'a>,
    /// The gradient of `y`.
    pub dy: View<'a>,
    /// As forward wrote it: the states.
    pub y: View<'a>,
    /// The gradient of the final state. Zero if absent.
    pub dfinal_state: Option<View<'a>>,
    /// The gradient of `x`.
    pub dx: ViewMut<'a>,
    /// The gradient of `weight`.
    pub dweight: Option<ViewMut<'a>>,
    /// How `dweight` is written.
    pub dweight_write: Write,
    /// The gradient of the initial state.
    pub dstate: Option<ViewMut<'a>>,
}

/// The sizes of an [`Rnn`] or a [`Gru`](crate::ops::Gru).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct RnnShape {
    /// The batch, or the number of packed sequences.
    pub sequences: usize,
    /// All tokens: batch times length, or the packed length.
    pub tokens: usize,
    /// The largest number of heads.
    pub heads: usize,
    /// The size of a head's state.
    pub size: usize,
}

impl RnnShape {
    /// The shape of the initial and the final state.
    pub fn state(&self) -> [usize; 3] {
        [self.sequences, self.heads, self.size]
    }
}

/// Kernels for [`Rnn`], on the terms of [`offsets_fault`](crate::backend::offsets_fault).
pub trait RnnKernels {
    /// Sets `y`, and `final_state` if given.
    fn forward(&self, stream: &Stream, call: Checked<RnnForward<'_>>) -> Result<()>;
    /// Sets the gradients. Each step is worked out again from the `y` before it: a rounded `y` near ±1 has lost its slope.
    fn backward(&self, stream: &Stream, call: Checked<RnnBackward<'_>>) -> Result<()>;
}

impl<'a> Rnn<'a> {
    /// Runs each sequence of a batch from a zero state.
    pub fn new(x: View<'a>, weight: View<'a>) -> Self {
        Self { x, weight, state: None, cu_seqlens: None, gradient_clipping: None }
    }

    setters! {
        /// Starts from this state.
        state: Some(View<'a>);
        /// Packs sequences end to end; see [`M2Rnn::cu_seqlens`](crate::ops::M2Rnn::cu_seqlens).
        cu_seqlens: Some(View<'a>);
        /// Clamps the gradient of the state at every step.
        gradient_clipping: Some(f32);
    }

    /// Validates the inputs and returns their sizes.
    pub fn shape(&self) -> Result<RnnShape> {
        let tokens = self.tokens()?;
        let (x_heads, size) = tokens.heads_and_width("x", &self.x, "size")?;
        let heads =
            tokens.most_heads(&[("x", x_heads), ("weight", tokens.weight_heads("weight", &self.weight, size)?)])?;
        let shape = RnnShape { sequences: tokens.sequences, tokens: tokens.count(), heads, size };
        CHECK.floats("state", self.state, &shape.state())?;
        tokens.gradient_clipping(self.gradient_clipping).map(|()| shape)
    }

    /// Validates the inputs and returns the shape of `y`.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        let shape = self.shape()?;
        Ok(self.tokens()?.followed_by(&[shape.heads, shape.size]))
    }

    fn tokens(&self) -> Result<Tokens<'_>> {
        Tokens::of(CHECK, "x", &self.x, &["heads", "size"], self.cu_seqlens)
    }

    /// Writes the outputs to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> RnnForward<'a> {
        RnnForward { op: self, y, final_state: None }
    }

    /// Writes the gradients of the per-token inputs.
    pub fn backward(self, dy: View<'a>, y: View<'a>, dx: ViewMut<'a>) -> RnnBackward<'a> {
        RnnBackward { op: self, dy, y, dfinal_state: None, dx, dweight: None, dweight_write: Write::Set, dstate: None }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.x, Need::TokenRows)?;
        visit.input("weight", &mut self.weight, Need::Contiguous)?;
        visit.input("state", &mut self.state, Need::Contiguous)?;
        visit.input("cu_seqlens", &mut self.cu_seqlens, Need::Contiguous)
    }
}

impl<'a> RnnForward<'a> {
    setters! {
        /// Also writes the state after each sequence.
        final_state: Some(ViewMut<'a>);
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        let shape = call.op.shape()?;
        CHECK.exactly("y", &call.y, call.op.x.dtype(), &call.op.output_shape()?)?;
        CHECK.floats("final_state", &call.final_state, &shape.state())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if shape.tokens == 0 || shape.sequences == 0 {
            return pass_through(stream, [call.y], call.op.state, call.final_state);
        }
        call.add_batch_axis(stream, call.op.x.shape().len() == 3)?;
        let kernels = stream.kernels(Backend::rnn)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> RnnBackward<'a> {
    setters! {
        /// Adds the gradient that later ops send to the final state.
        dfinal_state: Some(View<'a>);
        /// Also writes the gradient of `weight`.
        dweight: ViewMut<'a>, dweight_write;
        /// Also writes the gradient of the initial state.
        dstate: Some(ViewMut<'a>);
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        let (op, shape) = (&call.op, call.op.shape()?);
        let (dtype, output_shape) = (op.x.dtype(), op.output_shape()?);
        CHECK.exactly("dy", call.dy, dtype, &output_shape)?;
        CHECK.exactly("y", call.y, dtype, &output_shape)?;
        CHECK.exactly("dx", &call.dx, dtype, op.x.shape())?;
        CHECK.floats("dweight", &call.dweight, op.weight.shape())?;
        CHECK.floats("dfinal_state", call.dfinal_state, &shape.state())?;
        CHECK.floats("dstate", &call.dstate, &shape.state())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if shape.tokens == 0 || shape.sequences == 0 {
            write_empty_sum(stream, call.dweight, call.dweight_write)?;
            return pass_through(stream, [call.dx], call.dfinal_state, call.dstate);
        }
        call.add_batch_axis(stream, call.op.x.shape().len() == 3)?;
        let kernels = stream.kernels(Backend::rnn)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for RnnForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, Need::TokenRows)?;
        visit.output("final_state", &mut self.final_state, Need::Contiguous)
    }
}

impl<'a> Call<'a> for RnnBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::TokenRows)?;
        visit.input("y", &mut self.y, Need::TokenRows)?;
        visit.input("dfinal_state", &mut self.dfinal_state, Need::Contiguous)?;
        visit.output("dx", &mut self.dx, Need::TokenRows)?;
        visit.written("dweight", &mut self.dweight, Need::Contiguous, self.dweight_write)?;
        visit.output("dstate", &mut self.dstate, Need::Contiguous)
    }
}
