//! The gates of a [`GatedScan`], made before its scan, and their gradients after it.

use super::gated_kernels::{Gates, GatesBackward, GatesForward, Scan, ScanShape};
use crate::ops::prelude::*;
use crate::ops::{GatedScan, SumRows, score_scale};

/// A weight's gradient, if it is wanted.
pub(super) type WeightGradient<'a> = (Option<ViewMut<'a>>, Write);

pub(super) struct PreparedGates<'a> {
    gates: Gates<'a>,
    /// The log-decay and the strength, unless they are the inputs as they stand.
    made: Option<[Option<Tensor>; 2]>,
}

/// The shape of a per-token tensor of `op` as `[batch, length, heads, width]`.
fn with_width(op: &GatedScan<'_>, len: usize) -> [usize; 4] {
    let [batch, length, heads] = [0, 1, 2].map(|axis| op.v.shape()[axis]);
    [batch, length, heads, len / (batch * length * heads)]
}

/// An f32 tensor of the gate's shape, if there is a gate.
pub(super) fn f32_like(stream: &Stream, gate: Option<View<'_>>) -> Result<Option<Tensor>> {
    gate.map(|gate| Tensor::empty(stream, DType::F32, gate.shape())).transpose()
}

impl<'a> PreparedGates<'a> {
    pub fn new(stream: &Stream, op: &GatedScan<'a>) -> Result<Self> {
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
        let has_numbers = op.min_step.or(op.max_step).or(op.beta_sigmoid).is_some();
        if !(has_numbers || op.softplus || op.decay_bias.or(op.decay_rate).is_some()) {
            return Ok(Self { gates, made: None });
        }
        let [log_decay, strength] = Self::inputs(&gates);
        let mut made = [f32_like(stream, log_decay)?, f32_like(stream, strength)?];
        let [log_decay, strength] = made.each_mut().map(|gate| gate.as_mut().map(Tensor::view_mut));
        stream.kernels(Backend::gated_scan)?.gates(stream, Checked(GatesForward { gates, log_decay, strength }))?;
        Ok(Self { gates, made: Some(made) })
    }

    /// What the log-decay and the strength are made from.
    fn inputs(gates: &Gates<'a>) -> [Option<View<'a>>; 2] {
        [gates.decay, if gates.step_scales_v { gates.decay } else { gates.beta }]
    }

    pub fn scan<'s>(&'s self, op: &GatedScan<'s>) -> Scan<'s> {
        let [log_decay, strength] = match &self.made {
            Some(made) => made.each_ref().map(|gate| gate.as_ref().map(Tensor::view)),
            None => Self::inputs(&self.gates),
        };
        let [batch, length, key_heads, key] = [0, 1, 2, 3].map(|axis| op.q.shape()[axis]);
        let sequences = op.cu_seqlens.map_or(batch, |offsets| offsets.len() - 1);
        let (heads, value) = (op.v.shape()[2], op.v.shape()[3]);
        Scan {
            shape: ScanShape { sequences, tokens: batch * length, key_heads, heads, key, value },
            q: op.q,
            k: op.k,
            v: op.v,
            log_decay,
            strength,
            is_delta: op.beta.is_some() && op.delta_rule,
            skip: op.skip,
            state: op.state,
            cu_seqlens: op.cu_seqlens,
            scale: score_scale(op.scale, op.q),
            normalize_qk: op.normalize_qk,
            value_major: op.value_major,
        }
    }

    /// From the gradients of the log-decay and the strength, to those of `decay` and `beta`, and of the bias and the
    /// rate.
    pub fn backward(
        &self,
        stream: &Stream,
        incoming: [Option<Tensor>; 2],
        [ddecay, dbeta]: [Option<ViewMut<'_>>; 2],
        [dbias, drate]: [WeightGradient<'_>; 2],
    ) -> Result<()> {
        let gates = self.gates;
        if ddecay.is_none() && dbeta.is_none() && dbias.0.is_none() && drate.0.is_none() {
            return Ok(());
        }
        let room_for = |(gradient, _): &WeightGradient<'_>| f32_like(stream, gradient.as_ref().and(gates.decay));
        let (mut bias_terms, mut rate_terms) = (room_for(&dbias)?, room_for(&drate)?);
        let [dlog_decay, dstrength] = incoming.each_ref().map(|gradient| gradient.as_ref().map(Tensor::view));
        let call = GatesBackward {
            gates,
            dlog_decay,
            dstrength,
            ddecay: ddecay.zip(gates.decay).map(|(gradient, gate)| gradient.reshape(gate.shape())).transpose()?,
            dbeta: dbeta.zip(gates.beta).map(|(gradient, gate)| gradient.reshape(gate.shape())).transpose()?,
            bias_terms: bias_terms.as_mut().map(Tensor::view_mut),
            rate_terms: rate_terms.as_mut().map(Tensor::view_mut),
        };
        stream.kernels(Backend::gated_scan)?.gates_backward(stream, Checked(call))?;
        sum_terms(stream, bias_terms, dbias)?;
        sum_terms(stream, rate_terms, drate)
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
