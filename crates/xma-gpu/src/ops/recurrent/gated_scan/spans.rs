//! Backward on the matrix cores, with a decay for each head or none.

use super::gates::KeyParts;
use super::tiles::{BackwardScans, TILE, Tiles, panel_width};
use super::{GatedArguments, Setup, in_parts};
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{Summed, Tokens};

/// The tokens and the channels that a block of the last kernel takes, and the values in each stage of its pipeline.
#[derive(Clone, Copy)]
struct SpanPlan {
    span: usize,
    channels: usize,
    step: usize,
}

impl SpanPlan {
    const STAGES: usize = 2;

    fn choose(tiles: &Tiles<'_>) -> Result<Self> {
        let even_share = |most: usize| (tiles.depth / TILE).div_ceil(tiles.depth.div_ceil(most)) * TILE;
        let widest_step = if tiles.setup.scan.shape.value > 32 { 64 } else { 32 };
        let choices = [(128, 128, widest_step), (128, 128, 32), (64, 128, 32), (64, 64, 32)];
        // Split fragments leave registers for only 64 channels.
        let split_choices = [(128, 64, 32), (64, 64, 32), (64, 64, 16), (64, 32, 16)];
        let choices = if tiles.dtype() == DType::BF16 { choices } else { split_choices };
        let mut plans = choices.into_iter().map(|(span, most, step)| Self { span, channels: even_share(most), step });
        let fits = |plan: &Self| plan.shared_bytes(tiles) <= tiles.setup.gpu.limits.shared_bytes;
        plans.find(fits).ok_or_else(|| tiles.too_large())
    }

    fn shared_bytes(self, tiles: &Tiles<'_>) -> usize {
        let Self { span, channels, step } = self;
        let blocks = span / TILE;
        let scores = blocks * (blocks + 1) / 2 * TILE * TILE;
        let operands = 2 * span * panel_width(channels) + Self::STAGES * 2 * step * (span + channels) + scores;
        operands * tiles.operand_bytes() + (Self::STAGES * 16 + 32) * span + 4 * blocks + 192
    }
}

pub(super) fn backward(tiles: &Tiles<'_>, call: &ScanBackward<'_>) -> Result<()> {
    let &Tiles { setup, kernels, depth, is_regular, .. } = tiles;
    let &Setup { gpu, stream, scan, .. } = setup;
    let ScanShape { key_heads, heads, .. } = scan.shape;
    let plan @ SpanPlan { span, channels, step } = SpanPlan::choose(tiles)?;
    let (spans, key_parts, sharers) = (setup.spans(span), depth.div_ceil(channels), heads / key_heads);
    let jobs = spans * key_heads * key_parts;
    let splits = tiles.splits(jobs);
    let needs_parts = splits > 1 || (key_parts > 1 && scan.normalize_qk);
    let kernel = (kernels.span(&[span, channels, depth, step, SpanPlan::STAGES, scan.is_delta.into()].map(Into::into)))
        .with_threads(span / TILE * gpu.warp())
        .with_element(tiles.dtype())
        .with_regular(is_regular)
        .with_planned_shared_bytes(plan.shared_bytes(tiles));
    // A block reads the residuals for all of a key's channels, and another may be writing its own.
    let scans = BackwardScans::new(tiles, call, span, key_parts == 1 || needs_parts)?;
    // A shorter sequence would have parts.
    gpu.compile(
        scans
            .kernels()?
            .into_iter()
            .chain([kernel])
            .chain((needs_parts || sharers > 1).then(|| KeyParts::kernel(DType::F32))),
    );

    let parts = needs_parts.then(|| KeyParts::new(setup, DType::F32, splits)).transpose()?;
    let whole = [&call.dq, &call.dk].map(|gradient| Tokens::of(gradient, key_heads));
    let [dq, dk] = parts.as_ref().map_or(whole, KeyParts::arguments);
    let dlog_decay = in_parts(stream, &call.dlog_decay, key_parts)?;
    let arguments = GatedArguments {
        dq,
        dk,
        dlog_decay: dlog_decay.as_ref().map(Summed::argument).unwrap_or_default(),
        span_jobs: jobs * splits,
        splits,
        has_key_parts: needs_parts.into(),
        ..scans.run(call, &setup.arguments)?
    };
    kernels.launch_span(kernel, span, &arguments)?;
    parts.map_or(Ok(()), |parts| parts.finish(setup, call))?;
    setup.finish(dlog_decay)
}
