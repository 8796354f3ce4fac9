//! The gated recurrences; kernels/gated/scan.cuh has the scheme.

mod channels;
mod gates;
mod groups;
mod kernels;
pub(super) mod linear;
mod plain;
mod scan_tiles;
mod segments;
mod spans;
mod tiles;

use self::gates::GateRule;
pub use self::kernels::{GatedKernels, GatedScanKernel, ScanTiles};
use crate::ops::basic::sum_rows::sum_rows;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{CheckedSequences, Sequences, Summed, Tokens, are_regular};
use crate::ops::recurrent::steps::Slots;

use_kernel!("gated/scan.cuh": GatedArguments, ChannelScratch, GroupScratch, TokenFactors, OUTPUTS, RESIDUALS, REVERSE, PLAIN_SPAN, SEGMENT_GRAIN);

const MOST_VALUE: usize = 512;

/// What every pass sets up.
struct Setup<'a> {
    gpu: &'a Gpu,
    stream: &'a Stream,
    scan: &'a Scan<'a>,
    sequences: &'a CheckedSequences,
    arguments: GatedArguments,
}

/// Whether the kernels on the matrix cores take the scan.
fn suits_tiles(gpu: &Gpu, scan: &Scan<'_>) -> bool {
    let ScanShape { key, value, .. } = scan.shape;
    // Split operands gain little at narrow heads, and deep keys need about this much shared memory.
    let suits_split = key.min(value) > 16 && key.next_multiple_of(64) * 400 + (12 << 10) <= gpu.limits.shared_bytes;
    match scan.q.dtype() {
        // Over so few channels the rounding of the decayed keys does not average out of the gates' gradients.
        DType::BF16 => key >= 8 || !scan.is_per_channel(),
        DType::F16 => suits_split,
        // The gates' gradients and the delta rule cancel, and would need more than a split number's 16 bits.
        _ => suits_split && scan.log_decay.is_none() && scan.strength.is_none() && !scan.is_delta,
    }
}

fn sequences_of(gpu: &Gpu, stream: &Stream, scan: &Scan<'_>) -> Result<CheckedSequences> {
    CheckedSequences::new(gpu, stream, scan.shape.sequences, scan.q.shape()[1], scan.cu_seqlens)
}

/// A gate's gradient, if there is one, as `parts` entries for each head.
fn in_parts<'a>(stream: &Stream, gradient: &'a dyn Operand, parts: usize) -> Result<Option<Summed<'a>>> {
    gradient.get().map(|gradient| Summed::new(stream, gradient, gradient.shape()[2] * parts)).transpose()
}

impl<'a> Setup<'a> {
    /// `y` is dy in backward.
    fn new(
        gpu: &'a Gpu,
        stream: &'a Stream,
        scan: &'a Scan<'a>,
        sequences: &'a CheckedSequences,
        y: View<'_>,
    ) -> Result<Self> {
        let ScanShape { heads, key, value, .. } = scan.shape;
        if key > gates::MOST_KEY || value > MOST_VALUE {
            let most = format_args!("{} by {MOST_VALUE}", gates::MOST_KEY);
            return Err(stream.unsupported(format_args!("heads of {key} by {value}; the most is {most}")));
        }
        let arguments = GatedArguments {
            sequences: sequences.argument(),
            q: Tokens::of(&scan.q, heads),
            k: Tokens::of(&scan.k, heads),
            v: Tokens::of(&scan.v, heads),
            y: Tokens::of(&y, heads),
            log_decay: Tokens::of(&scan.log_decay, heads),
            strength: Tokens::of(&scan.strength, heads),
            gates: scan.gates.as_ref().map_or_else(GateRule::identity, GateRule::of),
            skip: AnyFloats::of(&scan.skip),
            state: AnyFloats::of(&scan.state),
            heads,
            key,
            value,
            skip_width: scan.skip.map_or(1, |skip| skip.shape()[1]),
            value_major: scan.value_major.into(),
            is_delta: scan.is_delta.into(),
            normalize_qk: scan.normalize_qk.into(),
            scale: scan.scale,
            eps: QK_NORM_EPS,
            segments: 1,
            ..GatedArguments::default()
        };
        Ok(Self { gpu, stream, scan, sequences, arguments })
    }

    /// Whether the inputs and these other per-token tensors are all regular.
    fn is_regular<'v>(&'v self, others: impl IntoIterator<Item = View<'v>>) -> bool {
        let inputs = [self.scan.q, self.scan.k, self.scan.v].into_iter().chain(self.channel_decays());
        are_regular(inputs.chain(others), self.scan.shape.heads)
    }

    fn channel_decays(&self) -> Option<View<'a>> {
        self.scan.log_decay.filter(|_| self.scan.is_per_channel())
    }

    /// How many numbers `GatedArguments::first_span` hands out.
    fn spans(&self, span: usize) -> usize {
        let ScanShape { sequences, tokens, .. } = self.scan.shape;
        match self.scan.cu_seqlens {
            Some(_) => tokens / span + sequences,
            None => sequences * (tokens / sequences).div_ceil(span),
        }
    }

    /// `[batch, length, entries, width]`
    fn per_token(&self, dtype: DType, entries: usize, width: usize) -> Result<Tensor> {
        Tensor::empty(self.stream, dtype, &[self.scan.q.shape()[0], self.scan.q.shape()[1], entries, width])
    }

    /// Room for what the reverse scan leaves of each token and head.
    fn factors(&self) -> Result<Tensor> {
        self.per_token(DType::F32, self.scan.shape.heads, size_of::<TokenFactors>() / size_of::<f32>())
    }

    /// Adds up the rows of `parts`. Only the sum over all the sequences counts, so the first takes it.
    fn finish_skip(&self, parts: Option<Tensor>, call: &ScanBackward<'_>) -> Result<()> {
        let Some((parts, terms)) = parts.zip(call.skip_terms.as_ref()) else { return Ok(()) };
        sum_rows(self.gpu, self.stream, parts.view(), terms.view().select(0, 0)?, Write::Set)
    }

    fn finish(&self, parts: Option<Summed<'_>>) -> Result<()> {
        parts.map_or(Ok(()), |parts| self.sequences.finish(self.gpu, parts))
    }
}

impl GatedScanKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<ScanForward<'_>>) -> Result<()> {
        let (sequences, y) = (sequences_of(self, stream, &call.scan)?, call.y.view());
        let mut setup = Setup::new(self, stream, &call.scan, &sequences, y)?;
        setup.arguments.final_state = AnyFloats::of(&call.final_state);
        if let Some(pool) = &call.pool {
            setup.arguments = GatedArguments {
                state: AnyFloats::of(&pool.states),
                final_state: AnyFloats::of(&pool.states),
                slots: Slots::of(self, stream, pool),
                ..setup.arguments
            };
        }
        match call.pool.as_ref().map(|pool| pool.states.dtype()) {
            None if suits_tiles(self, &call.scan) => tiles::forward(&setup, y, call.summaries.get())?,
            pool => plain::forward(&setup, y, pool)?,
        }
        setup.sequences.fill_tail(self, &y)
    }

    fn backward(&self, stream: &Stream, call: Checked<ScanBackward<'_>>) -> Result<()> {
        let (sequences, heads) = (sequences_of(self, stream, &call.scan)?, call.scan.shape.heads);
        let mut setup = Setup::new(self, stream, &call.scan, &sequences, call.dy)?;
        setup.arguments = GatedArguments {
            dv: Tokens::of(&call.dv.view(), heads),
            dfinal_state: AnyFloats::of(&call.dfinal_state),
            dstate: AnyFloats::of(&call.dstate),
            skip_terms: call.skip_terms.pointer(),
            ..setup.arguments
        };
        if suits_tiles(self, &call.scan) { tiles::backward(&setup, &call) } else { plain::backward(&setup, &call) }?;
        let mut gradients = [&call.dq, &call.dk, &call.dv].into_iter().chain(&call.ddecay);
        gradients.try_for_each(|gradient| setup.sequences.fill_tail(self, &gradient.view()))
    }

    fn makes_gates(&self, scan: &Scan<'_>, is_step: bool) -> bool {
        is_step || suits_tiles(self, scan)
    }

    fn term_rows(&self, tokens: usize) -> usize {
        gates::runs(tokens)
    }

    fn gates(&self, _: &Stream, call: Checked<GatesForward<'_>>) -> Result<()> {
        gates::forward(self, &call)
    }

    fn gates_backward(&self, _: &Stream, call: Checked<GatesBackward<'_>>) -> Result<()> {
        gates::backward(self, &call)
    }
}
