//! The gated recurrences. All that a scan reads but `v` or `dy` is first put in one f32 buffer, since a kernel has only
//! eight bindings.

use super::strips::Strips;
use crate::ops::prelude::*;

const PASSES: &str = "recurrent/gated_passes";

/// Those that share a row in gated_passes.wgsl.
const ROW_THREADS: usize = 8;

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
        Strips { heads, depth, width, is_transposed: by_keys != scan.value_major, vectors }.run(sequences, launch)
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    Reverse,
    KeysForward,
    KeysReverse,
}

/// A pass over queries or keys.
fn over_rows<'a>(gpu: &'a Wgpu, function: &'static str, scan: &Scan<'_>, x: View<'a>) -> Launch<'a> {
    let launch = gpu.kernel(PASSES, function).reads("x", Operand::strided(x)).count("width", scan.shape.key);
    launch.flag("normalize_qk", scan.normalize_qk).float("eps", QK_NORM_EPS).iterations(scan.shape.key / 8)
}

/// A pass over a gate.
fn gate<'a>(gpu: &'a Wgpu, function: &'static str, x: View<'a>) -> Launch<'a> {
    let launch = gpu.kernel(PASSES, function).reads("x", Operand::strided(x));
    launch.count("heads", x.shape()[2]).count("width", x.shape()[3])
}

fn steps<'a>(gpu: &'a Wgpu, function: &'static str, gates: &Gates<'a>, decay: View<'a>) -> Launch<'a> {
    (gate(gpu, function, decay).reads("bias", gates.bias).reads("rate", gates.rate))
        .flag("softplus", gates.softplus)
        .flag("log_rate", gates.log_rate)
        .flag("is_limited", gates.min_step > f32::NEG_INFINITY || gates.max_step < f32::INFINITY)
        .float("min_step", gates.min_step.max(f32::MIN))
        .float("max_step", gates.max_step.min(f32::MAX))
}

fn betas(gpu: &Wgpu, gates: &Gates<'_>, strength: Option<View<'_>>, dbeta: Option<View<'_>>) -> Result<()> {
    let Some(beta) = gates.beta else { return Ok(()) };
    (gate(gpu, "betas", beta).writes("strength", strength).writes("dx", strided(dbeta)))
        .flag("has_sigmoid", gates.beta_sigmoid.is_some())
        .float("beta_sigmoid", gates.beta_sigmoid.unwrap_or(1.0))
        .run_items(beta.len())
}

fn strided(view: Option<View<'_>>) -> Operand<'_> {
    view.map(Operand::strided).unwrap_or_default()
}

impl GatedScanKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<ScanForward<'_>>) -> Result<()> {
        let (scan, y) = (&call.scan, call.y.view());
        let (sequences, scratch) =
            (Sequences::new(self, stream, scan.q, scan.cu_seqlens)?, Buffers::scratch(stream, scan, false)?);
        let buffers = Buffers::new(self, stream, scan, &scratch)?;
        match &call.pool {
            Some(pool) => self.gather_states(stream, pool, buffers.carry)?,
            None => self.assign(scan.state, buffers.carry)?,
        }
        buffers.scan((self, scan, &sequences), Pass::Forward, scan.v, Some(y))?;
        let Some(pool) = &call.pool else {
            self.assign(buffers.carry, view_of(&call.final_state))?;
            return sequences.fill_tail(self, y);
        };
        self.scatter_states(pool, buffers.carry, y)
    }

    fn backward(&self, stream: &Stream, call: Checked<ScanBackward<'_>>) -> Result<()> {
        let (scan, dv) = (&call.scan, call.dv.view());
        let ScanShape { sequences: count, tokens, heads, key, value, .. } = scan.shape;
        let (sequences, scratch) =
            (Sequences::new(self, stream, scan.q, scan.cu_seqlens)?, Buffers::scratch(stream, scan, true)?);
        let buffers @ Buffers { carry, z, dw, skip_terms, by_channel: [dq, dk, dg], summed, .. } =
            Buffers::new(self, stream, scan, &scratch)?;
        let checkpoints = scan.log_decay.map(|_| [tokens / SPAN + count, heads, key, value]);
        let checkpoints = checkpoints.map(|shape| Tensor::empty(stream, DType::F32, &shape)).transpose()?;

        let buffers = Buffers { checkpoints: checkpoints.as_ref().map(Tensor::view), ..buffers };
        let run = |pass, first: Option<View<'_>>, x, out| {
            self.assign(first, carry)?;
            buffers.scan((self, scan, &sequences), pass, x, out)
        };
        run(Pass::Forward, scan.state, scan.v, None)?;
        self.assign(None, skip_terms)?;
        run(Pass::Reverse, call.dfinal_state, call.dy, Some(dv))?;
        self.assign(carry, view_of(&call.dstate))?;
        self.assign(skip_terms, view_of(&call.skip_terms))?;
        run(Pass::KeysForward, scan.state, call.dy, None)?;
        run(Pass::KeysReverse, call.dfinal_state, call.dy, None)?;

        for (x, parts, dx) in [(scan.q, dq, call.dq.view()), (scan.k, dk, call.dk.view())] {
            sequences.sum_parts(self, sequences.whole(), parts, summed)?;
            let launch = over_rows(self, "unit_rows_backward", scan, x).reads("dy", summed);
            launch.writes("dx", Operand::strided(dx)).run_items(ROW_THREADS * x.len() / key)?;
        }
        let (dlog_decay, dstrength) = (view_of(&call.dlog_decay), view_of(&call.dstrength));
        if let Some(dlog_decay) = dlog_decay {
            sequences.sum_parts(self, sequences.whole(), dg, dlog_decay)?;
        }
        if let Some(dstrength) = dstrength {
            let launch = self.kernel(PASSES, "row_products").reads("a", dw).reads("b", z).writes("y", dstrength);
            launch.count("width", value).iterations(value / 32).run_items(ROW_THREADS * dstrength.len())?;
        }
        let mut results = [call.dq.view(), call.dk.view(), dv].into_iter().chain(dlog_decay).chain(dstrength);
        results.try_for_each(|result| sequences.fill_tail(self, result))
    }

    fn gates(&self, _: &Stream, call: Checked<GatesForward<'_>>) -> Result<()> {
        let (gates, strength) = (&call.gates, view_of(&call.strength));
        betas(self, gates, strength, None)?;
        let Some(decay) = gates.decay else { return Ok(()) };
        (steps(self, "steps", gates, decay).writes("log_decay", view_of(&call.log_decay)))
            .writes("strength", strength.filter(|_| gates.step_scales_v))
            .run_items(decay.len())
    }

    fn gates_backward(&self, _: &Stream, call: Checked<GatesBackward<'_>>) -> Result<()> {
        let gates = &call.gates;
        if let Some(dbeta) = view_of(&call.dbeta) {
            betas(self, gates, call.dstrength, Some(dbeta))?;
        }
        let Some(decay) = gates.decay else { return Ok(()) };
        (steps(self, "steps_backward", gates, decay).reads("log_decay", call.dlog_decay))
            .reads("strength", call.dstrength.filter(|_| gates.step_scales_v))
            .writes("dx", strided(view_of(&call.ddecay)))
            .writes("bias_terms", view_of(&call.bias_terms))
            .writes("rate_terms", view_of(&call.rate_terms))
            .run_items(decay.len())
    }
}
