//! The gradients of inputs that heads share, summed in an order that only the shape decides: a task adds up its own
//! group of heads in f32, and the groups are added afterwards.

use std::ops::Range;

use super::per_token::PerTokenMut;
use crate::ops::prelude::*;

/// Neighbouring heads that one task takes in turn. Larger groups need fewer partial sums.
#[derive(Clone, Copy)]
pub struct Groups {
    heads: usize,
    size: usize,
    tokens: usize,
}

impl Groups {
    /// `batches` is the number of tasks that one head makes.
    pub fn new(batches: usize, heads: usize, tokens: usize) -> Self {
        const ENOUGH_TASKS: usize = 64;
        const LARGEST: usize = 64;
        Self { heads, size: (heads / ENOUGH_TASKS.div_ceil(batches)).clamp(1, LARGEST), tokens }
    }

    pub fn count(self) -> usize {
        self.heads.div_ceil(self.size)
    }

    pub fn heads(self, group: usize) -> Range<usize> {
        piece(group, self.size, self.heads)
    }

    /// Room for the sums of each output, if heads share it. From one head to the next the group or the entry may rise,
    /// but neither falls, so their sum is a slot of its own for each pair that occurs.
    pub fn partial_sums(self, stream: &Stream, outputs: &[ViewMut<'_>]) -> Result<Vec<Tensor>> {
        let room = |output: &ViewMut<'_>| {
            let (count, width) = (output.shape()[2], output.shape().get(3).copied().unwrap_or(1));
            let slots = if count == self.heads { 0 } else { self.count() + count - 1 };
            Tensor::empty(stream, DType::F32, &[slots, self.tokens, 1, width])
        };
        outputs.iter().map(room).collect()
    }
}

/// The gradient of one per-token input.
pub struct Gradient<'a> {
    groups: Groups,
    output: PerTokenMut<'a>,
    /// Each slot is like a sequence of all the tokens.
    partial: PerTokenMut<'a>,
    share: usize,
}

impl<'a> Gradient<'a> {
    /// `sums` are the [`Groups::partial_sums`] of `outputs`.
    pub fn all<'o: 'a>(
        groups: Groups,
        outputs: impl IntoIterator<Item = ViewMut<'o>>,
        sums: &'a mut [Tensor],
    ) -> Vec<Self> {
        let one = |(output, partial): (ViewMut<'o>, &'a mut Tensor)| {
            let (count, partial) = (output.shape()[2], PerTokenMut::new(partial.view_mut()));
            Self { groups, output: PerTokenMut::new(output), partial, share: groups.heads / count }
        };
        outputs.into_iter().zip(sums).map(one).collect()
    }

    /// # Safety
    /// Nothing else may use these tokens of this group and entry.
    unsafe fn partial(&self, tokens: &Range<usize>, group: usize, entry: usize) -> BlockMut<'_> {
        let first = (group + entry) * self.groups.tokens;
        // SAFETY: the caller's promise.
        unsafe { self.partial.block(first + tokens.start..first + tokens.end, 0) }
    }

    /// Takes one head's gradients.
    ///
    /// # Safety
    /// Only one task may pass these tokens with a head of this group.
    pub unsafe fn scatter(&self, tokens: Range<usize>, head: usize, values: Block<'_>) {
        let (group, entry) = (head / self.groups.size, head / self.share);
        let is_first = head.is_multiple_of(self.groups.size) || head.is_multiple_of(self.share);
        // SAFETY: the caller's promise.
        let target = unsafe {
            if self.share == 1 { self.output.block(tokens, head) } else { self.partial(&tokens, group, entry) }
        };
        target.assign(values, if is_first { Write::Set } else { Write::Add });
    }

    /// Adds up the groups, and fills the tokens at the end that are in no sequence.
    pub fn finish(self, unused: (Range<usize>, f32)) {
        if self.share > 1 {
            self.output.for_each_run(0..unused.0.start, |tokens, entry| {
                let [first, last] = [0, self.share - 1].map(|reader| (entry * self.share + reader) / self.groups.size);
                // SAFETY: each run has its own tokens of one entry.
                let partial = |group| unsafe { self.partial(&tokens, group, entry) };
                (first + 1..=last).for_each(|group| partial(first).assign(partial(group).as_block(), Write::Add));
                // SAFETY: as above.
                unsafe { self.output.block(tokens.clone(), entry) }.assign(partial(first).as_block(), Write::Set);
            });
        }
        self.output.fill(unused);
    }
}
