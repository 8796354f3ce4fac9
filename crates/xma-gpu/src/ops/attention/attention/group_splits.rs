//! Shares a group of heads out among several jobs of attention's backward pass.
//!
//! A job keeps some keys, and takes every query that sees them in every head of their group. With few heads of keys in
//! a short batch, most multiprocessors then wait for the longest job. Jobs that each take a part of the group end
//! sooner, but their gradients must be summed afterwards.

use super::Problem;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{sum_heads, sum_heads_kernel};

/// A multiprocessor keeps about this many keys at once. A tile is those by as many queries, and its time is the unit.
const TILE: usize = 128;
/// For each multiprocessor. This bounds the parts' memory: 1 MiB for each with heads of 128.
const MOST_JOBS: usize = 8;
/// The time to write a job's part and to sum it.
const PART_TIME: f32 = 0.02;
/// The time of the sums' launches, if a key and a value had one element between them.
const LAUNCH_TIME: f32 = 512.0;

impl Problem<'_> {
    pub(super) fn may_split_groups(&self) -> bool {
        self.shape.heads > self.shape.kv_heads && self.op.q.dtype() != DType::F32
    }

    /// For each tile of keys, the tiles of queries that see it.
    fn column_heights(&self, [queries, keys]: [usize; 2]) -> impl Iterator<Item = usize> + Clone {
        let (level, (youngest, oldest)) = (self.op.first_age(queries, keys), self.op.visible_ages().into_inner());
        (0..keys).step_by(TILE).map(move |first| {
            let place = |key: usize, age: i64| (key as i64 + age - level).clamp(0, queries as i64) as usize;
            place(keys.min(first + TILE), oldest).saturating_sub(place(first, youngest)).div_ceil(TILE)
        })
    }

    /// The sequences, and their queries and keys. Only the device knows packed lengths. They vary, so this takes half
    /// as many sequences, of twice the mean.
    fn typical_batch(&self) -> (usize, [usize; 2]) {
        let shape = self.shape;
        let (sequences, sharing) = match self.op.cu_seqlens_q {
            Some(_) => (shape.sequences.div_ceil(2), shape.sequences.div_ceil(2)),
            None => (shape.sequences, 1),
        };
        (sequences, [shape.queries, shape.keys].map(|tokens| tokens.div_ceil(sharing)))
    }

    fn whole_jobs(&self) -> usize {
        let (sequences, [_, keys]) = self.typical_batch();
        sequences * self.shape.kv_heads * keys.div_ceil(TILE)
    }

    /// The numbers of jobs that may share a group, from 1 up.
    pub fn group_splits(&self) -> impl Iterator<Item = usize> {
        let group = self.shape.heads / self.shape.kv_heads;
        let fitting = MOST_JOBS * self.gpu.limits.processors / self.whole_jobs().max(1);
        let most = if self.may_split_groups() { fitting.clamp(1, group) } else { 1 };
        (1..=most).filter(move |&splits| group.is_multiple_of(splits))
    }

    fn fastest_splits(&self, launches: usize) -> usize {
        if self.group_splits().nth(1).is_none() {
            return 1;
        }
        let (shape, processors, (sequences, lengths)) = (self.shape, self.gpu.limits.processors, self.typical_batch());
        let (group, jobs) = (shape.heads / shape.kv_heads, self.whole_jobs());
        let heights = self.column_heights(lengths);
        let longest = (launches * group * heights.clone().max().unwrap_or(0)) as f32;
        let share = (sequences * shape.heads * heights.sum::<usize>()) as f32 / processors as f32;
        let time = |splits: usize| {
            let summing = LAUNCH_TIME / (shape.key + shape.value) as f32 + PART_TIME * (jobs * splits) as f32;
            share.max(longest / splits as f32) + if splits > 1 { summing } else { 0.0 }
        };
        self.group_splits().min_by(|&a, &b| time(a).total_cmp(&time(b))).unwrap_or(1)
    }

    /// Calls `run` with the number of jobs that are to share a group, and with where they set dk and dv. With several,
    /// those are f32 and have that many heads for each of the `results`, into which they are then summed. `run` takes
    /// the heads of the keys in this many `launches`, one after another.
    ///
    /// # Safety
    /// `results` are the dk and dv of this problem's checked call.
    pub unsafe fn in_group_splits(
        &self,
        results: [View<'_>; 2],
        launches: usize,
        run: impl FnOnce(usize, [View<'_>; 2]) -> Result<()>,
    ) -> Result<()> {
        if !self.may_split_groups() {
            return run(1, results);
        }
        // The lengths decide whether these run.
        self.gpu.compile([self.shape.key, self.shape.value].map(sum_heads_kernel));
        let splits = self.fastest_splits(launches);
        if splits == 1 {
            return run(1, results);
        }
        // No job takes a padded key.
        let allocate = if self.op.key_ranges.is_some() { Tensor::zeros } else { Tensor::empty };
        let [dk, dv] = results.map(|result| {
            let shape = result.shape();
            allocate(self.stream, DType::F32, &[shape[0], shape[1], shape[2] * splits, shape[3]])
        });
        let parts = [dk?, dv?];
        run(splits, parts.each_ref().map(Tensor::view))?;
        parts.iter().zip(results).try_for_each(|(parts, result)| sum_heads(self.gpu, parts, result))
    }
}
