use crate::ops::prelude::*;

/// Rounds heads to FP8 (E4M3) for [`AttentionFp8`](crate::ops::AttentionFp8), with a scale for each block of
/// [`BLOCK`](Self::BLOCK) tokens of each head.
///
/// ```text
/// scale  = max |x| / 448, and at least the smallest normal f32
/// values = x · (1 / scale), rounded to nearest
/// ```
///
/// A NaN stays one, and leaves its block alone. An infinity makes its block's scale infinite.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[1, 1, 1, 2], &[896.0f32, 2.0])?;
/// let out = xma::quantize_fp8(&stream, QuantizeFp8::new(x.view()))?;
/// assert_eq!(out.scales.to_f32_vec()?, [2.0]);
/// assert_eq!(out.values.to_vec::<xma::f8e4m3>()?[0].to_f32(), 448.0);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("quantize_fp8")]
pub struct QuantizeFp8<'a> {
    #[input([batch?, length?, heads?, size])]
    x: View<'a>,
    /// Makes tokens the last axis of the values, as attention needs of `v`.
    #[option(default = false)]
    transposed: bool,
}

#[forward(kernel = quantize_fp8)]
pub struct QuantizeFp8Forward<'a> {
    op: QuantizeFp8<'a>,
    /// Of the shape of `x`. Transposed, `[batch, heads, size, blocks · BLOCK]`, with zeros past the last token.
    #[output(
        if transposed {
            [batch?, heads?, size, length.next_multiple_of(QuantizeFp8::BLOCK)]
        } else {
            [batch?, length?, heads?, size]
        },
        dtype = f8e4m3,
        Contiguous
    )]
    values: ViewMut<'a>,
    #[output([batch?, heads?, length.div_ceil(QuantizeFp8::BLOCK)], dtype = f32, Contiguous)]
    scales: ViewMut<'a>,
}

/// Kernels for [`QuantizeFp8`]. `x` is not empty and has dense rows, and the outputs are contiguous.
pub trait QuantizeFp8Kernels {
    /// Sets `values` and `scales`.
    fn forward(&self, stream: &Stream, call: Checked<QuantizeFp8Forward<'_>>) -> Result<()>;
}

impl QuantizeFp8<'_> {
    /// The tokens that share a scale.
    pub const BLOCK: usize = 128;

    /// Validates the input and returns the shapes of `values` and of `scales`.
    pub fn output_shapes(&self) -> Result<([usize; 4], [usize; 3])> {
        let sizes = self.sizes()?;
        let [values, scales] = [0, 1].map(|output| sizes.shape(&QuantizeFp8Forward::FIELDS[output]));
        Ok((std::array::from_fn(|axis| values[axis]), std::array::from_fn(|axis| scales[axis])))
    }
}
