//! Where each head of each sequence finds its tokens, its state and its checkpoints.

use std::ops::Range;

use super::step::{CHUNK, Chunk, Sizes};
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{Matrices, PerToken, Weight};

pub struct Problem<'a> {
    pub shape: M2RnnShape,
    pub sizes: Sizes,
    pub sequences: Segments<'a>,
    pub states: Matrices,
    pub weight: Weight<'a>,
    q: PerToken<'a>,
    k: PerToken<'a>,
    v: PerToken<'a>,
    forget: PerToken<'a>,
}

impl<'a> Problem<'a> {
    pub fn new(cpu: &Cpu, stream: &Stream, op: M2Rnn<'a>) -> Result<Self> {
        let shape = op.shape()?;
        let sequences = cpu.sequences(stream, op.cu_seqlens, shape.sequences, shape.tokens);
        let [q, k, v, forget] = [op.q, op.k, op.v, op.forget].map(|view| PerToken::new(view, shape.heads));
        let (sizes, states) = (Sizes::new(shape.key, shape.value), Matrices { rows: shape.key, width: shape.value });
        Ok(Self { shape, sizes, sequences, states, weight: Weight::new(op.weight, shape.heads), q, k, v, forget })
    }

    /// Each chunk's tokens, and the index of the checkpoint before them among those of all heads.
    pub fn chunks(&self, sequence: usize, head: usize) -> impl DoubleEndedIterator<Item = (Range<usize>, usize)> {
        let checkpoint = move |first: usize| (first / CHUNK + sequence) * self.shape.heads + head;
        self.sequences.chunks(sequence, CHUNK).map(move |tokens| (tokens.clone(), checkpoint(tokens.start)))
    }

    pub fn load_chunk(&self, tokens: Range<usize>, head: usize, chunk: &mut Chunk<'_>) {
        self.q.gather(tokens.clone(), head, chunk.q, self.sizes.padded_key);
        self.k.gather(tokens.clone(), head, chunk.k, self.sizes.padded_key);
        self.v.gather(tokens.clone(), head, chunk.v, self.sizes.padded_value);
        self.forget.gather(tokens, head, chunk.forget, 1);
    }
}
