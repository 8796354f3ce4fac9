//! Linear attention's scans as the plainest of the gated ones. With no gates, each of its gradients is such a scan too, so
//! it needs no checkpoints.

use super::scan_tiles::ScanPlan;
use super::segments::LEAST_SEGMENTS;
use super::tiles::{TILE, Tiles};
use super::{GatedArguments, OUTPUTS, REVERSE, Setup, suits_tiles};
use crate::ops::prelude::*;
use crate::ops::recurrent::linear_attention::LinearScan;
use crate::ops::recurrent::sequences::{CheckedSequences, Tokens};

/// Queues the scan if that is faster than linear attention's own kernels are, for heads that share nothing: in f32, or
/// with a backend's kernels if the heads fill the device without segments.
pub(crate) fn offer(
    gpu: &Gpu,
    stream: &Stream,
    op: &LinearAttention<'_>,
    sequences: &CheckedSequences,
    linear: &LinearScan<'_>,
) -> Result<bool> {
    let (&LinearScan { inputs: [a, b, c], y, states, transposed, reverse }, heads) = (linear, op.shape()?.heads);
    // In reverse it is the keys that read the state.
    let scan = Scan::linear(if reverse { [b, a, c] } else { [a, b, c] }, op.cu_seqlens, op.score_scale(), transposed);
    // Narrow heads' three gradients do better in the one launch that linear attention's own kernels give them.
    let is_f32 = a.dtype() == DType::F32;
    let is_narrow_gradient = !is_f32 && (transposed || reverse) && a.shape()[3].max(c.shape()[3]) <= 64;
    if !suits_tiles(gpu, &scan) || is_narrow_gradient || [a, b, c, y].iter().any(|view| view.shape()[2] < heads) {
        return Ok(false);
    }
    let setup = Setup::new(gpu, stream, &scan, sequences, if reverse { c } else { y })?;
    let tiles = Tiles::new(&setup, &[y], None);
    if !is_f32 && !tiles.is_overridden {
        return Ok(false);
    }
    let plan = ScanPlan::choose(&tiles, if reverse { REVERSE } else { OUTPUTS }, 2 * TILE)?;
    if !is_f32 && plan.room_for_segments() >= LEAST_SEGMENTS {
        return Ok(false);
    }
    let [first, last] = states.map(AnyFloats::of);
    let arguments = match reverse {
        true => GatedArguments { dv: Tokens::of(&y, heads), dfinal_state: first, dstate: last, ..setup.arguments },
        false => GatedArguments { state: first, final_state: last, ..setup.arguments },
    };
    plan.launch(&arguments)?;
    sequences.fill_tail(gpu, &y).map(|()| true)
}
