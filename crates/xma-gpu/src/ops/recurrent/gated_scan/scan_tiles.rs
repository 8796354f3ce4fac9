//! One gated scan on the matrix cores, whole or in segments.

use super::kernels::{GatedScanKernel, ScanTiles};
use super::segments::{LEAST_SEGMENTS, Segments};
use super::tiles::{TILE, Tiles};
use super::{GatedArguments, OUTPUTS, RESIDUALS, REVERSE, SEGMENT_GRAIN, Setup};
use crate::ops::prelude::*;

use_kernel!("gated/join_segments.cu": JoinArguments);

#[derive(Clone, Copy)]
pub(super) struct ScanPlan<'a> {
    tiles: &'a Tiles<'a>,
    kernel: GatedScanKernel,
}

impl<'a> ScanPlan<'a> {
    /// A backward scan leaves a checkpoint every `span` tokens.
    pub fn choose(tiles: &'a Tiles<'a>, kind: usize, span: usize) -> Result<Self> {
        let &Tiles { setup: &Setup { gpu, scan, .. }, depth, is_regular, .. } = tiles;
        let (ScanShape { sequences, heads, value, .. }, processors) = (scan.shape, gpu.limits.processors);
        // Thinner strips prepare each chunk again. That pays where they fill processors that segments would not.
        let fills_by_halves = value > 64
            && (processors / LEAST_SEGMENTS + 1..=processors / 2).contains(&(sequences * heads * value.div_ceil(128)));
        // A deep state leaves registers for only eight warps.
        let widest = if depth > 128 || fills_by_halves { 64 } else { 128 };
        let strip = value.next_power_of_two().clamp(TILE, widest);
        let (is_delta, normalizes, per_channel) = (scan.is_delta, scan.normalize_qk, scan.is_per_channel());
        let dtype = scan.q.dtype();
        let shape =
            ScanTiles { kind, dtype, depth, strip, tiles: 1, span, is_delta, normalizes, per_channel, is_regular };
        // Two small blocks on a processor hide each other's latency.
        let blocks = if fills_by_halves { 1 } else { 2 };
        let fitting = |most: usize| tiles.kernels.scan(ScanTiles { strip: strip.min(most), ..shape }, blocks);
        let kernel = [128, 64, 32, 16].into_iter().find_map(fitting).ok_or_else(|| tiles.too_large())?;
        Ok(Self { tiles, kernel })
    }

    pub fn strips(self) -> usize {
        self.tiles.setup.scan.shape.value.div_ceil(self.kernel.shape.strip)
    }

    /// The most segments for which the processors have room.
    pub fn room_for_segments(self) -> usize {
        let Setup { gpu, scan, .. } = self.tiles.setup;
        gpu.limits.processors * self.kernel.resident / (scan.shape.sequences * scan.shape.heads * self.strips())
    }

    /// The scan that summarizes this one's segments.
    fn summarizer(self) -> Result<Self> {
        if self.kernel.shape.kind == OUTPUTS { Self::choose(self.tiles, RESIDUALS, SEGMENT_GRAIN) } else { Ok(self) }
    }

    fn join_kernel(self) -> Kernel {
        let &Tiles { setup, depth, .. } = self.tiles;
        let (is_delta, is_reverse) = (setup.scan.is_delta, self.kernel.shape.kind == REVERSE);
        let kernel = kernel!("gated/join_segments.cu", "gated_join_segments", depth, is_delta, is_reverse);
        kernel
            .overlapping()
            .with_own_carveout(true)
            .taking::<JoinArguments>()
            .with_threads(depth / TILE * setup.gpu.warp())
    }

    /// All that it may launch at any length.
    pub fn kernels(self, segments: &Segments<'_>) -> Result<Vec<Kernel>> {
        if !segments.may_be_several {
            return Ok(vec![self.kernel.kernel]);
        }
        Ok(vec![self.kernel.kernel, self.summarizer()?.kernel.kernel, self.join_kernel()])
    }

    pub fn launch(self, arguments: &GatedArguments) -> Result<()> {
        let Scan { shape: ScanShape { sequences, heads, .. }, is_delta, .. } = *self.tiles.setup.scan;
        let has_transitions = is_delta && arguments.transitions != 0;
        let strips =
            self.strips() + if has_transitions { self.tiles.depth.div_ceil(self.kernel.shape.strip) } else { 0 };
        self.tiles.kernels.launch_scan(&self.kernel, sequences * arguments.segments * heads * strips, arguments)
    }

    /// The reverse scan takes the transitions that a forward one has left.
    pub fn run(self, segments: &Segments<'_>, arguments: &GatedArguments) -> Result<()> {
        let Setup { gpu, scan, .. } = self.tiles.setup;
        let ScanShape { sequences, heads, key, value, .. } = scan.shape;
        let is_reverse = self.kernel.shape.kind == REVERSE;
        let Some([states, transitions]) = segments.summaries(is_reverse)? else { return self.launch(arguments) };
        let arguments = GatedArguments { segments: segments.count, segment_states: states.address(), ..*arguments };
        if self.kernel.shape.kind == RESIDUALS && segments.are_saved() {
            return self.launch(&arguments);
        }
        let made = if is_reverse { 0 } else { transitions.address() };
        self.summarizer()?.launch(&GatedArguments { summarizes: 1, transitions: made, ..arguments })?;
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
        };
        gpu.launch(self.join_kernel(), joined.chains * value.div_ceil(TILE), &joined)?;
        self.launch(&arguments)
    }
}
