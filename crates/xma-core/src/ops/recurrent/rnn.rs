use crate::ops::prelude::*;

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
#[op("rnn")]
pub struct Rnn<'a> {
    #[input([.., shared(heads), size], dtype = x)]
    x: View<'a>,
    #[input([shared(heads), size, size], Contiguous)]
    weight: View<'a>,
    /// The state before each sequence. Zero if absent.
    #[input([sequences?, heads, size], Contiguous)]
    state: Option<View<'a>>,
    /// Packs sequences end to end; see [`M2Rnn::cu_seqlens`](crate::ops::M2Rnn::cu_seqlens).
    #[offsets]
    cu_seqlens: Option<View<'a>>,
    /// Clamps each element of the state's whole gradient to this magnitude, at every step.
    #[option(NOT_NAN)]
    gradient_clipping: Option<f32>,
}

#[forward(kernel = rnn)]
pub struct RnnForward<'a> {
    op: Rnn<'a>,
    /// The state after each token.
    #[output([.., heads, size], dtype = x)]
    y: ViewMut<'a>,
    /// The state after each sequence.
    #[output([sequences?, heads, size], dtype = f32 | float, chosen, Contiguous)]
    final_state: Option<ViewMut<'a>>,
}

#[backward(kernel = rnn)]
pub struct RnnBackward<'a> {
    op: Rnn<'a>,
    #[gradient]
    dy: View<'a>,
    #[saved]
    y: View<'a>,
    #[gradient]
    dfinal_state: Option<View<'a>>,
    #[gradient]
    dx: ViewMut<'a>,
    #[gradient(adds)]
    dweight: Option<ViewMut<'a>>,
    #[gradient]
    dstate: Option<ViewMut<'a>>,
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

impl Rnn<'_> {
    /// Validates the inputs and returns their sizes.
    pub fn shape(&self) -> Result<RnnShape> {
        Ok(named_sizes!(self, RnnShape { sequences, tokens, heads, size }))
    }
}
