use crate::ops::Activation;
use crate::ops::prelude::*;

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
#[op("causal_conv1d")]
pub struct CausalConv1d<'a> {
    #[input([.., channels], dtype = x)]
    x: View<'a>,
    #[input([channels, width], Contiguous)]
    weight: View<'a>,
    #[input([channels], Contiguous)]
    bias: Option<View<'a>>,
    /// The inputs before each sequence. Zero if absent.
    #[input([sequences?, channels, width - 1], Contiguous)]
    state: Option<View<'a>>,
    /// Packs sequences end to end; see [`M2Rnn::cu_seqlens`](crate::ops::M2Rnn::cu_seqlens).
    #[offsets]
    cu_seqlens: Option<View<'a>>,
    /// Applied last. None by default.
    #[option(default = Activation::Identity)]
    activation: Activation,
}

#[forward(kernel = causal_conv1d)]
pub struct CausalConv1dForward<'a> {
    op: CausalConv1d<'a>,
    #[output([.., channels], dtype = x)]
    y: ViewMut<'a>,
    /// The state after each sequence.
    #[output([sequences?, channels, width - 1], dtype = f32 | float, chosen, Contiguous)]
    final_state: Option<ViewMut<'a>>,
}

#[backward(kernel = causal_conv1d)]
pub struct CausalConv1dBackward<'a> {
    op: CausalConv1d<'a>,
    #[gradient]
    dy: View<'a>,
    #[gradient]
    dfinal_state: Option<View<'a>>,
    #[gradient]
    dx: ViewMut<'a>,
    #[gradient(adds)]
    dweight: Option<ViewMut<'a>>,
    #[gradient(adds)]
    dbias: Option<ViewMut<'a>>,
    #[gradient]
    dstate: Option<ViewMut<'a>>,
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

impl CausalConv1d<'_> {
    /// Validates the inputs and returns their sizes.
    pub fn shape(&self) -> Result<CausalConv1dShape> {
        Ok(named_sizes!(self, CausalConv1dShape { sequences, tokens, channels, width }))
    }
}
