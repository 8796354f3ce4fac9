//! The gradients of inputs that heads share, summed in an order that only the shape decides: a task adds up its own
//! group of heads in f32, and the groups are added afterwards.

use std::ops::Range;

use crate::ops::prelude::*;

/// Neighbouring heads that one task takes in turn. Larger groups need fewer partial sums.
#[derive(Clone, Copy)]
pub struct Groups {
    heads: usize,
    size: usize,
    tokens: usize,
}

impl Groups {
    pub fn new(shape: M2RnnShape) -> Self {
        const ENOUGH_TASKS: usize = 64;
        const LARGEST: usize = 64;
        let size = (shape.heads / ENOUGH_TASKS.div_ceil(shape.sequences)).clamp(1, LARGEST);
        Self { heads: shape.heads, size, tokens: shape.tokens }
    }

    pub fn count(self) -> usize {
        self.heads.div_ceil(self.size)
    }

    pub fn heads(self, group: usize) -> Range<usize> {
        piece(group, self.size, self.heads)
    }

    /// Room for the sums of `output`, if heads share it. From one head to the next the group or the entry may rise,
    /// but neither falls, so their sum is a slot of its own for each pair that occurs.
    pub fn partial_sums(self, stream: &Stream, output: &ViewMut<'_>) -> Result<Tensor> {
        let (count, width) = (output.shape()[2], output.shape()[3]);
        let slots = if count == self.heads { 0 } else { self.count() + count - 1 };
        Tensor::empty(stream, DType::F32, &[slots, self.tokens, width])
    }
}

/// The gradient of one of `q`, `k`, `v` and `forget`.
pub struct Gradient<'a> {
    groups: Groups,
    output: RowsMut<'a>,
    partial: RowsMut<'a>,
    count: usize,
    share: usize,
}

impl<'a> Gradient<'a> {
    pub fn new(groups: Groups, output: ViewMut<'a>, partial: &'a mut Tensor) -> Self {
        let (count, partial) = (output.shape()[2], RowsMut::new(partial.view_mut()));
        Self { groups, output: RowsMut::new(output), partial, count, share: groups.heads / count }
    }

    /// Takes one head's gradients, as rows that are `stride` apart.
    ///
    /// # Safety
    /// Only one task may pass these tokens with a head of this group.
    pub unsafe fn scatter(&self, tokens: Range<usize>, head: usize, values: &[f32], stride: usize) {
        let slot = head / self.groups.size + head / self.share;
        let is_first = head.is_multiple_of(self.groups.size) || head.is_multiple_of(self.share);
        for (token, values) in tokens.zip(values.chunks(stride)) {
            // SAFETY: a row belongs to one token and one group.
            let mut row = unsafe {
                if self.share == 1 {
                    self.output.row(token * self.count + head)
                } else {
                    self.partial.row(slot * self.groups.tokens + token)
                }
            };
            match values {
                &[value] => row.set(0, if is_first { value } else { value + row.as_row().get(0) }),
                _ => row.assign(values, if is_first { Write::Set } else { Write::Add }),
            }
        }
    }

    /// Adds up the groups, and gives `value` to the tokens at the end that are in no sequence.
    pub fn finish(self, unused: Range<usize>, value: f32) {
        let first = if self.share == 1 { unused.start * self.count } else { 0 };
        parallel::items(unused.end * self.count - first, self.output.width().max(LANES), |item| {
            let (token, entry) = ((first + item) / self.count, (first + item) % self.count);
            // SAFETY: each item has its own row.
            let mut output = unsafe { self.output.row(first + item) };
            if token >= unused.start {
                return output.fill(value);
            }
            let group_of = |head: usize| head / self.groups.size;
            // SAFETY: a partial sum belongs to one token and one entry.
            let partial = |group: usize| unsafe { self.partial.row((group + entry) * self.groups.tokens + token) };
            let mut parts = (group_of(entry * self.share)..=group_of((entry + 1) * self.share - 1)).map(partial);
            let Some(mut sum) = parts.next() else { return };
            parts.for_each(|part| sum.assign(part.as_row(), Write::Add));
            output.assign(sum.as_row(), Write::Set);
        });
    }
}
