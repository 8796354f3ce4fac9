//! Ops on quantised weights. Many rows of `x` are left to dense products with slabs of the weight.

mod experts;
mod tiles;
mod vector;

pub use tiles::span_of;
pub(crate) use tiles::{MOST_ROWS, launch_tiles, suits_tiles};
pub(crate) use vector::{launch_vector, suits_vector};
use xma_core::quantized::{BLOCK, TILE, WeightFormat};

use crate::ops::basic::project::Setup;
use crate::ops::prelude::*;

use_kernel!("quantized/plain.cu": DequantizeArguments, PlainProductArguments);
use_kernel!("quantized/weight.cuh": QuantizedWeight, TokenSlots, GROUP_SHIFT);
use_kernel!("quantized/weight.cuh": Q4_0, Q5_0, Q8_0, Q4_K, Q5_K, Q6_K, INT4, INT8, FP8, MXFP4, NVFP4);

/// The plain kernel reads the weight again for each row.
const MOST_PLAIN_ROWS: usize = 4;

pub fn format_code(stream: &Stream, format: WeightFormat) -> Result<usize> {
    Ok(match format {
        WeightFormat::Q4_0 => Q4_0,
        WeightFormat::Q5_0 => Q5_0,
        WeightFormat::Q8_0 => Q8_0,
        WeightFormat::Q4K => Q4_K,
        WeightFormat::Q5K => Q5_K,
        WeightFormat::Q6K => Q6_K,
        WeightFormat::Int4 => INT4,
        WeightFormat::Int8 => INT8,
        WeightFormat::Fp8 => FP8,
        WeightFormat::Mxfp4 => MXFP4,
        WeightFormat::Nvfp4 => NVFP4,
        _ => return Err(stream.unsupported(format.name())),
    })
}

impl QuantizedWeight {
    pub fn new(weight: &Quantized<'_>) -> Result<Self> {
        let layout = weight.layout()?;
        Ok(Self {
            tiles: weight.tiles.address(),
            tile_count: weight.tiles.shape()[1],
            rows: weight.outputs,
            blocks: layout.blocks,
            bytes: layout.bytes,
            block_scales: layout.block_scales,
            group_scales: layout.group_scales,
            zeros: layout.zeros,
            // Exact, since neither a row nor a group has more than 2¹⁹ blocks.
            group_reciprocal: (1usize << GROUP_SHIFT).div_ceil(weight.group / BLOCK),
        })
    }
}

impl TokenSlots {
    /// For a kernel that takes `most` tokens at a time. With experts, either each token is a slot or each expert has
    /// one to spare, whichever makes fewer.
    fn new(tokens: usize, most: usize, offsets: Option<View<'_>>) -> Self {
        let experts = offsets.map_or(0, |offsets| offsets.len() - 1);
        let (count, unit, gap) = match tokens / most + experts {
            _ if offsets.is_none() => (tokens.div_ceil(most), most, 0),
            count if count < tokens => (count, most, 1),
            _ => (tokens, 1, 0),
        };
        Self { offsets: offsets.pointer(), experts, count, unit, gap }
    }
}

impl QuantizedKernels for Gpu {
    fn dequantize(&self, stream: &Stream, call: Checked<DequantizeForward<'_>>) -> Result<()> {
        let (Dequantize { weight, ids, .. }, y) = (call.op, call.y.view());
        let arguments = DequantizeArguments {
            weight: QuantizedWeight::new(&weight)?,
            ids: ids.as_ref().map(Indices::of).unwrap_or_default(),
            y: Rows::of(&y),
            fault: self.fault_flag(Embedding::fault(stream)),
            count: y.shape()[0],
            entries: weight.tiles.shape()[0] * weight.outputs,
        };
        let kernel = kernel!("quantized/plain.cu", "dequantize", format_code(stream, weight.format)?, y.dtype());
        let threads = arguments.count.next_multiple_of(TILE) * arguments.weight.blocks * 2;
        self.launch(
            kernel.with_regular(is_regular(&[&y], 8)).overlapping(),
            threads.div_ceil(Kernel::THREADS),
            &arguments,
        )
    }

    fn takes(&self, op: &QuantizedLinear<'_>) -> bool {
        op.x.shape()[0] <= if suits_tiles(op.x) { MOST_ROWS } else { MOST_PLAIN_ROWS }
    }

    fn experts(&self, stream: &Stream, call: Checked<RoutedStep<'_, QuantizedMoeStep<'_>>>) -> Result<bool> {
        experts::launch(self, stream, &call)
    }

    fn multiply(
        &self,
        stream: &Stream,
        call: Checked<QuantizedLinearForward<'_>>,
        offsets: Option<Checked<View<'_>>>,
    ) -> Result<()> {
        let (QuantizedLinearForward { op, y, write, .. }, offsets) = (call.into_inner(), offsets.map(|view| *view));
        if suits_tiles(op.x) {
            let project = Project::new(op.x, op.weight).bias(op.bias);
            let setup = Setup::plain(&project, op.weight.outputs, y.view(), write);
            return launch_tiles(self, stream, setup, op.x.dtype(), &op.weight, offsets);
        }
        let arguments = PlainProductArguments {
            weight: QuantizedWeight::new(&op.weight)?,
            slots: TokenSlots::new(op.x.shape()[0], 1, offsets),
            x: AnyFloats::of(&op.x),
            bias: AnyFloats::of(&op.bias),
            y: AnyFloats::of(&y.view()),
            x_stride: op.x.strides()[0],
            y_stride: y.strides()[0],
            add: (write == Write::Add).into(),
        };
        let kernel = kernel!("quantized/plain.cu", "quantized_plain", format_code(stream, op.weight.format)?);
        self.launch(kernel, arguments.slots.count * arguments.weight.tile_count, &arguments)
    }
}
