//! `paged_attention` and `append_kv`.

use super::flash::{Chunks, FARTHEST, Tiles, check_length};
use super::paged_decode::try_decode;
use crate::ops::prelude::*;

impl PagedAttentionKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<PagedAttentionForward<'_>>) -> Result<()> {
        let (op, faults) = (&call.op, PagedAttention::faults(stream));
        let PagedAttentionShape { sequences, tokens, heads, kv_heads, dim, blocks, block_size, longest, .. } =
            op.shape()?;
        check_length(stream, longest.max(tokens))?;
        if try_decode(self, stream, &call)? {
            return Ok(());
        }
        let members = heads / kv_heads;
        let rows = members * op.cu_seqlens_q.map_or(1, |_| tokens);
        let tiles = Tiles::choose(self, stream, &[op.q, op.k_cache, op.v_cache], &[call.y.view()], [dim; 2], rows)?;
        let (shape, lines, each) = match op.cu_seqlens_q {
            Some(_) => ([1, tokens, heads, dim], tokens / tiles.rows + sequences, members),
            None => ([tokens, 1, heads, dim], sequences, members.div_ceil(tiles.rows)),
        };
        let (q, y) = (op.q.reshape(&shape)?, call.y.view().reshape(&shape)?);
        let queries = match op.cu_seqlens_q {
            Some(offsets) => Sequences::checked(self, stream, offsets, tokens, tokens, faults.offsets)?,
            None => Sequences::new(self, stream, q, None)?,
        };
        let caches = [(op.k_cache, "b..."), (op.v_cache, "b...")];
        let mut chunks = Chunks::new(tiles, longest.div_ceil(tiles.chunk), kv_heads * lines * each, [false, true]);
        chunks.is_in_pieces = !self.is_one_piece(caches);

        // The small tensors are copied into one buffer, since a kernel has only eight bindings.
        let small = [op.k_scale, op.v_scale, op.alibi_slopes, op.sinks];
        let [k_scales, v_scales, slopes, sinks] = small.map(|view| view.map_or(0, |view| view.len()));
        let scratch =
            Scratch::new(stream, [&[k_scales], &[v_scales], &[slopes], &[sinks], &[sequences], &[chunks.carried()]])?;
        let [k_scale, v_scale, slopes, sinks, lengths, carry] = scratch.views()?;
        small
            .into_iter()
            .zip([k_scale, v_scale, slopes, sinks])
            .try_for_each(|(given, copy)| self.assign(given, copy))?;
        let check = self
            .kernel("attention/paged_attention", "check_lengths")
            .reads("given", op.kv_lengths)
            .writes("checked", lengths);
        check.count("longest", longest).fault(faults.length).run_items(sequences)?;

        let launch =
            (queries.describe(self.kernel("attention/paged_attention", "forward")).reads("q", Operand::strided(q)))
                .reads("table", Operand::strided(op.block_table))
                .reads("lengths", lengths)
                .reads("k_scale", k_scale)
                .reads("v_scale", v_scale)
                .reads("slopes", slopes)
                .reads("sinks", sinks)
                .writes("y0", None)
                .writes("y1", Operand::strided(y))
                .count("lines", lines)
                .count("each", each)
                .count("members", members)
                .float("placed_level", 0.0)
                .count("blocks", blocks)
                .constant("BLOCK_SIZE", block_size)
                .count("oldest", op.window.map_or(FARTHEST, |window| (window - 1).min(FARTHEST)))
                .float("scale", op.score_scale())
                .float("softcap", op.softcap.unwrap_or(0.0));
        let launch = launch.constant("HAS_DROPOUT", 0).fault(faults.block);
        self.in_pieces(caches, [], |[k_cache, v_cache], [], origin| {
            let (first, bound) = (origin.of(b'b'), k_cache.shape()[0]);
            let launch = (launch.clone().count("first_block", first).count("bound_blocks", bound))
                .reads("k_cache", Operand::strided(k_cache))
                .reads("v_cache", Operand::strided(v_cache));
            chunks.run(launch, &["q", "k_cache", "v_cache"], carry, [first == 0, first + bound == blocks])
        })?;
        queries.fill_tail(self, y)
    }
}

impl AppendKvKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<AppendKvForward<'_>>) -> Result<()> {
        let (AppendKv { k, v, slots, .. }, caches) = (call.op, &call.cache);
        for (x, cache, scale) in [(k, &caches.k_cache, caches.k_scale), (v, &caches.v_cache, caches.v_scale)] {
            let (blocks, block_size) = (cache.shape()[0], cache.shape()[1]);
            self.in_pieces([(cache.view(), "b...")], [], |[cache], [], origin| {
                let launch = self.kernel("attention/paged_attention", "append").reads("x", x).reads("slots", slots);
                (launch.reads("scale", scale).writes("cache", Operand::strided(cache)))
                    .count("capacity", blocks * block_size)
                    .count("first_slot", origin.of(b'b') * block_size)
                    .count("bound_slots", cache.shape()[0] * block_size)
                    .fault(AppendKv::fault(stream))
                    .contended()
                    .run_pairs_of(x)
            })?;
        }
        Ok(())
    }
}
