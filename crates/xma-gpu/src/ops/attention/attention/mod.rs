//! Attention on the shared kernels, unless an override takes it.

mod plan;

use self::plan::{Pass, Plan};
use crate::ops::basic::sum_rows::sum_rows;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{CheckedSequences, Sequences, Tokens, are_regular};

use_kernel!("attention/dropout.cuh": DropoutInputs);
use_kernel!("attention/attention.cuh": AttentionInputs);
use_kernel!("attention/attention_forward.cu": AttentionForwardArguments);
use_kernel!("attention/attention_backward.cu": NormalisersArguments, AttentionBackwardArguments);

const WIDEST_HEAD: usize = 256;

/// An op whose offsets have been checked on the device.
pub struct Problem<'a> {
    gpu: &'a Gpu,
    pub stream: &'a Stream,
    pub op: Attention<'a>,
    pub shape: AttentionShape,
    pub queries: CheckedSequences,
    pub keys: CheckedSequences,
}

impl<'a> Problem<'a> {
    fn new(gpu: &'a Gpu, stream: &'a Stream, op: Attention<'a>) -> Result<Self> {
        let shape @ AttentionShape { key, value, .. } = op.shape()?;
        if key.max(value) > WIDEST_HEAD {
            return Err(stream.unsupported(format_args!("heads of {key} and {value}; the most is {WIDEST_HEAD}")));
        }
        let Some(offsets) = op.cu_seqlens_q.zip(op.cu_seqlens_k) else {
            return Ok(Self::dense(gpu, stream, op, shape));
        };
        let lengths = [shape.queries, shape.keys];
        let [queries, keys] =
            CheckedSequences::pair(gpu, stream, offsets.into(), lengths, attention_offsets_faults(stream))?;
        Ok(Self { gpu, stream, op, shape, queries, keys })
    }

    /// For an op that is not packed.
    pub fn dense(gpu: &'a Gpu, stream: &'a Stream, op: Attention<'a>, shape: AttentionShape) -> Self {
        let [queries, keys] = [shape.queries, shape.keys].map(|length| CheckedSequences::even(shape.sequences, length));
        Self { gpu, stream, op, shape, queries, keys }
    }

    pub fn tokens<'v>(&self, view: impl Into<Option<View<'v>>>) -> Tokens {
        Tokens::of(&view.into(), self.shape.heads)
    }

    /// Null if there are none.
    pub fn key_ranges(&self) -> Indices {
        self.op.key_ranges.as_ref().map(Indices::of).unwrap_or_default()
    }

    pub fn dropout(&self) -> DropoutInputs {
        let Some((Dropout { threshold, boost, .. }, seed)) = self.op.seeded_dropout() else {
            return DropoutInputs::default();
        };
        let [first_query, first_key] = self.op.dropout_origin().map(|position| position as u32);
        DropoutInputs { seed: Indices::of(&seed), first_query, first_key, threshold, boost }
    }

    fn argument(&self) -> AttentionInputs {
        let (op, AttentionShape { heads, kv_heads, key, value, .. }) = (&self.op, self.shape);
        let [q, k, v] = [op.q, op.k, op.v].map(|input| self.tokens(input));
        let (youngest, oldest) = op.visible_ages().into_inner();
        AttentionInputs {
            queries: self.queries.argument(),
            keys: self.keys.argument(),
            q,
            k,
            v,
            slopes: AnyFloats::of(&op.alibi_slopes),
            sinks: AnyFloats::of(&op.sinks),
            key_ranges: self.key_ranges(),
            dropout: self.dropout(),
            heads,
            group: heads / kv_heads,
            key,
            value,
            youngest,
            oldest,
            first_age: op.first_age(0, 0),
            is_placed: op.position_offsets.is_some().into(),
            scale: op.score_scale(),
            softcap: op.softcap.unwrap_or(0.0),
        }
    }

    /// `others` are the rows that the pass reads or writes beside q, k and v.
    fn launch(&self, pass: Pass, others: &[View<'_>], arguments: &impl KernelStruct) -> Result<()> {
        let (Attention { q, k, v, .. }, shape) = (self.op, &self.shape);
        let plan = Plan::choose(self.gpu, pass, shape, q.dtype()).ok_or_else(|| {
            self.stream.unsupported(format_args!("heads of {} and {} in its shared memory", shape.key, shape.value))
        })?;
        let (length, heads) = if pass.by_keys() { (shape.keys, shape.kv_heads) } else { (shape.queries, shape.heads) };
        let row_tiles = match self.op.cu_seqlens_q {
            Some(_) => length / plan.rows() + shape.sequences,
            None => length.div_ceil(plan.rows()) * shape.sequences,
        };
        let regular = are_regular([q, k, v].iter().chain(others).copied(), 1);
        self.gpu.launch(plan.kernel(self.gpu, &self.op).with_regular(regular), row_tiles * heads, arguments)
    }

    /// f32 `[heads, batch · queries, 2]`: each query's `lse · log₂ e`, or +∞ if it sees nothing, and `dy · y − dlse`.
    /// The sinks' gradient needs no more than those, so this also writes it.
    fn normalisers(&self, call: &AttentionBackward<'_>) -> Result<Tensor> {
        /// The lanes that share a row.
        const LANES: usize = 8;
        let AttentionShape { queries, heads, value, .. } = self.shape;
        let tokens = call.y.shape()[0] * queries;
        let normalisers = Tensor::empty(self.stream, DType::F32, &[heads, tokens, 2])?;
        let sink_terms = call.dsinks.as_ref().map(|_| Tensor::empty(self.stream, DType::F32, &[tokens, heads]));
        let sink_terms = sink_terms.transpose()?;
        let arguments = NormalisersArguments {
            y: self.tokens(call.y),
            dy: self.tokens(call.dy),
            lse: self.tokens(call.lse),
            dlse: self.tokens(call.dlse),
            length: queries,
            tokens,
            heads,
            value,
            normalisers: normalisers.view().address(),
            sink_terms: sink_terms.as_ref().map_or(0, |terms| terms.view().address()),
            sinks: AnyFloats::of(&self.op.sinks),
        };
        let kernel = kernel!(
            "attention/attention_backward.cu",
            "attention_normalisers",
            LANES,
            call.y.dtype(),
            sink_terms.is_some()
        )
        .with_regular(are_regular([call.y, call.dy], 1));
        self.gpu.launch_warps(kernel, (heads * tokens * LANES).div_ceil(self.gpu.warp()), &arguments)?;
        if let Some((terms, dsinks)) = sink_terms.zip(call.dsinks.get()) {
            sum_rows(self.gpu, self.stream, terms.view(), dsinks, call.dsinks_write)?;
        }
        Ok(normalisers)
    }

    fn shared_forward(&self, y: View<'_>, lse: Option<View<'_>>) -> Result<()> {
        let arguments = AttentionForwardArguments { op: self.argument(), y: self.tokens(y), lse: self.tokens(lse) };
        self.launch(Pass::Forward, &[y], &arguments)
    }

    fn shared_backward(&self, call: &AttentionBackward<'_>, normalisers: &Tensor) -> Result<()> {
        Pass::of_backward(&self.shape).iter().try_for_each(|&pass| {
            let dscored = if pass.by_keys() { &call.dk } else { &call.dq };
            let gradients = [call.dy, dscored.view(), call.dv.view()];
            let [dy, dscored, dv] = gradients.map(|gradient| self.tokens(gradient));
            let arguments = AttentionBackwardArguments {
                op: self.argument(),
                dy,
                dscored,
                dv,
                normalisers: normalisers.view().address(),
                tokens: normalisers.shape()[1],
            };
            self.launch(pass, &gradients, &arguments)
        })
    }
}

impl AttentionKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<AttentionForward<'_>>) -> Result<()> {
        let (problem, y, lse) = (Problem::new(self, stream, call.op)?, call.y.view(), call.lse.get());
        if !self.offer(|overrides| overrides.attention(&problem, y, lse))? {
            problem.shared_forward(y, lse)?;
        }
        problem.queries.fill_tail(self, &y)?;
        lse.map_or(Ok(()), |lse| problem.queries.fill_tail_with(self, &lse, f32::NEG_INFINITY))
    }

    fn backward(&self, stream: &Stream, call: Checked<AttentionBackward<'_>>) -> Result<()> {
        let mut call = call.into_inner();
        let problem = Problem::new(self, stream, call.op)?;
        // No block takes the padded keys.
        if call.op.key_ranges.is_some() {
            Fill::new(call.dk.reborrow(), 0.0).run(stream)?;
            Fill::new(call.dv.reborrow(), 0.0).run(stream)?;
        }
        let normalisers = problem.normalisers(&call)?;
        if !self.offer(|overrides| overrides.attention_gradients(&problem, &mut call, normalisers.view()))? {
            problem.shared_backward(&call, &normalisers)?;
        }
        problem.queries.fill_tail(self, &call.dq.view())?;
        [&call.dk, &call.dv].into_iter().try_for_each(|gradient| problem.keys.fill_tail(self, &gradient.view()))
    }
}
