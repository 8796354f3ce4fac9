//! Room for the gradients of the scores, which saves backward two of its seven products.

use std::ops::Range;

use super::plan::TILE;
use crate::ops::prelude::*;

use_kernel!("attention/stored_scores.cuh": SPARE_TILES, StoredScores);

/// The most scratch for each multiprocessor, since small cards have little memory. Kernels count its tiles in 31 bits.
const BYTES_PER_PROCESSOR: usize = 9 << 20;
const TILE_BYTES: usize = 2 * TILE * TILE;
/// For narrower keys, making the gradients again costs less than storing them.
const LEAST_KEY: usize = 48;
/// With fewer keys than this for each multiprocessor, a piece's longest blocks would leave the others idle.
const LEAST_KEYS_PER_PROCESSOR: usize = 192;

/// Whether some lengths of this op have their gradients stored.
pub(super) fn can_store(op: &Attention<'_>, shape: &AttentionShape) -> bool {
    op.q.dtype() != DType::F32 && shape.key >= LEAST_KEY && op.cu_seqlens_q.is_none() && op.key_ranges.is_none()
}

/// Backward goes in pieces, each of some slots: a slot is one head of one sequence's keys.
pub(super) struct Store {
    scratch: Tensor,
    layout: StoredScores,
    slots: usize,
    piece: usize,
}

impl Store {
    /// For an op that `can_store`. None if the pieces that fit would not fill the device.
    pub fn new(gpu: &Gpu, stream: &Stream, op: &Attention<'_>, shape: &AttentionShape) -> Result<Option<Self>> {
        // A warp may have two tiles of keys.
        let (query_tiles, key_tiles) = (shape.queries.div_ceil(TILE) + SPARE_TILES, 2 * shape.keys.div_ceil(2 * TILE));
        // No key is seen by a query that is further before it than this.
        let reach = op.first_age(shape.queries, shape.keys) - op.visible_ages().start();
        let whole_rows = (reach.max(0) as usize).div_ceil(TILE) + SPARE_TILES;
        let whole_rows = whole_rows.clamp(key_tiles.saturating_sub(query_tiles), key_tiles);
        let short_rows = (key_tiles - whole_rows).saturating_sub(1);
        let head_tiles = key_tiles * query_tiles - short_rows * (short_rows + 1) / 2;

        let (slots, processors) = (shape.sequences * shape.kv_heads, gpu.limits.processors);
        let slot_bytes = head_tiles.saturating_mul(shape.heads / shape.kv_heads * TILE_BYTES);
        let most = (processors * BYTES_PER_PROCESSOR).checked_div(slot_bytes).unwrap_or(0);
        if most.min(slots) == 0 {
            return Ok(None);
        }
        let piece = slots.div_ceil(slots.div_ceil(most));
        if piece < slots && piece * shape.keys < processors * LEAST_KEYS_PER_PROCESSOR {
            return Ok(None);
        }
        let scratch = Tensor::empty(stream, op.q.dtype(), &[piece * slot_bytes / 2])?;
        let [query_tiles, whole_rows, head_tiles] = [query_tiles, whole_rows, head_tiles].map(|count| count as i32);
        let layout = StoredScores { address: 0, query_tiles, whole_rows, head_tiles };
        Ok(Some(Self { scratch, layout, slots, piece }))
    }

    pub fn argument(&self) -> StoredScores {
        StoredScores { address: self.scratch.view().address(), ..self.layout }
    }

    pub fn pieces(&self) -> impl Iterator<Item = Range<usize>> {
        (0..self.slots).step_by(self.piece).map(|first| first..self.slots.min(first + self.piece))
    }
}
