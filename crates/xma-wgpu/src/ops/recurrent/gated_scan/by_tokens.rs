//! The gated scans a token at a time. All that a scan reads but `v` or `dy` is first put in one f32 buffer, since a kernel
//! has only eight bindings.

use super::{PASSES, ROW_THREADS, backward_through_norm, gate, over_rows, strided};
use crate::ops::prelude::*;
use crate::ops::recurrent::strips::Strips;

/// Steps between checkpoints.
const SPAN: usize = 32;

/// One scan's f32 tensors. Those from `z` on are empty in forward.
struct Buffers<'a> {
    q: View<'a>,
    k: View<'a>,
    decay: View<'a>,
    beta: View<'a>,
    skip: View<'a>,
    carry: View<'a>,
    z: View<'a>,
    dw: View<'a>,
    skip_terms: View<'a>,
    /// dq, dk and dg for each head and channel.
    by_channel: [View<'a>; 3],
    summed: View<'a>,
    checkpoints: Option<View<'a>>,
}

impl<'a> Buffers<'a> {
    fn scratch(stream: &Stream, scan: &Scan<'_>, is_backward: bool) -> Result<Scratch<13>> {
        let ScanShape { sequences, heads, key, value, .. } = scan.shape;
        let per_head = |width: usize| [scan.q.shape()[0], scan.q.shape()[1], heads, width];
        let (keys, decay) = (scan.q.shape(), per_head(if scan.is_per_channel() { key } else { 1 }));
        let state = if scan.value_major { [sequences, heads, value, key] } else { [sequences, heads, key, value] };
        let skip = scan.skip.as_ref().map_or(&[0][..], View::shape);
        let later: [&[usize]; 4] = [&per_head(value), &[sequences, heads, value], &per_head(key), keys];
        let [values, terms, channels, summed] = later.map(|shape| if is_backward { shape } else { &[0] });
        let beta = &per_head(1);
        let shapes =
            [keys, keys, &decay, beta, skip, &state, values, values, terms, channels, channels, channels, summed];
        Scratch::new(stream, shapes)
    }

    /// Fills in the inputs.
    fn new(gpu: &Wgpu, stream: &Stream, scan: &Scan<'_>, scratch: &'a Scratch<13>) -> Result<Self> {
        let [q, k, decay, beta, skip, carry, z, dw, skip_terms, dq, dk, dg, summed] = scratch.views()?;
        for (x, y) in [(scan.q, q), (scan.k, k)] {
            over_rows(gpu, "unit_rows", scan, x).writes("y", y).run_items(ROW_THREADS * x.len() / scan.shape.key)?;
        }
        let one = Tensor::full(stream, DType::F32, &[1], 1.0)?;
        match scan.log_decay {
            Some(g) => gate(gpu, "decays", g).writes("y", decay).run_items(g.len())?,
            None => gpu.assign(one.view().broadcast_to(decay.shape())?, decay)?,
        }
        gpu.assign(scan.strength.unwrap_or(one.view().broadcast_to(beta.shape())?), beta)?;
        gpu.assign(scan.skip, scan.skip.and(Some(skip)))?;
        Ok(Self {
            q,
            k,
            decay,
            beta,
            skip,
            carry,
            z,
            dw,
            skip_terms,
            by_channel: [dq, dk, dg],
            summed,
            checkpoints: None,
        })
    }

    /// Runs a kernel of gated_scan.wgsl. `x` is `v` or `dy`, and `out` is `y` or `dv`.
    fn scan(
        &self,
        (gpu, scan, sequences): (&Wgpu, &Scan<'_>, &Sequences),
        pass: Pass,
        x: View<'_>,
        out: Option<View<'_>>,
    ) -> Result<()> {
        let ScanShape { key_heads, heads, key, value, .. } = scan.shape;
        let (function, vectors) = match pass {
            Pass::Forward => ("forward", [3, 2, 2]),
            Pass::Reverse => ("reverse", [3, 3, 2]),
            Pass::KeysForward => ("keys_forward", [3, 4, 3]),
            Pass::KeysReverse => ("keys_reverse", [3, 6, 2]),
        };
        let (by_keys, [dq, dk, dg]) = (matches!(pass, Pass::KeysForward | Pass::KeysReverse), self.by_channel);
        let launch = (gpu.kernel("recurrent/gated_scan", function).constant("SPAN", SPAN))
            .constant("BY_KEYS", by_keys.into())
            .constant("IS_REVERSE", matches!(pass, Pass::Reverse | Pass::KeysReverse).into())
            .constant("IS_DELTA", scan.is_delta.into())
            .constant("IS_PER_CHANNEL", (self.decay.shape()[3] > 1).into())
            .reads("q", self.q)
            .reads("k", self.k)
            .reads("decay", self.decay)
            .reads("beta", self.beta)
            .reads("skip", scan.skip.and(Some(self.skip)))
            .reads("x", Operand::tokens(x, heads))
            .reads("z", self.z)
            .reads("dw", self.dw)
            .writes("kept", if pass == Pass::Forward { self.z } else { self.dw })
            .writes("out", strided(out))
            .writes("carry", self.carry)
            .writes("skip_terms", self.skip_terms)
            .writes("dq", dq)
            .writes("dk", dk)
            .writes("dg", dg)
            .writes("checkpoints", self.checkpoints.filter(|_| by_keys))
            .in_packs(&["x"])
            .count("key_heads", key_heads)
            .count("key", key)
            .count("value", value)
            .count("skip_width", scan.skip.map_or(1, |skip| skip.shape()[1]))
            .flag("has_state", scan.state.is_some())
            .float("scale", scan.scale);
        let (depth, width) = if by_keys { (value, key) } else { (key, value) };
        Strips { heads, depth, width, is_transposed: by_keys != scan.value_major }.run(sequences, launch, vectors)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    Reverse,
    KeysForward,
    KeysReverse,
}

pub(super) fn forward(gpu: &Wgpu, stream: &Stream, call: &ScanForward<'_>, sequences: &Sequences) -> Result<()> {
    let (scan, y) = (&call.scan, call.y.view());
    let scratch = Buffers::scratch(stream, scan, false)?;
    let buffers = Buffers::new(gpu, stream, scan, &scratch)?;
    match &call.pool {
        Some(pool) => gpu.gather_states(stream, pool, buffers.carry)?,
        None => gpu.assign(scan.state, buffers.carry)?,
    }
    buffers.scan((gpu, scan, sequences), Pass::Forward, scan.v, Some(y))?;
    match &call.pool {
        Some(pool) => gpu.scatter_states(pool, buffers.carry, y),
        None => gpu.assign(buffers.carry, view_of(&call.final_state)),
    }
}

pub(super) fn backward(gpu: &Wgpu, stream: &Stream, call: &ScanBackward<'_>, sequences: &Sequences) -> Result<()> {
    let (scan, dv) = (&call.scan, call.dv.view());
    let ScanShape { sequences: count, tokens, heads, key, value, .. } = scan.shape;
    let scratch = Buffers::scratch(stream, scan, true)?;
    let buffers @ Buffers { carry, z, dw, skip_terms, by_channel: [dq, dk, dg], summed, .. } =
        Buffers::new(gpu, stream, scan, &scratch)?;
    let checkpoints = scan.log_decay.map(|_| [tokens / SPAN + count, heads, key, value]);
    let checkpoints = checkpoints.map(|shape| Tensor::empty(stream, DType::F32, &shape)).transpose()?;

    let buffers = Buffers { checkpoints: checkpoints.as_ref().map(Tensor::view), ..buffers };
    let run = |pass, first: Option<View<'_>>, x, out| {
        gpu.assign(first, carry)?;
        buffers.scan((gpu, scan, sequences), pass, x, out)
    };
    run(Pass::Forward, scan.state, scan.v, None)?;
    gpu.assign(None, skip_terms)?;
    run(Pass::Reverse, call.dfinal_state, call.dy, Some(dv))?;
    gpu.assign(carry, view_of(&call.dstate))?;
    gpu.assign(skip_terms, view_of(&call.skip_terms))?;
    run(Pass::KeysForward, scan.state, call.dy, None)?;
    run(Pass::KeysReverse, call.dfinal_state, call.dy, None)?;

    for (x, parts, dx) in [(scan.q, dq, call.dq.view()), (scan.k, dk, call.dk.view())] {
        sequences.sum_parts(gpu, sequences.whole(), parts, summed)?;
        backward_through_norm(gpu, scan, x, summed, dx)?;
    }
    let (dlog_decay, dstrength) = (view_of(&call.dlog_decay), view_of(&call.dstrength));
    if let Some(dlog_decay) = dlog_decay {
        sequences.sum_parts(gpu, sequences.whole(), dg, dlog_decay)?;
    }
    if let Some(dstrength) = dstrength {
        let launch = gpu.kernel(PASSES, "row_products").reads("a", dw).reads("b", z).writes("y", dstrength);
        launch.count("width", value).iterations(value / 32).run_items(ROW_THREADS * dstrength.len())?;
    }
    Ok(())
}
