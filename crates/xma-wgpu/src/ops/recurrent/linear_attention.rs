use super::chunks::{Chunks, SUBGROUPS};
use super::strips::Strips;
use crate::ops::prelude::*;

/// A chunked scan's workgroup memory at most, for each element of a matrix.
const BYTES_PER_ELEMENT: usize = 160;

struct Scan<'a> {
    /// a, b and c.
    inputs: [View<'a>; 3],
    y: View<'a>,
    state: Option<View<'a>>,
    final_state: Option<View<'a>>,
    /// Whether the scan's rows are the stored state's columns.
    is_transposed: bool,
    /// The steps run backwards, and the multiplier scales what enters the state, not what leaves it.
    is_reverse: bool,
}

impl Scan<'_> {
    fn run(&self, gpu: &Wgpu, stream: &Stream, op: &LinearAttention<'_>, sequences: &Sequences) -> Result<()> {
        let (LinearAttentionShape { heads, key, value, .. }, y) = (op.shape()?, self.y);
        let (depth, width) = if self.is_transposed { (value, key) } else { (key, value) };
        let scales = if self.is_reverse { [op.score_scale(), 1.0] } else { [1.0, op.score_scale()] };
        let is_shared = y.shape()[2] < heads;
        let parts_shape = [if is_shared { y.shape()[0] } else { 0 }, y.shape()[1], heads, width];
        let scratch = Scratch::new(stream, [&[sequences.count, heads, key, value], &parts_shape])?;
        let [carry, parts] = scratch.views()?;
        gpu.assign(self.state, carry)?;

        let [a, b, c] = self.inputs.map(|x| Operand::tokens(x, heads));
        let launch = |function| {
            (gpu.kernel("recurrent/linear_attention", function).reads("a", a).reads("b", b).reads("c", c))
                .writes("y", Operand::strided(if is_shared { parts } else { y }))
                .writes("carry", carry)
                .in_packs(&["a", "b", "c"])
                .float("in_scale", scales[0])
                .float("out_scale", scales[1])
                .flag("reverse", self.is_reverse)
        };
        let strips = Strips { heads, depth, width, is_transposed: self.is_transposed };
        let chunked = launch("scan_in_chunks");
        let fits = |chunks: &Chunks| gpu.device.workgroup_bytes() >= BYTES_PER_ELEMENT * chunks.matrices.edge.pow(2);
        match Chunks::choose(gpu, self.inputs, depth).filter(|chunks| chunked.is_wide() && fits(chunks)) {
            Some(chunks) => {
                let loads = chunks.loads(SUBGROUPS * chunks.matrices.edge, SUBGROUPS);
                chunks.scan(chunked.constant("STRIP_LOADS", loads), &strips, sequences)?
            }
            None => strips.tiling(gpu, sequences, 2, 1).run(sequences, launch("scan"))?,
        }
        if is_shared {
            sequences.sum_parts(gpu, sequences.whole(), parts, y)?;
        }
        sequences.fill_tail(gpu, y)?;
        gpu.assign(carry, self.final_state)
    }
}

impl LinearAttentionKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<LinearAttentionForward<'_>>) -> Result<()> {
        let op @ LinearAttention { q, k, v, state, .. } = call.op;
        let (y, final_state) = (call.y.view(), view_of(&call.final_state));
        let scan = Scan { inputs: [q, k, v], y, state, final_state, is_transposed: false, is_reverse: false };
        scan.run(self, stream, &op, &Sequences::new(self, stream, q, op.cu_seqlens)?)
    }

    fn backward(&self, stream: &Stream, call: Checked<LinearAttentionBackward<'_>>) -> Result<()> {
        let (op @ LinearAttention { q, k, v, state, .. }, dy) = (call.op, call.dy);
        let sequences = Sequences::new(self, stream, q, op.cu_seqlens)?;
        let dq = Scan {
            inputs: [dy, v, k],
            y: call.dq.view(),
            state,
            final_state: None,
            is_transposed: true,
            is_reverse: false,
        };
        let dk = Scan { inputs: [v, dy, q], y: call.dk.view(), state: call.dfinal_state, is_reverse: true, ..dq };
        let dv = Scan {
            inputs: [k, q, dy],
            y: call.dv.view(),
            final_state: view_of(&call.dstate),
            is_transposed: false,
            ..dk
        };
        [dq, dk, dv].iter().try_for_each(|scan| scan.run(self, stream, &op, &sequences))
    }
}
