use super::weight::{gather_columns, scatter_columns};
use crate::ops::basic::linear::{flat, flat_mut};
use crate::ops::prelude::*;
use crate::ops::{CopyInto, Dequantize, Linear, Project, Quantized};

/// The most of a weight that is expanded at once. It stays in a large GPU's cache.
const SLAB_BYTES: usize = 32 << 20;

/// `y = x weightᵀ + bias`, with a quantised weight. That is frozen: the gradient goes to `x` and `bias`.
///
/// The weight's values may be rounded to the dtype of `x`. Kernels for a few rows unpack them in registers. Otherwise
/// they are expanded 32 MiB at a time.
///
/// ```
/// # use xma::{DType, Tensor, f16, ops::*, quantized::*};
/// # let stream = xma::open("cpu")?;
/// let quantization = Quantization { format: WeightFormat::Q4_0, group: 32 };
/// let weight = QuantizedTensor::from_rows(&stream, quantization, [1, 2, 32], |index, row| {
///     row.codes().fill(9 + index as u8);
///     row.block_scales().fill(f16::from_f32(0.5).to_bits());
/// })?;
/// let x = Tensor::full(&stream, DType::F32, &[1, 32], 1.0)?;
/// let y = xma::quantized_linear(&stream, QuantizedLinear::new(x.view(), weight.view()))?;
/// assert_eq!(y.to_f32_vec()?, [16.0, 32.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("quantized_linear", rules)]
pub struct QuantizedLinear<'a> {
    #[input([.., inputs], dtype = x, FlatRows)]
    x: View<'a>,
    /// One matrix.
    #[flatten]
    weight: Quantized<'a>,
    #[input([outputs], Contiguous)]
    bias: Option<View<'a>>,
    /// Lets a backend round `x` to bytes for faster products. The gradient is not affected.
    ///
    /// The CPU rounds each 32 columns of a row to multiples of 1/127 of their largest magnitude, unless the weight is FP8.
    /// Hopper rounds a 16-bit `x` of over 64 rows: each 128 columns likewise for an `Int8` weight, and each row to E4M3
    /// for an `Fp8` one.
    #[option(default = false)]
    quantize_x: bool,
}

#[forward(composite)]
pub struct QuantizedLinearForward<'a> {
    op: QuantizedLinear<'a>,
    #[output([.., outputs], adds, dtype = x | f32, FlatRows)]
    y: ViewMut<'a>,
}

/// Only those that are given a buffer are computed.
#[backward(composite)]
pub struct QuantizedLinearBackward<'a> {
    op: QuantizedLinear<'a>,
    #[gradient(dtype = x)]
    dy: View<'a>,
    #[gradient(adds, dtype = x | f32)]
    dx: Option<ViewMut<'a>>,
    #[gradient(adds)]
    dbias: Option<ViewMut<'a>>,
}

impl QuantizedLinear<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        sizes.check().shape_is("tiles", self.weight.tiles, self.weight.matrices() == 1, "one matrix")
    }

    fn slab_rows(&self) -> usize {
        (SLAB_BYTES / (self.weight.inputs * self.x.dtype().size())).max(1)
    }

    /// Calls `product` with each slab's first row and its values, whose columns are in the stored order.
    fn for_each_slab(&self, stream: &Stream, mut product: impl FnMut(usize, View<'_>) -> Result<()>) -> Result<()> {
        self.weight.order(None).slabs(self.slab_rows()).try_for_each(|slab| {
            let (first, slab) = slab?;
            let mut values = Tensor::empty(stream, self.x.dtype(), &[slab.outputs, slab.inputs])?;
            Dequantize::new(slab).forward(values.view_mut()).run(stream)?;
            product(first, values.view())
        })
    }
}

impl QuantizedLinearForward<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        let (x, mut y, kernels) = (flat(self.op.x)?, flat_mut(self.y)?, stream.kernels(Backend::quantized)?);
        if y.is_empty() {
            return Ok(());
        }
        let stored = self.op.weight.order.map(|order| gather_columns(stream, x, order)).transpose()?;
        let x = stored.as_ref().map_or(x, Tensor::view);
        let op = QuantizedLinear { x, weight: self.op.weight.order(None), ..self.op };
        let project =
            Project::new(x, op.weight).bias(op.bias).quantize_x(op.quantize_x).plain(y.reborrow(), self.write);
        let fused = stream.kernels(Backend::project)?;
        if fused.takes(&project) {
            return fused.forward(stream, Checked(project));
        }
        if kernels.takes(&op) {
            return kernels.multiply(stream, Checked(op.forward(y).write(self.write)), None);
        }
        op.for_each_slab(stream, |first, weight| {
            let outputs = weight.shape()[0];
            let bias = op.bias.map(|bias| bias.narrow(0, first, outputs)).transpose()?;
            let y = y.reborrow().narrow(1, first, outputs)?;
            Linear::new(x, weight).bias(bias).forward(y).write(self.write).run(stream)
        })
    }
}

impl QuantizedLinearBackward<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        let (op, x, dy) = (self.op, flat(self.op.x)?, flat(self.dy)?);
        if let Some(dbias) = self.dbias {
            crate::ops::SumRows::new(dy).forward(dbias).write(self.dbias_write).run(stream)?;
        }
        let Some(dx) = self.dx.map(flat_mut).transpose()?.filter(|dx| !dx.is_empty()) else { return Ok(()) };
        let sum_slabs = |mut dx: ViewMut<'_>, write| {
            op.for_each_slab(stream, |first, weight| {
                let linear = Linear::new(x, weight).backward(dy.narrow(1, first, weight.shape()[0])?);
                linear.dx(dx.reborrow(), if first == 0 { write } else { Write::Add }).run(stream)
            })
        };
        let is_rounded_once = dx.dtype() == DType::F32 || op.weight.outputs <= op.slab_rows();
        if is_rounded_once && op.weight.order.is_none() {
            return sum_slabs(dx, self.dx_write);
        }
        let mut sums = Tensor::empty(stream, DType::F32, x.shape())?;
        sum_slabs(sums.view_mut(), Write::Set)?;
        match op.weight.order {
            Some(order) => scatter_columns(stream, sums.view(), order, dx, self.dx_write),
            None => CopyInto::new(sums.view(), dx).write(self.dx_write).run(stream),
        }
    }
}
