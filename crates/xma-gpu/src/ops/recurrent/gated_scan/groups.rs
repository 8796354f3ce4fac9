//! Backward where a group of heads shares its queries and keys; kernels/gated/group.cuh has the scheme.

use super::gates::{self, KeyParts};
use super::tiles::{TILE, Tiles, panel_width};
use super::{GatedArguments, GroupScratch, Setup, in_parts};
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{Summed, Tokens};

use_kernel!("gated/group.cuh": GROUP_SPAN, GROUP_STRIP, SPAN_GATES_BYTES, GROUP_STATES, GROUP_KEYS, GROUP_VALUES);

/// A smaller group shares too little work to pay for reading the tokens in two kernels.
const LEAST_GROUP: usize = 4;
/// A warp has registers for the gradients of so many channels.
const DEEPEST: usize = 128;

pub(super) fn suits(tiles: &Tiles<'_>) -> bool {
    let Setup { gpu, scan, .. } = tiles.setup;
    let fits = |kind| shared_bytes(kind, tiles.depth, 2) <= gpu.limits.shared_bytes;
    !(scan.is_delta || scan.normalize_qk)
        && scan.shape.heads >= LEAST_GROUP * scan.shape.key_heads
        && tiles.dtype() == DType::BF16
        && tiles.depth <= DEEPEST
        && [GROUP_KEYS, GROUP_VALUES].into_iter().all(fits)
}

fn checkpoint_bytes(depth: usize) -> usize {
    2 * GROUP_STRIP * depth
}

/// The size of a kernel's `GroupBlock`, with room for a job and for barriers.
fn shared_bytes(kind: usize, depth: usize, stages: usize) -> usize {
    let (keys, values) = (2 * GROUP_SPAN * panel_width(depth), 2 * GROUP_SPAN * GROUP_STRIP);
    let (state, blocks) = (checkpoint_bytes(depth), GROUP_SPAN / TILE);
    let pairs = blocks * (blocks + 1) * TILE * TILE;
    let decay_terms = 4 * ((blocks + 2) * GROUP_SPAN + blocks);
    let (stage, rest) = match kind {
        GROUP_STATES => (keys + values, 4 * GROUP_STRIP / TILE * GROUP_SPAN),
        GROUP_KEYS => (2 * (values + state), keys),
        _ => (2 * values + state + decay_terms + 4 * GROUP_STRIP, 2 * keys + values + pairs),
    };
    stages * (stage + SPAN_GATES_BYTES) + rest + 128
}

fn kernel(tiles: &Tiles<'_>, kind: usize, stages: usize) -> Kernel {
    let (gpu, bytes) = (tiles.setup.gpu, shared_bytes(kind, tiles.depth, stages));
    let rows = if kind == GROUP_STATES { GROUP_STRIP } else { GROUP_SPAN };
    (tiles.kernels.group(&[kind, tiles.depth, stages].map(Into::into)))
        .with_threads(rows / TILE * gpu.warp())
        .with_element(tiles.dtype())
        .with_regular(tiles.is_regular)
        .with_planned_shared_bytes(bytes)
}

pub(super) fn backward(tiles: &Tiles<'_>, call: &ScanBackward<'_>) -> Result<()> {
    let &Tiles { setup: setup @ &Setup { gpu, stream, scan, .. }, kernels, depth, .. } = tiles;
    let ScanShape { sequences, key_heads, heads, value, .. } = scan.shape;
    let (spans, head_strips) = (setup.spans(GROUP_SPAN), value.div_ceil(GROUP_STRIP));
    let (strips, splits) = (heads * head_strips, tiles.splits(spans * key_heads));
    let scans = 2 * sequences * strips;
    // A scan that has a processor to itself hides the memory's latency with more stages.
    let has_room = shared_bytes(GROUP_STATES, depth, 4) <= gpu.limits.shared_bytes;
    let stages = if scans <= gpu.limits.processors && has_room { 4 } else { 2 };
    let [states, keys, values] =
        [(GROUP_STATES, stages), (GROUP_KEYS, 2), (GROUP_VALUES, 2)].map(|(kind, stages)| kernel(tiles, kind, stages));
    let first = kernel!("gated/group_gates.cu", "gated_group_gates").with_element(tiles.dtype());
    let small = [first.taking::<GatedArguments>(), KeyParts::kernel(tiles.dtype()), gates::backward_kernel()];
    gpu.compile([values, keys, states].into_iter().chain(small));

    let dv = call.dv.view();
    let may_borrow = dv.is_contiguous() && dv.address().is_multiple_of(16);
    let borrowed_spans = if may_borrow { dv.len() * dv.dtype().size() / (strips * checkpoint_bytes(depth)) } else { 0 };
    let room = |spans: usize, bytes: usize| Tensor::empty(stream, DType::F32, &[spans, strips, bytes / 4]);
    let checkpoints = room(spans.saturating_sub(borrowed_spans), checkpoint_bytes(depth))?;
    let (dcheckpoints, span_gates) = (room(spans, checkpoint_bytes(depth))?, room(spans, SPAN_GATES_BYTES)?);
    let group = GroupScratch { gates: span_gates.view().address(), borrowed: dv.address(), borrowed_spans };
    let scanned = GatedArguments {
        group,
        checkpoints: checkpoints.view().address(),
        dcheckpoints: dcheckpoints.view().address(),
        skip_terms: 0,
        span_jobs: scans,
        ..setup.arguments
    };
    gpu.launch_warps(first, spans * strips, &GatedArguments { span_jobs: spans * strips, ..scanned })?;
    kernels.launch_group(states, GROUP_SPAN, &scanned)?;

    let parts = (splits > 1).then(|| KeyParts::new(setup, tiles.dtype(), splits)).transpose()?;
    let whole = [&call.dq, &call.dk].map(|gradient| Tokens::of(gradient, key_heads));
    let [dq, dk] = parts.as_ref().map_or(whole, KeyParts::arguments);
    let gate_parts =
        [in_parts(stream, &call.dlog_decay, head_strips)?, in_parts(stream, &call.dstrength, head_strips)?];
    let [dlog_decay, dstrength] =
        gate_parts.each_ref().map(|parts| parts.as_ref().map(Summed::argument).unwrap_or_default());
    // No block writes the terms of a gap between packed sequences.
    let new = if scan.cu_seqlens.is_some() { Tensor::zeros } else { Tensor::empty };
    let skip_parts = call.skip_terms.as_ref().map(|_| new(stream, DType::F32, &[spans, heads * value])).transpose()?;
    let skip_terms = skip_parts.as_ref().map(Tensor::view).pointer();
    let span_jobs = spans * key_heads * splits;
    let arguments = GatedArguments { dq, dk, dlog_decay, dstrength, skip_terms, span_jobs, splits, ..scanned };
    [keys, values].into_iter().try_for_each(|kernel| kernels.launch_group(kernel, GROUP_SPAN, &arguments))?;
    parts.map_or(Ok(()), |parts| parts.finish(setup, call))?;
    setup.finish_skip(skip_parts, call)?;
    gate_parts.into_iter().try_for_each(|parts| setup.finish(parts))
}
