use crate::ops::prelude::*;
use crate::ops::{Attention, AttentionShape, QuantizeFp8};

/// The results of a [`QuantizeFp8`].
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Fp8Blocks<'a> {
    /// FP8.
    pub values: View<'a>,
    /// f32 `[batch, heads, blocks]`, none negative. A negative one of `q` or `k` gives NaN.
    pub scales: View<'a>,
}

impl<'a> Fp8Blocks<'a> {
    /// Each value stands for itself times its block's scale.
    pub fn new(values: View<'a>, scales: View<'a>) -> Self {
        Self { values, scales }
    }
}

/// The forward pass of [`Attention`] on FP8 tensor cores. Only Hopper GPUs support it.
///
/// The softmax's weights are rounded to FP8 too, each by up to 2⁻⁴, which bounds the relative error of `y`.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::full(&stream, DType::BF16, &[1, 256, 4, 64], 1.0)?;
/// let qk = xma::quantize_fp8(&stream, QuantizeFp8::new(x.view()))?;
/// let v = xma::quantize_fp8(&stream, QuantizeFp8::new(x.view()).transposed(true))?;
/// let out = xma::attention_fp8(&stream, AttentionFp8::new(qk.view(), qk.view(), v.view()), DType::BF16);
/// assert!(matches!(out, Err(xma::Error::Unsupported { .. })), "this stream is the CPU's");
/// # Ok::<(), xma::Error>(())
/// ```
#[op("attention_fp8")]
pub struct AttentionFp8<'a> {
    /// `[batch, queries, heads, key]`.
    #[opaque]
    q: Fp8Blocks<'a>,
    /// `[batch, keys, kv_heads, key]`.
    #[opaque]
    k: Fp8Blocks<'a>,
    /// [Transposed](QuantizeFp8::transposed): `[batch, kv_heads, value, padded keys]`.
    #[opaque]
    v: Fp8Blocks<'a>,
    /// See [`Attention::causal`].
    #[option(default = false)]
    causal: bool,
    /// See [`Attention::scale`].
    scale: Option<f32>,
    /// See [`Attention::window`].
    window: Option<usize>,
}

/// [`AttentionFp8`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct AttentionFp8Forward<'a> {
    /// The inputs.
    pub op: AttentionFp8<'a>,
    /// f16 or bf16 `[batch, queries, heads, value]`.
    pub y: ViewMut<'a>,
    /// See [`AttentionForward::lse`](crate::ops::AttentionForward::lse).
    pub lse: Option<ViewMut<'a>>,
}

/// [`AttentionFp8`] with each tensor in a field of its own.
#[op("attention_fp8", rules)]
pub struct FlatAttentionFp8<'a> {
    #[input([sequences?, queries?, heads, key], dtype = f8e4m3, Contiguous)]
    q: View<'a>,
    #[input([sequences?, heads, queries.div_ceil(QuantizeFp8::BLOCK)], dtype = f32, Contiguous)]
    q_scales: View<'a>,
    #[input([sequences?, keys?, kv_heads, key], dtype = f8e4m3, Contiguous)]
    k: View<'a>,
    #[input([sequences?, kv_heads, keys.div_ceil(QuantizeFp8::BLOCK)], dtype = f32, Contiguous)]
    k_scales: View<'a>,
    #[input(
        [sequences?, kv_heads, value, keys.next_multiple_of(QuantizeFp8::BLOCK)],
        "transposed and padded", dtype = f8e4m3, Contiguous
    )]
    v: View<'a>,
    #[input([sequences?, kv_heads, keys.div_ceil(QuantizeFp8::BLOCK)], dtype = f32, Contiguous)]
    v_scales: View<'a>,
    causal: bool,
    #[option(FINITE)]
    scale: Option<f32>,
    #[option(AT_LEAST_ONE)]
    window: Option<usize>,
}

#[forward]
pub struct FlatAttentionFp8Forward<'a> {
    op: FlatAttentionFp8<'a>,
    #[output([sequences?, queries?, heads, value], dtype = bf16 | f16, chosen, Contiguous)]
    y: ViewMut<'a>,
    #[output([sequences?, queries?, heads], dtype = f32, empty = f64::NEG_INFINITY, Any)]
    lse: Option<ViewMut<'a>>,
}

/// Kernels for [`AttentionFp8`]. There is at least one query and one key. The inputs and `y` are contiguous.
pub trait AttentionFp8Kernels {
    /// Sets `y`, and `lse` if given.
    fn forward(&self, stream: &Stream, call: Checked<AttentionFp8Forward<'_>>) -> Result<()>;
}

impl<'a> AttentionFp8<'a> {
    /// For backends: the same options over the unscaled values, with `v` seen as `[batch, keys, kv_heads, value]`.
    pub fn unscaled(&self) -> Result<Attention<'a>> {
        let v = self.v.values.narrow(3, 0, self.shape()?.keys)?.transpose(2, 3)?.transpose(1, 2)?;
        Ok(Attention::new(self.q.values, self.k.values, v).causal(self.causal).scale(self.scale).window(self.window))
    }

    /// Validates the inputs and returns their sizes.
    pub fn shape(&self) -> Result<AttentionShape> {
        AttentionShape::of(&self.flat().sizes()?)
    }

    /// Writes the outputs to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> AttentionFp8Forward<'a> {
        AttentionFp8Forward { op: self, y, lse: None }
    }

    fn flat(self) -> FlatAttentionFp8<'a> {
        let Self { q, k, v, causal, scale, window } = self;
        let flat = FlatAttentionFp8::new(q.values, q.scales, k.values, k.scales, v.values, v.scales, causal);
        flat.scale(scale).window(window)
    }
}

impl<'a> AttentionFp8Forward<'a> {
    /// Also writes the log-sum-exp.
    pub fn lse(self, lse: impl Into<Option<ViewMut<'a>>>) -> Self {
        Self { lse: lse.into(), ..self }
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        self.op.flat().forward(self.y).lse(self.lse).run(stream)
    }
}

impl FlatAttentionFp8<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        AttentionShape::of(sizes).map(drop)
    }
}

impl FlatAttentionFp8Forward<'_> {
    fn run(mut self, stream: &Stream) -> Result<()> {
        let stream = &self.begin(stream)?;
        let lacking = || stream.unsupported("FP8 attention on this device; it needs a Hopper GPU");
        let kernels = stream.backend().attention_fp8().ok_or_else(lacking)?;
        self.run_kernel(stream, &StandIns::default(), |stream, Checked(FlatAttentionFp8Forward { op, y, lse })| {
            let FlatAttentionFp8 { causal, scale, window, .. } = op;
            let [q, k, v] = [(op.q, op.q_scales), (op.k, op.k_scales), (op.v, op.v_scales)]
                .map(|(values, scales)| Fp8Blocks { values, scales });
            kernels.forward(stream, Checked(AttentionFp8 { q, k, v, causal, scale, window }.forward(y).lse(lse)))
        })
    }
}
