//! Attention on the shared kernels, unless an override takes it.

mod group_splits;
mod plan;
mod stored_scores;

use std::ops::Range;

use self::plan::{Pass, Plan};
use self::stored_scores::{Store, StoredScores, can_store};
use crate::ops::basic::sum_rows::sum_rows;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{CheckedSequences, Sequences, Tokens, are_regular};

use_kernel!("attention/dropout.cuh": DropoutInputs);
use_kernel!("attention/attention.cuh": AttentionGrid, AttentionInputs);
use_kernel!("attention/attention_dq.cu": AttentionDqArguments);
use_kernel!("attention/attention_forward.cu": AttentionForwardArguments);
use_kernel!("attention/attention_backward.cu": NormalisersArguments, AttentionBackwardArguments);

const WIDEST_HEAD: usize = 256;
/// The shared kernels count places in 31 bits, to a chunk past the end.
const LONGEST: usize = (1 << 31) - 512;
/// About this many blocks for each multiprocessor start in order of length. More would share less of the L2 cache.
const SORTED_BLOCKS: usize = 4;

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

    fn argument(&self, grid: AttentionGrid, splits: usize) -> AttentionInputs {
        let (op, AttentionShape { heads, kv_heads, key, value, .. }) = (&self.op, self.shape);
        let [q, k, v] = [op.q, op.k, op.v].map(|input| self.tokens(input));
        let (youngest, oldest) = op.visible_ages().into_inner();
        AttentionInputs {
            grid,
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
            group: heads / kv_heads / splits,
            splits,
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

    fn plan(&self, pass: Pass) -> Result<Plan> {
        let shape = &self.shape;
        if shape.queries.max(shape.keys) > LONGEST {
            return Err(self.stream.unsupported(format_args!("sequences of over {LONGEST} tokens")));
        }
        Plan::choose(self.gpu, pass, shape, self.op.q.dtype()).ok_or_else(|| {
            self.stream.unsupported(format_args!("heads of {} and {} in its shared memory", shape.key, shape.value))
        })
    }

    /// `others` are the rows that the pass reads or writes beside q, k and v.
    fn kernel(&self, pass: Pass, others: &[View<'_>], is_split: bool) -> Result<Kernel> {
        let regular = are_regular([self.op.q, self.op.k, self.op.v].iter().chain(others).copied(), 1);
        Ok(self.plan(pass)?.kernel(self.gpu, &self.op, is_split).with_regular(regular))
    }

    /// The slots of attention.cuh, where the keys are resident.
    fn key_slots(&self) -> Range<usize> {
        0..self.shape.kv_heads * if self.op.cu_seqlens_q.is_some() { 1 } else { self.shape.sequences }
    }

    /// Runs a pass on some slots of the keys, or on those of their queries. Only the keys' passes have `splits` over 1.
    fn launch<A: KernelStruct>(
        &self,
        pass: Pass,
        others: &[View<'_>],
        key_slots: Range<usize>,
        splits: usize,
        arguments: impl FnOnce(AttentionInputs) -> A,
    ) -> Result<()> {
        let (shape, rows) = (&self.shape, self.plan(pass)?.rows());
        let (length, each) =
            if pass.by_keys() { (shape.keys, splits) } else { (shape.queries, shape.heads / shape.kv_heads) };
        let row_tiles = match self.op.cu_seqlens_q {
            Some(_) => length / rows + shape.sequences,
            None => length.div_ceil(rows),
        };
        let together = (SORTED_BLOCKS * self.gpu.limits.processors).div_ceil(row_tiles.max(1));
        let grid =
            AttentionGrid { first_slot: key_slots.start * each, slots: key_slots.len() * each, row_tiles, together };
        self.gpu.launch(
            self.kernel(pass, others, splits > 1)?,
            grid.slots * row_tiles,
            &arguments(self.argument(grid, splits)),
        )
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
        let arguments = |op| AttentionForwardArguments { op, y: self.tokens(y), lse: self.tokens(lse) };
        self.launch(Pass::Forward, &[y], self.key_slots(), 1, arguments)
    }

    fn shared_backward(
        &self,
        call: &AttentionBackward<'_>,
        normalisers: &Tensor,
        splits: usize,
        [dk, dv]: [View<'_>; 2],
    ) -> Result<()> {
        let rows @ [dy, dq, ..] = [call.dy, call.dq.view(), call.dk.view(), call.dv.view()];
        let (of_keys, can_store) = (Pass::of_keys(&self.shape), can_store(&self.op, &self.shape));
        // The lengths decide which of these run, so all are compiled.
        let mut kernels = Vec::new();
        for &pass in of_keys.iter().chain(&[Pass::Queries]) {
            kernels.push(self.kernel(pass, &rows, false)?.taking::<AttentionBackwardArguments>());
        }
        for &pass in of_keys.iter().filter(|_| self.may_split_groups()) {
            kernels.push(self.kernel(pass, &rows, true)?.taking::<AttentionBackwardArguments>());
        }
        if can_store {
            kernels.push(self.kernel(Pass::StoredQueries, &rows, false)?.taking::<AttentionDqArguments>());
        }
        self.gpu.compile(kernels);

        let run = |pass: Pass, slots, ds| {
            self.launch(pass, &rows, slots, if pass.by_keys() { splits } else { 1 }, |op| AttentionBackwardArguments {
                op,
                dy: self.tokens(dy),
                dscored: self.tokens(if pass.by_keys() { dk } else { dq }),
                dv: self.tokens(dv),
                normalisers: normalisers.view().address(),
                tokens: normalisers.shape()[1],
                ds,
            })
        };
        let store = if can_store { Store::new(self.gpu, self.stream, &self.op, &self.shape)? } else { None };
        let Some(store) = store else {
            let mut passes = of_keys.iter().chain(&[Pass::Queries]);
            return passes.try_for_each(|&pass| run(pass, self.key_slots(), StoredScores::default()));
        };
        store.pieces().try_for_each(|slots| {
            let ds = store.argument();
            of_keys.iter().try_for_each(|&pass| run(pass, slots.clone(), ds))?;
            self.launch(Pass::StoredQueries, &rows, slots, 1, |op| AttentionDqArguments { op, dq: self.tokens(dq), ds })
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
            let run = |splits, results: [View<'_>; 2]| problem.shared_backward(&call, &normalisers, splits, results);
            // SAFETY: the call is the problem's.
            unsafe { problem.in_group_splits([call.dk.view(), call.dv.view()], 1, run)? };
        }
        problem.queries.fill_tail(self, &call.dq.view())?;
        [&call.dk, &call.dv].into_iter().try_for_each(|gradient| problem.keys.fill_tail(self, &gradient.view()))
    }
}
