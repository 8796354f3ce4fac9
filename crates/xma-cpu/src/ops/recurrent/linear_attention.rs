//! The output and each gradient are one scan: `state += left rightᵀ`, then `out = queryᵀ state`. A chunk of tokens
//! reads the state before it in one product, and its own tokens through their scores.

use std::ops::Range;

use super::sequences::{Gradient, Groups, Matrices, PerToken, PerTokenMut};
use crate::ops::prelude::*;
use crate::simd::product::{Strided, add_product};

/// A token's scores are one vector.
const CHUNK: usize = LANES;

/// A scan over one head of one sequence.
#[derive(Clone, Copy)]
struct Scan<'a> {
    /// `query`, `left` and `right`.
    inputs: [&'a PerToken<'a>; 3],
    /// The input that the multiplier scales.
    scaled: usize,
    multiplier: f32,
    /// Rows are as many as `query` and `left` are wide, and columns as `right`.
    state: Matrices,
    is_reversed: bool,
}

impl Scan<'_> {
    /// The three inputs, `left` transposed, the scores, and the outputs.
    fn lengths(self) -> [usize; 6] {
        let (rows, width) = (padded(self.state.rows), padded(self.state.width));
        [rows, rows, width, rows, CHUNK, width].map(|width| CHUNK * width)
    }

    fn run(
        self,
        (sequences, sequence, head): (&Segments<'_>, usize, usize),
        state: &mut [f32],
        scratch: &mut [f32],
        write: &dyn Fn(Range<usize>, Block<'_>),
    ) {
        let ([query, left, right, turned, scores, out], mut chunks) =
            (split(scratch, self.lengths()), sequences.chunks(sequence, CHUNK));
        while let Some(tokens) = if self.is_reversed { chunks.next_back() } else { chunks.next() } {
            for (input, target) in self.inputs.iter().zip([&mut *query, left, right]) {
                input.gather(tokens.clone(), head, target, target.len() / CHUNK);
            }
            [&mut *query, left, right][self.scaled].iter_mut().for_each(|value| *value *= self.multiplier);
            Block::dense(left, tokens.len(), left.len() / CHUNK).transpose(turned, CHUNK);
            vectorized!(chunk(self, tokens.len(), [query, turned, right], scores, out, state));
            write(tokens.clone(), Block::dense(out, tokens.len(), out.len() / CHUNK));
        }
    }
}

#[inline(always)]
fn chunk<R: Register>(
    scan: Scan<'_>,
    tokens: usize,
    [query, turned, right]: [&[f32]; 3],
    scores: &mut [f32],
    out: &mut [f32],
    state: &mut [f32],
) {
    let (depth, width) = (scan.state.rows, padded(scan.state.width));
    let (query, scores, out) =
        (Strided::rows(query, padded(depth)), &mut scores[..tokens * CHUNK], &mut out[..tokens * width]);
    scores.fill(0.0);
    out.fill(0.0);
    add_product::<R>(scores, query, turned, CHUNK, depth);
    add_product::<R>(out, query, state, width, depth);
    // A token at a time and not through a mask, which would let a later infinity spoil earlier tokens.
    for (token, out) in out.chunks_exact_mut(width).enumerate() {
        let seen = if scan.is_reversed { token..tokens } else { 0..token + 1 };
        let scores = Strided::rows(&scores[token * CHUNK + seen.start..], CHUNK);
        add_product::<R>(out, scores, &right[seen.start * width..], width, seen.len());
    }
    add_product::<R>(&mut state[..depth * width], Strided::rows(turned, CHUNK), right, width, tokens);
}

impl LinearAttentionKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<LinearAttentionForward<'_>>) -> Result<()> {
        let LinearAttentionForward { op, y, final_state, .. } = call.into_inner();
        let LinearAttentionShape { sequences: count, tokens, heads, key, value, .. } = op.shape()?;
        let (sequences, y) = (self.sequences(stream, op.cu_seqlens, count, tokens), PerTokenMut::new(y));
        let (inputs, states) =
            ([op.q, op.k, op.v].map(|view| PerToken::new(view, heads)), Matrices { rows: key, width: value });
        let scan = Scan {
            inputs: inputs.each_ref(),
            scaled: 0,
            multiplier: op.score_scale(),
            state: states,
            is_reversed: false,
        };
        let (initial, last) = (op.state.map(Row::of), final_state.map(RowsMut::flat));
        let lengths = [key * padded(value), scan.lengths().iter().sum()];
        parallel::tasks_with_scratch(stream, count * heads, lengths.iter().sum(), |task, scratch| {
            let ([state, scratch], head) = (split(scratch, lengths), task % heads);
            states.load(initial, task, state);
            scan.run((&sequences, task / heads, head), state, scratch, &|tokens, out| {
                // SAFETY: sequences do not overlap, so each task has its own rows.
                unsafe { y.block(tokens, head) }.assign(out, Write::Set);
            });
            // SAFETY: each task has its own final state.
            unsafe { states.store(last.as_ref(), task, state) };
        })?;
        y.fill(sequences.unused());
        Ok(())
    }

    /// Each task is one gradient of one group of heads of one sequence.
    fn backward(&self, stream: &Stream, call: Checked<LinearAttentionBackward<'_>>) -> Result<()> {
        let LinearAttentionBackward { op, dy, dfinal_state, dq, dk, dv, dstate, .. } = call.into_inner();
        let LinearAttentionShape { sequences: count, tokens, heads, key, value, .. } = op.shape()?;
        let (sequences, groups) =
            (self.sequences(stream, op.cu_seqlens, count, tokens), Groups::new(count, heads, tokens));
        let outputs = [dq, dk, dv];
        let mut sums = groups.partial_sums(stream, &outputs)?;
        let outputs = Gradient::all(groups, outputs, &mut sums);

        let [q, k, v, dy] = &[op.q, op.k, op.v, dy].map(|view| PerToken::new(view, heads));
        let (states, turned) = (Matrices { rows: key, width: value }, Matrices { rows: value, width: key });
        let scan = |inputs, scaled, state, is_reversed| Scan {
            inputs,
            scaled,
            multiplier: op.score_scale(),
            state,
            is_reversed,
        };
        let scans =
            [scan([dy, v, k], 0, turned, false), scan([v, dy, q], 1, turned, true), scan([k, q, dy], 2, states, true)];
        let (initial, dlast, dinitial) = (op.state.map(Row::of), dfinal_state.map(Row::of), dstate.map(RowsMut::flat));
        let lengths =
            [padded(key) * padded(value), scans.iter().fold(0, |most, scan| most.max(scan.lengths().iter().sum()))];
        parallel::tasks_with_scratch(
            stream,
            count * groups.count() * scans.len(),
            lengths.iter().sum(),
            |task, scratch| {
                let ([state, scratch], output, task) =
                    (split(scratch, lengths), task % scans.len(), task / scans.len());
                let (scan, sequence, is_dv) = (scans[output], task / groups.count(), output == 2);
                for head in groups.heads(task % groups.count()) {
                    let (index, load) =
                        (sequence * heads + head, if is_dv { Matrices::load } else { Matrices::load_transposed });
                    load(states, if scan.is_reversed { dlast } else { initial }, index, state);
                    // SAFETY: this task alone has these tokens for this group, and takes its heads in order.
                    scan.run((&sequences, sequence, head), state, scratch, &|tokens, out| unsafe {
                        outputs[output].scatter(tokens, head, out);
                    });
                    // SAFETY: one scan of each head of each sequence writes its state's gradient.
                    unsafe { states.store(dinitial.as_ref().filter(|_| is_dv), index, state) };
                }
            },
        )?;
        outputs.into_iter().for_each(|output| output.finish(sequences.unused()));
        Ok(())
    }
}
