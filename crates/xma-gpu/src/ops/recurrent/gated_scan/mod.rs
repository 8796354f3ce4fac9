//! The gated recurrences; kernels/gated/scan.cuh has the scheme.

mod gates;
mod plain;
mod scan_tiles;
mod tiles;

use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{CheckedSequences, Sequences, Summed, Tokens, are_regular};

use_kernel!("gated/scan.cuh": GatedArguments, TokenFactors, OUTPUTS, RESIDUALS, REVERSE, PLAIN_SPAN, SEGMENT_GRAIN);

const MOST_VALUE: usize = 512;

/// What every pass sets up.
struct Setup<'a> {
    gpu: &'a Gpu,
    stream: &'a Stream,
    scan: &'a Scan<'a>,
    sequences: CheckedSequences,
    arguments: GatedArguments,
}

/// A gate's gradient, if there is one, as `parts` entries for each head.
fn in_parts<'a>(stream: &Stream, gradient: &'a dyn Operand, parts: usize) -> Result<Option<Summed<'a>>> {
    gradient.get().map(|gradient| Summed::new(stream, gradient, gradient.shape()[2] * parts)).transpose()
}

impl<'a> Setup<'a> {
    /// `y` is dy in backward.
    fn new(gpu: &'a Gpu, stream: &'a Stream, scan: &'a Scan<'a>, y: View<'_>) -> Result<Self> {
        let ScanShape { sequences, heads, key, value, .. } = scan.shape;
        if key > gates::MOST_KEY || value > MOST_VALUE {
            let most = format_args!("{} by {MOST_VALUE}", gates::MOST_KEY);
            return Err(stream.unsupported(format_args!("heads of {key} by {value}; the most is {most}")));
        }
        let sequences = CheckedSequences::new(gpu, stream, sequences, scan.q.shape()[1], scan.cu_seqlens)?;
        let arguments = GatedArguments {
            sequences: sequences.argument(),
            q: Tokens::of(&scan.q, heads),
            k: Tokens::of(&scan.k, heads),
            v: Tokens::of(&scan.v, heads),
            y: Tokens::of(&y, heads),
            log_decay: Tokens::of(&scan.log_decay, heads),
            strength: Tokens::of(&scan.strength, heads),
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

    /// Whether the kernels on the matrix cores take the scan. f16 lacks the range for a rounded copy of a state.
    fn suits_tiles(&self) -> bool {
        self.scan.q.dtype() == DType::BF16 && !self.scan.is_per_channel()
    }

    /// Whether the inputs and these other per-token tensors are all regular.
    fn is_regular<'v>(&'v self, others: impl IntoIterator<Item = View<'v>>) -> bool {
        are_regular([self.scan.q, self.scan.k, self.scan.v].into_iter().chain(others), self.scan.shape.heads)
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

    fn finish(&self, parts: Option<Summed<'_>>) -> Result<()> {
        parts.map_or(Ok(()), |parts| self.sequences.finish(self.gpu, parts))
    }
}

impl GatedScanKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<ScanForward<'_>>) -> Result<()> {
        let (mut setup, y) = (Setup::new(self, stream, &call.scan, call.y.view())?, call.y.view());
        setup.arguments.final_state = AnyFloats::of(&call.final_state);
        if let Some(pool) = &call.pool {
            setup.arguments = GatedArguments {
                state: AnyFloats::of(&pool.states),
                final_state: AnyFloats::of(&pool.states),
                slots: Indices::of(&pool.slots),
                is_new: pool.is_new.as_ref().map(Indices::of).unwrap_or_default(),
                bad_slot: self.fault_flag(GatedStep::fault(stream)),
                pool: pool.states.shape()[0],
                ..setup.arguments
            };
        }
        if setup.suits_tiles() && call.pool.is_none() { tiles::forward(&setup, y) } else { plain::forward(&setup, y) }?;
        setup.sequences.fill_tail(self, &y)
    }

    fn backward(&self, stream: &Stream, call: Checked<ScanBackward<'_>>) -> Result<()> {
        let (mut setup, heads) = (Setup::new(self, stream, &call.scan, call.dy)?, call.scan.shape.heads);
        let factors = setup.per_token(DType::F32, heads, size_of::<TokenFactors>() / size_of::<f32>())?;
        setup.arguments = GatedArguments {
            dv: Tokens::of(&call.dv.view(), heads),
            dfinal_state: AnyFloats::of(&call.dfinal_state),
            dstate: AnyFloats::of(&call.dstate),
            skip_terms: call.skip_terms.pointer(),
            factors: factors.view().address(),
            ..setup.arguments
        };
        if setup.suits_tiles() { tiles::backward(&setup, &call) } else { plain::backward(&setup, &call) }?;
        [&call.dq, &call.dk, &call.dv].iter().try_for_each(|gradient| setup.sequences.fill_tail(self, &gradient.view()))
    }

    fn gates(&self, _: &Stream, call: Checked<GatesForward<'_>>) -> Result<()> {
        gates::forward(self, &call)
    }

    fn gates_backward(&self, _: &Stream, call: Checked<GatesBackward<'_>>) -> Result<()> {
        gates::backward(self, &call)
    }
}
