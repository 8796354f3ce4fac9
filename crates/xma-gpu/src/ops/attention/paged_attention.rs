use super::append_kv::{Cache, TokenHeads, have_whole_packs};
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{CheckedSequences, Sequences};

use_kernel!("attention/paged_attention.cuh": PagedArguments);

const TILE: usize = 16;
const LARGEST_HEAD: usize = 256;
/// Beside prompts, splitting so few keys saves less than the launch that merges them.
const SHORT_CONTEXT: usize = 1024;

/// A backend's kernel for prompts. The shared kernel takes the call's other sequences.
pub trait PromptKernel {
    /// It has named its argument.
    fn prompt_kernel(&self, op: &PagedAttention<'_>, shape: PagedAttentionShape) -> Kernel;
    /// It is the faster for sequences with at least this many queries.
    fn least_queries(&self) -> usize;
    /// Sets the rows of `y` of the sequences with at least `least` queries, and those past the last offset. Without
    /// `queries` there is one sequence, whose offsets it checks.
    fn run(
        &self,
        stream: &Stream,
        op: &PagedAttention<'_>,
        queries: Option<&CheckedSequences>,
        least: usize,
        y: View<'_>,
    ) -> Result<()>;
}

/// A backend's kernel for calls with one query for each sequence.
pub trait DecodeKernel {
    /// It has named its argument.
    fn kernel(&self, op: &PagedAttention<'_>, shape: PagedAttentionShape) -> Kernel;
    /// How many parts it leaves of each row, for the shared kernel to merge, if it takes a call of this size. With 1 it
    /// sets `y`.
    fn splits(&self, op: &PagedAttention<'_>, shape: PagedAttentionShape) -> Option<usize>;
    fn run(&self, op: &PagedAttention<'_>, shape: PagedAttentionShape, arguments: PagedArguments) -> Result<()>;
}

fn has_prompts(op: &PagedAttention<'_>, shape: PagedAttentionShape) -> bool {
    op.cu_seqlens_q.is_some() && shape.tokens > shape.sequences
}

struct Plan {
    kernel: Kernel,
    /// The rows of a share, and the keys that it takes at a step.
    rows: usize,
    keys: usize,
    shares_in_block: usize,
    /// Shares that the device runs at once.
    resident: usize,
}

impl Plan {
    fn new(gpu: &Gpu, op: &PagedAttention<'_>, shape: PagedAttentionShape) -> Self {
        let (dtype, stored, limits) = (op.q.dtype(), op.k_cache.dtype(), gpu.limits);
        let dim = shape.dim.next_power_of_two().max(TILE);
        if dtype == DType::F32 || ![dtype, DType::F8E4M3].contains(&stored) {
            let kernel =
                kernel!("attention/paged_attention_plain.cu", "paged_attention_plain", dim.max(64), dtype, stored);
            let kernel = kernel.with_threads(2 * gpu.warp());
            return Self { kernel, rows: 8, keys: 4, shares_in_block: 2, resident: 8 * limits.processors };
        }
        let caches = [op.k_cache, op.v_cache];
        let regular = have_whole_packs(caches, 16 / stored.size());
        let is_raw = regular && stored != dtype;
        // FP8 is loaded two tiles at a time.
        let dim = if is_raw { dim.max(2 * TILE) } else { dim };
        // For each key: its rows and 16 bytes of addresses in each stage, or at the end a row of f32 results.
        let for_key = |stages: usize| (stages * (if is_raw { 2 } else { 4 } * dim + 16)).max(4 * (dim + 8) + 8);
        let bytes = |warps: usize, stages: usize| warps * TILE * for_key(stages);
        let warps = [4, 2].into_iter().find(|&warps| bytes(warps, 2) <= limits.shared_bytes).unwrap_or(1);
        let has_prompts = has_prompts(op, shape);
        // Decoding only waits for memory, so it keeps more in flight, where copies are asynchronous.
        let goes_deep = !has_prompts && regular && limits.resident_blocks(bytes(warps, 3)) >= 2;
        let (row_warps, stages) = (if has_prompts { warps } else { 1 }, if goes_deep { 3 } else { 2 });
        let kernel = kernel!(
            "attention/paged_attention_tiles.cu",
            "paged_attention_tiles",
            dim,
            row_warps,
            stages,
            dtype,
            stored
        );
        let blocks = limits.resident_blocks(bytes(warps, stages)).min(if dim > 128 { 2 } else { 3 });
        Self {
            kernel: kernel
                // FP8 has half the bytes to hide a step's latency behind, so it needs all its blocks.
                .with_resident_blocks(if is_raw && !has_prompts { blocks } else { 1 })
                .with_regular(regular)
                .with_threads(warps * gpu.warp())
                .with_planned_shared_bytes(bytes(warps, stages)),
            rows: row_warps * TILE,
            keys: warps * TILE,
            shares_in_block: 1,
            resident: blocks * limits.processors,
        }
    }

    /// The number of splits that ends soonest if every sequence is as long as it may be. Lengths are not known here.
    fn splits(&self, shares: usize, longest: usize) -> usize {
        const MOST: usize = 32;
        // What starting and joining a share cost, in steps.
        const OVERHEAD: usize = 3;
        let steps = longest.div_ceil(self.keys);
        let time = |&splits: &usize| (shares * splits).div_ceil(self.resident) * (steps.div_ceil(splits) + OVERHEAD);
        let most = MOST.min(4 * self.resident / shares).min(longest.div_ceil(64));
        (1..=most).min_by_key(time).unwrap_or(1)
    }
}

impl PagedAttentionKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<PagedAttentionForward<'_>>) -> Result<()> {
        let (op, y, faults) = (&call.op, call.y.view(), PagedAttention::faults(stream));
        let shape @ PagedAttentionShape { sequences, tokens, heads, kv_heads, dim, blocks, block_size, longest, .. } =
            op.shape()?;
        if dim > LARGEST_HEAD {
            return Err(stream.unsupported(format_args!("heads of {dim}, past {LARGEST_HEAD}")));
        }
        let (plan, group, window) =
            (Plan::new(self, op, shape), heads / kv_heads, op.window.unwrap_or(longest).min(longest));
        let prompts = self.overridden(|overrides| has_prompts(op, shape).then(|| overrides.paged_prompts(op, y))?);
        let prompts = prompts.filter(|prompts| {
            let own = [prompts.prompt_kernel(op, shape), plan.kernel.overlapping().taking::<PagedArguments>()];
            self.compile(own.into_iter().chain(CheckedSequences::kernels()));
            tokens >= prompts.least_queries()
        });
        if let Some(prompts) = prompts.filter(|_| sequences == 1) {
            return prompts.run(stream, op, None, 1, y);
        }
        let (queries, all_tiles) = match op.cu_seqlens_q {
            Some(offsets) => (
                CheckedSequences::checked(self, stream, offsets, tokens, tokens, faults.offsets)?,
                tokens * group / plan.rows + sequences,
            ),
            None => (CheckedSequences::even(sequences, 1), tokens * group.div_ceil(plan.rows)),
        };
        let decoding = self.overridden(|overrides| overrides.paged_decoding(op)).and_then(|decoding| {
            self.compile([decoding.kernel(op, shape), plan.kernel.overlapping().taking::<PagedArguments>()]);
            Some((decoding, decoding.splits(op, shape)?))
        });
        let splits = match decoding {
            Some((_, splits)) => splits,
            None if prompts.is_some() && window <= SHORT_CONTEXT => 1,
            None => plan.splits(all_tiles * kv_heads, window),
        };
        let most_queries = prompts.map_or(queries.argument().length, |prompts| prompts.least_queries() - 1);
        let each = (most_queries * group).div_ceil(plan.rows);
        let (row_tiles, row_tiles_each) =
            if sequences * each <= all_tiles { (sequences * each, each) } else { (all_tiles, 0) };
        let parts = if splits > 1 { tokens * heads * splits } else { 0 };
        let scratch = Tensor::empty(stream, DType::F32, &[parts * (2 + dim)])?;
        let arguments = PagedArguments {
            queries: queries.argument(),
            q: TokenHeads::of(op.q),
            y: TokenHeads::of(y),
            k: Cache::of(op.k_cache, op.k_scale),
            v: Cache::of(op.v_cache, op.v_scale),
            table: Indices::of(&op.block_table),
            lengths: Indices::of(&op.kv_lengths),
            slopes: AnyFloats::of(&op.alibi_slopes),
            sinks: AnyFloats::of(&op.sinks),
            length_fault: self.fault_flag(faults.length),
            block_fault: self.fault_flag(faults.block),
            softmaxes: scratch.view().address(),
            parts: scratch.view().address() + 8 * parts as u64,
            table_row: op.block_table.strides()[0],
            table_step: op.block_table.strides()[1],
            tokens,
            kv_heads,
            group,
            dim,
            blocks,
            block_size,
            longest,
            window,
            splits,
            most_queries,
            row_tiles,
            row_tiles_each,
            scale: op.score_scale(),
            softcap: op.softcap.unwrap_or(0.0),
        };
        if let Some((decoding, _)) = decoding {
            decoding.run(op, shape, arguments)?;
        } else {
            let grid = (row_tiles * kv_heads * splits).div_ceil(plan.shares_in_block);
            let kernel = plan.kernel.overlapping().with_own_carveout(grid > self.limits.processors);
            self.launch(kernel, grid, &arguments)?;
        }
        if splits > 1 {
            let merge =
                kernel!("attention/paged_attention_plain.cu", "paged_attention_merge", y.dtype()).with_threads(128);
            self.launch(merge.overlapping(), y.len().div_ceil(merge.threads()), &arguments)?;
        }
        match prompts {
            Some(prompts) => prompts.run(stream, op, Some(&queries), most_queries + 1, y),
            None => queries.fill_tail(self, &y.reshape(&[1, tokens, heads, dim])?),
        }
    }
}
