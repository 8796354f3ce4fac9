use super::sequences::{Tokens, pass_through};
use crate::ops::prelude::*;
use crate::ops::write_empty_sum;

const CHECK: Check = Check("m2rnn");

/// M2RNN: a recurrence whose state is a `[key, value]` matrix for each head.
///
/// ```text
/// z     = tanh(state · weight + k vᵀ)
/// state = forget · state + (1 − forget) · z
/// y     = qᵀ state
/// ```
///
/// Tokens are `[batch, length]`, or `[tokens]` with [`cu_seqlens`](Self::cu_seqlens). Each input has its own number
/// of heads, which divides the largest: head `n` reads entry `n / (heads / count)`, and a shared entry's gradient is
/// the sum over its readers. `q`, `k`, `v`, `y` and their gradients share a dtype. The state is carried in f32.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::full(&stream, DType::F32, &[1, 1, 1, 1], 1.0)?;
/// let weight = Tensor::full(&stream, DType::F32, &[1, 1, 1], 0.5)?;
/// let forget = Tensor::full(&stream, DType::F32, &[1, 1, 1], 0.25)?;
/// let op = M2Rnn::new(x.view(), x.view(), x.view(), weight.view(), forget.view());
/// let out = xma::m2rnn(&stream, op)?;
/// assert!((out.y.to_f32_vec()?[0] - 0.75 * 1f32.tanh()).abs() < 1e-5);
///
/// let like = |tensor: &Tensor| Tensor::empty(&stream, DType::F32, tensor.shape());
/// let (mut dq, mut dk, mut dv, mut dforget) = (like(&x)?, like(&x)?, like(&x)?, like(&forget)?);
/// let backward = op.backward(x.view(), dq.view_mut(), dk.view_mut(), dv.view_mut(), dforget.view_mut());
/// backward.checkpoints(out.checkpoints.view()).run(&stream)?;
/// assert!((dforget.to_f32_vec()?[0] + 1f32.tanh()).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct M2Rnn<'a> {
    /// `[..., heads, key]`.
    pub q: View<'a>,
    /// `[..., heads, key]`.
    pub k: View<'a>,
    /// `[..., heads, value]`.
    pub v: View<'a>,
    /// `[heads, value, value]`.
    pub weight: View<'a>,
    /// `[..., heads]`, used as given: no sigmoid is applied.
    pub forget: View<'a>,
    /// `[sequences, heads, key, value]`. Zero if absent.
    pub state: Option<View<'a>>,
    /// i32 or i64 `[sequences + 1]`: where each packed sequence starts, and where the last ends.
    pub cu_seqlens: Option<View<'a>>,
    /// Each step's whole state gradient is clamped to this magnitude, elementwise.
    pub gradient_clipping: Option<f32>,
}

/// The sizes of an [`M2Rnn`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct M2RnnShape {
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

/// [`M2Rnn`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct M2RnnForward<'a> {
    /// The inputs.
    pub op: M2Rnn<'a>,
    /// `[..., heads, value]`.
    pub y: ViewMut<'a>,
    /// The state after each sequence.
    pub final_state: Option<ViewMut<'a>>,
    /// f32, of shape [`M2RnnShape::checkpoints`].
    pub checkpoints: Option<ViewMut<'a>>,
}

/// [`M2Rnn`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct M2RnnBackward<'a> {
    /// The inputs.
    pub op: M2Rnn<'a>,
    /// The gradient of `y`.
    pub dy: View<'a>,
    /// The gradient of the final state. Zero if absent.
    pub dfinal_state: Option<View<'a>>,
    /// As forward wrote them. A backend is always given them.
    pub checkpoints: Option<View<'a>>,
    /// The gradient of `q`.
    pub dq: ViewMut<'a>,
    /// The gradient of `k`.
    pub dk: ViewMut<'a>,
    /// The gradient of `v`.
    pub dv: ViewMut<'a>,
    /// The gradient of `forget`.
    pub dforget: ViewMut<'a>,
    /// The gradient of the weight.
    pub dweight: Option<ViewMut<'a>>,
    /// How `dweight` is written.
    pub dweight_write: Write,
    /// The gradient of the initial state.
    pub dstate: Option<ViewMut<'a>>,
}

/// Kernels for [`M2Rnn`], on the terms of [`offsets_fault`](crate::backend::offsets_fault). `forget` and `dforget` have
/// any strides.
pub trait M2RnnKernels {
    /// Sets `y`, and `final_state` and `checkpoints` if given.
    fn forward(&self, stream: &Stream, call: Checked<M2RnnForward<'_>>) -> Result<()>;
    /// Sets the gradients, recomputing the states between checkpoints.
    fn backward(&self, stream: &Stream, call: Checked<M2RnnBackward<'_>>) -> Result<()>;
}

impl M2RnnShape {
    /// Steps from one checkpoint to the next.
    pub const CHECKPOINT_INTERVAL: usize = 32;

    /// The shape of the initial and the final state.
    pub fn state(&self) -> [usize; 4] {
        [self.sequences, self.heads, self.key, self.value]
    }

    /// The shape of the opaque checkpoints, parts of which are never written or read. Sequence `s`, which starts at
    /// token `t`, has the slots from `t / CHECKPOINT_INTERVAL + s` on.
    pub fn checkpoints(&self) -> [usize; 4] {
        [self.tokens / Self::CHECKPOINT_INTERVAL + self.sequences, self.heads, self.key, self.value]
    }
}

impl<'a> M2Rnn<'a> {
    /// Runs each sequence of a batch from a zero state.
    pub fn new(q: View<'a>, k: View<'a>, v: View<'a>, weight: View<'a>, forget: View<'a>) -> Self {
        Self { q, k, v, weight, forget, state: None, cu_seqlens: None, gradient_clipping: None }
    }

    setters! {
        /// Starts from this state.
        state: Some(View<'a>);
        /// Packs sequences end to end. The offsets start at 0, never fall, and end within the tokens; an empty
        /// sequence keeps its state, and tokens past the last offset get zeros.
        cu_seqlens: Some(View<'a>);
        /// Clamps the gradient of the state at every step.
        gradient_clipping: Some(f32);
    }

    /// Validates the inputs and returns their sizes.
    pub fn shape(&self) -> Result<M2RnnShape> {
        let tokens = self.tokens()?;
        let (q_heads, key) = tokens.heads_and_width("q", &self.q, "key")?;
        let k_heads = tokens.heads("k", &self.k, key)?;
        let (v_heads, value) = tokens.heads_and_width("v", &self.v, "value")?;
        let weight_heads = tokens.weight_heads("weight", &self.weight, value)?;
        CHECK.float("forget", self.forget)?;
        let forget_heads = match self.forget.shape() {
            [leading @ .., heads @ (1..)] if leading == tokens.axes => *heads,
            shape => return Err(CHECK.wrong_shape("forget", shape, format!("{:?} followed by [heads]", tokens.axes))),
        };
        let heads = tokens.most_heads(&[
            ("q", q_heads),
            ("k", k_heads),
            ("v", v_heads),
            ("weight", weight_heads),
            ("forget", forget_heads),
        ])?;
        let shape = M2RnnShape { sequences: tokens.sequences, tokens: tokens.count(), heads, key, value };
        CHECK.floats("state", self.state, &shape.state())?;
        tokens.gradient_clipping(self.gradient_clipping).map(|()| shape)
    }

    /// Validates the inputs and returns the shape of `y`.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        let shape = self.shape()?;
        Ok(self.tokens()?.followed_by(&[shape.heads, shape.value]))
    }

    /// Writes the outputs to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> M2RnnForward<'a> {
        M2RnnForward { op: self, y, final_state: None, checkpoints: None }
    }

    /// Writes the gradients of the per-token inputs.
    pub fn backward(
        self,
        dy: View<'a>,
        dq: ViewMut<'a>,
        dk: ViewMut<'a>,
        dv: ViewMut<'a>,
        dforget: ViewMut<'a>,
    ) -> M2RnnBackward<'a> {
        let (dfinal_state, checkpoints, dweight, dstate) = (None, None, None, None);
        M2RnnBackward {
            op: self,
            dy,
            dfinal_state,
            checkpoints,
            dq,
            dk,
            dv,
            dforget,
            dweight,
            dweight_write: Write::Set,
            dstate,
        }
    }

    fn tokens(&self) -> Result<Tokens<'_>> {
        Tokens::of(CHECK, "q", &self.q, &["heads", "key"], self.cu_seqlens)
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("q", &mut self.q, Need::TokenRows)?;
        visit.input("k", &mut self.k, Need::TokenRows)?;
        visit.input("v", &mut self.v, Need::TokenRows)?;
        visit.input("weight", &mut self.weight, Need::Contiguous)?;
        visit.input("forget", &mut self.forget, Need::TokenScalars)?;
        visit.input("state", &mut self.state, Need::Contiguous)?;
        visit.input("cu_seqlens", &mut self.cu_seqlens, Need::Contiguous)
    }
}

impl<'a> M2RnnForward<'a> {
    setters! {
        /// Also writes the state after each sequence, of shape [`M2RnnShape::state`].
        final_state: Some(ViewMut<'a>);
        /// Also writes the checkpoints, which save backward a pass.
        checkpoints: Some(ViewMut<'a>);
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        let shape = call.op.shape()?;
        CHECK.exactly("y", &call.y, call.op.q.dtype(), &call.op.output_shape()?)?;
        CHECK.floats("final_state", &call.final_state, &shape.state())?;
        CHECK.exactly("checkpoints", &call.checkpoints, DType::F32, &shape.checkpoints())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if shape.tokens == 0 || shape.sequences == 0 {
            return pass_through(stream, [call.y], call.op.state, call.final_state);
        }
        let kernels = stream.kernels(Backend::m2rnn)?;
        call.add_batch_axis(stream, call.op.q.shape().len() == 3)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> M2RnnBackward<'a> {
    setters! {
        /// Adds the gradient that later ops send to the final state.
        dfinal_state: Some(View<'a>);
        /// Uses forward's checkpoints. Without them forward is run again first.
        checkpoints: Some(View<'a>);
        /// Also writes the weight's gradient.
        dweight: ViewMut<'a>, dweight_write;
        /// Also writes the gradient of the initial state.
        dstate: Some(ViewMut<'a>);
    }

    fn validate(&self) -> Result<M2RnnShape> {
        let (op, shape, dtype) = (&self.op, self.op.shape()?, self.op.q.dtype());
        CHECK.exactly("dy", self.dy, dtype, &op.output_shape()?)?;
        CHECK.floats("dfinal_state", self.dfinal_state, &shape.state())?;
        CHECK.exactly("checkpoints", self.checkpoints, DType::F32, &shape.checkpoints())?;
        CHECK.exactly("dq", &self.dq, dtype, op.q.shape())?;
        CHECK.exactly("dk", &self.dk, dtype, op.k.shape())?;
        CHECK.exactly("dv", &self.dv, dtype, op.v.shape())?;
        CHECK.floats("dforget", &self.dforget, op.forget.shape())?;
        CHECK.floats("dweight", &self.dweight, op.weight.shape())?;
        CHECK.floats("dstate", &self.dstate, &shape.state())?;
        Ok(shape)
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut recomputed) = (StandIns::default(), None);
        let mut call = self;
        let shape = call.validate()?;
        let stream = &call.begin(CHECK.0, stream)?;
        if shape.tokens == 0 || shape.sequences == 0 {
            write_empty_sum(stream, call.dweight, call.dweight_write)?;
            return pass_through(stream, [call.dq, call.dk, call.dv, call.dforget], call.dfinal_state, call.dstate);
        }
        let kernels = stream.kernels(Backend::m2rnn)?;
        if call.checkpoints.is_none() {
            let checkpoints = recomputed.insert(Tensor::empty(stream, DType::F32, &shape.checkpoints())?);
            let mut y = Tensor::empty(stream, call.dy.dtype(), call.dy.shape())?;
            call.op.forward(y.view_mut()).checkpoints(checkpoints.view_mut()).run(stream)?;
            call.checkpoints = Some(checkpoints.view());
        }
        call.add_batch_axis(stream, call.op.q.shape().len() == 3)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for M2RnnForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("y", &mut self.y, Need::TokenRows)?;
        visit.output("final_state", &mut self.final_state, Need::Contiguous)?;
        visit.output("checkpoints", &mut self.checkpoints, Need::Contiguous)
    }
}

impl<'a> Call<'a> for M2RnnBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::TokenRows)?;
        visit.input("dfinal_state", &mut self.dfinal_state, Need::Contiguous)?;
        visit.input("checkpoints", &mut self.checkpoints, Need::Contiguous)?;
        visit.output("dq", &mut self.dq, Need::TokenRows)?;
        visit.output("dk", &mut self.dk, Need::TokenRows)?;
        visit.output("dv", &mut self.dv, Need::TokenRows)?;
        visit.output("dforget", &mut self.dforget, Need::TokenScalars)?;
        visit.written("dweight", &mut self.dweight, Need::Contiguous, self.dweight_write)?;
        visit.output("dstate", &mut self.dstate, Need::Contiguous)
    }
}
