use super::weight::scatter_columns;
use crate::backend::RoutedStep;
use crate::ops::basic::linear::flat_mut;
use crate::ops::prelude::*;
use crate::ops::{Quantized, QuantizedLinear, QuantizedLinearForward, QuantizedMoeStep};

/// The values of a quantised weight: all its rows, or as an [`Embedding`](crate::ops::Embedding) those that `ids` names.
/// Rows are counted through all the matrices. Each value is worked out in f32 and rounded once.
///
/// An id outside the weight gives a row of NaN, and is reported by a later call.
///
/// ```
/// # use xma::{Tensor, f16, ops::*, quantized::*};
/// # let stream = xma::open("cpu")?;
/// let quantization = Quantization { format: WeightFormat::Q4_0, group: 32 };
/// let table = QuantizedTensor::from_rows(&stream, quantization, [1, 3, 32], |index, row| {
///     row.codes().fill(8 + index as u8);
///     row.block_scales().fill(f16::from_f32(0.5).to_bits());
/// })?;
/// let ids = Tensor::from_slice(&stream, &[1], &[2])?;
/// let y = xma::dequantize(&stream, Dequantize::new(table.view()).ids(ids.view()))?;
/// assert_eq!(y.to_f32_vec()?, [1.0; 32]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("dequantize")]
pub struct Dequantize<'a> {
    /// The weight.
    #[flatten]
    weight: Quantized<'a>,
    /// The rows that are wanted.
    #[input([..], dtype = index, Contiguous)]
    ids: Option<View<'a>>,
}

#[forward(composite)]
pub struct DequantizeForward<'a> {
    op: Dequantize<'a>,
    /// A row for each id, or else for each of the weight's.
    #[output(if ids.is_some() { [.., inputs] } else { [matrices * outputs, inputs] }, dtype = f32 | float, chosen, FlatRows)]
    y: ViewMut<'a>,
}

/// Kernels for quantised weights. A weight has no `order`, and its tiles are contiguous and aligned to 16 bytes. `x` and
/// `y` are matrices with dense rows, and are not empty. The other views are contiguous.
pub trait QuantizedKernels {
    /// Sets `y`. A bad id raises [`Embedding::fault`](crate::ops::Embedding::fault).
    fn dequantize(&self, stream: &Stream, call: Checked<DequantizeForward<'_>>) -> Result<()>;

    /// Whether [`multiply`](Self::multiply) is faster than dense products with slabs of the weight. It is used
    /// regardless if there are `offsets`.
    fn takes(&self, op: &QuantizedLinear<'_>) -> bool;

    /// Sets or adds to `y`. With `offsets`, which are i32, there is no bias and the weight has a matrix for each run of
    /// rows. They start at 0, never fall, and end at the number of rows.
    fn multiply(
        &self,
        stream: &Stream,
        call: Checked<QuantizedLinearForward<'_>>,
        offsets: Option<Checked<View<'_>>>,
    ) -> Result<()>;

    /// Runs the experts without sorting the tokens, or returns false. Here the tiles may have any strides.
    fn experts(&self, _: &Stream, _: Checked<RoutedStep<'_, QuantizedMoeStep<'_>>>) -> Result<bool> {
        Ok(false)
    }
}

impl DequantizeForward<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        let (op, y, kernels) = (self.op, flat_mut(self.y)?, stream.kernels(Backend::quantized)?);
        if y.is_empty() {
            return Ok(());
        }
        let Some(order) = op.weight.order else { return kernels.dequantize(stream, Checked(op.forward(y))) };
        let mut stored = Tensor::empty(stream, DType::F32, y.shape())?;
        let op = Dequantize { weight: op.weight.order(None), ..op };
        kernels.dequantize(stream, Checked(op.forward(stored.view_mut())))?;
        scatter_columns(stream, stored.view(), order, y, Write::Set)
    }
}
