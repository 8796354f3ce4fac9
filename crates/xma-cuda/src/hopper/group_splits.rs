//! How many jobs of attention's backward pass share a group of heads.
//!
//! A job keeps 128 keys, and takes every query that sees them in every head of their group. With few heads of keys in
//! a short batch, most multiprocessors then wait for the longest job. Jobs that each take a part of the group end
//! sooner, but their gradients must be summed afterwards.

use super::prelude::*;
use super::score_tiles::{Mask, SCORE_TILE};

/// For each multiprocessor. This bounds the parts' memory: 1 MiB for each with heads of 128.
const MOST_JOBS: usize = 8;
/// What a job's part costs to write and to sum, in the time of a tile of scores.
const PART_TILES: f32 = 0.02;
/// The time of the sums' launches, in tiles whose key and value have one element between them.
const LAUNCH_TILES: f32 = 512.0;

pub(super) fn group_splits(op: &Attention<'_>, shape: AttentionShape, processors: usize) -> usize {
    let group = shape.heads / shape.kv_heads;
    // Only the device knows packed lengths. They vary, so this takes half as many sequences, of twice the mean.
    let (sequences, lengths) = match op.cu_seqlens_q {
        Some(_) => {
            let sequences = shape.sequences.div_ceil(2);
            (sequences, [shape.queries, shape.keys].map(|tokens| tokens.div_ceil(sequences)))
        }
        None => (shape.sequences, [shape.queries, shape.keys]),
    };
    let jobs = sequences * shape.kv_heads * lengths[1].div_ceil(SCORE_TILE);
    if group == 1 || 2 * jobs > MOST_JOBS * processors {
        return 1;
    }
    let columns = Mask::of(op, lengths).column_heights();
    let longest = (group * columns.iter().max().unwrap_or(&0)) as f32;
    let share = (sequences * shape.heads * columns.iter().sum::<usize>()) as f32 / processors as f32;
    let time = |splits: usize| {
        let summing = LAUNCH_TILES / (shape.key + shape.value) as f32 + PART_TILES * (jobs * splits) as f32;
        share.max(longest / splits as f32) + if splits > 1 { summing } else { 0.0 }
    };
    let choices = (1..=group.min(MOST_JOBS * processors / jobs)).filter(|&splits| group.is_multiple_of(splits));
    choices.min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(1)
}
