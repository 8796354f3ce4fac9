use super::sequences::{Tokens, pass_through};
use crate::ops::prelude::*;
use crate::ops::{Activation, write_empty_sum};

const CHECK: Check = Check("causal_conv1d");

/// A depthwise causal convolution: `y[t] = activation(Σ weight[j] · x[t − (width − 1) + j] + bias)` for each channel.
///
/// Tokens are as in [`M2Rnn`](crate::ops::M2Rnn). The state holds the `width − 1` inputs before a sequence, oldest first.
/// `x`, `y` and their gradients share a dtype.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[1, 3, 1], &[1.0f32, 2.0, 3.0])?;
/// let weight = Tensor::from_slice(&stream, &[1, 2], &[10.0f32, 1.0])?;
/// let out = xma::causal_conv1d(&stream, CausalConv1d::new(x.view(), weight.view()))?;
/// assert_eq!(out.y.to_f32_vec()?, [1.0, 12.0, 23.0]);
/// assert_eq!(out.final_state.to_f32_vec()?, [3.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct CausalConv1d<'a> {
    /// `[..., channels]`.
    pub x: View<'a>,
    /// `[channels, width]`.
    pub weight: View<'a>,
    /// `[channels]`.
    pub bias: Option<View<'a>>,
    /// `[sequences, channels, width − 1]`. Zero if absent.
    pub state: Option<View<'a>>,
    /// i32 or i64 `[sequences + 1]`: where each packed sequence starts, and where the last ends.
    pub cu_seqlens: Option<View<'a>>,
    /// Applied last.
    pub activation: Activation,
}

/// [`CausalConv1d`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct CausalConv1dForward<'a> {
    /// The inputs.
    pub op: CausalConv1d<'a>,
    /// Of the shape of `x`.
    pub y: ViewMut<'a>,
    /// The state after each sequence.
    pub final_state: Option<ViewMut<'a>>,
}

/// [`CausalConv1d`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct CausalConv1dBackward<'a> {
    /// The inputs.
    pub op: CausalConv1d<'a>,
    /// The gradient of `y`.
    pub dy: View<'a>,
    /// The gradient of the final state. Zero if absent.
    pub dfinal_state: Option<View<'a>>,
    /// The gradient of `x`.
    pub dx: ViewMut<'a>,
    /// The gradient of `weight`.
    pub dweight: Option<ViewMut<'a>>,
    /// How `dweight` is written.
    pub dweight_write: Write,
    /// The gradient of `bias`.
    pub dbias: Option<ViewMut<'a>>,
    /// How `dbias` is written.
    pub dbias_write: Write,
    /// The gradient of the initial state.
    pub dstate: Option<ViewMut<'a>>,
}

/// The sizes of a [`CausalConv1d`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CausalConv1dShape {
    /// The batch, or the number of packed sequences.
    pub sequences: usize,
    /// All tokens: batch times length, or the packed length.
    pub tokens: usize,
    /// The last axis of `x`.
    pub channels: usize,
    /// Inputs that each output sees.
    pub width: usize,
}

impl CausalConv1dShape {
    /// The shape of the initial and the final state.
    pub fn state(&self) -> [usize; 3] {
        [self.sequences, self.channels, self.width - 1]
    }
}

/// Kernels for [`CausalConv1d`], on the terms of [`offsets_fault`](crate::backend::offsets_fault).
pub trait CausalConv1dKernels {
    /// Sets `y`, and `final_state` if given.
    fn forward(&self, stream: &Stream, call: Checked<CausalConv1dForward<'_>>) -> Result<()>;
    /// Sets the gradients. With a width of 1 the states are empty.
    fn backward(&self, stream: &Stream, call: Checked<CausalConv1dBackward<'_>>) -> Result<()>;
}

impl<'a> CausalConv1d<'a> {
    /// Convolves each sequence of a batch, with zeros before it and no activation.
    pub fn new(x: View<'a>, weight: View<'a>) -> Self {
        Self { x, weight, bias: None, state: None, cu_seqlens: None, activation: Activation::Identity }
    }

    setters! {
        /// Adds a number to each channel.
        bias: Some(View<'a>);
        /// Starts from this state.
        state: Some(View<'a>);
        /// Packs sequences end to end; see [`M2Rnn::cu_seqlens`](crate::ops::M2Rnn::cu_seqlens).
        cu_seqlens: Some(View<'a>);
        /// Applies a function to the result.
        activation: Activation;
    }

    /// Validates the inputs and returns their sizes.
    pub fn shape(&self) -> Result<CausalConv1dShape> {
        let tokens = Tokens::of(CHECK, "x", &self.x, &["channels"], self.cu_seqlens)?;
        let (_, channels) = CHECK.rows("x", &self.x)?;
        CHECK.float("weight", self.weight)?;
        let width = match *self.weight.shape() {
            [rows, width @ (1..)] if rows == channels => width,
            _ => {
                return Err(CHECK.wrong_shape(
                    "weight",
                    self.weight.shape(),
                    format!("[{channels}, width] with a width of at least 1"),
                ));
            }
        };
        CHECK.floats("bias", self.bias, &[channels])?;
        let shape = CausalConv1dShape { sequences: tokens.sequences, tokens: tokens.count(), channels, width };
        CHECK.floats("state", self.state, &shape.state()).map(|()| shape)
    }

    /// Validates the inputs and returns the shape of `y`, which is that of `x`.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        self.shape().map(|_| self.x.shape().to_vec())
    }

    /// Writes the outputs to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> CausalConv1dForward<'a> {
        CausalConv1dForward { op: self, y, final_state: None }
    }

    /// Writes the gradients of the per-token inputs.
    pub fn backward(self, dy: View<'a>, dx: ViewMut<'a>) -> CausalConv1dBackward<'a> {
        CausalConv1dBackward {
            op: self,
            dy,
            dfinal_state: None,
            dx,
            dweight: None,
            dweight_write: Write::Set,
            dbias: None,
            dbias_write: Write::Set,
            dstate: None,
        }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.x, Need::TokenRows)?;
        visit.input("weight", &mut self.weight, Need::Contiguous)?;
        visit.input("bias", &mut self.bias, Need::Contiguous)?;
        visit.input("state", &mut self.state, Need::Contiguous)?;
        visit.input("cu_seqlens", &mut self.cu_seqlens, Need::Contiguous)
    }
}

impl<'a> CausalConv1dForward<'a> {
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
        call.add_batch_axis(stream, call.op.x.shape().len() == 2)?;
        let kernels = stream.kernels(Backend::causal_conv1d)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> CausalConv1dBackward<'a> {
    setters! {
        /// Adds the gradient that later ops send to the final state.
        dfinal_state: Some(View<'a>);
        /// Also writes the gradient of `weight`.
        dweight: ViewMut<'a>, dweight_write;
        /// Also writes the gradient of `bias`.
        dbias: ViewMut<'a>, dbias_write;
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
        CHECK.exactly("dx", &call.dx, dtype, op.x.shape())?;
        CHECK.floats("dweight", &call.dweight, op.weight.shape())?;
        CHECK.floats("dbias", &call.dbias, &[shape.channels])?;
        CHECK.floats("dfinal_state", call.dfinal_state, &shape.state())?;
        CHECK.floats("dstate", &call.dstate, &shape.state())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if shape.tokens == 0 || shape.sequences == 0 {
            write_empty_sum(stream, call.dweight, call.dweight_write)?;
            write_empty_sum(stream, call.dbias, call.dbias_write)?;
            return pass_through(stream, [call.dx], call.dfinal_state, call.dstate);
        }
        call.add_batch_axis(stream, call.op.x.shape().len() == 2)?;
        let kernels = stream.kernels(Backend::causal_conv1d)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for CausalConv1dForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, Need::TokenRows)?;
        visit.output("final_state", &mut self.final_state, Need::Contiguous)
    }
}

impl<'a> Call<'a> for CausalConv1dBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::TokenRows)?;
        visit.input("dfinal_state", &mut self.dfinal_state, Need::Contiguous)?;
        visit.output("dx", &mut self.dx, Need::TokenRows)?;
        visit.written("dweight", &mut self.dweight, Need::Contiguous, self.dweight_write)?;
        visit.written("dbias", &mut self.dbias, Need::Contiguous, self.dbias_write)?;
        visit.output("dstate", &mut self.dstate, Need::Contiguous)
    }
}
