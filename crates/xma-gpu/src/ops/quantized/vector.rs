//! The plan of the product of one or two rows with a quantised weight.

use xma_core::quantized::{BLOCK, TILE};

use super::{QuantizedWeight, format_code};
use crate::ops::attention::append_kv::have_whole_packs;
use crate::ops::basic::project::{PLAIN, ProjectArguments, Setup, has_tiled_epilogue, parts_of};
use crate::ops::prelude::*;

use_kernel!("quantized/vector.cu": VectorArguments, VectorPart, ChoicesArguments, BLOCK_LANES);

/// With more, the matrix cores are faster.
const MOST_ROWS: usize = 2;
/// The most passes over a row whose `x` a thread has registers for.
const MOST_KEPT: usize = 2;
pub const RESIDENT_BLOCKS: usize = 2;

/// A block's threads, and the passes over a row for which they keep `x`: all or none.
pub fn threads_and_kept(gpu: &Gpu, inputs: usize, tokens: usize) -> (usize, usize) {
    let lanes = inputs / BLOCK * BLOCK_LANES;
    let threads = lanes.next_multiple_of(gpu.warp()).min(Kernel::THREADS);
    (threads, Some(lanes.div_ceil(threads)).filter(|passes| passes * tokens <= MOST_KEPT).unwrap_or(0))
}

pub fn has_whole_blocks<'a>(views: impl IntoIterator<Item = View<'a>>) -> bool {
    have_whole_packs(views, BLOCK / BLOCK_LANES)
}

/// It rounds `x` to 16 bits, so the call must allow that.
pub fn suits_vector(ProjectForward { op, output, .. }: &ProjectForward<'_>) -> bool {
    let is_quantized = |&(part, ..): &(Weight<'_>, _, _)| matches!(part, Weight::Quantized(_));
    op.x.shape()[0] <= MOST_ROWS
        && op.weight.dense().is_none()
        && op.weight_dtype() != DType::F32
        && has_tiled_epilogue(output)
        && has_whole_blocks([op.x].into_iter().chain(op.norm_weight))
        && parts_of(op.weight, output).is_some_and(|parts| parts.iter().all(is_quantized))
}

pub fn launch_vector(gpu: &Gpu, stream: &Stream, call: &ProjectForward<'_>, setup: Setup) -> Result<()> {
    let (op, Setup { arguments: project, output, activation, stored }) = (&call.op, setup);
    let slots = RESIDENT_BLOCKS * gpu.limits.processors;
    let (threads, kept) = threads_and_kept(gpu, project.inputs, project.tokens);
    // Two tiles share the work on `x`, where there are outputs enough to fill the device with them.
    let tiles = if output == PLAIN && project.outputs < 2 * TILE * slots { 1 } else { 2 };
    let all_items = project.outputs.div_ceil(tiles * TILE);
    let mut parts = Vec::new();
    for (part, first_row, rows) in parts_of(op.weight, &call.output).unwrap_or_default() {
        let Weight::Quantized(part) = part else { return Err(stream.unsupported("this weight")) };
        let items = rows.div_ceil(tiles * TILE);
        let blocks = (items * slots / all_items).clamp(1, items);
        parts.push((
            format_code(stream, part.format)?,
            VectorPart { weight: QuantizedWeight::new(&part)?, first_row, items, blocks },
        ));
    }
    // A launch takes two parts in different formats, as a GGUF file has for the keys and the values.
    let mut parts = parts.into_iter().peekable();
    while let Some((format, first)) = parts.next() {
        let (other, second) = parts.next_if(|(other, _)| *other != format).unwrap_or((format, VectorPart::default()));
        let (x, norm) = (op.x.dtype(), op.norm_weight.element());
        let kernel = kernel!(
            "quantized/vector.cu",
            "quantized_vector",
            format,
            other,
            project.tokens,
            tiles,
            kept,
            output,
            activation,
            x,
            norm,
            stored
        );
        let kernel = kernel.with_regular(true).with_threads(threads).with_resident_blocks(RESIDENT_BLOCKS);
        gpu.launch(
            kernel.overlapping(),
            first.blocks + second.blocks,
            &VectorArguments { project, parts: [first, second] },
        )?;
    }
    Ok(())
}
