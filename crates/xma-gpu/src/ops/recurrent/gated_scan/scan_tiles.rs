//! One gated scan on the matrix cores, whole or in segments.

use super::tiles::{TILE, Tiles, panel_width};
use super::{GatedArguments, RESIDUALS, REVERSE, SEGMENT_GRAIN, Setup};
use crate::ops::prelude::*;

use_kernel!("gated/join_segments.cu": JoinArguments, JOINED_COLUMNS);

/// Segments scan every token two or three times, so fewer than this gain nothing.
const LEAST_SEGMENTS: usize = 4;

/// A scan's share of a state for each block, and the chunks in each of its stages.
#[derive(Clone, Copy)]
pub(super) struct ScanPlan<'a> {
    tiles: &'a Tiles<'a>,
    kind: usize,
    strip: usize,
    chunks: usize,
}

impl<'a> ScanPlan<'a> {
    pub fn choose(tiles: &'a Tiles<'a>, kind: usize) -> Result<Self> {
        let (ScanShape { sequences, heads, value, .. }, limits) = (tiles.setup.scan.shape, &tiles.setup.gpu.limits);
        let blocks = |strip: usize| sequences * heads * value.div_ceil(strip);
        // Thinner strips prepare each chunk again. That pays where they fill processors that segments would not.
        let fills_by_halves =
            value > 64 && (limits.processors / LEAST_SEGMENTS + 1..=limits.processors / 2).contains(&blocks(128));
        // A deep state leaves registers for only eight warps.
        let widest = if tiles.depth > 128 || fills_by_halves { 64 } else { 128 };
        let strip = value.next_power_of_two().clamp(TILE, widest);
        // Two small blocks on a processor hide each other's latency.
        let chunks = if strip <= 64 && tiles.depth <= 128 && !fills_by_halves { 2 } else { 4 };
        let choices = [(strip, chunks), (strip, chunks - 1), (strip, 2), (strip.min(64), 1), (strip.min(32), 1)];
        let mut plans = choices.into_iter().map(|(strip, chunks)| Self { tiles, kind, strip, chunks });
        plans.find(|plan| plan.shared_bytes() <= limits.shared_bytes).ok_or_else(|| tiles.too_large())
    }

    fn shared_bytes(self) -> usize {
        let keys = if self.kind == RESIDUALS { 1 } else { 2 } * panel_width(self.tiles.depth);
        let values = if self.kind == REVERSE { 2 } else { 1 } * self.strip;
        let (notes, scratch) = (1296 + 4 * self.strip, 1600);
        self.chunks * (3 * (2 * TILE * (keys + values) + notes) + scratch)
    }

    pub fn strips(self) -> usize {
        self.tiles.setup.scan.shape.value.div_ceil(self.strip)
    }

    fn threads(self) -> usize {
        (self.strip / TILE + self.chunks) * self.tiles.setup.gpu.warp()
    }

    fn resident_blocks(self) -> usize {
        let by_registers = if self.tiles.depth > 128 { 256 } else { 384 } / self.threads();
        self.tiles.setup.gpu.limits.resident_blocks(self.shared_bytes()).min(by_registers).max(1)
    }

    /// The most segments for which the processors have room.
    fn room_for_segments(self) -> usize {
        let Setup { gpu, scan, .. } = self.tiles.setup;
        gpu.limits.processors * self.resident_blocks() / (scan.shape.sequences * scan.shape.heads * self.strips())
    }

    /// Room for the states of the segments that suit this plan. All the scans of one call share it.
    pub fn segments(self) -> Result<Segments> {
        let Setup { stream, scan, .. } = self.tiles.setup;
        let ScanShape { sequences, tokens, heads, key, value, .. } = scan.shape;
        let count = self.room_for_segments().min(tokens / (sequences * 2 * SEGMENT_GRAIN));
        let count = if count < LEAST_SEGMENTS { 1 } else { count };
        let room = |each: usize| Tensor::empty(stream, DType::F32, &[sequences, count, heads, each]);
        let summaries =
            || -> Result<_> { Ok([room(key * value)?, room(if scan.is_delta { 2 * key * key } else { 1 })?]) };
        Ok(Segments { count, summaries: (count > 1).then(summaries).transpose()? })
    }

    fn launch(self, span: usize, arguments: &GatedArguments) -> Result<()> {
        let Self { tiles: &Tiles { setup, kernels, depth, is_regular }, kind, strip, chunks } = self;
        let &Setup { gpu, scan, .. } = setup;
        let kernel =
            kernel!(kernels.file, kernels.scan, kind, depth, strip, chunks, span, scan.is_delta, scan.normalize_qk)
                .with_threads(self.threads())
                .with_resident_blocks(self.resident_blocks())
                .with_regular(is_regular)
                .with_planned_shared_bytes(self.shared_bytes());
        let has_transitions = scan.is_delta && arguments.transitions != 0;
        let strips = self.strips() + if has_transitions { scan.shape.key.div_ceil(strip) } else { 0 };
        gpu.launch(kernel, scan.shape.sequences * arguments.segments * scan.shape.heads * strips, arguments)
    }

    /// The reverse scan takes the transitions that the residuals' scan has left.
    pub fn run(self, span: usize, segments: &Segments, arguments: &GatedArguments) -> Result<()> {
        let Setup { gpu, scan, .. } = self.tiles.setup;
        let ScanShape { sequences, heads, key, value, .. } = scan.shape;
        let is_reverse = self.kind == REVERSE;
        let join = kernel!("gated/join_segments.cu", "gated_join_segments").with_threads(key.next_multiple_of(64));
        let Some([states, transitions]) = segments.summaries.as_ref().map(|both| both.each_ref().map(Tensor::view))
        else {
            // With no work, this only makes sure that a longer sequence compiles nothing.
            if !is_reverse && self.room_for_segments() >= LEAST_SEGMENTS {
                gpu.launch(join, 1, &JoinArguments::default())?;
            }
            return self.launch(span, arguments);
        };
        let arguments = GatedArguments { segments: segments.count, segment_states: states.address(), ..*arguments };
        let made = if is_reverse { 0 } else { transitions.address() };
        self.launch(span, &GatedArguments { summarizes: 1, transitions: made, ..arguments })?;
        let joined = JoinArguments {
            first_state: if is_reverse { arguments.dfinal_state } else { arguments.state },
            states: states.address(),
            transitions: transitions.address(),
            chains: sequences * heads,
            segments: segments.count,
            heads,
            key,
            value,
            value_major: scan.value_major.into(),
            is_delta: scan.is_delta.into(),
            is_reverse: is_reverse.into(),
        };
        gpu.launch(join, joined.chains * value.div_ceil(JOINED_COLUMNS), &joined)?;
        self.launch(span, &arguments)
    }
}

pub(super) struct Segments {
    pub count: usize,
    /// Each segment's state and its transition, if there are several.
    summaries: Option<[Tensor; 2]>,
}
