use crate::ops::prelude::*;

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
#[op("linear_attention")]
pub struct LinearAttention<'a> {
    #[input([.., shared(heads), key], dtype = q)]
    q: View<'a>,
    #[input([.., shared(heads), key], dtype = q)]
    k: View<'a>,
    #[input([.., shared(heads), value], dtype = q)]
    v: View<'a>,
    /// The state before each sequence. Zero if absent.
    #[input([sequences?, heads, key, value], Contiguous)]
    state: Option<View<'a>>,
    /// Packs sequences end to end; see [`M2Rnn::cu_seqlens`](crate::ops::M2Rnn::cu_seqlens).
    #[offsets]
    cu_seqlens: Option<View<'a>>,
    /// Scales the outputs. `1 / √key` if absent.
    #[option(FINITE)]
    scale: Option<f32>,
}

#[forward(kernel = linear_attention)]
pub struct LinearAttentionForward<'a> {
    op: LinearAttention<'a>,
    #[output([.., heads, value], dtype = q)]
    y: ViewMut<'a>,
    /// The state after each sequence.
    #[output([sequences?, heads, key, value], dtype = f32 | float, chosen, Contiguous)]
    final_state: Option<ViewMut<'a>>,
}

#[backward(kernel = linear_attention)]
pub struct LinearAttentionBackward<'a> {
    op: LinearAttention<'a>,
    #[gradient]
    dy: View<'a>,
    #[gradient]
    dfinal_state: Option<View<'a>>,
    #[gradient]
    dq: ViewMut<'a>,
    #[gradient]
    dk: ViewMut<'a>,
    #[gradient]
    dv: ViewMut<'a>,
    #[gradient]
    dstate: Option<ViewMut<'a>>,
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

impl LinearAttention<'_> {
    /// Validates the inputs and returns their sizes.
    pub fn shape(&self) -> Result<LinearAttentionShape> {
        Ok(named_sizes!(self, LinearAttentionShape { sequences, tokens, heads, key, value }))
    }

    /// The scale, or its default.
    pub fn score_scale(&self) -> f32 {
        crate::ops::score_scale(self.scale, self.q)
    }
}
