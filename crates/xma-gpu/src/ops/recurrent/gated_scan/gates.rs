//! The small passes around a gated scan.

use super::Setup;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::Tokens;

use_kernel!("gated/gate_rule.cuh": GateRule);
use_kernel!("gated/gates.cu": GatesArguments, KeyGradientArguments, MOST_KEY);

const FILE: &str = "gated/gates.cu";

/// The most gates of one token that a block takes.
const WIDEST_BAND: usize = 16;

/// The blocks that share out the tokens: enough to fill the device, and few enough that their terms are soon summed.
pub(super) fn runs(tokens: usize) -> usize {
    tokens.div_ceil(Kernel::THREADS / WIDEST_BAND).min(256)
}

impl GateRule {
    pub fn of(gates: &Gates<'_>) -> Self {
        Self {
            bias: AnyFloats::of(&gates.bias),
            rate: AnyFloats::of(&gates.rate),
            softplus: gates.softplus.into(),
            log_rate: gates.log_rate.into(),
            step_scales_v: gates.step_scales_v.into(),
            has_sigmoid: gates.beta_sigmoid.is_some().into(),
            min_step: gates.min_step,
            max_step: gates.max_step,
            beta_sigmoid: gates.beta_sigmoid.unwrap_or(1.0),
        }
    }

    /// For gates that are made already.
    pub fn identity() -> Self {
        Self { min_step: f32::NEG_INFINITY, max_step: f32::INFINITY, ..Self::default() }
    }
}

fn arguments_of(gates: &Gates<'_>) -> GatesArguments {
    let shape = gates.decay.as_ref().or(gates.beta.as_ref()).expect("xma-core promises a gate").shape();
    GatesArguments {
        decay: Tokens::of(&gates.decay, shape[2]),
        beta: Tokens::of(&gates.beta, shape[2]),
        rule: GateRule::of(gates),
        tokens: shape[0] * shape[1],
        runs: runs(shape[0] * shape[1]),
        band: (shape[2] * shape[3]).next_power_of_two().min(WIDEST_BAND),
        length: shape[1],
        heads: shape[2],
        width: shape[3],
        ..GatesArguments::default()
    }
}

fn gates_kernel(is_backward: bool) -> Kernel {
    kernel!(FILE, "scan_gates", is_backward).overlapping().with_own_carveout(true).taking::<GatesArguments>()
}

/// The kernel that follows a scan's backward pass.
pub(super) fn backward_kernel() -> Kernel {
    gates_kernel(true)
}

fn launch(gpu: &Gpu, is_backward: bool, arguments: &GatesArguments) -> Result<()> {
    let bands = (arguments.heads * arguments.width).div_ceil(arguments.band);
    gpu.launch(gates_kernel(is_backward), arguments.runs * bands, arguments)
}

pub(super) fn forward(gpu: &Gpu, call: &GatesForward<'_>) -> Result<()> {
    let (log_decay, strength) = (call.log_decay.pointer(), call.strength.pointer());
    launch(gpu, false, &GatesArguments { log_decay, strength, ..arguments_of(&call.gates) })
}

pub(super) fn backward(gpu: &Gpu, call: &GatesBackward<'_>) -> Result<()> {
    let inputs = arguments_of(&call.gates);
    let arguments = GatesArguments {
        ddecay: Tokens::of(&call.ddecay, inputs.heads),
        dbeta: Tokens::of(&call.dbeta, inputs.heads),
        log_decay: call.dlog_decay.pointer(),
        strength: call.dstrength.pointer(),
        bias_terms: call.bias_terms.pointer(),
        rate_terms: call.rate_terms.pointer(),
        ..inputs
    };
    launch(gpu, true, &arguments)
}

/// dq and dk as parts, with several for each key head.
pub(super) struct KeyParts([Tensor; 2]);

impl KeyParts {
    pub fn new(setup: &Setup<'_>, dtype: DType, count: usize) -> Result<Self> {
        let ScanShape { key_heads, key, .. } = setup.scan.shape;
        let room = || setup.per_token(dtype, key_heads * count, key);
        Ok(Self([room()?, room()?]))
    }

    pub fn arguments(&self) -> [Tokens; 2] {
        self.0.each_ref().map(|parts| Tokens::of(&parts.view(), parts.shape()[2]))
    }

    pub fn kernel(dtype: DType) -> Kernel {
        kernel!(FILE, "gated_key_gradients", dtype).taking::<KeyGradientArguments>()
    }

    /// Adds up the parts, and takes them through the normalisation.
    pub fn finish(self, setup: &Setup<'_>, call: &ScanBackward<'_>) -> Result<()> {
        let Scan { shape: ScanShape { tokens, key_heads, key, .. }, q, k, normalize_qk, .. } = call.scan;
        let arguments = KeyGradientArguments {
            inputs: [q, k].map(|input| Tokens::of(&input, key_heads)),
            gradients: [&call.dq, &call.dk].map(|gradient| Tokens::of(gradient, key_heads)),
            parts: self.0.each_ref().map(|parts| parts.view().address()),
            rows: tokens * key_heads,
            length: q.shape()[1],
            key_heads,
            key,
            count: self.0[0].shape()[2] / key_heads,
            normalize_qk: normalize_qk.into(),
            eps: QK_NORM_EPS,
        };
        setup.gpu.launch_warps(Self::kernel(self.0[0].dtype()), 2 * arguments.rows, &arguments)
    }
}
