use crate::ops::RnnShape;
use crate::ops::prelude::*;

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
#[op("gru")]
pub struct Gru<'a> {
    #[input([.., shared(heads), size], dtype = x)]
    x: View<'a>,
    #[input([shared(heads), size, size], Contiguous)]
    weight: View<'a>,
    #[input([.., shared(heads), size], dtype = x)]
    forget_x: View<'a>,
    #[input([shared(heads), size, size], Contiguous)]
    forget_weight: View<'a>,
    #[input([.., shared(heads), size], dtype = x)]
    reset_x: View<'a>,
    #[input([shared(heads), size, size], Contiguous)]
    reset_weight: View<'a>,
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

#[forward(kernel = gru)]
pub struct GruForward<'a> {
    op: Gru<'a>,
    /// The state after each token.
    #[output([.., heads, size], dtype = x)]
    y: ViewMut<'a>,
    /// The state after each sequence.
    #[output([sequences?, heads, size], dtype = f32 | float, chosen, Contiguous)]
    final_state: Option<ViewMut<'a>>,
}

#[backward(kernel = gru)]
pub struct GruBackward<'a> {
    op: Gru<'a>,
    #[gradient]
    dy: View<'a>,
    #[saved]
    y: View<'a>,
    #[gradient]
    dfinal_state: Option<View<'a>>,
    #[gradient]
    dx: ViewMut<'a>,
    #[gradient]
    dforget_x: ViewMut<'a>,
    #[gradient]
    dreset_x: ViewMut<'a>,
    #[gradient(adds)]
    dweight: Option<ViewMut<'a>>,
    #[gradient(adds)]
    dforget_weight: Option<ViewMut<'a>>,
    #[gradient(adds)]
    dreset_weight: Option<ViewMut<'a>>,
    #[gradient]
    dstate: Option<ViewMut<'a>>,
}

/// Kernels for [`Gru`], on the terms of [`offsets_fault`](crate::backend::offsets_fault).
pub trait GruKernels {
    /// Sets `y`, and `final_state` if given.
    fn forward(&self, stream: &Stream, call: Checked<GruForward<'_>>) -> Result<()>;
    /// Sets the gradients. Each step's gates are worked out again from the `y` before it.
    fn backward(&self, stream: &Stream, call: Checked<GruBackward<'_>>) -> Result<()>;
}

impl<'a> Gru<'a> {
    /// For backends: the input and the weight of the candidate, of the forget gate and of the reset gate.
    pub fn gates(&self) -> [(View<'a>, View<'a>); 3] {
        [(self.x, self.weight), (self.forget_x, self.forget_weight), (self.reset_x, self.reset_weight)]
    }

    /// Validates the inputs and returns their sizes.
    pub fn shape(&self) -> Result<RnnShape> {
        Ok(named_sizes!(self, RnnShape { sequences, tokens, heads, size }))
    }
}
