//! Where each head of each sequence finds its tokens, its state and its checkpoints.

use std::ops::Range;

use super::per_token::PerToken;
use super::step::{CHUNK, Chunk, Sizes};
use crate::ops::prelude::*;

pub struct Problem<'a> {
    pub shape: M2RnnShape,
    pub sizes: Sizes,
    q: PerToken<'a>,
    k: PerToken<'a>,
    v: PerToken<'a>,
    forget: PerToken<'a>,
    weight: Rows<'a>,
    weight_share: usize,
    offsets: Option<Row<'a>>,
    offsets_are_bad: bool,
}

impl<'a> Problem<'a> {
    /// Bad offsets raise the fault and leave every sequence empty.
    pub fn new(cpu: &Cpu, stream: &Stream, op: M2Rnn<'a>) -> Result<Self> {
        let (shape, offsets) = (op.shape()?, op.cu_seqlens.map(Row::of));
        let offsets_are_bad = offsets.is_some_and(|offsets| {
            let rising = (0..offsets.len()).map(|at| offsets.index(at)).is_sorted();
            !rising || offsets.index(0) != 0 || offsets.index(shape.sequences) > shape.tokens as i64
        });
        if offsets_are_bad {
            cpu.raise(xma_core::backend::offsets_fault(stream));
        }
        let [q, k, v, forget] = [op.q, op.k, op.v, op.forget].map(|view| PerToken::new(view, shape.heads));
        let (weight, weight_share) = (Rows::new(op.weight), shape.heads / op.weight.shape()[0]);
        let sizes = Sizes::new(shape.key, shape.value);
        Ok(Self { shape, sizes, q, k, v, forget, weight, weight_share, offsets, offsets_are_bad })
    }

    fn start(&self, sequence: usize) -> usize {
        match self.offsets {
            Some(_) if self.offsets_are_bad => 0,
            Some(offsets) => offsets.index(sequence) as usize,
            None => sequence * (self.shape.tokens / self.shape.sequences),
        }
    }

    /// Each chunk's tokens, and the index of the checkpoint before them among those of all heads.
    pub fn chunks(&self, sequence: usize, head: usize) -> impl DoubleEndedIterator<Item = (Range<usize>, usize)> {
        let (start, end, heads) = (self.start(sequence), self.start(sequence + 1), self.shape.heads);
        (start..end)
            .step_by(CHUNK)
            .map(move |first| (first..end.min(first + CHUNK), (first / CHUNK + sequence) * heads + head))
    }

    /// The tokens of no sequence, and the value of their outputs.
    pub fn unused_tokens(&self) -> (Range<usize>, f32) {
        (self.start(self.shape.sequences)..self.shape.tokens, if self.offsets_are_bad { f32::NAN } else { 0.0 })
    }

    /// Writes a head's weight with padded rows.
    pub fn load_weight(&self, head: usize, target: &mut [f32]) {
        let first = head / self.weight_share * self.sizes.value;
        for (row, target) in (first..first + self.sizes.value).zip(target.chunks_mut(self.sizes.padded_value)) {
            RowMut::from(target).assign(self.weight.row(row), Write::Set);
        }
    }

    pub fn load_chunk(&self, tokens: Range<usize>, head: usize, chunk: &mut Chunk<'_>) {
        self.q.gather(tokens.clone(), head, chunk.q, self.sizes.padded_key);
        self.k.gather(tokens.clone(), head, chunk.k, self.sizes.padded_key);
        self.v.gather(tokens.clone(), head, chunk.v, self.sizes.padded_value);
        self.forget.gather(tokens, head, chunk.forget, 1);
    }

    /// Reads state number `index` of a contiguous tensor into its padded form. An absent one is zero.
    pub fn load_state(&self, states: Option<Row<'_>>, index: usize, target: &mut [f32]) {
        let (source, rows) = (states.map(|states| states.slice(self.state_range(index))), self.state_rows());
        let (used, padding) = target.split_at_mut(source.map_or(0, |_| self.sizes.key * self.sizes.padded_value));
        padding.fill(0.0);
        let Some(source) = source else { return };
        for (row, target) in used.chunks_mut(rows.1).enumerate() {
            RowMut::from(target).assign(source.slice(piece(row, rows.0, source.len())), Write::Set);
        }
    }

    /// The reverse of [`load_state`](Self::load_state).
    ///
    /// # Safety
    /// No other task may use that state.
    pub unsafe fn store_state(&self, states: Option<&RowsMut<'_>>, index: usize, source: &[f32]) {
        let (Some(states), range, rows) = (states, self.state_range(index), self.state_rows()) else { return };
        for (start, source) in range.step_by(rows.0).zip(source.chunks(rows.1)) {
            // SAFETY: the caller's promise.
            unsafe { states.part(start..start + rows.0) }.assign(source, Write::Set);
        }
    }

    fn state_range(&self, index: usize) -> Range<usize> {
        let len = self.sizes.key * self.sizes.value;
        index * len..(index + 1) * len
    }

    /// The length of a state's dense runs, as stored and as padded.
    fn state_rows(&self) -> (usize, usize) {
        let Sizes { key, value, padded_value, .. } = self.sizes;
        if value == padded_value { (key * value, key * value) } else { (value, padded_value) }
    }
}
