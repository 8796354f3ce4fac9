//! The gates of a [`GatedScan`], made before its scan, and their gradients after it.

use super::gated_kernels::{Gates, GatesBackward, GatesForward, Scan, ScanBackward};
use crate::ops::prelude::*;
use crate::ops::{GatedScan, SumRows, score_scale};

/// A weight's gradient, if it is wanted.
pub(super) type WeightGradient<'a> = (Option<ViewMut<'a>>, Write);

pub(super) struct PreparedGates<'a> {
    gates: Gates<'a>,
    /// Its gates are the inputs.
    scan: Scan<'a>,
    /// The log-decay and the strength, unless they are the inputs as they stand or the scan makes them.
    made: Option<[Option<Tensor>; 2]>,
}

/// The shape of a per-token tensor of `op` as `[batch, length, heads, width]`.
fn with_width(op: &GatedScan<'_>, len: usize) -> [usize; 4] {
    let [batch, length, heads] = [0, 1, 2].map(|axis| op.v.shape()[axis]);
    [batch, length, heads, len / (batch * length * heads)]
}

/// An f32 tensor of the gate's shape, if there is a gate.
fn f32_like(stream: &Stream, gate: Option<View<'_>>) -> Result<Option<Tensor>> {
    gate.map(|gate| Tensor::empty(stream, DType::F32, gate.shape())).transpose()
}

fn scan_of<'a>(op: &GatedScan<'a>, gates: &Gates<'a>) -> Scan<'a> {
    Scan {
        log_decay: gates.decay,
        strength: if gates.step_scales_v { gates.decay } else { gates.beta },
        is_delta: op.beta.is_some() && op.delta_rule,
        skip: op.skip,
        state: op.state,
        normalize_qk: op.normalize_qk,
        ..Scan::linear([op.q, op.k, op.v], op.cu_seqlens, score_scale(op.scale, op.q), op.value_major)
    }
}

impl<'a> PreparedGates<'a> {
    pub fn new(stream: &Stream, op: &GatedScan<'a>, is_step: bool) -> Result<Self> {
        let [decay, beta] = [op.decay, op.beta].map(|gate| gate.map(|gate| gate.reshape(&with_width(op, gate.len()))));
        let (min_step, max_step) = op.step_limits();
        let gates = Gates {
            decay: decay.transpose()?,
            beta: beta.transpose()?,
            bias: op.decay_bias,
            rate: op.decay_rate,
            softplus: op.softplus,
            min_step,
            max_step,
            log_rate: op.log_rate,
            step_scales_v: op.step_scales_v,
            beta_sigmoid: op.beta_sigmoid,
        };
        let (kernels, scan) = (stream.kernels(Backend::gated_scan)?, scan_of(op, &gates));
        if kernels.makes_gates(&scan, is_step) {
            return Ok(Self { gates, scan: Scan { gates: Some(gates), ..scan }, made: None });
        }
        if gates.keeps_decay() && op.beta_sigmoid.is_none() {
            return Ok(Self { gates, scan, made: None });
        }
        let mut made = [f32_like(stream, scan.log_decay)?, f32_like(stream, scan.strength)?];
        let [log_decay, strength] = made.each_mut().map(|gate| gate.as_mut().map(Tensor::view_mut));
        kernels.gates(stream, Checked(GatesForward { gates, log_decay, strength }))?;
        Ok(Self { gates, scan, made: Some(made) })
    }

    pub fn scan(&self) -> Scan<'_> {
        let Some(made) = &self.made else { return self.scan };
        let [log_decay, strength] = made.each_ref().map(|gate| gate.as_ref().map(Tensor::view));
        Scan { log_decay, strength, ..self.scan }
    }

    /// Runs `scan`, whose gates' gradients are yet to be set, and takes them back to `decay` and `beta`, and to the bias
    /// and the rate.
    pub fn backward(
        &self,
        stream: &Stream,
        scan: ScanBackward<'_>,
        [ddecay, dbeta]: [Option<ViewMut<'_>>; 2],
        weights: [WeightGradient<'_>; 2],
    ) -> Result<()> {
        let (kernels, mut gates) = (stream.kernels(Backend::gated_scan)?, self.gates);
        let mut ddecay = ddecay.zip(gates.decay).map(|(gradient, gate)| gradient.reshape(gate.shape())).transpose()?;
        let dbeta = dbeta.zip(gates.beta).map(|(gradient, gate)| gradient.reshape(gate.shape())).transpose()?;
        // A decay for each channel is as large as the keys, so kernels that make it also finish its gradient.
        let is_finished = self.scan.gates.is_some() && self.scan.is_per_channel();
        let rows = if is_finished { 1 } else { kernels.term_rows(self.scan.shape.tokens) };
        let terms_shape = gates.decay.map(|decay| [1, rows, decay.shape()[2], decay.shape()[3]]);
        let room_for = |(gradient, _): &WeightGradient<'_>| {
            gradient.as_ref().and(terms_shape).map(|shape| Tensor::empty(stream, DType::F32, &shape)).transpose()
        };
        let mut terms = [room_for(&weights[0])?, room_for(&weights[1])?];
        let mut gate_terms = terms.each_mut().map(|terms| terms.as_mut().map(Tensor::view_mut));
        gates.decay.take_if(|_| is_finished);
        let (mut dlog_decay, mut dstrength) = (f32_like(stream, gates.decay)?, f32_like(stream, self.scan.strength)?);
        let scan = ScanBackward {
            dlog_decay: dlog_decay.as_mut().map(Tensor::view_mut),
            dstrength: dstrength.as_mut().map(Tensor::view_mut),
            ddecay: ddecay.take_if(|_| is_finished),
            gate_terms: gate_terms.each_mut().map(|terms| terms.take_if(|_| is_finished)),
            ..scan
        };
        kernels.backward(stream, Checked(scan))?;

        let [bias_terms, rate_terms] = gate_terms;
        if ddecay.is_some() || dbeta.is_some() || bias_terms.is_some() || rate_terms.is_some() {
            let [dlog_decay, dstrength] = [&dlog_decay, &dstrength].map(|gradient| gradient.as_ref().map(Tensor::view));
            let call = GatesBackward { gates, dlog_decay, dstrength, ddecay, dbeta, bias_terms, rate_terms };
            kernels.gates_backward(stream, Checked(call))?;
        }
        terms.into_iter().zip(weights).try_for_each(|(terms, gradient)| sum_terms(stream, terms, gradient))
    }
}

/// Sums `terms`, `[..., heads, width]`, over the leading axes, and over the neighbours that share an entry of the
/// result.
pub(super) fn sum_terms(stream: &Stream, terms: Option<Tensor>, (result, write): WeightGradient<'_>) -> Result<()> {
    let Some((terms, result)) = terms.zip(result) else { return Ok(()) };
    let (width, entries) = (terms.shape().iter().rev().take(2).product(), result.len());
    let (terms, result) = (terms.view().reshape(&[terms.view().len() / width, width])?, result.reshape(&[entries])?);
    if width == entries {
        return SumRows::new(terms).forward(result).write(write).run(stream);
    }
    let mut sums = Tensor::empty(stream, DType::F32, &[width])?;
    SumRows::new(terms).forward(sums.view_mut()).run(stream)?;
    let neighbours = sums.view().reshape(&[entries, width / entries])?.transpose(0, 1)?;
    SumRows::new(neighbours).forward(result).write(write).run(stream)
}
