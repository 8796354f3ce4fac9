//! The plan of the product with a quantised weight on the matrix cores.

use xma_core::quantized::{BLOCK, TILE};

use super::{QuantizedWeight, TokenSlots, format_code};
use crate::Platform;
use crate::ops::attention::append_kv::have_whole_packs;
use crate::ops::basic::project::{ProjectArguments, Setup};
use crate::ops::prelude::*;

use_kernel!("quantized/tiles.cu": QuantizedTilesArguments);

/// Each 32 rows unpack the weight again. Soon that costs more than writing its values and reading them back.
pub const MOST_ROWS: usize = 64;

/// A lane loads four columns at once.
pub fn suits_tiles(x: View<'_>) -> bool {
    x.dtype() != DType::F32 && have_whole_packs([x], 4)
}

/// The longest runs that `depth` blocks, a power of two, can be cut into so that each lies in one group.
pub fn span_of(weight: &Quantized<'_>, depth: usize) -> usize {
    let is_one_group = !weight.format.has_groups() || weight.group >= weight.inputs;
    if is_one_group { depth } else { depth.min(1 << (weight.group / BLOCK).trailing_zeros()) }
}

/// Each 16 of the output's pairs must lie in two tiles of the weight.
pub fn launch_tiles(
    gpu: &Gpu,
    stream: &Stream,
    Setup { arguments: project, output, activation, stored }: Setup,
    dtype: DType,
    weight: &Quantized<'_>,
    offsets: Option<View<'_>>,
) -> Result<()> {
    let ProjectArguments { tokens, outputs, .. } = project;
    let room = tokens.div_ceil(weight.tiles.shape()[0]).next_power_of_two().clamp(8, 32);
    let slots = TokenSlots::new(tokens, room, offsets);
    let blocks = slots.count * outputs.div_ceil(2 * TILE);
    // The blocks that a thread holds, as many as fit 128 registers beside its sums.
    let depth: usize = match (gpu.limits.platform, weight.format.bits(), room) {
        (Platform::Rdna, ..) => 1,
        (_, 4, 8) => 8,
        (_, 4, 16) | (_, _, 8) => 4,
        (_, 4, _) | (_, _, 16) => 2,
        _ => 1,
    };
    let depth = depth.min(1 << (weight.inputs / BLOCK).trailing_zeros());
    let span = span_of(weight, depth);
    // Short groups take registers too.
    let depth = depth.min(4 * span);
    // A multiprocessor has 16 warps either way, unless the sums of one block would pass 64 KiB.
    let resident_blocks = if blocks > gpu.limits.processors || room == 32 { 2 } else { 1 };
    let format = format_code(stream, weight.format)?;
    let kernel =
        kernel!("quantized/tiles.cu", "quantized_tiles", format, room, depth, span, output, activation, dtype, stored);
    let kernel = kernel.with_regular(true).with_threads(512 / resident_blocks).with_resident_blocks(resident_blocks);
    let arguments = QuantizedTilesArguments { project, weight: QuantizedWeight::new(weight)?, slots };
    gpu.launch(kernel.overlapping().with_own_carveout(resident_blocks > 1), blocks, &arguments)
}
