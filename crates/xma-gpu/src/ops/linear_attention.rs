use super::prelude::*;
use crate::sequences::{Sequences, SequencesArgument, Summed, Tokens};

const MOST_DEPTH: usize = 256;

#[repr(C)]
struct Arguments {
    sequences: SequencesArgument,
    inputs: [Tokens; 3],
    y: Tokens,
    states: [AnyFloats; 2],
    heads: usize,
    depth: usize,
    width: usize,
    state_strides: [usize; 2],
    reverse: usize,
    in_scale: f32,
    out_scale: f32,
}

/// One run of linear_attention.cu's scan.
struct Scan<'a> {
    /// a, b and c.
    inputs: [View<'a>; 3],
    y: View<'a>,
    /// The first and the last.
    states: [&'a dyn Operand; 2],
    /// Whether the scan's state is the op's, transposed.
    transposed: bool,
    /// The gradient's scan runs in reverse, and scales what goes into the state in place of what comes out.
    reverse: bool,
}

/// The size of the kernel's `Shared`.
fn shared_bytes(chunk: usize, depth: usize, strip: usize, dtype: DType) -> usize {
    let block = |rows: usize, columns: usize| rows * (columns * dtype.size() + 16);
    2 * block(chunk, depth) + block(chunk, strip) + block(chunk, chunk) + block(depth, strip)
}

fn run(gpu: &Gpu, stream: &Stream, op: &LinearAttention<'_>, scans: &[Scan<'_>]) -> Result<()> {
    let (shape, dtype) = (op.shape()?, op.q.dtype());
    let unsupported =
        || stream.unsupported(format_args!("heads of {} by {}; the most is {MOST_DEPTH}", shape.key, shape.value));
    if shape.key.max(shape.value) > MOST_DEPTH {
        return Err(unsupported());
    }
    let sequences = Sequences::new(gpu, stream, shape.sequences, op.q.shape()[1], op.cu_seqlens)?;
    scans.iter().try_for_each(|scan| {
        let (depth, width) = (scan.inputs[0].shape()[3], scan.inputs[2].shape()[3]);
        let padded = depth.next_power_of_two().max(16);
        // Without matrix cores, a long chunk only adds work.
        let sides = [64, 32, 16].into_iter().filter(|&side| side <= if dtype == DType::F32 { 32 } else { 64 });
        let mut plans = sides.map(|side: usize| (side, side.min(width.next_power_of_two().max(16))));
        let (chunk, strip) = plans
            .find(|&(chunk, strip)| shared_bytes(chunk, padded, strip, dtype) <= gpu.limits.shared_bytes)
            .ok_or_else(unsupported)?;
        let y = Summed::new(stream, scan.y, shape.heads)?;
        let (in_scale, out_scale) = if scan.reverse { (op.scale(), 1.0) } else { (1.0, op.scale()) };
        let arguments = Arguments {
            sequences: sequences.argument(),
            inputs: scan.inputs.map(|input| Tokens::of(&input, shape.heads)),
            y: y.argument(),
            states: scan.states.map(AnyFloats::of),
            heads: shape.heads,
            depth,
            width,
            state_strides: if scan.transposed { [1, depth] } else { [width, 1] },
            reverse: scan.reverse.into(),
            in_scale,
            out_scale,
        };
        let kernel = kernel!("linear_attention.cu", "linear_scan", chunk, padded, strip, dtype).with_resident_blocks(2);
        let blocks = shape.sequences * shape.heads * width.div_ceil(strip);
        gpu.launch(kernel.with_shared_bytes(shared_bytes(chunk, padded, strip, dtype)), blocks, &arguments)?;
        sequences.finish(gpu, y)
    })
}

impl LinearAttentionKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<LinearAttentionForward<'_>>) -> Result<()> {
        let LinearAttention { q, k, v, state, .. } = call.op;
        let scan = Scan {
            inputs: [q, k, v],
            y: call.y.view(),
            states: [&state, &call.final_state],
            transposed: false,
            reverse: false,
        };
        run(self, stream, &call.op, &[scan])
    }

    fn backward(&self, stream: &Stream, call: Checked<LinearAttentionBackward<'_>>) -> Result<()> {
        let (LinearAttention { q, k, v, state, .. }, dy, dfinal_state) = (call.op, call.dy, &call.dfinal_state);
        let scans = [
            Scan { inputs: [dy, v, k], y: call.dq.view(), states: [&state, &ABSENT], transposed: true, reverse: false },
            Scan {
                inputs: [v, dy, q],
                y: call.dk.view(),
                states: [dfinal_state, &ABSENT],
                transposed: true,
                reverse: true,
            },
            Scan {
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
