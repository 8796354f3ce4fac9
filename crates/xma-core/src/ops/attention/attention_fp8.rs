use super::attention::see_nothing;
use crate::ops::prelude::*;
use crate::ops::{Attention, AttentionShape, QuantizeFp8};

const CHECK: Check = Check("attention_fp8");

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
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct AttentionFp8<'a> {
    /// `[batch, queries, heads, key]`.
    pub q: Fp8Blocks<'a>,
    /// `[batch, keys, kv_heads, key]`.
    pub k: Fp8Blocks<'a>,
    /// [Transposed](QuantizeFp8::transposed): `[batch, kv_heads, value, padded keys]`.
    pub v: Fp8Blocks<'a>,
    /// See [`Attention::causal`].
    pub causal: bool,
    /// See [`Attention::scale`].
    pub scale: Option<f32>,
    /// See [`Attention::window`].
    pub window: Option<usize>,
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

/// Kernels for [`AttentionFp8`]. There is at least one query and one key. The inputs and `y` are contiguous.
pub trait AttentionFp8Kernels {
    /// Sets `y`, and `lse` if given.
    fn forward(&self, stream: &Stream, call: Checked<AttentionFp8Forward<'_>>) -> Result<()>;
}

impl<'a> AttentionFp8<'a> {
    /// Every query of a batch's entry sees every key of it.
    pub fn new(q: Fp8Blocks<'a>, k: Fp8Blocks<'a>, v: Fp8Blocks<'a>) -> Self {
        Self { q, k, v, causal: false, scale: None, window: None }
    }

    setters! {
        /// Hides the keys that come after each query.
        causal: bool;
        /// Scales the scores by this in place of `1 / √key`.
        scale: Some(f32);
        /// Shows each query only the keys that are fewer than this many positions away.
        window: Some(usize);
    }

    /// For backends: the same options over the unscaled values, with `v` seen as `[batch, keys, kv_heads, value]`.
    pub fn unscaled(&self) -> Result<Attention<'a>> {
        let (k, v) = (self.k.values, self.v.values);
        let &[_, keys, _, _] = k.shape() else {
            return Err(CHECK.wrong_shape("k", k.shape(), "[batch, length, heads, size]"));
        };
        let padded = keys.next_multiple_of(QuantizeFp8::BLOCK);
        if !matches!(v.shape(), &[_, _, _, last] if last == padded) {
            return Err(CHECK.wrong_shape("v", v.shape(), format!("[batch, heads, size, {padded}], transposed")));
        }
        let v = v.narrow(3, 0, keys)?.transpose(2, 3)?.transpose(1, 2)?;
        Ok(Attention::new(self.q.values, k, v).causal(self.causal).scale(self.scale).window(self.window))
    }

    /// Validates the inputs and returns their sizes.
    pub fn shape(&self) -> Result<AttentionShape> {
        let shape @ AttentionShape { sequences, queries, keys, heads, kv_heads, .. } = self.unscaled()?.sizes(CHECK)?;
        for ([name, scales_name], blocks, heads, tokens) in [
            (["q", "q_scales"], self.q, heads, queries),
            (["k", "k_scales"], self.k, kv_heads, keys),
            (["v", "v_scales"], self.v, kv_heads, keys),
        ] {
            CHECK.dtype(name, blocks.values, DType::F8E4M3)?;
            let scales = [sequences, heads, tokens.div_ceil(QuantizeFp8::BLOCK)];
            CHECK.exactly(scales_name, blocks.scales, DType::F32, &scales)?;
        }
        Ok(shape)
    }

    /// Writes the outputs to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> AttentionFp8Forward<'a> {
        AttentionFp8Forward { op: self, y, lse: None }
    }
}

impl<'a> AttentionFp8Forward<'a> {
    setters! {
        /// Also writes the log-sum-exp.
        lse: Some(ViewMut<'a>);
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        let shape @ AttentionShape { sequences, queries, heads, value, .. } = call.op.shape()?;
        if !matches!(call.y.dtype(), DType::F16 | DType::BF16) {
            let given = format!("dtype {}", call.y.dtype());
            return Err(crate::Error::invalid_argument(CHECK.0, "y", given, "f16 or bf16"));
        }
        CHECK.shape("y", &call.y, &[sequences, queries, heads, value])?;
        CHECK.exactly("lse", &call.lse, DType::F32, &[sequences, queries, heads])?;
        let stream = &call.begin(CHECK.0, stream)?;
        let lacking = || stream.unsupported("FP8 attention on this device; it needs a Hopper GPU");
        let kernels = stream.backend().attention_fp8().ok_or_else(lacking)?;
        if shape.has_no_scores() {
            return see_nothing(stream, call.y, call.lse);
        }
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> Call<'a> for AttentionFp8Forward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        let AttentionFp8 { q, k, v, .. } = &mut self.op;
        for (name, scales_name, blocks) in [("q", "q_scales", q), ("k", "k_scales", k), ("v", "v_scales", v)] {
            visit.input(name, &mut blocks.values, Need::Contiguous)?;
            visit.input(scales_name, &mut blocks.scales, Need::Contiguous)?;
        }
        visit.output("y", &mut self.y, Need::Contiguous)?;
        visit.output("lse", &mut self.lse, Need::Any)
    }
}
