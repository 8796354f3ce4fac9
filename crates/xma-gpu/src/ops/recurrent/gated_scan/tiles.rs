//! The gated scans on the matrix cores.

use super::gates::KeyParts;
use super::scan_tiles::ScanPlan;
use super::{GatedArguments, OUTPUTS, RESIDUALS, REVERSE, Setup, in_parts};
use crate::ops::basic::sum_rows::sum_rows;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{Summed, Tokens};
use crate::overrides::GatedKernels;

pub(super) const TILE: usize = 16;

const SHARED: GatedKernels =
    GatedKernels { file: "gated/tiles.cu", scan: "gated_scan_tiles", span: "gated_span_tiles", group: 1 };

/// The columns that the kernels' `Panels` store.
pub(super) fn panel_width(columns: usize) -> usize {
    if columns <= 32 { columns } else { columns.next_multiple_of(64) }
}

/// What a call's kernels have in common.
pub(super) struct Tiles<'a> {
    pub setup: &'a Setup<'a>,
    pub kernels: GatedKernels,
    /// The key's width as the kernels see it. Few sizes mean few kernels.
    pub depth: usize,
    pub is_regular: bool,
}

impl<'a> Tiles<'a> {
    fn new(setup: &'a Setup<'a>, is_regular: bool) -> Self {
        let ScanShape { key, value, .. } = setup.scan.shape;
        let own = setup.gpu.overridden(|overrides| overrides.gated_kernels());
        match own.filter(|kernels| 2 * key.min(value) > kernels.group * TILE) {
            Some(kernels) => Self { setup, kernels, depth: key.next_power_of_two(), is_regular },
            None => Self {
                setup,
                kernels: SHARED,
                depth: if key <= TILE { TILE } else { key.next_multiple_of(32) },
                is_regular,
            },
        }
    }

    pub fn too_large(&self) -> xma_core::Error {
        self.setup
            .stream
            .unsupported(format_args!("keys of {} in this device's shared memory", self.setup.scan.shape.key))
    }
}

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
        let mut plans = choices.into_iter().map(|(span, most, step)| Self { span, channels: even_share(most), step });
        plans.find(|plan| plan.shared_bytes() <= tiles.setup.gpu.limits.shared_bytes).ok_or_else(|| tiles.too_large())
    }

    fn shared_bytes(self) -> usize {
        let (Self { span, step, .. }, channels) = (self, panel_width(self.channels));
        let (blocks, stage) = (span / TILE, 4 * step * (span + channels) + 16 * span);
        4 * span * channels + Self::STAGES * stage + blocks * (blocks + 1) * TILE * TILE + 32 * span + 4 * blocks + 128
    }
}

pub(super) fn forward(setup: &Setup<'_>, y: View<'_>) -> Result<()> {
    let tiles = Tiles::new(setup, setup.is_regular([y]));
    let plan = ScanPlan::choose(&tiles, OUTPUTS)?;
    plan.run(TILE, &plan.segments()?, &setup.arguments)
}

pub(super) fn backward(setup: &Setup<'_>, call: &ScanBackward<'_>) -> Result<()> {
    let &Setup { gpu, stream, scan, .. } = setup;
    let ScanShape { sequences, key_heads, heads, value, .. } = scan.shape;
    let tiles @ Tiles { kernels, depth, is_regular, .. } =
        Tiles::new(setup, setup.is_regular([call.dy, call.dq.view(), call.dk.view(), call.dv.view()]));
    let (plan @ SpanPlan { span, channels, step }, reverse) =
        (SpanPlan::choose(&tiles)?, ScanPlan::choose(&tiles, REVERSE)?);
    let (spans, key_parts, sharers) = (setup.spans(span), depth.div_ceil(channels), heads / key_heads);
    // With few spans, several blocks share out the heads of one key.
    let blocks = |splits: usize| spans * key_heads * key_parts * splits;
    let is_enough =
        |splits: &usize| sharers.is_multiple_of(*splits) && 4 * blocks(*splits) >= 3 * gpu.limits.processors;
    let splits = (1..sharers).find(is_enough).unwrap_or(sharers);

    let z = scan.is_delta.then(|| setup.per_token(DType::BF16, heads, value)).transpose()?;
    let checkpoints = Tensor::empty(stream, DType::BF16, &[2, spans, heads, value.next_multiple_of(TILE), depth])?;
    let needs_parts = splits > 1 || (key_parts > 1 && scan.normalize_qk);
    let parts = needs_parts.then(|| KeyParts::new(setup, splits)).transpose()?;
    let whole = [&call.dq, &call.dk].map(|gradient| Tokens::of(gradient, key_heads));
    let [dq, dk] = parts.as_ref().map_or(whole, KeyParts::arguments);
    let dlog_decay = in_parts(stream, &call.dlog_decay, key_parts)?;
    let dstrength = in_parts(stream, &call.dstrength, reverse.strips())?;
    let segments = reverse.segments()?;
    let skip_parts =
        call.skip_terms.as_ref().filter(|_| segments.count > 1).map(|_| [sequences, segments.count, heads * value]);
    let skip_parts = skip_parts.map(|shape| Tensor::empty(stream, DType::F32, &shape)).transpose()?;
    let arguments = GatedArguments {
        z: Tokens::of(&z.as_ref().map_or(scan.v, Tensor::view), heads),
        dq,
        dk,
        dlog_decay: dlog_decay.as_ref().map(Summed::argument).unwrap_or_default(),
        dstrength: dstrength.as_ref().map(Summed::argument).unwrap_or_default(),
        checkpoints: checkpoints.view().select(0, 0)?.address(),
        dcheckpoints: checkpoints.view().select(0, 1)?.address(),
        skip_terms: skip_parts.as_ref().map_or(setup.arguments.skip_terms, |parts| parts.view().address()),
        span_jobs: blocks(splits),
        splits,
        ..setup.arguments
    };

    ScanPlan::choose(&tiles, RESIDUALS)?.run(span, &segments, &arguments)?;
    reverse.run(span, &segments, &arguments)?;
    let kernel = kernel!(kernels.file, kernels.span, span, channels, depth, step, SpanPlan::STAGES, scan.is_delta)
        .with_threads(span / TILE * gpu.warp())
        .with_regular(is_regular)
        .with_planned_shared_bytes(plan.shared_bytes());
    gpu.launch(kernel, blocks(splits), &arguments)?;
    if let Some((parts, terms)) = skip_parts.as_ref().zip(call.skip_terms.as_ref()) {
        // Only the sum over all the sequences counts, so the first takes it.
        sum_rows(gpu, stream, parts.view(), terms.view().select(0, 0)?, Write::Set)?;
    }
    match parts {
        Some(parts) => parts.finish(setup, call)?,
        None if sharers > 1 => KeyParts::compile(gpu)?,
        None => {}
    }
    setup.finish(dlog_decay)?;
    setup.finish(dstrength)
}
