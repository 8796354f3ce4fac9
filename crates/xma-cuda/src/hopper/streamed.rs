//! Products with a few rows: kernels/project/streamed.cu.

use xma_core::quantized::{BLOCK, TILE};

use super::prelude::*;

use_kernel!("project/stages.cuh": StreamedWeight, DENSE);
use_kernel!("project/staged_x.cuh": STREAM_WARPS);
use_kernel!("project/streamed.cu": StreamedArguments, SPLIT_ITEMS);

const MOST_ROWS: usize = 32;
/// Every block converts all of `x`. With more rows, a kernel of its own does that sooner.
const MOST_CONVERTED_ROWS: usize = 8;
/// With fewer, the shared kernel for a dense weight is as fast, and does not round `x`.
const LEAST_DENSE_ROWS: usize = 5;
/// The rows of the weight in an item.
const ITEM: usize = 2 * TILE;

fn rows_of(weight: View<'_>) -> Axis {
    Axis { size: weight.shape()[0], stride: weight.strides()[0] }
}

pub(super) fn suits(ProjectForward { op, output, .. }: &ProjectForward<'_>) -> bool {
    let ([rows, inputs], dtype) = ([0, 1].map(|axis| op.x.shape()[axis]), op.weight_dtype());
    let least = if op.weight.dense().is_some() { LEAST_DENSE_ROWS } else { 1 };
    let converts = op.norm_weight.is_some() || op.x.dtype() != dtype;
    let most = if converts { MOST_CONVERTED_ROWS } else { MOST_ROWS };
    // The norm's factor comes after `x` is rounded, which takes f32's range.
    let has_range = op.norm_weight.is_none() || dtype == DType::BF16;
    let is_readable = |&(part, ..): &(Weight<'_>, _, _)| {
        part.dense().is_none_or(|view| {
            view.dtype() == dtype && view.address().is_multiple_of(16) && rows_of(view).is_mappable(2)
        })
    };
    (least..=most).contains(&rows)
        && has_range
        && inputs.is_multiple_of(BLOCK)
        && has_tiled_epilogue(output)
        && parts_of(op.weight, output).is_some_and(|parts| parts.iter().all(is_readable))
}

/// How the items are shared out.
struct Grid {
    cluster: usize,
    clusters: usize,
    /// The items that a block takes at a time.
    at_once: usize,
}

impl Grid {
    fn new(processors: usize, items: usize, op: &Project<'_>) -> Self {
        // Halving the columns fills the device if items are very few, and otherwise halves a block's reads of `x`.
        let most_split = if op.x.shape()[0] > 8 { SPLIT_ITEMS } else { 1 } * (processors / 2);
        let splits = op.norm_weight.is_none() && items <= most_split && op.x.shape()[1] >= 1024;
        let cluster = if splits { 2 } else { 1 };
        let each = items.div_ceil(processors / cluster);
        let at_once = each.next_power_of_two().min(STREAM_WARPS / 2);
        Self { cluster, clusters: items.div_ceil(each), at_once }
    }
}

/// The blocks that a warp takes of each stage. More tokens leave less shared memory for the stages.
fn depth_for(weight: &Quantized<'_>, room: usize) -> usize {
    let depth: usize = match (weight.format.bits(), room) {
        (..=6, 8) | (4, 16) => 4,
        _ => 2,
    };
    depth.min(1 << (weight.inputs / BLOCK).trailing_zeros())
}

pub(super) fn run(hopper: &Hopper, stream: &Stream, call: &ProjectForward<'_>, setup: ProjectSetup) -> Result<()> {
    let (op, ProjectSetup { arguments: project, output, activation, stored }) = (&call.op, setup);
    let room = project.tokens.next_power_of_two().max(8);
    for (part, first_row, rows) in parts_of(op.weight, &call.output).unwrap_or_default() {
        let mut weight = StreamedWeight::default();
        let (format, depth, span) = match part {
            Weight::Quantized(part) => {
                weight.quantized = QuantizedWeight::new(&part)?;
                let depth = depth_for(&part, room);
                (format_code(stream, part.format)?, depth, span_of(&part, depth))
            }
            Weight::Dense(part) => {
                weight.dense =
                    hopper.map(part.address(), 2, project.inputs, [rows_of(part), Axis::NONE, Axis::NONE], TILE)?;
                (DENSE, 1, 1)
            }
            _ => return Err(stream.unsupported("this weight")),
        };
        let items = rows.div_ceil(ITEM);
        let Grid { cluster, clusters, at_once } = Grid::new(hopper.gpu.limits().processors, items, op);
        let item_shift = (STREAM_WARPS / at_once).ilog2() as usize;
        let arguments = StreamedArguments { weight, project, first_item: first_row / ITEM, items, item_shift };
        let (x, norm, dtype) = (op.x.dtype(), op.norm_weight.element(), op.weight_dtype());
        let kernel = kernel!(
            "project/streamed.cu",
            "project_streamed",
            format,
            room,
            depth,
            span,
            output,
            activation,
            x,
            norm,
            dtype,
            stored
        );
        let kernel =
            kernel.with_regular(true).with_threads((STREAM_WARPS + 4) * hopper.gpu.warp()).with_cluster(cluster);
        hopper.launch(kernel.overlapping().with_own_carveout(true), clusters, &arguments)?;
    }
    Ok(())
}
