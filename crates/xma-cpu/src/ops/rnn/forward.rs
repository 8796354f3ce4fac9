use std::ops::Range;

use super::{Batch, CHUNK, Cell, Problem, Weights};
use crate::ops::prelude::*;
use crate::ops::sequences::{PerTokenMut, Weight};

impl<const GATES: usize> Problem<'_, GATES> {
    pub fn forward<C: Cell<GATES>>(
        &self,
        stream: &Stream,
        y: ViewMut<'_>,
        final_state: Option<ViewMut<'_>>,
    ) -> Result<()> {
        let (heads, y, last) = (self.shape.heads, PerTokenMut::new(y), final_state.map(RowsMut::flat));
        let lengths = [GATES * self.width() * self.width(), GATES * CHUNK * self.stride(), self.stride()];
        parallel::tasks_with_scratch(stream, self.batches() * heads, lengths.iter().sum(), |task, scratch| {
            let ([weights, gates, state], batch, head) =
                (split(scratch, lengths), self.batch(task / heads), task % heads);
            let (weights, mut gates) =
                (self.load_weights(head, weights, Weight::load), split(gates, [CHUNK * self.stride(); GATES]));
            self.load_states(self.initial, &batch, head, state);
            for chunk in batch.chunks() {
                for (input, gate) in self.inputs.iter().zip(&mut gates) {
                    batch.tokens(&chunk).for_each(|run| self.gather(input, run, head, gate));
                }
                vectorized!(advance::<C, GATES>(weights, &batch, chunk.clone(), &mut gates, state));
                for run in batch.tokens(&chunk) {
                    // SAFETY: sequences do not overlap, so each task has its own rows.
                    unsafe { y.block(run.1.clone(), head) }.assign(self.rows_of(&run, gates[0]), Write::Set);
                }
            }
            // SAFETY: each task has its own final states.
            unsafe { self.store_states(last.as_ref(), &batch, head, state) };
        })?;
        y.fill(self.sequences.unused());
        Ok(())
    }
}

/// Takes a chunk of steps, and leaves their outputs in place of the first gate's inputs.
#[inline(always)]
fn advance<R: Register, C: Cell<GATES>, const GATES: usize>(
    weights: Weights<'_, GATES>,
    batch: &Batch,
    chunk: Range<usize>,
    gates: &mut [&mut [f32]; GATES],
    state: &mut [f32],
) {
    for (index, step) in chunk.enumerate() {
        let (start, len) = (index * state.len(), batch.running(step) * padded(weights.size));
        C::step::<R>(weights, gates.each_mut().map(|gate| &mut gate[start..][..len]), &mut state[..len]);
        for at in steps(0..len) {
            Vector::<R>::load(state, at).store(gates[0], start + at);
        }
    }
}
