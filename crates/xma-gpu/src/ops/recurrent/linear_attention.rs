//! Linear attention and its gradients, each a run of the scan in kernels/recurrent/linear_attention.cuh.

use super::gated_scan;
use crate::Limits;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{CheckedSequences, Segment, Sequences, Summed, Tokens, are_regular};

use_kernel!("recurrent/linear_attention.cuh": ScanArguments, Scans);

const TILE: usize = 16;
const MOST_DEPTH: usize = 256;

/// Each segment reads the additions of all before it.
const MOST_SEGMENTS: usize = 16;

/// One run of the scan.
pub(crate) struct LinearScan<'a> {
    /// a, b and c.
    pub inputs: [View<'a>; 3],
    pub y: View<'a>,
    /// The first and the last.
    pub states: [&'a dyn Operand; 2],
    /// Whether the scan's state is the op's, transposed.
    pub transposed: bool,
    /// The gradient's scan runs in reverse, and scales what goes into the state in place of what comes out.
    pub reverse: bool,
}

impl LinearScan<'_> {
    fn depth_and_width(&self) -> (usize, usize) {
        (self.inputs[0].shape()[3], self.inputs[2].shape()[3])
    }

    fn is_regular(&self, heads: usize) -> bool {
        are_regular(self.inputs.into_iter().chain([self.y]), heads)
    }

    /// A result of shared heads is summed from parts, whose scratch is held for one scan at a time.
    fn shares_launch_with(&self, other: &Self, heads: usize) -> bool {
        self.depth_and_width() == other.depth_and_width() && [self, other].iter().all(|scan| scan.y.shape()[2] == heads)
    }
}

/// A block's strip of the state, and the steps that it fetches at once.
#[derive(Clone, Copy)]
struct Plan {
    depth: usize,
    strip: usize,
    chunk: usize,
    /// Chunks in shared memory. `None` is the plain kernel.
    stages: Option<usize>,
}

impl Plan {
    /// The launch has `scans` scans, each of so many `states`.
    fn choose(
        gpu: &Gpu,
        [depth, width]: [usize; 2],
        dtype: DType,
        [scans, states]: [usize; 2],
        is_packed: bool,
    ) -> Option<Self> {
        let chains = scans * states;
        let [depth, width] = [depth, width].map(|size| size.next_power_of_two().max(TILE));
        let fits = |plan: &Self| plan.shared_bytes(dtype) <= gpu.limits.shared_bytes;
        let plan = |(strip, chunk, stages): (usize, _, _)| Self { depth, strip: width.min(strip), chunk, stages };
        if dtype == DType::F32 {
            return [(32, 32, None), (16, 16, None)].map(plan).into_iter().find(fits);
        }
        // Thinner strips read a and b again, which pays only where even segments would leave the device idle.
        let strip = if chains <= gpu.limits.processors / 8 { 64 } else { 128 };
        // A block alone on its processor hides the memory's latency with more chunks. Where several are, more chunks
        // only slow the last blocks. Short packed sequences soon leave the long ones alone.
        let is_crowded = chains > gpu.limits.processors * if is_packed { 4 } else { 1 };
        let (chunk, stages) = match depth.max(width) {
            TILE => (128, if is_crowded { 2 } else { 4 }),
            // Short chunks leave room for all the gradients' blocks at once, which then share what they read.
            64 if is_crowded && scans > 1 => (32, 3),
            ..=64 if is_crowded => (64, 2),
            32 if scans == 1 => (128, 3),
            32 => (64, 4),
            _ => (64, 3),
        };
        let choices = [(strip, chunk, Some(stages)), (strip, 32, Some(3)), (64, 32, Some(2)), (64, 16, Some(2))];
        choices.map(plan).into_iter().find(fits)
    }

    /// The size of the kernel's shared memory.
    fn shared_bytes(self, dtype: DType) -> usize {
        let Self { depth, strip, chunk, stages } = self;
        let gap = if dtype == DType::F32 { 16 } else { 0 };
        let block = |rows: usize, columns: usize| rows * (columns * dtype.size() + gap);
        let inputs = 2 * block(chunk, depth) + block(chunk, strip);
        stages.map_or(inputs + block(chunk, chunk) + block(depth, strip), |stages| stages * inputs + chunk * TILE * 2)
    }

    /// Of the tile kernel.
    fn threads(self, gpu: &Gpu) -> usize {
        // Narrow strips get step groups, up to four warps, unless a deep state has no registers to spare.
        let (across, runs) = (self.strip / TILE, self.chunk / TILE);
        let step_groups = if self.depth <= 64 { (4 / across).clamp(1, runs) } else { 1 };
        step_groups * across * gpu.warp()
    }

    fn kernel(self, gpu: &Gpu, dtype: DType, regular: bool) -> Kernel {
        let Self { depth, strip, chunk, stages } = self;
        let kernel = match stages {
            Some(stages) => {
                kernel!("recurrent/linear_attention_tiles.cu", "linear_scan_tiles", chunk, stages, depth, strip, dtype)
                    .overlapping()
                    .with_own_carveout(true)
                    .with_threads(self.threads(gpu))
                    .with_regular(regular)
            }
            None => kernel!("recurrent/linear_attention_plain.cu", "linear_scan_plain", chunk, depth, strip)
                .with_resident_blocks(2),
        };
        kernel.with_planned_shared_bytes(self.shared_bytes(dtype))
    }
}

fn run(gpu: &Gpu, stream: &Stream, op: &LinearAttention<'_>, scans: &[LinearScan<'_>]) -> Result<()> {
    let (shape, dtype) = (op.shape()?, op.q.dtype());
    let unsupported =
        || stream.unsupported(format_args!("heads of {} by {}; the most is {MOST_DEPTH}", shape.key, shape.value));
    if shape.key.max(shape.value) > MOST_DEPTH {
        return Err(unsupported());
    }
    let sequences = CheckedSequences::new(gpu, stream, shape.sequences, op.q.shape()[1], op.cu_seqlens)?;
    let mut left = Vec::new();
    for scan in scans {
        if !gated_scan::linear::offer(gpu, stream, op, &sequences, scan)? {
            left.push(scan);
        }
    }
    left.chunk_by(|first, second| first.shares_launch_with(second, shape.heads)).try_for_each(|scans| {
        let ((depth, width), count) = (scans[0].depth_and_width(), scans.len());
        let chains = [count, shape.sequences * shape.heads];
        let plan = Plan::choose(gpu, [depth, width], dtype, chains, op.cu_seqlens.is_some()).ok_or_else(unsupported)?;
        let strips = shape.sequences * shape.heads * width.div_ceil(plan.strip);
        // Segments read b and c twice, which pays only where most of the device would be idle.
        let by_registers = (Limits::LEAST_RESIDENT_THREADS / plan.threads(gpu)).max(1);
        let places = gpu.limits.processors * gpu.limits.resident_blocks(plan.shared_bytes(dtype)).min(by_registers);
        let segments = match (places / (count * strips)).min(Segment::most(shape.tokens, shape.sequences)) {
            segments @ 3.. if plan.stages.is_some() => segments.min(MOST_SEGMENTS),
            _ => 1,
        };
        let additions = (segments > 1)
            .then(|| Tensor::empty(stream, DType::F32, &[count, strips, segments, plan.depth * plan.strip]))
            .transpose()?;
        let results = scans.iter().map(|scan| Summed::new(stream, scan.y, shape.heads)).collect::<Result<Vec<_>>>()?;
        let mut each = [ScanArguments::default(); 3];
        for (index, (scan, y)) in scans.iter().zip(&results).enumerate() {
            let (in_scale, out_scale) = if scan.reverse { (op.score_scale(), 1.0) } else { (1.0, op.score_scale()) };
            let [a, b, c] = scan.inputs.map(|input| Tokens::of(&input, shape.heads));
            let [state, final_state] = scan.states.map(AnyFloats::of);
            let (row_stride, column_stride) = if scan.transposed { (1, depth) } else { (width, 1) };
            each[index] = ScanArguments {
                sequences: sequences.argument(),
                a,
                b,
                c,
                y: y.argument(),
                state,
                final_state,
                heads: shape.heads,
                depth,
                width,
                row_stride,
                column_stride,
                reverse: scan.reverse.into(),
                additions: additions.as_ref().map(|all| all.view().select(0, index)).transpose()?.pointer(),
                segments,
                in_scale,
                out_scale,
            };
        }
        let kernel = plan.kernel(gpu, dtype, scans.iter().all(|scan| scan.is_regular(shape.heads)));
        if segments > 1 {
            let each = each.map(|scan| ScanArguments { y: Tokens::default(), ..scan });
            gpu.launch(kernel, count * strips * segments, &Scans { each, count })?;
        }
        gpu.launch(kernel, count * strips * segments, &Scans { each, count })?;
        results.into_iter().try_for_each(|y| sequences.finish(gpu, y))
    })
}

impl LinearAttentionKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<LinearAttentionForward<'_>>) -> Result<()> {
        if let Some(kernels) = self.overridden(|overrides| overrides.linear_attention(&call.op)) {
            return kernels.forward(stream, call);
        }
        let LinearAttention { q, k, v, state, .. } = call.op;
        let scan = LinearScan {
            inputs: [q, k, v],
            y: call.y.view(),
            states: [&state, &call.final_state],
            transposed: false,
            reverse: false,
        };
        run(self, stream, &call.op, &[scan])
    }

    fn backward(&self, stream: &Stream, call: Checked<LinearAttentionBackward<'_>>) -> Result<()> {
        if let Some(kernels) = self.overridden(|overrides| overrides.linear_attention(&call.op)) {
            return kernels.backward(stream, call);
        }
        let (LinearAttention { q, k, v, state, .. }, dy, dfinal_state) = (call.op, call.dy, &call.dfinal_state);
        let scans = [
            LinearScan {
                inputs: [dy, v, k],
                y: call.dq.view(),
                states: [&state, &ABSENT],
                transposed: true,
                reverse: false,
            },
            LinearScan {
                inputs: [v, dy, q],
                y: call.dk.view(),
                states: [dfinal_state, &ABSENT],
                transposed: true,
                reverse: true,
            },
            LinearScan {
                inputs: [k, q, dy],
                y: call.dv.view(),
                states: [dfinal_state, &call.dstate],
                transposed: false,
                reverse: true,
            },
        ];
        run(self, stream, &call.op, &scans)
    }
}
