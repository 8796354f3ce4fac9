use crate::ops::prelude::*;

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
#[op("m2rnn")]
pub struct M2Rnn<'a> {
    #[input([.., shared(heads), key], dtype = q)]
    q: View<'a>,
    #[input([.., shared(heads), key], dtype = q)]
    k: View<'a>,
    #[input([.., shared(heads), value], dtype = q)]
    v: View<'a>,
    #[input([shared(heads), value, value], Contiguous)]
    weight: View<'a>,
    /// Used as it is: no sigmoid is applied.
    #[input([.., shared(heads)], Any)]
    forget: View<'a>,
    /// The state before each sequence. Zero if absent.
    #[input([sequences?, heads, key, value], Contiguous)]
    state: Option<View<'a>>,
    /// Packs sequences end to end: where each starts, and where the last ends. The offsets start at 0, never fall, and
    /// end within the tokens. An empty sequence keeps its state, and tokens past the last offset get zeros.
    #[offsets]
    cu_seqlens: Option<View<'a>>,
    /// Clamps each element of the state's whole gradient to this magnitude, at every step.
    #[option(NOT_NAN)]
    gradient_clipping: Option<f32>,
}

#[forward(kernel = m2rnn)]
pub struct M2RnnForward<'a> {
    op: M2Rnn<'a>,
    #[output([.., heads, value], dtype = q)]
    y: ViewMut<'a>,
    /// The state after each sequence.
    #[output([sequences?, heads, key, value], dtype = f32 | float, chosen, Contiguous)]
    final_state: Option<ViewMut<'a>>,
    /// They save backward a pass; see [`M2RnnShape::checkpoints`].
    #[saved([tokens / M2RnnShape::CHECKPOINT_INTERVAL + sequences, heads, key, value], dtype = f32, Contiguous)]
    checkpoints: Option<ViewMut<'a>>,
}

#[backward]
pub struct M2RnnBackward<'a> {
    op: M2Rnn<'a>,
    #[gradient]
    dy: View<'a>,
    #[gradient]
    dfinal_state: Option<View<'a>>,
    /// Without them forward is run again first, so a backend is always given them.
    #[saved]
    checkpoints: Option<View<'a>>,
    #[gradient]
    dq: ViewMut<'a>,
    #[gradient]
    dk: ViewMut<'a>,
    #[gradient]
    dv: ViewMut<'a>,
    #[gradient]
    dforget: ViewMut<'a>,
    #[gradient(adds)]
    dweight: Option<ViewMut<'a>>,
    #[gradient]
    dstate: Option<ViewMut<'a>>,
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

/// Kernels for [`M2Rnn`], on the terms of [`offsets_fault`](crate::backend::offsets_fault). `forget` and `dforget` have
/// any strides.
pub trait M2RnnKernels {
    /// Sets `y`, and `final_state` and `checkpoints` if given.
    fn forward(&self, stream: &Stream, call: Checked<M2RnnForward<'_>>) -> Result<()>;
    /// Sets the gradients, recomputing the states between checkpoints.
    fn backward(&self, stream: &Stream, call: Checked<M2RnnBackward<'_>>) -> Result<()>;
}

impl M2Rnn<'_> {
    /// Validates the inputs and returns their sizes.
    pub fn shape(&self) -> Result<M2RnnShape> {
        Ok(named_sizes!(self, M2RnnShape { sequences, tokens, heads, key, value }))
    }
}

impl M2RnnBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        self.run_kernel(stream, &StandIns::default(), |stream, call| {
            let kernels = stream.kernels(Backend::m2rnn)?;
            if call.checkpoints.is_some() {
                return kernels.backward(stream, call);
            }
            let [mut y, _, mut checkpoints] = call.op.allocate(stream)?;
            call.op.forward(y.view_mut()).checkpoints(checkpoints.view_mut()).run(stream)?;
            drop(y);
            kernels.backward(stream, Checked(call.0.checkpoints(checkpoints.view())))
        })
    }
}
