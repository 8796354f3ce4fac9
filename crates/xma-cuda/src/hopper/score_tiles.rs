//! How attention's backward pass is cut into pieces, so that the gradients of each piece's scores fit in a scratch of
//! bounded size. kernels/attention/score_tiles.cuh has their layout.

use std::ops::Range;

use super::prelude::*;

use_kernel!("attention/score_tiles.cuh": ScoreTiles, SCORE_TILE);

pub(super) const TILE_BYTES: usize = 2 * SCORE_TILE * SCORE_TILE;
/// The most scratch that a call takes.
const BUDGET_BYTES: usize = 1152 << 20;
/// A job that adds its gradients to those of other pieces should first have made this many tiles.
const LEAST_TILES_OF_JOB: usize = 32;

/// Some queries of some heads.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Piece {
    /// Heads of the keys, counted through the batch.
    pub kv_heads: Range<usize>,
    /// Tiles of queries.
    pub rows: Range<usize>,
}

/// The tiles of keys that each tile of queries sees.
pub(super) struct Mask {
    rows: Vec<Range<usize>>,
    reach: i32,
}

impl Mask {
    pub fn of(op: &Attention<'_>, AttentionShape { queries, keys, .. }: AttentionShape) -> Self {
        let (level, (youngest, oldest)) = (op.first_age(queries, keys), op.visible_ages().into_inner());
        Self::new([queries, keys], [level - oldest, level - youngest])
    }

    /// Query i sees the keys from `i + least` to `i + most`.
    fn new([queries, keys]: [usize; 2], [least, most]: [i64; 2]) -> Self {
        let row = |top: usize| {
            let begin = (top as i64 + least).clamp(0, keys as i64) as usize;
            let end = (queries.min(top + SCORE_TILE) as i64 + most).clamp(0, keys as i64) as usize;
            if begin < end { begin / SCORE_TILE..end.div_ceil(SCORE_TILE) } else { 0..0 }
        };
        Self { rows: (0..queries).step_by(SCORE_TILE).map(row).collect(), reach: least.clamp(-1 << 30, 1 << 30) as i32 }
    }

    pub fn rows(&self) -> usize {
        self.rows.len()
    }

    /// The tiles of keys that any of these rows sees.
    pub fn columns(&self, rows: &Range<usize>) -> Range<usize> {
        let seen = self.rows[rows.clone()].iter().filter(|row| !row.is_empty()).cloned();
        seen.reduce(|all, row| all.start.min(row.start)..all.end.max(row.end)).unwrap_or(0..0)
    }

    /// The tiles in the widest pair of folded rows.
    fn width(&self, rows: &Range<usize>) -> usize {
        let rows = &self.rows[rows.clone()];
        rows.iter().zip(rows.iter().rev()).map(|(first, last)| first.len() + last.len()).max().unwrap_or(0)
    }

    /// The room that these rows take for one head of the queries, in tiles.
    pub fn area(&self, rows: &Range<usize>) -> usize {
        rows.len().div_ceil(2) * self.width(rows)
    }

    pub fn argument(&self, piece: &Piece, shape: AttentionShape, address: u64) -> ScoreTiles {
        ScoreTiles {
            address,
            heads: shape.heads as i32,
            first_head: (piece.kv_heads.start * (shape.heads / shape.kv_heads)) as i32,
            first_row: piece.rows.start as i32,
            rows: piece.rows.len() as i32,
            width: self.width(&piece.rows) as i32,
            reach: self.reach,
        }
    }

    /// Pieces for `kv_heads` groups of `group` heads, each of which up to `splits` jobs may share if the pieces are
    /// whole heads. There are none if they would be too small to fill the device.
    pub fn pieces(&self, kv_heads: usize, group: usize, splits: usize, processors: usize) -> Option<Vec<Piece>> {
        let (all, room) = (0..self.rows(), BUDGET_BYTES / TILE_BYTES / group);
        let runs = |most: usize| {
            let each = kv_heads.div_ceil(kv_heads.div_ceil(most));
            (0..kv_heads).step_by(each).map(move |first| first..kv_heads.min(first + each))
        };
        // Whole heads are best, if the longest job of the keys' pass is then no more than a block's share of the work.
        let (fitting, tiles) = (room / self.area(&all).max(1), self.rows.iter().map(Range::len).sum::<usize>());
        let is_enough = |heads: usize, splits: usize, blocks: usize| {
            heads >= kv_heads || heads * splits * tiles >= blocks * self.rows()
        };
        // Half the budget is as fast as all of it. Pieces of queries lose more than a sixteenth of the blocks would.
        let half = is_enough(fitting / 2, 1, processors).then_some(fitting / 2);
        if let Some(heads) = half.or(is_enough(fitting, splits, processors - processors / 16).then_some(fitting)) {
            return Some(runs(heads).map(|kv_heads| Piece { kv_heads, rows: all.clone() }).collect());
        }
        let widest = |end: usize| self.rows[..end].iter().map(Range::len).max().unwrap_or(0).max(1);
        let least_height = LEAST_TILES_OF_JOB.div_ceil(group).next_multiple_of(2);
        let together = (room / (least_height * widest(self.rows()))).min(kv_heads);
        if together == 0 || 2 * room * group < processors * widest(self.rows()) {
            return None;
        }
        let mut pieces = Vec::new();
        for kv_heads in runs(together) {
            let mut end = self.rows();
            while end > 0 {
                let start = end.saturating_sub(room / (kv_heads.len() * widest(end)) / 2 * 2);
                pieces.push(Piece { kv_heads: kv_heads.clone(), rows: start..end });
                end = start;
            }
        }
        Some(pieces)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FAR: i64 = 1 << 40;

    #[test]
    fn a_causal_triangle_folds_without_gaps() {
        assert_eq!(Mask::new([4096, 4096], [-FAR, 0]).area(&(0..32)), 32 * 33 / 2);
    }

    #[test]
    fn pieces_fit_the_budget_and_take_each_row_once() {
        let calls = [(4096, 32, 4), (32768, 4, 4), (32768, 16, 1), (9000, 50, 7), (300, 5000, 1)];
        for ((length, kv_heads, group), ages) in
            calls.iter().flat_map(|&call| [[-FAR, 0], [-FAR, FAR], [-999, 0]].map(|ages| (call, ages)))
        {
            let mask = Mask::new([length; 2], ages);
            let mut visits = vec![0; kv_heads * mask.rows()];
            for Piece { kv_heads, rows } in mask.pieces(kv_heads, group, 1, 132).unwrap() {
                assert!(kv_heads.len() * group * mask.area(&rows) * TILE_BYTES <= BUDGET_BYTES);
                kv_heads.for_each(|head| rows.clone().for_each(|row| visits[head * mask.rows() + row] += 1));
            }
            assert!(visits.iter().all(|&count| count == 1), "{length} tokens with ages {ages:?}");
        }
    }

    #[test]
    fn a_very_long_sequence_has_no_pieces() {
        assert_eq!(Mask::new([1 << 18; 2], [-FAR, 0]).pieces(8, 4, 1, 132), None);
    }

    #[test]
    fn split_groups_keep_a_few_long_heads_whole() {
        for (length, group, splits) in [(8000, 8, 4), (16384, 4, 2)] {
            let mask = Mask::new([length; 2], [-FAR, 0]);
            let is_whole = |piece: &Piece| piece.rows == (0..mask.rows());
            let are_whole = |splits| mask.pieces(4, group, splits, 132).unwrap().iter().all(is_whole);
            assert_eq!([1, splits].map(are_whole), [false, true], "{length} tokens");
        }
    }
}
