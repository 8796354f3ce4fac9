//! What a backend implements for [`GatedScan`](crate::ops::GatedScan): the scan, and the gates before it.

use crate::ops::prelude::*;

/// Is added to the sum of squares of a query or a key that is normalised.
pub const QK_NORM_EPS: f32 = 1e-6;

/// The sizes of a [`Scan`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ScanShape {
    /// The batch, or the number of packed sequences.
    pub sequences: usize,
    /// All tokens: batch times length, or the packed length.
    pub tokens: usize,
    /// Heads of the queries and keys.
    pub key_heads: usize,
    /// Heads of everything else.
    pub heads: usize,
    /// The width of a key.
    pub key: usize,
    /// The width of a value.
    pub value: usize,
}

/// A gated scan. Every per-token tensor is `[batch, length, heads, width]`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Scan<'a> {
    /// The sizes.
    pub shape: ScanShape,
    /// The queries.
    pub q: View<'a>,
    /// The keys.
    pub k: View<'a>,
    /// The values.
    pub v: View<'a>,
    /// `g`, in any float dtype, with a width of 1 or `key`. 0 if absent.
    pub log_decay: Option<View<'a>>,
    /// What scales each write, in any float dtype, with a width of 1. 1 if absent.
    pub strength: Option<View<'a>>,
    /// If the kernels [make the gates](GatedScanKernels::makes_gates), how. The last two are then its inputs.
    pub gates: Option<Gates<'a>>,
    /// Whether a write first takes away what its key reads.
    pub is_delta: bool,
    /// `[heads, a divisor of value]`. Never given with the delta rule.
    pub skip: Option<View<'a>>,
    /// The initial states.
    pub state: Option<View<'a>>,
    /// The offsets of packed sequences.
    pub cu_seqlens: Option<View<'a>>,
    /// Scales the queries.
    pub scale: f32,
    /// Whether queries and keys are first brought to unit length, with [`QK_NORM_EPS`].
    pub normalize_qk: bool,
    /// Whether every state and its gradient is stored as `[value, key]`.
    pub value_major: bool,
}

impl<'a> Scan<'a> {
    /// The family's plainest member, which is linear attention, with no initial states.
    pub fn linear([q, k, v]: [View<'a>; 3], cu_seqlens: Option<View<'a>>, scale: f32, value_major: bool) -> Self {
        let [batch, length, key_heads, key] = [0, 1, 2, 3].map(|axis| q.shape()[axis]);
        let sequences = cu_seqlens.map_or(batch, |offsets| offsets.len() - 1);
        let (heads, value) = (v.shape()[2], v.shape()[3]);
        Self {
            shape: ScanShape { sequences, tokens: batch * length, key_heads, heads, key, value },
            q,
            k,
            v,
            log_decay: None,
            strength: None,
            gates: None,
            is_delta: false,
            skip: None,
            state: None,
            cu_seqlens,
            scale,
            normalize_qk: false,
            value_major,
        }
    }

    /// Whether the channels of a key decay apart.
    pub fn is_per_channel(&self) -> bool {
        self.log_decay.is_some_and(|log_decay| log_decay.shape()[3] > 1)
    }
}

/// The states of a [`GatedStep`](crate::ops::GatedStep), which says what the fields mean.
#[derive(Debug)]
#[non_exhaustive]
pub struct Pool<'a> {
    /// Contiguous, and perhaps empty.
    pub states: ViewMut<'a>,
    /// The size of the batch.
    pub entries: usize,
    /// One for each entry of the batch. Without it there is a state for each entry, in order.
    pub slots: Option<View<'a>>,
    /// One for each entry of the batch.
    pub is_new: Option<View<'a>>,
}

/// A [`Scan`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
pub struct ScanForward<'a> {
    /// The inputs.
    pub scan: Scan<'a>,
    /// Shaped as `v`.
    pub y: ViewMut<'a>,
    /// The state after each sequence.
    pub final_state: Option<ViewMut<'a>>,
    /// Contiguous f32, perhaps empty, in which kernels may leave whatever helps their backward pass.
    pub summaries: Option<ViewMut<'a>>,
    /// With it there are no other states, and no offsets.
    pub pool: Option<Pool<'a>>,
}

/// A [`Scan`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
pub struct ScanBackward<'a> {
    /// The inputs.
    pub scan: Scan<'a>,
    /// The gradient of `y`.
    pub dy: View<'a>,
    /// The gradient of the final state. Zero if absent.
    pub dfinal_state: Option<View<'a>>,
    /// As forward left them.
    pub summaries: Option<View<'a>>,
    /// The gradient of `q`.
    pub dq: ViewMut<'a>,
    /// The gradient of `k`.
    pub dk: ViewMut<'a>,
    /// The gradient of `v`.
    pub dv: ViewMut<'a>,
    /// The gradient of the initial state.
    pub dstate: Option<ViewMut<'a>>,
    /// The gradient of `g`, as contiguous f32. Without a `state`, it is exactly 0 at each sequence's first token. It is
    /// given whenever `log_decay` is, unless the kernels make a decay for each channel.
    pub dlog_decay: Option<ViewMut<'a>>,
    /// Kernels that make a decay for each channel take its gradient back through the gates, to this one of their input.
    pub ddecay: Option<ViewMut<'a>>,
    /// With it they set these, as f32 `[1, 1, heads, key]`: the bias's gradient, and each channel's share of the rate's.
    pub gate_terms: [Option<ViewMut<'a>>; 2],
    /// Contiguous f32, given whenever `strength` is.
    pub dstrength: Option<ViewMut<'a>>,
    /// f32 `[sequences, heads, value]`, which start as zeros. Their sum over the sequences becomes that of `dy · v`.
    pub skip_terms: Option<ViewMut<'a>>,
}

/// How a scan's gates are made. Per-token tensors are `[batch, length, heads, width]`, and at least one is given.
///
/// ```text
/// step      = clamp(softplus(decay + bias), min_step, max_step)
/// log_decay = step · rate
/// strength  = step, or beta, or beta_sigmoid · sigmoid(beta)
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gates<'a> {
    /// With a width of 1 or `key`.
    pub decay: Option<View<'a>>,
    /// With a width of 1.
    pub beta: Option<View<'a>>,
    /// One entry for each head and channel of `decay`.
    pub bias: Option<View<'a>>,
    /// One entry for each head. 1 if absent.
    pub rate: Option<View<'a>>,
    /// Whether the step takes the softplus.
    pub softplus: bool,
    /// The least step, perhaps −∞.
    pub min_step: f32,
    /// The greatest step, perhaps ∞.
    pub max_step: f32,
    /// Whether the rate is `−exp` of what is stored.
    pub log_rate: bool,
    /// Whether the step is the strength.
    pub step_scales_v: bool,
    /// Scales the sigmoid of `beta`, if that is taken.
    pub beta_sigmoid: Option<f32>,
}

impl Gates<'_> {
    /// Whether the decay's input is `g` itself.
    pub fn keeps_decay(&self) -> bool {
        let has_limits = self.min_step != f32::NEG_INFINITY || self.max_step != f32::INFINITY;
        !(has_limits || self.softplus || self.bias.or(self.rate).is_some())
    }
}

/// [`Gates`] with their results, which are contiguous f32.
#[derive(Debug)]
#[non_exhaustive]
pub struct GatesForward<'a> {
    /// The inputs.
    pub gates: Gates<'a>,
    /// Given whenever `decay` is.
    pub log_decay: Option<ViewMut<'a>>,
    /// Given whenever there is a strength.
    pub strength: Option<ViewMut<'a>>,
}

/// [`Gates`] with their gradients.
///
/// A gradient of zero stays zero, whatever the inputs hold, since a token in no sequence may hold anything. Where
/// `exp(log_decay)` is 0, `dlog_decay` counts as zero: what a scan leaves there is rounding, which a huge step would
/// magnify.
#[derive(Debug)]
#[non_exhaustive]
pub struct GatesBackward<'a> {
    /// The inputs.
    pub gates: Gates<'a>,
    /// As the scan left it.
    pub dlog_decay: Option<View<'a>>,
    /// As the scan left it.
    pub dstrength: Option<View<'a>>,
    /// The gradient of `decay`.
    pub ddecay: Option<ViewMut<'a>>,
    /// The gradient of `beta`.
    pub dbeta: Option<ViewMut<'a>>,
    /// Shares of the bias's gradient, as `[1, rows, heads, width]`; see [`GatedScanKernels::term_rows`].
    pub bias_terms: Option<ViewMut<'a>>,
    /// The same for the rate.
    pub rate_terms: Option<ViewMut<'a>>,
}

/// Kernels for [`GatedScan`](crate::ops::GatedScan) and [`GatedStep`](crate::ops::GatedStep), on the terms of
/// [`offsets_fault`](crate::backend::offsets_fault).
pub trait GatedScanKernels {
    /// Sets `y`, and `final_state` if given. With a pool, it updates the named slots.
    fn forward(&self, stream: &Stream, call: Checked<ScanForward<'_>>) -> Result<()>;
    /// Sets the gradients.
    fn backward(&self, stream: &Stream, call: Checked<ScanBackward<'_>>) -> Result<()>;
    /// Whether the scan's own kernels make its gates, which saves a pass over them.
    fn makes_gates(&self, _scan: &Scan<'_>, _is_step: bool) -> bool {
        false
    }
    /// The rows of [`GatesBackward::bias_terms`]. By default each token has its own.
    fn term_rows(&self, tokens: usize) -> usize {
        tokens
    }
    /// Sets the gates. It is not called if they are the inputs as they stand.
    fn gates(&self, stream: &Stream, call: Checked<GatesForward<'_>>) -> Result<()>;
    /// Sets the gradients that are given.
    fn gates_backward(&self, stream: &Stream, call: Checked<GatesBackward<'_>>) -> Result<()>;
}
