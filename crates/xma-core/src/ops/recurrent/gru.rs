use super::sequences::{Tokens, pass_through};
use crate::ops::prelude::*;
use crate::ops::{RnnShape, write_empty_sum};

const CHECK: Check = Check("gru");

/// A gated recurrent unit for each head. The reset gate acts before the product, unlike `torch.nn.GRU`'s.
///
/// ```text
/// f = sigmoid(state · forget_weight + forget_x)
/// r = sigmoid(state · reset_weight + reset_x)
/// y = state = f · state + (1 − f) · tanh((r · state) · weight + x)
/// ```
///
/// Tokens and shared heads are as in [`M2Rnn`](crate::ops::M2Rnn). The per-token tensors share a dtype.
/// The state is carried in f32.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::full(&stream, DType::F32, &[1, 1, 1, 1], 1.0)?;
/// let gates = Tensor::full(&stream, DType::F32, &[1, 1, 1, 1], 0.0)?;
/// let weight = Tensor::full(&stream, DType::F32, &[1, 1, 1], 0.5)?;
/// let (gates, weight) = (gates.view(), weight.view());
/// let out = xma::gru(&stream, Gru::new(x.view(), weight, gates, weight, gates, weight))?;
/// assert!((out.y.to_f32_vec()?[0] - 0.5 * 1f32.tanh()).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Gru<'a> {
    /// `[..., heads, size]`.
    pub x: View<'a>,
    /// `[heads, size, size]`.
    pub weight: View<'a>,
    /// `[..., heads, size]`.
    pub forget_x: View<'a>,
    /// `[heads, size, size]`.
    pub forget_weight: View<'a>,
    /// `[..., heads, size]`.
    pub reset_x: View<'a>,
    /// `[heads, size, size]`.
    pub reset_weight: View<'a>,
    /// `[sequences, heads, size]`. Zero if absent.
    pub state: Option<View<'a>>,
    /// i32 or i64 `[sequences + 1]`: where each packed sequence starts, and where the last ends.
    pub cu_seqlens: Option<View<'a>>,
    /// Each step's whole state gradient is clamped to this magnitude, elementwise.
    pub gradient_clipping: Option<f32>,
}

/// [`Gru`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct GruForward<'a> {
    /// The inputs.
    pub op: Gru<'a>,
    /// `[..., heads, size]`.
    pub y: ViewMut<'a>,
    /// The state after each sequence.
    pub final_state: Option<ViewMut<'a>>,
}

/// [`Gru`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct GruBackward<'a> {
    /// The inputs.
    pub op: Gru<'a>,
    /// The gradient of `y`.
    pub dy: View<'a>,
    /// As forward wrote it: the states.
    pub y: View<'a>,
    /// The gradient of the final state. Zero if absent.
    pub dfinal_state: Option<View<'a>>,
    /// The gradient of `x`.
    pub dx: ViewMut<'a>,
    /// The gradient of `forget_x`.
    pub dforget_x: ViewMut<'a>,
    /// The gradient of `reset_x`.
    pub dreset_x: ViewMut<'a>,
    /// The gradient of `weight`.
    pub dweight: Option<ViewMut<'a>>,
    /// How `dweight` is written.
    pub dweight_write: Write,
    /// The gradient of `forget_weight`.
    pub dforget_weight: Option<ViewMut<'a>>,
    /// How `dforget_weight` is written.
    pub dforget_weight_write: Write,
    /// The gradient of `reset_weight`.
    pub dreset_weight: Option<ViewMut<'a>>,
    /// How `dreset_weight` is written.
    pub dreset_weight_write: Write,
    /// The gradient of the initial state.
    pub dstate: Option<ViewMut<'a>>,
}

/// Kernels for [`Gru`], on the terms of [`offsets_fault`](crate::backend::offsets_fault).
pub trait GruKernels {
    /// Sets `y`, and `final_state` if given.
    fn forward(&self, stream: &Stream, call: Checked<GruForward<'_>>) -> Result<()>;
    /// Sets the gradients. Each step's gates are worked out again from the `y` before it.
    fn backward(&self, stream: &Stream, call: Checked<GruBackward<'_>>) -> Result<()>;
}

impl<'a> Gru<'a> {
    /// Runs each sequence of a batch from a zero state.
    pub fn new(
        x: View<'a>,
        weight: View<'a>,
        forget_x: View<'a>,
        forget_weight: View<'a>,
        reset_x: View<'a>,
        reset_weight: View<'a>,
    ) -> Self {
        Self {
            x,
            weight,
            forget_x,
            forget_weight,
            reset_x,
            reset_weight,
            state: None,
            cu_seqlens: None,
            gradient_clipping: None,
        }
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
        let heads = tokens.most_heads(&[
            ("x", x_heads),
            ("weight", tokens.weight_heads("weight", &self.weight, size)?),
            ("forget_x", tokens.heads("forget_x", &self.forget_x, size)?),
            ("forget_weight", tokens.weight_heads("forget_weight", &self.forget_weight, size)?),
            ("reset_x", tokens.heads("reset_x", &self.reset_x, size)?),
            ("reset_weight", tokens.weight_heads("reset_weight", &self.reset_weight, size)?),
        ])?;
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
    pub fn forward(self, y: ViewMut<'a>) -> GruForward<'a> {
        GruForward { op: self, y, final_state: None }
    }

    /// Writes the gradients of the per-token inputs.
    pub fn backward(
        self,
        dy: View<'a>,
        y: View<'a>,
        dx: ViewMut<'a>,
        dforget_x: ViewMut<'a>,
        dreset_x: ViewMut<'a>,
    ) -> GruBackward<'a> {
        GruBackward {
            op: self,
            dy,
            y,
            dfinal_state: None,
            dx,
            dforget_x,
            dreset_x,
            dweight: None,
            dweight_write: Write::Set,
            dforget_weight: None,
            dforget_weight_write: Write::Set,
            dreset_weight: None,
            dreset_weight_write: Write::Set,
            dstate: None,
        }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.x, Need::TokenRows)?;
        visit.input("weight", &mut self.weight, Need::Contiguous)?;
        visit.input("forget_x", &mut self.forget_x, Need::TokenRows)?;
        visit.input("forget_weight", &mut self.forget_weight, Need::Contiguous)?;
        visit.input("reset_x", &mut self.reset_x, Need::TokenRows)?;
        visit.input("reset_weight", &mut self.reset_weight, Need::Contiguous)?;
        visit.input("state", &mut self.state, Need::Contiguous)?;
        visit.input("cu_seqlens", &mut self.cu_seqlens, Need::Contiguous)
    }
}

impl<'a> GruForward<'a> {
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
        let kernels = stream.kernels(Backend::gru)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> GruBackward<'a> {
    setters! {
        /// Adds the gradient that later ops send to the final state.
        dfinal_state: Some(View<'a>);
        /// Also writes the gradient of `weight`.
        dweight: ViewMut<'a>, dweight_write;
        /// Also writes the gradient of `forget_weight`.
        dforget_weight: ViewMut<'a>, dforget_weight_write;
        /// Also writes the gradient of `reset_weight`.
        dreset_weight: ViewMut<'a>, dreset_weight_write;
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
        CHECK.exactly("dforget_x", &call.dforget_x, dtype, op.forget_x.shape())?;
        CHECK.exactly("dreset_x", &call.dreset_x, dtype, op.reset_x.shape())?;
        CHECK.floats("dweight", &call.dweight, op.weight.shape())?;
        CHECK.floats("dforget_weight", &call.dforget_weight, op.forget_weight.shape())?;
        CHECK.floats("dreset_weight", &call.dreset_weight, op.reset_weight.shape())?;
        CHECK.floats("dfinal_state", call.dfinal_state, &shape.state())?;
        CHECK.floats("dstate", &call.dstate, &shape.state())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if shape.tokens == 0 || shape.sequences == 0 {
            write_empty_sum(stream, call.dweight, call.dweight_write)?;
            write_empty_sum(stream, call.dforget_weight, call.dforget_weight_write)?;
            write_empty_sum(stream, call.dreset_weight, call.dreset_weight_write)?;
            return pass_through(stream, [call.dx, call.dforget_x, call.dreset_x], call.dfinal_state, call.dstate);
        }
        call.add_batch_axis(stream, call.op.x.shape().len() == 3)?;
        let kernels = stream.kernels(Backend::gru)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for GruForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, Need::TokenRows)?;
        visit.output("final_state", &mut self.final_state, Need::Contiguous)
    }
}

impl<'a> Call<'a> for GruBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::TokenRows)?;
        visit.input("y", &mut self.y, Need::TokenRows)?;
        visit.input("dfinal_state", &mut self.dfinal_state, Need::Contiguous)?;
        visit.output("dx", &mut self.dx, Need::TokenRows)?;
        visit.output("dforget_x", &mut self.dforget_x, Need::TokenRows)?;
        visit.output("dreset_x", &mut self.dreset_x, Need::TokenRows)?;
        visit.written("dweight", &mut self.dweight, Need::Contiguous, self.dweight_write)?;
        visit.written("dforget_weight", &mut self.dforget_weight, Need::Contiguous, self.dforget_weight_write)?;
        visit.written("dreset_weight", &mut self.dreset_weight, Need::Contiguous, self.dreset_weight_write)?;
        visit.output("dstate", &mut self.dstate, Need::Contiguous)
    }
}
