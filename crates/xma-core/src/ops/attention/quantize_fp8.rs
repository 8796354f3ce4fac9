use crate::ops::prelude::*;

const CHECK: Check = Check("quantize_fp8");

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
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct QuantizeFp8<'a> {
    /// `[batch, length, heads, size]`.
    pub x: View<'a>,
    /// Whether tokens are the last axis of the values, as attention needs of `v`.
    pub transposed: bool,
}

/// [`QuantizeFp8`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct QuantizeFp8Forward<'a> {
    /// The inputs.
    pub op: QuantizeFp8<'a>,
    /// FP8, of the shape of `x`. Transposed, `[batch, heads, size, blocks · BLOCK]`, with zeros past the last token.
    pub values: ViewMut<'a>,
    /// f32 `[batch, heads, blocks]`.
    pub scales: ViewMut<'a>,
}

/// Kernels for [`QuantizeFp8`]. `x` is not empty and has dense rows, and the outputs are contiguous.
pub trait QuantizeFp8Kernels {
    /// Sets `values` and `scales`.
    fn forward(&self, stream: &Stream, call: Checked<QuantizeFp8Forward<'_>>) -> Result<()>;
}

impl<'a> QuantizeFp8<'a> {
    /// The tokens that share a scale.
    pub const BLOCK: usize = 128;

    /// Keeps the layout of `x`.
    pub fn new(x: View<'a>) -> Self {
        Self { x, transposed: false }
    }

    setters! {
        /// Puts tokens last.
        transposed: bool;
    }

    /// Validates the input and returns the shapes of `values` and of `scales`.
    pub fn output_shapes(&self) -> Result<([usize; 4], [usize; 3])> {
        CHECK.float("x", self.x)?;
        let &[batch, length, heads, size @ (1..)] = self.x.shape() else {
            return Err(CHECK.wrong_shape("x", self.x.shape(), "[batch, length, heads, size]"));
        };
        let blocks = length.div_ceil(Self::BLOCK);
        let values =
            if self.transposed { [batch, heads, size, blocks * Self::BLOCK] } else { [batch, length, heads, size] };
        Ok((values, [batch, heads, blocks]))
    }

    /// Writes the results.
    pub fn forward(self, values: ViewMut<'a>, scales: ViewMut<'a>) -> QuantizeFp8Forward<'a> {
        QuantizeFp8Forward { op: self, values, scales }
    }
}

impl QuantizeFp8Forward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        let (values, scales) = call.op.output_shapes()?;
        CHECK.exactly("values", &call.values, DType::F8E4M3, &values)?;
        CHECK.exactly("scales", &call.scales, DType::F32, &scales)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.op.x.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::quantize_fp8)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> Call<'a> for QuantizeFp8Forward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.op.x, Need::Rows)?;
        visit.output("values", &mut self.values, Need::Contiguous)?;
        visit.output("scales", &mut self.scales, Need::Contiguous)
    }
}
