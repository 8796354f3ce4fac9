//! The gated recurrences: the choice of a scan, and the small passes around it.

mod by_tokens;
mod chunked;

use self::chunked::Chunked;
use crate::ops::prelude::*;

const PASSES: &str = "recurrent/gated_passes";

/// Those that share a row in gated_passes.wgsl.
const ROW_THREADS: usize = 8;

/// A pass over queries or keys.
fn over_rows<'a>(gpu: &'a Wgpu, function: &'static str, scan: &Scan<'_>, x: View<'a>) -> Launch<'a> {
    let launch = gpu.kernel(PASSES, function).reads("x", Operand::strided(x)).count("width", scan.shape.key);
    launch.flag("normalize_qk", scan.normalize_qk).float("eps", QK_NORM_EPS).iterations(scan.shape.key / 8)
}

/// Sets `dx` from `dy`, the f32 gradient of the normalised `x`.
fn backward_through_norm(gpu: &Wgpu, scan: &Scan<'_>, x: View<'_>, dy: View<'_>, dx: View<'_>) -> Result<()> {
    let launch = over_rows(gpu, "unit_rows_backward", scan, x).reads("dy", dy).writes("dx", Operand::strided(dx));
    launch.run_items(ROW_THREADS * x.len() / scan.shape.key)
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
        let sequences = Sequences::new(self, stream, scan.q, scan.cu_seqlens)?;
        let chunked =
            if call.pool.is_none() { Chunked::prepare((self, stream), scan, &sequences, None, y)? } else { None };
        match chunked {
            Some(chunked) => chunked.forward(y, view_of(&call.final_state))?,
            None => by_tokens::forward(self, stream, &call, &sequences)?,
        }
        sequences.fill_tail(self, y)
    }

    fn backward(&self, stream: &Stream, call: Checked<ScanBackward<'_>>) -> Result<()> {
        let (scan, dv) = (&call.scan, call.dv.view());
        let sequences = Sequences::new(self, stream, scan.q, scan.cu_seqlens)?;
        match Chunked::prepare((self, stream), scan, &sequences, Some(call.dy), dv)? {
            Some(chunked) => chunked.backward(&call)?,
            None => by_tokens::backward(self, stream, &call, &sequences)?,
        }
        let gates = view_of(&call.dlog_decay).into_iter().chain(view_of(&call.dstrength));
        let mut results = [call.dq.view(), call.dk.view(), dv].into_iter().chain(gates);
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
