//! The gated recurrences: the choice of a scan, and the small passes around it.

mod chunked;
mod on_matrices;
mod on_registers;

use self::on_matrices::OnMatrices;
use self::on_registers::OnRegisters;
use crate::ops::prelude::*;

const PASSES: &str = "recurrent/gated/passes";

/// Those that share a row in passes.wgsl.
const ROW_THREADS: usize = 8;

/// A scan, and where it runs.
#[derive(Clone, Copy)]
struct Problem<'a> {
    gpu: &'a Wgpu,
    stream: &'a Stream,
    scan: &'a Scan<'a>,
    sequences: &'a Sequences,
}

/// Sets `dq` and `dk` from the f32 gradients of the normalised queries and keys.
fn backward_through_norm(gpu: &Wgpu, call: &ScanBackward<'_>, gradients: [View<'_>; 2]) -> Result<()> {
    let (scan, key) = (&call.scan, call.scan.shape.key);
    [(scan.q, &call.dq), (scan.k, &call.dk)].into_iter().zip(gradients).try_for_each(|((x, dx), dy)| {
        (gpu.kernel(PASSES, "unit_rows_backward").reads("x", Operand::strided(x)).reads("dy", dy))
            .writes("dx", Operand::strided(dx.view()))
            .in_packs(&["x", "dy"])
            .count("width", key)
            .flag("normalize_qk", scan.normalize_qk)
            .float("eps", QK_NORM_EPS)
            .iterations(key / 8)
            .run_items(ROW_THREADS * x.len() / key)
    })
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
        let problem = Problem { gpu: self, stream, scan, sequences: &sequences };
        // A step has too few tokens for the matrices' long chunks.
        match if call.pool.is_none() { OnMatrices::prepare(problem, None, y)? } else { None } {
            Some(prepared) => prepared.forward(&call)?,
            None => OnRegisters::prepare(problem, false)?.forward(&call)?,
        }
        sequences.fill_tail(self, y)
    }

    fn backward(&self, stream: &Stream, call: Checked<ScanBackward<'_>>) -> Result<()> {
        let (scan, dv) = (&call.scan, call.dv.view());
        let sequences = Sequences::new(self, stream, scan.q, scan.cu_seqlens)?;
        let problem = Problem { gpu: self, stream, scan, sequences: &sequences };
        match OnMatrices::prepare(problem, Some(call.dy), dv)? {
            Some(prepared) => prepared.backward(&call)?,
            None => OnRegisters::prepare(problem, true)?.backward(&call)?,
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
