use super::sequences::{Tokens, pass_through};
use crate::ops::prelude::*;

const CHECK: Check = Check("linear_attention");

/// Causal attention without a softmax: `state += k vᵀ`, then `y = scale · qᵀ state`, for each head.
///
/// Tokens and shared heads are as in [`M2Rnn`](crate::ops::M2Rnn). `q`, `k`, `v`, `y` and their gradients share a
/// dtype. The state is carried in f32.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let ones = Tensor::full(&stream, DType::F32, &[1, 3, 1, 1], 1.0)?;
/// let v = Tensor::from_slice(&stream, &[1, 3, 1, 1], &[1.0f32, 2.0, 3.0])?;
/// let out = xma::linear_attention(&stream, LinearAttention::new(ones.view(), ones.view(), v.view()))?;
/// assert_eq!(out.y.to_f32_vec()?, [1.0, 3.0, 6.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct LinearAttention<'a> {
    /// `[..., heads, key]`.
    pub q: View<'a>,
    /// `[..., heads, key]`.
    pub k: View<'a>,
    /// `[..., heads, value]`.
    pub v: View<'a>,
    /// `[sequences, heads, key, value]`. Zero if absent.
    pub state: Option<View<'a>>,
    /// i32 or i64 `[sequences + 1]`: where each packed sequence starts, and where the last ends.
    pub cu_seqlens: Option<View<'a>>,
    /// `1 / √key` if absent.
    pub scale: Option<f32>,
}

/// [`LinearAttention`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct LinearAttentionForward<'a> {
    /// The inputs.
    pub op: LinearAttention<'a>,
    /// `[..., heads, value]`.
    pub y: ViewMut<'a>,
    /// The state after each sequence.
    pub final_state: Option<ViewMut<'a>>,
}

/// [`LinearAttention`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct LinearAttentionBackward<'a> {
    /// The inputs.
    pub op: LinearAttention<'a>,
    /// The gradient of `y`.
    pub dy: View<'a>,
    /// The gradient of the final state. Zero if absent.
    pub dfinal_state: Option<View<'a>>,
    /// The gradient of `q`.
    pub dq: ViewMut<'a>,
    /// The gradient of `k`.
    pub dk: ViewMut<'a>,
    /// The gradient of `v`.
    pub dv: ViewMut<'a>,
    /// The gradient of the initial state.
    pub dstate: Option<ViewMut<'a>>,
}

/// The sizes of a [`LinearAttention`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinearAttentionShape {
    /// The batch, or the number of packed sequences.
    pub sequences: usize,
    /// All tokens: batch times length, or the packed length.
    pub tokens: usize,
    /// The largest number of heads.
    pub heads: usize,
    /// Rows of a head's state.
    pub key: usize,
    /// Columns of a head's state.
    pub value: usize,
}

impl LinearAttentionShape {
    /// The shape of the initial and the final state.
    pub fn state(&self) -> [usize; 4] {
        [self.sequences, self.heads, self.key, self.value]
    }
}

/// Kernels for [`LinearAttention`], on the terms of [`offsets_fault`](crate::backend::offsets_fault).
pub trait LinearAttentionKernels {
    /// Sets `y`, and `final_state` if given.
    fn forward(&self, stream: &Stream, call: Checked<LinearAttentionForward<'_>>) -> Result<()>;
    /// Sets the gradients, each of which is a scan of the same form: `dq` forwards, `dk` and `dv` backwards.
    fn backward(&self, stream: &Stream, call: Checked<LinearAttentionBackward<'_>>) -> Result<()>;
}

impl<'a> LinearAttention<'a> {
    /// Runs each sequence of a batch from a zero state.
    pub fn new(q: View<'a>, k: View<'a>, v: View<'a>) -> Self {
        Self { q, k, v, state: None, cu_seqlens: None, scale: None }
    }

    setters! {
        /// Starts from this state.
        state: Some(View<'a>);
        /// Packs sequences end to end; see [`M2Rnn::cu_seqlens`](crate::ops::M2Rnn::cu_seqlens).
        cu_seqlens: Some(View<'a>);
        /// Scales the outputs by this in place of `1 / √key`.
        scale: Some(f32);
    }

    /// Validates the inputs and returns their sizes.
    pub fn shape(&self) -> Result<LinearAttentionShape> {
        let tokens = self.tokens()?;
        let (q_heads, key) = tokens.heads_and_width("q", &self.q, "key")?;
        let k_heads = tokens.heads("k", &self.k, key)?;
        let (v_heads, value) = tokens.heads_and_width("v", &self.v, "value")?;
        let heads = tokens.most_heads(&[("q", q_heads), ("k", k_heads), ("v", v_heads)])?;
        let shape = LinearAttentionShape { sequences: tokens.sequences, tokens: tokens.count(), heads, key, value };
        CHECK.floats("state", self.state, &shape.state())?;
        CHECK.finite("scale", self.score_scale()).map(|()| shape)
    }

    /// The scale, or its default.
    pub fn score_scale(&self) -> f32 {
        self.scale.unwrap_or_else(|| (self.q.shape().last().copied().unwrap_or(1) as f32).sqrt().recip())
    }

    /// Validates the inputs and returns the shape of `y`.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        let shape = self.shape()?;
        Ok(self.tokens()?.followed_by(&[shape.heads, shape.value]))
    }

    fn tokens(&self) -> Result<Tokens<'_>> {
        Tokens::of(CHECK, "q", &self.q, &["heads", "key"], self.cu_seqlens)
    }

    /// Writes the outputs to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> LinearAttentionForward<'a> {
        LinearAttentionForward { op: self, y, final_state: None }
    }

    /// Writes the gradients of the per-token inputs.
    pub fn backward(
        self,
        dy: View<'a>,
        dq: ViewMut<'a>,
        dk: ViewMut<'a>,
        dv: ViewMut<'a>,
    ) -> LinearAttentionBackward<'a> {
        LinearAttentionBackward { op: self, dy, dfinal_state: None, dq, dk, dv, dstate: None }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("q", &mut self.q, Need::TokenRows)?;
        visit.input("k", &mut self.k, Need::TokenRows)?;
        visit.input("v", &mut self.v, Need::TokenRows)?;
        visit.input("state", &mut self.state, Need::Contiguous)?;
        visit.input("cu_seqlens", &mut self.cu_seqlens, Need::Contiguous)
    }
}

impl<'a> LinearAttentionForward<'a> {
    setters! {
        /// Also writes the state after each sequence.
        final_state: Some(ViewMut<'a>);
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        let shape = call.op.shape()?;
        CHECK.exactly("y", &call.y, call.op.q.dtype(), &call.op.output_shape()?)?;
        CHECK.floats("final_state", &call.final_state, &shape.state())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if shape.tokens == 0 || shape.sequences == 0 {
            return pass_through(stream, [call.y], call.op.state, call.final_state);
        }
        call.add_batch_axis(stream, call.op.q.shape().len() == 3)?;
        let kernels = stream.kernels(Backend::linear_attention)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> LinearAttentionBackward<'a> {
    setters! {
        /// Adds the gradient that later ops send to the final state.
        dfinal_state: Some(View<'a>);
        /// Also writes the gradient of the initial state.
        dstate: Some(ViewMut<'a>);
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        let (op, shape) = (&call.op, call.op.shape()?);
        let (dtype, output_shape) = (op.q.dtype(), op.output_shape()?);
        CHECK.exactly("dy", call.dy, dtype, &output_shape)?;
        CHECK.exactly("dq", &call.dq, dtype, op.q.shape())?;
        CHECK.exactly("dk", &call.dk, dtype, op.k.shape())?;
        CHECK.exactly("dv", &call.dv, dtype, op.v.shape())?;
        CHECK.floats("dfinal_state", call.dfinal_state, &shape.state())?;
        CHECK.floats("dstate", &call.dstate, &shape.state())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if shape.tokens == 0 || shape.sequences == 0 {
            return pass_through(stream, [call.dq, call.dk, call.dv], call.dfinal_state, call.dstate);
        }
        call.add_batch_axis(stream, call.op.q.shape().len() == 3)?;
        let kernels = stream.kernels(Backend::linear_attention)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for LinearAttentionForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, Need::TokenRows)?;
        visit.output("final_state", &mut self.final_state, Need::Contiguous)
    }
}

impl<'a> Call<'a> for LinearAttentionBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::TokenRows)?;
        visit.input("dfinal_state", &mut self.dfinal_state, Need::Contiguous)?;
        visit.output("dq", &mut self.dq, Need::TokenRows)?;
        visit.output("dk", &mut self.dk, Need::TokenRows)?;
        visit.output("dv", &mut self.dv, Need::TokenRows)?;
        visit.output("dstate", &mut self.dstate, Need::Contiguous)
    }
}
