use super::gated_kernels::{GatedScanKernels, Pool, ScanBackward, ScanForward};
use super::gates::{PreparedGates, sum_terms};
use super::steps::{pool_rules, step_rules};
use crate::ops::prelude::*;

/// The gated recurrences: the gated delta rule, KDA, GLA and Mamba-2. For each head and token,
///
/// ```text
/// state = exp(g) · state
/// u     = beta · (v − kᵀ state)
/// state = state + k uᵀ
/// y     = scale · qᵀ state + skip · v
/// ```
///
/// | `decay` | without `beta`, so `u = v` | with `beta` |
/// | --- | --- | --- |
/// | none | linear attention | the delta rule |
/// | for each head | simple GLA, Mamba-2 | the gated delta rule |
/// | [`per_channel`](Self::per_channel) | GLA | KDA |
///
/// By default `g` is `decay` itself. The op can also make it from a projection's output:
///
/// ```text
/// step = clamp(softplus(decay + decay_bias), min_step, max_step)
/// g    = step · decay_rate
/// ```
///
/// Tokens are as in [`M2Rnn`](crate::ops::M2Rnn). `q`, `k`, `v`, `y` and their gradients share a dtype. The state is
/// carried in f32. Backward scans again, so forward need save nothing.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let ones = Tensor::full(&stream, DType::F32, &[1, 3, 1, 1], 1.0)?;
/// let beta = Tensor::full(&stream, DType::F32, &[1, 3, 1], 0.5)?;
/// let out = xma::gated_scan(&stream, GatedScan::new(ones.view(), ones.view(), ones.view()).beta(beta.view()))?;
/// assert_eq!(out.y.to_f32_vec()?, [0.5, 0.75, 0.875]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("gated_scan", rules)]
pub struct GatedScan<'a> {
    #[input([.., key_heads, key], dtype = q)]
    q: View<'a>,
    #[input([.., key_heads, key], dtype = q)]
    k: View<'a>,
    /// `heads` is a multiple of `key_heads`, and neighbouring heads share a query and a key.
    #[input([.., heads, value], dtype = q)]
    v: View<'a>,
    /// The logarithm of the decay, or what it is made from: `[..., heads]`, or `[..., heads, key]` if `per_channel`.
    /// A `g` of −∞ empties the state.
    #[input(if per_channel { [.., heads, key] } else { [.., heads] })]
    decay: Option<View<'a>>,
    /// The strength of each write.
    #[input([.., heads])]
    beta: Option<View<'a>>,
    /// Is added to `decay`: `[heads]`, or `[heads, key]` if `per_channel`.
    #[input(if per_channel { [heads, key] } else { [heads] }, Contiguous)]
    decay_bias: Option<View<'a>>,
    /// Scales the step: Mamba-2's `A`.
    #[input([heads], Contiguous)]
    decay_rate: Option<View<'a>>,
    /// Mamba-2's `D`, with one entry for a whole head or one for each value.
    #[input([heads, shared(value)], Contiguous)]
    skip: Option<View<'a>>,
    /// The state before each sequence, `[sequences, heads, key, value]`. Zero if absent.
    #[input(if value_major { [sequences?, heads, value, key] } else { [sequences?, heads, key, value] }, Contiguous)]
    state: Option<View<'a>>,
    /// Packs sequences end to end; see [`M2Rnn::cu_seqlens`](crate::ops::M2Rnn::cu_seqlens).
    #[offsets]
    cu_seqlens: Option<View<'a>>,
    /// Scales the outputs. `1 / √key` if absent.
    #[option(FINITE)]
    scale: Option<f32>,
    /// Divides each query and key by `√(Σ x² + 1e-6)` first.
    #[option(default = false)]
    normalize_qk: bool,
    /// Each key channel has a decay of its own.
    #[option(default = false)]
    per_channel: bool,
    /// States are `[sequences, heads, value, key]`, as Mamba-2 keeps them.
    #[option(default = false)]
    value_major: bool,
    /// Whether the step takes the softplus.
    #[option(default = false)]
    softplus: bool,
    /// The least step.
    #[option(NOT_NAN)]
    min_step: Option<f32>,
    /// The greatest step.
    #[option(NOT_NAN)]
    max_step: Option<f32>,
    /// The rate is `−exp(decay_rate)`, for a model that stores `A_log`.
    #[option(default = false)]
    log_rate: bool,
    /// `u = step · v`, as in Mamba-2. There is then no `beta`.
    #[option(default = false)]
    step_scales_v: bool,
    /// The strength is this number times `sigmoid(beta)`. It is 1 in most models, and 2 in OLMo Hybrid.
    #[option(FINITE)]
    beta_sigmoid: Option<f32>,
    /// If false, `u = beta · v`.
    #[option(default = true)]
    delta_rule: bool,
}

#[forward]
pub struct GatedScanForward<'a> {
    op: GatedScan<'a>,
    #[output([.., heads, value], dtype = q)]
    y: ViewMut<'a>,
    /// The state after each sequence, shaped as `state`.
    #[output(
        if value_major { [sequences?, heads, value, key] } else { [sequences?, heads, key, value] },
        dtype = f32 | float, chosen, Contiguous
    )]
    final_state: Option<ViewMut<'a>>,
    /// A GPU cuts few long sequences into segments, and these opaque summaries of them save backward a pass. There are
    /// none without the delta rule, nor where there are too many heads or too few tokens for four segments.
    #[saved(
        [
            beta.is_some() * delta_rule * sequences * heads,
            tokens / (2048 * sequences).max(tokens * sequences * heads * value.max(64) / Self::COLUMNS + 1) * 7,
            key.next_multiple_of(32) * (key.next_multiple_of(32) + value.next_multiple_of(16)),
        ],
        dtype = f32,
        Contiguous
    )]
    summaries: Option<ViewMut<'a>>,
}

impl GatedScanForward<'_> {
    /// A quarter of the columns of states that fill a large GPU. Segments also have at least 512 tokens. `summaries`
    /// has room for seven for each whole four, since PyTorch's symbolic sizes are slow at an exact threshold.
    const COLUMNS: usize = 35 * 128;
}

#[backward(rules)]
pub struct GatedScanBackward<'a> {
    op: GatedScan<'a>,
    #[gradient]
    dy: View<'a>,
    #[gradient]
    dfinal_state: Option<View<'a>>,
    /// As forward left them on the same device. Without them they are made again.
    #[saved]
    summaries: Option<View<'a>>,
    #[gradient]
    dq: ViewMut<'a>,
    #[gradient]
    dk: ViewMut<'a>,
    #[gradient]
    dv: ViewMut<'a>,
    #[gradient]
    ddecay: Option<ViewMut<'a>>,
    #[gradient]
    dbeta: Option<ViewMut<'a>>,
    #[gradient(adds)]
    ddecay_bias: Option<ViewMut<'a>>,
    #[gradient(adds)]
    ddecay_rate: Option<ViewMut<'a>>,
    #[gradient(adds)]
    dskip: Option<ViewMut<'a>>,
    #[gradient]
    dstate: Option<ViewMut<'a>>,
}

/// A [`GatedScan`] for decoding: a few tokens of each sequence, with the states updated in place in a pool.
///
/// The slots are read on the device, so a graph can be replayed for other sequences. The scan is `[batch, length,
/// ...]`, and has no `state` of its own. An entry whose slot is negative is padding: it changes no state, and its
/// outputs are zeros. So are those of a slot past the pool, which a later call reports. No slot may be named twice.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let ones = Tensor::full(&stream, DType::F32, &[1, 1, 1, 1], 1.0)?;
/// let slots = Tensor::from_slice(&stream, &[1], &[1])?;
/// let mut states = Tensor::full(&stream, DType::F32, &[2, 1, 1, 1], 5.0)?;
/// let mut y = Tensor::empty(&stream, DType::F32, &[1, 1, 1, 1])?;
/// let scan = GatedScan::new(ones.view(), ones.view(), ones.view());
/// GatedStep::new(scan).slots(slots.view()).forward(states.view_mut(), y.view_mut()).run(&stream)?;
/// assert_eq!(states.to_f32_vec()?, [5.0, 6.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("gated_step", rules)]
pub struct GatedStep<'a> {
    /// The tokens and the options.
    #[flatten]
    scan: GatedScan<'a>,
    /// Each entry's place in the pool. Without it the pool is the batch, in order.
    #[input([sequences?], dtype = index, Contiguous)]
    slots: Option<View<'a>>,
    /// Where this is not 0, the entry starts a sequence: its state starts at zero, whatever its slot holds.
    #[input([sequences?], dtype = index, Contiguous)]
    is_new: Option<View<'a>>,
}

#[forward(rules, own_output_shape)]
pub struct GatedStepForward<'a> {
    op: GatedStep<'a>,
    /// The pool, `[slots, heads, key, value]`, or `[slots, heads, value, key]` if `value_major`.
    #[updated(if value_major { [pool?, heads, value, key] } else { [pool?, heads, key, value] }, Contiguous)]
    states: ViewMut<'a>,
    #[output([.., heads, value], dtype = q)]
    y: ViewMut<'a>,
}

impl<'a> GatedScan<'a> {
    /// Mamba-2, in its own names: `state = exp(dt · a) · state + dt · x bᵀ`, and `y = state · c`.
    ///
    /// Its `dt_bias` is [`decay_bias`](Self::decay_bias), and its `D` is [`skip`](Self::skip).
    pub fn mamba2(x: View<'a>, dt: View<'a>, a: View<'a>, b: View<'a>, c: View<'a>) -> Self {
        Self::new(c, b, x).decay(dt).decay_rate(a).step_scales_v(true).scale(1.0).value_major(true)
    }

    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        let (check, key_heads) = (sizes.check(), sizes.size("key_heads"));
        let expected = format_args!("a multiple of the {key_heads} heads of `q`");
        check.shape_is("v", self.v, sizes.size("heads").is_multiple_of(key_heads), expected)?;
        check.fits_i32("q", sizes.size("tokens"), "tokens")?;

        let (has_decay, has_beta) = (self.decay.is_some(), self.beta.is_some());
        let (least, most) = self.step_limits();
        let only_with_decay = [
            ("decay_bias", self.decay_bias.is_some()),
            ("decay_rate", self.decay_rate.is_some()),
            ("per_channel", self.per_channel),
            ("softplus", self.softplus),
            ("min_step", self.min_step.is_some()),
            ("max_step", self.max_step.is_some()),
            ("step_scales_v", self.step_scales_v),
        ];
        let others = [
            ("log_rate", self.log_rate && self.decay_rate.is_none(), "none without `decay_rate`"),
            ("beta_sigmoid", self.beta_sigmoid.is_some() && !has_beta, "none without `beta`"),
            (
                "step_scales_v",
                self.step_scales_v && (has_beta || self.per_channel),
                "none with `beta` or `per_channel`",
            ),
            ("skip", self.skip.is_some() && has_beta && self.delta_rule, "none with the delta rule"),
            ("min_step", least > most, "one of at most `max_step`"),
        ];
        let lacking = only_with_decay.map(|(name, is_set)| (name, is_set && !has_decay, "none without `decay`"));
        match lacking.into_iter().chain(others).find(|(_, is_wrong, _)| *is_wrong) {
            Some((name, _, expected)) => Err(crate::Error::invalid_argument(sizes.op(), name, "a value", expected)),
            None => Ok(()),
        }
    }

    pub(super) fn step_limits(&self) -> (f32, f32) {
        (self.min_step.unwrap_or(f32::NEG_INFINITY), self.max_step.unwrap_or(f32::INFINITY))
    }
}

impl GatedStep<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        step_rules(sizes, ("q", self.scan.q), [self.scan.state, self.scan.cu_seqlens, self.is_new])
    }
}

fn kernels(stream: &Stream) -> Result<&dyn GatedScanKernels> {
    stream.kernels(Backend::gated_scan)
}

impl GatedScanForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        self.run_kernel(
            stream,
            &StandIns::default(),
            |stream, Checked(GatedScanForward { op, y, final_state, summaries })| {
                let gates = PreparedGates::new(stream, &op, false)?;
                let call = ScanForward { scan: gates.scan(), y, final_state, summaries, pool: None };
                kernels(stream)?.forward(stream, Checked(call))
            },
        )
    }
}

impl GatedStepForward<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        pool_rules(sizes, self.states.view(), self.op.slots)
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        self.run_kernel(stream, &StandIns::default(), |stream, Checked(GatedStepForward { op, states, y })| {
            let gates = PreparedGates::new(stream, &op.scan, true)?;
            let pool = Some(Pool { states, entries: y.shape()[0], slots: op.slots, is_new: op.is_new });
            let call = ScanForward { scan: gates.scan(), y, final_state: None, summaries: None, pool };
            kernels(stream)?.forward(stream, Checked(call))
        })
    }
}

impl GatedScanBackward<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        let gradients = [
            ("decay", self.op.decay, self.ddecay.is_some()),
            ("beta", self.op.beta, self.dbeta.is_some()),
            ("decay_bias", self.op.decay_bias, self.ddecay_bias.is_some()),
            ("decay_rate", self.op.decay_rate, self.ddecay_rate.is_some()),
            ("skip", self.op.skip, self.dskip.is_some()),
        ];
        gradients.into_iter().try_for_each(|(name, input, is_wanted)| {
            sizes.check().value(name, "None", input.is_some() || !is_wanted, "a tensor, since its gradient is wanted")
        })
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        self.run_kernel(stream, &StandIns::default(), |stream, Checked(call)| {
            let GatedScanBackward { op, dy, dfinal_state, summaries, dq, dk, dv, dstate, .. } = call;
            let gates = PreparedGates::new(stream, &op, false)?;
            let scan = gates.scan();
            let skip_shape = [scan.shape.sequences, scan.shape.heads, scan.shape.value];
            let mut skip_terms =
                call.dskip.as_ref().map(|_| Tensor::zeros(stream, DType::F32, &skip_shape)).transpose()?;
            let backward = ScanBackward {
                scan,
                dy,
                dfinal_state,
                summaries,
                dq,
                dk,
                dv,
                dstate,
                dlog_decay: None,
                ddecay: None,
                gate_terms: [None, None],
                dstrength: None,
                skip_terms: skip_terms.as_mut().map(Tensor::view_mut),
            };
            let weights = [(call.ddecay_bias, call.ddecay_bias_write), (call.ddecay_rate, call.ddecay_rate_write)];
            gates.backward(stream, backward, [call.ddecay, call.dbeta], weights)?;
            sum_terms(stream, skip_terms, (call.dskip, call.dskip_write))
        })
    }
}
