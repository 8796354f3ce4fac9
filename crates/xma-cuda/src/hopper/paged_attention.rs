//! Prompts over a paged cache: kernels/attention/flash_paged.cu.

use super::attention::{
    Counters, Flash, RESIDENT_ROWS, THREADS, axes, forward_chunk, is_mappable, section, suits_heads,
};
use super::prelude::*;

use_kernel!("attention/flash_paged.cu": FlashPagedArguments, BOX_ROWS);

fn as_batch(view: View<'_>) -> Result<View<'_>> {
    view.broadcast_to(&[&[1], view.shape()].concat())
}

fn adjusts(op: &PagedAttention<'_>) -> bool {
    op.softcap.is_some() || op.alibi_slopes.is_some()
}

pub(super) fn suits(op: &PagedAttention<'_>, y: View<'_>) -> bool {
    let Ok(PagedAttentionShape { sequences, tokens, heads, dim, longest, .. }) = op.shape() else { return false };
    suits_heads(op.q.dtype(), [dim; 2], op.score_scale(), adjusts(op))
        && op.softcap.is_none_or(|cap| cap < 1e30)
        && (op.k_cache.dtype() == op.q.dtype() && op.k_scale.is_none() && op.v_scale.is_none())
        && have_whole_packs([op.k_cache, op.v_cache], 8)
        && [op.q, y].into_iter().all(|view| as_batch(view).is_ok_and(|view| is_mappable(&view)))
        && (tokens / RESIDENT_ROWS + sequences).saturating_mul(heads).max(longest) < 1 << 30
}

impl PromptKernel for Hopper {
    fn prompt_kernel(&self, op: &PagedAttention<'_>, shape: PagedAttentionShape) -> Kernel {
        let size = shape.dim.next_multiple_of(64);
        kernel!("attention/flash_paged.cu", "flash_paged", size, forward_chunk([size; 2]), adjusts(op), op.q.dtype())
            .with_threads(THREADS)
            .taking::<FlashPagedArguments>()
    }

    /// With fewer, most of a job's rows would be idle, and the shared kernel can split their keys.
    fn least_queries(&self) -> usize {
        RESIDENT_ROWS
    }

    fn run(
        &self,
        stream: &Stream,
        op: &PagedAttention<'_>,
        queries: Option<&CheckedSequences>,
        least: usize,
        y: View<'_>,
    ) -> Result<()> {
        let shape @ PagedAttentionShape { sequences, tokens, heads, kv_heads, dim, blocks, block_size, longest, .. } =
            op.shape()?;
        let faults = PagedAttention::faults(stream);
        let row_tiles = queries.map_or(tokens.div_ceil(RESIDENT_ROWS), |_| tokens / RESIDENT_ROWS + sequences);
        let offsets = op.cu_seqlens_q.ok_or_else(|| stream.unsupported("prompts without offsets"))?;
        let q = self.map(op.q.address(), 2, dim, axes(&as_batch(op.q)?), RESIDENT_ROWS)?;
        let has_boxes =
            block_size.is_multiple_of(BOX_ROWS) && blocks > 0 && [op.k_cache, op.v_cache].iter().all(is_mappable);
        let map = |cache: View<'_>| match has_boxes {
            true => self.map(cache.address(), 2, dim, axes(&cache), BOX_ROWS),
            false => Ok(TensorMap::BLANK),
        };
        let flash = Flash {
            resident_maps: [q, TensorMap::BLANK],
            streamed_maps: [map(op.k_cache)?, map(op.v_cache)?],
            resident: queries.map(CheckedSequences::argument).unwrap_or_default(),
            sinks: AnyFloats::of(&op.sinks),
            slopes: AnyFloats::of(&op.alibi_slopes),
            oldest: op.window.map_or(1 << 31, |window| window.min(1 << 31) as i64 - 1),
            heads: heads as u32,
            group: (heads / kv_heads) as u32,
            batch_heads: heads as u32,
            // The device alone knows the lengths. Those of whole prompts are the number of tokens.
            section: section(self, heads, row_tiles, 4 * tokens * dim * kv_heads / heads, false),
            row_tiles: row_tiles as u32,
            streamed_end: i32::MAX,
            key: dim as u32,
            value: dim as u32,
            scale: op.score_scale(),
            softcap: op.softcap.unwrap_or(0.0),
            ..Flash::default()
        };
        let results = Tokens::of(&as_batch(y)?, heads);
        let arguments = |flash| FlashPagedArguments {
            flash,
            offsets: GivenOffsets::of(&self.gpu, offsets, [tokens; 2], faults.offsets),
            y: results,
            k: Cache::of(op.k_cache, None),
            v: Cache::of(op.v_cache, None),
            table: Indices::of(&op.block_table),
            lengths: Indices::of(&op.kv_lengths),
            length_fault: self.gpu.fault_flag(faults.length),
            block_fault: self.gpu.fault_flag(faults.block),
            table_row: op.block_table.strides()[0],
            table_step: op.block_table.strides()[1],
            blocks,
            block_size,
            longest,
            has_boxes: has_boxes.into(),
            by_group: Divisor::of(heads / kv_heads),
            by_block_size: Divisor::of(block_size),
            least_queries: least,
        };
        Counters::new(stream, 1).launch(self, self.prompt_kernel(op, shape), flash, arguments)
    }
}
