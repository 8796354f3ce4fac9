//! The kernels around the scans when each key channel has a decay; kernels/gated/channels.cuh has the scheme.

use super::tiles::{BackwardScans, TILE, Tiles, panel_width};
use super::{ChannelScratch, GatedArguments, Setup};
use crate::ops::basic::sum_rows::sum_rows;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::Tokens;

use_kernel!("gated/channels.cuh": CHANNEL_SPAN);
use_kernel!("gated/tiles.cuh": CHUNK_SCORES_BYTES);

/// The kernels' `ChannelWork`, rounded up.
const WORK_BYTES: usize = 144;

pub(super) struct Channels<'a> {
    tiles: &'a Tiles<'a>,
    decay: DType,
    makes_gates: bool,
    prepared: Tensor,
}

/// The kernel that reads the states, and the share of one that a block holds.
struct Reads {
    kernel: Kernel,
    channels: usize,
    values: usize,
}

/// Room for the kernels' `ChunkRecord` of each chunk and head.
fn records(tiles @ &Tiles { setup, depth, .. }: &Tiles<'_>) -> Result<Tensor> {
    let rows = TILE * (2 + usize::from(setup.scan.is_delta));
    let bytes = tiles.operand_bytes() * rows * depth + CHUNK_SCORES_BYTES + 8 * depth;
    Tensor::empty(setup.stream, DType::F32, &[setup.spans(TILE), setup.scan.shape.heads, bytes / 4])
}

impl<'a> Channels<'a> {
    /// Absent unless the scan has a decay for each channel.
    pub fn new(tiles: &'a Tiles<'a>) -> Result<Option<Self>> {
        let Some(decay) = tiles.setup.channel_decays().element() else { return Ok(None) };
        let makes_gates = tiles.setup.scan.gates.is_some_and(|gates| !gates.keeps_decay());
        Ok(Some(Self { tiles, decay, makes_gates, prepared: records(tiles)? }))
    }

    fn jobs(&self) -> usize {
        self.tiles.setup.spans(CHANNEL_SPAN) * self.tiles.setup.scan.shape.heads
    }

    /// The kernels' `ChunkInputs`.
    fn input_bytes(&self) -> usize {
        let depth = self.tiles.depth;
        TILE * (2 * self.tiles.operand_bytes() * panel_width(depth) + self.decay.size() * depth + 16)
    }

    /// Makes the kernel for as many stages as leave room for `threads` on a processor, or else for as many as fit at all.
    fn staged(
        &self,
        (channels, threads): (usize, usize),
        stages: std::ops::RangeInclusive<usize>,
        shared_bytes: impl Fn(usize) -> usize,
        kernel: impl Fn(usize) -> Kernel,
    ) -> Result<Kernel> {
        let gpu = self.tiles.setup.gpu;
        let block = channels / TILE * gpu.warp();
        // Split fragments need the registers of a block that has its processor to itself.
        let threads = if self.tiles.dtype() == DType::BF16 { threads } else { threads.min(256) };
        let blocks =
            |stages: usize| gpu.limits.resident_blocks(shared_bytes(stages) + WORK_BYTES).min((threads / block).max(1));
        let stages = stages.filter(|&stages| blocks(stages) > 0).max_by_key(|&stages| (stages > 1, blocks(stages)));
        let stages = stages.ok_or_else(|| self.tiles.too_large())?;
        Ok((kernel(stages).taking::<GatedArguments>().with_threads(block).with_regular(self.tiles.is_regular))
            .with_element(self.tiles.dtype())
            .with_resident_blocks(blocks(stages))
            .with_planned_shared_bytes(shared_bytes(stages) + WORK_BYTES))
    }

    pub fn prepare_kernel(&self) -> Result<Kernel> {
        let (&Tiles { setup, depth, .. }, &Self { makes_gates, decay, .. }) = (self.tiles, self);
        let (inputs, shares) = (self.input_bytes(), depth / TILE * CHUNK_SCORES_BYTES);
        let shared_bytes = |stages| if stages == 1 { inputs.max(shares) } else { stages * inputs + shares };
        let (file, is_delta) = ("gated/channel_prepare.cu", setup.scan.is_delta);
        let kernel =
            |stages: usize| kernel!(file, "gated_channel_prepare", depth, stages, is_delta, makes_gates, decay);
        // The delta rule's second tile of scores would spill with three blocks on a processor.
        self.staged((depth, if is_delta { 512 } else { 768 }), 1..=3, shared_bytes, kernel)
    }

    fn reads(&self) -> Result<Reads> {
        let (&Tiles { setup, kernels, depth, .. }, is_delta) = (self.tiles, self.tiles.setup.scan.is_delta);
        // A warp has room for a state of 128 values.
        let choices: &[_] = match self.tiles.dtype() {
            DType::BF16 => &[(128, 128), (64, 128), (64, 64), (32, 64)],
            _ => &[(128, 64), (64, 64), (32, 64), (32, 32)],
        };
        let operand = self.tiles.operand_bytes();
        let mut plans = choices.iter().map(|&(channels, values)| -> Result<_> {
            let channels = (TILE << (depth / TILE).trailing_zeros()).min(channels);
            let values = setup.scan.shape.value.next_power_of_two().clamp(TILE, values);
            let keys = 1 + usize::from(is_delta);
            let stage = operand * TILE * ((1 + keys) * values + keys * channels) + 4 * channels + 16 * TILE;
            let shared_bytes = |stages: usize| stages * stage + operand * CHANNEL_SPAN / TILE / 2 * channels * values;
            let kernel =
                |stages: usize| kernels.reads(&[depth, channels, values, stages, is_delta.into()].map(Into::into));
            Ok(Reads { kernel: self.staged((channels, 256), 2..=4, shared_bytes, kernel)?, channels, values })
        });
        plans.find(Result::is_ok).unwrap_or_else(|| Err(self.tiles.too_large()))
    }

    fn gradients_kernel(&self, ddecay: DType) -> Result<Kernel> {
        let (&Tiles { setup, depth, .. }, &Self { makes_gates, decay, .. }) = (self.tiles, self);
        let (is_delta, shares) = (setup.scan.is_delta, setup.scan.shape.heads > setup.scan.shape.key_heads);
        let reads = TILE * ((2 + usize::from(is_delta)) * panel_width(depth) + 2 * TILE);
        let stage = self.input_bytes() + self.tiles.operand_bytes() * reads;
        let (file, name) = ("gated/channel_gradients.cu", "gated_channel_gradients");
        let kernel = |stages: usize| kernel!(file, name, depth, stages, is_delta, makes_gates, shares, decay, ddecay);
        self.staged((depth, 512), 1..=3, |stages| stages * stage, kernel)
    }

    /// Returns `arguments` with what the scans need.
    pub fn prepare(&self, arguments: &GatedArguments) -> Result<GatedArguments> {
        let channels = ChannelScratch { prepared: self.prepared.view().address(), ..ChannelScratch::default() };
        let arguments = GatedArguments { channels, span_jobs: self.jobs(), ..*arguments };
        self.tiles.setup.gpu.launch(self.prepare_kernel()?, self.jobs(), &arguments).map(|()| arguments)
    }

    pub fn backward(&self, call: &ScanBackward<'_>) -> Result<()> {
        let &Tiles { setup: setup @ &Setup { gpu, stream, scan, .. }, depth, .. } = self.tiles;
        let ScanShape { key_heads, heads, key, value, .. } = scan.shape;
        let scans = BackwardScans::new(self.tiles, call, CHANNEL_SPAN, true)?;
        let (sweeps, last) = (self.reads()?, self.gradients_kernel(call.ddecay.element().unwrap_or(self.decay))?);
        gpu.compile(scans.kernels()?.into_iter().chain([self.prepare_kernel()?, sweeps.kernel, last]));

        let spans = setup.spans(CHANNEL_SPAN);
        let terms =
            self.makes_gates.then(|| Tensor::zeros(stream, DType::F32, &[2, spans, heads * key])).transpose()?;
        let terms = terms
            .as_ref()
            .map(|both| -> Result<_> { Ok([both.view().select(0, 0)?, both.view().select(0, 1)?]) })
            .transpose()?;
        // A second sweep needs the prepared keys again.
        let reads = (value > sweeps.values).then(|| records(self.tiles)).transpose()?;
        let scanned = scans.run(call, &self.prepare(&setup.arguments)?)?;
        let [bias_terms, rate_terms] = terms.map_or([0; 2], |terms| terms.map(|terms| terms.address()));
        let channels = ChannelScratch {
            reads: reads.as_ref().unwrap_or(&self.prepared).view().address(),
            bias_terms,
            rate_terms,
            ..scanned.channels
        };
        let [dq, dk] = [&call.dq, &call.dk].map(|gradient| Tokens::of(gradient, heads));
        let arguments = GatedArguments { channels, dq, dk, dlog_decay: Tokens::of(&call.ddecay, heads), ..scanned };
        gpu.launch(sweeps.kernel, self.jobs() * (depth / sweeps.channels), &arguments)?;
        let span_jobs = spans * key_heads;
        gpu.launch(last, span_jobs, &GatedArguments { span_jobs, ..arguments })?;

        for (parts, result) in terms.into_iter().flatten().zip(&call.gate_terms) {
            let Some(result) = result else { continue };
            sum_rows(gpu, stream, parts, result.view().reshape(&[heads * key])?, Write::Set)?;
        }
        Ok(())
    }
}
