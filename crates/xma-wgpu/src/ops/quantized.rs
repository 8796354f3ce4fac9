//! Ops on quantised weights. Many rows of `x` are left to dense products with slabs of the weight.

use xma_core::quantized::{BLOCK, WeightFormat};

use crate::ops::basic::project::{FewRows, are_few_rows};
use crate::ops::prelude::*;

/// The formats that the shader tells apart by name.
const NAMED: [(&str, WeightFormat); 6] = [
    ("Q4_K", WeightFormat::Q4K),
    ("Q5_K", WeightFormat::Q5K),
    ("Q6_K", WeightFormat::Q6K),
    ("FP8", WeightFormat::Fp8),
    ("MXFP4", WeightFormat::Mxfp4),
    ("NVFP4", WeightFormat::Nvfp4),
];

/// The tiles of all the matrices, one to a row.
pub(crate) fn all_tiles<'a>(weight: &Quantized<'a>) -> Result<View<'a>> {
    let (tiles, bytes) = rows_and_width(weight.tiles);
    weight.tiles.reshape(&[tiles, bytes])
}

/// `tiles` are those of [`all_tiles`] from `first` on.
pub(crate) fn with_tiles<'a>(
    launch: Launch<'a>,
    weight: &Quantized<'a>,
    tiles: View<'a>,
    first: usize,
) -> Result<Launch<'a>> {
    let (layout, format) = (weight.layout()?, weight.format);
    let launch = NAMED.iter().fold(launch, |launch, &(name, format)| launch.constant(name, format as usize));
    Ok((launch.constant("FORMAT", format as usize))
        .constant("BITS", format.bits())
        .constant("SCALE_BYTES", format.block_scale_bytes())
        .constant("HAS_GROUPS", format.has_groups().into())
        .reads("tiles", tiles)
        .count("first_tile", first)
        .count("bound_tiles", tiles.shape()[0])
        .count("outputs", weight.outputs)
        .count("tile_count", weight.tiles.shape()[1])
        .count("tile_bytes", layout.bytes)
        .count("blocks", layout.blocks)
        .count("blocks_in_group", weight.group / BLOCK)
        .count("block_scales", layout.block_scales)
        .count("group_scales", layout.group_scales)
        .count("zeros", layout.zeros))
}

impl QuantizedKernels for Wgpu {
    fn dequantize(&self, stream: &Stream, call: Checked<DequantizeForward<'_>>) -> Result<()> {
        let Dequantize { weight, ids, .. } = call.op;
        let ids = ids.map(|ids| ids.reshape(&[ids.len()])).transpose()?;
        self.in_pieces(
            [(all_tiles(&weight)?, "t."), (call.y.view(), "r.")],
            [(ids, "r")],
            |[tiles, y], [ids], origin| {
                let (count, first) = (y.shape()[0], origin.of(b'r'));
                let are_fours = ids.is_none() && [count, first, weight.outputs].iter().all(|n| n.is_multiple_of(4));
                let lines = if are_fours { 4 } else { 1 };
                let launch = self.kernel("quantized/quantized", "dequantize");
                (with_tiles(launch, &weight, tiles, origin.of(b't'))?.reads("ids", ids).writes("y", y))
                    .in_packs(&["tiles", "y"])
                    .constant("LINES", lines)
                    .count("first_line", first)
                    .count("width", weight.inputs)
                    .count("entries", weight.tiles.shape()[0] * weight.outputs)
                    .fault(Embedding::fault(stream))
                    .run_items(count / lines * weight.inputs / 8)
            },
        )
    }

    fn takes(&self, op: &QuantizedLinear<'_>) -> bool {
        are_few_rows(op.x)
    }

    fn multiply(
        &self,
        _: &Stream,
        call: Checked<QuantizedLinearForward<'_>>,
        offsets: Option<Checked<View<'_>>>,
    ) -> Result<()> {
        let QuantizedLinear { x, weight, bias, .. } = call.op;
        let few = FewRows { op: Project::new(x, weight).bias(bias), offsets: offsets.as_deref().copied() };
        few.run_plain(self, call.y.view(), call.write)
    }
}
