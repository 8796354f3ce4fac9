//! The gated scans a token at a time.

use super::gates::KeyParts;
use super::{GatedArguments, OUTPUTS, PLAIN_SPAN, RESIDUALS, REVERSE, Setup, in_parts};
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{Summed, Tokens};
use crate::ops::recurrent::steps::is_small;

const FILE: &str = "gated/scan_plain.cu";
const THREADS: usize = 128;

/// How the kernels' `Strip` cuts a matrix.
struct Strips {
    depth: usize,
    count: usize,
    is_whole: bool,
    is_step: bool,
}

impl Strips {
    fn new(gpu: &Gpu, rows: usize, width: usize) -> Self {
        let depth = rows.next_power_of_two().max(16);
        let slices = (depth / 4).min((depth / 16).max(8));
        let columns = 4 * gpu.warp() / slices;
        let is_whole = rows == depth && width.is_multiple_of(columns);
        Self { depth, count: width.div_ceil(columns), is_whole, is_step: false }
    }

    /// `others` are the per-token tensors that are neither inputs nor scratch.
    fn launch(&self, setup: &Setup<'_>, kernel: Kernel, others: &[View<'_>], a: &GatedArguments) -> Result<()> {
        let scan = setup.scan;
        let states = [a.state, a.final_state, a.dfinal_state, a.dstate];
        let warps = scan.shape.sequences * scan.shape.heads * self.count;
        let inputs = [scan.q, scan.k, scan.v].into_iter().chain(scan.log_decay).chain(scan.strength);
        let blocks = warps.div_ceil(THREADS / setup.gpu.warp());
        let is_regular = setup.is_regular(others.iter().copied())
            && states.iter().all(|states| states.address.is_multiple_of(16))
            && (!self.is_step || is_small(setup.gpu, blocks, inputs.chain(others.iter().copied())));
        let [by_heads, by_strips] = [scan.shape.heads, self.count].map(Divisor::of);
        let arguments = GatedArguments { by_heads, by_strips, ..*a };
        setup.gpu.launch(kernel.with_threads(THREADS).with_regular(is_regular), blocks, &arguments)
    }

    fn scan(&self, setup: &Setup<'_>, kind: usize, pool: Option<DType>) -> Kernel {
        let (scan, decays) = (setup.scan, setup.channel_decays().element());
        let (has_skip, indexed) = (scan.skip.is_some(), setup.arguments.slots.are_indexed());
        let (depth, whole, dtype) = (self.depth, self.is_step && self.is_whole, scan.q.dtype());
        kernel!(FILE, "gated_scan_plain", kind, depth, scan.value_major, has_skip, indexed, whole, decays, dtype, pool)
    }
}

/// `pool` is the dtype of a step's states.
pub(super) fn forward(setup: &Setup<'_>, y: View<'_>, pool: Option<DType>) -> Result<()> {
    let ScanShape { key, value, .. } = setup.scan.shape;
    let strips = Strips { is_step: pool.is_some(), ..Strips::new(setup.gpu, key, value) };
    let kernel = strips.scan(setup, OUTPUTS, pool);
    let kernel = if pool.is_some() { kernel.with_resident_blocks(3).overlapping() } else { kernel };
    strips.launch(setup, kernel, &[y], &setup.arguments)
}

pub(super) fn backward(setup: &Setup<'_>, call: &ScanBackward<'_>) -> Result<()> {
    let (&Setup { gpu, stream, scan, .. }, others) = (setup, [call.dy, call.dv.view()]);
    let ScanShape { key_heads, heads, key, value, .. } = scan.shape;
    let (by_values, by_keys) = (Strips::new(gpu, key, value), Strips::new(gpu, value, key));
    let factors = setup.factors()?;
    let mut z = setup.per_token(DType::F32, heads, value)?;
    let dw = scan.is_delta.then(|| setup.per_token(DType::F32, heads, value)).transpose()?;
    let spans = if scan.log_decay.is_some() { setup.spans(PLAIN_SPAN) } else { 0 };
    let checkpoints = Tensor::empty(stream, DType::F32, &[spans, heads, key, value])?;
    let key_parts = KeyParts::new(setup, DType::F32, heads / key_heads)?;
    // A head's decay gets a part from each channel.
    let dlog_decay = in_parts(stream, &call.dlog_decay, if scan.is_per_channel() { 1 } else { key })?;
    let dstrength = in_parts(stream, &call.dstrength, by_values.count)?;
    let [dq, dk] = key_parts.arguments();
    let arguments = GatedArguments {
        z: [Tokens::of(&z.view(), heads); 2],
        dw: Tokens::of(&dw.as_ref().map(Tensor::view), heads),
        dq,
        dk,
        dlog_decay: Tokens { head_stride: key, ..dlog_decay.as_ref().map(Summed::argument).unwrap_or_default() },
        dstrength: dstrength.as_ref().map(Summed::argument).unwrap_or_default(),
        factors: factors.view().address(),
        checkpoints: checkpoints.view().address(),
        ..setup.arguments
    };

    if scan.is_delta {
        by_values.launch(setup, by_values.scan(setup, RESIDUALS, None), &others, &arguments)?;
    } else {
        CopyInto::new(scan.v, z.view_mut()).run(stream)?;
    }
    by_values.launch(setup, by_values.scan(setup, REVERSE, None), &others, &arguments)?;
    let kernel = kernel!(FILE, "gated_keys_plain", by_keys.depth, setup.channel_decays().element(), scan.q.dtype());
    by_keys.launch(setup, kernel, &others, &arguments)?;
    key_parts.finish(setup, call)?;
    setup.finish(dlog_decay)?;
    setup.finish(dstrength)
}
