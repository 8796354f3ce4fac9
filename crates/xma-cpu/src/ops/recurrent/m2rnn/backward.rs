use super::problem::Problem;
use super::step::{BLOCK, CHUNK, Chunk, Reverse, Scan};
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{Gradient, Groups, Matrices, PartialWeights, PerToken};

/// Each task is one group of heads of one sequence.
pub fn run(stream: &Stream, problem: &Problem<'_>, call: M2RnnBackward<'_>) -> Result<()> {
    let (shape, sizes, groups) =
        (problem.shape, problem.sizes, Groups::new(problem.shape.sequences, problem.shape.heads, problem.shape.tokens));
    let (width, block) = (sizes.padded_value, sizes.block());
    let outputs = [call.dq, call.dk, call.dv, call.dforget];
    let mut sums = groups.partial_sums(stream, &outputs)?;
    let outputs = Gradient::all(groups, outputs, &mut sums);
    let mut dweights = PartialWeights::new(stream, (call.dweight, call.dweight_write), shape.sequences, shape.heads)?;
    let parts = dweights.as_mut().map(PartialWeights::parts);

    let (dy, checkpoints) = (PerToken::new(call.dy, shape.heads), call.checkpoints.map(Row::of));
    let (dfinal_state, dinitial) = (call.dfinal_state.map(Row::of), call.dstate.map(RowsMut::flat));
    let limit = call.op.gradient_clipping.map_or(f32::INFINITY, f32::abs);
    let chunk = sizes.chunk().iter().sum();
    let head_lengths = [sizes.weight(), sizes.weight(), LongSum::room(sizes.weight()), sizes.state(), sizes.state()];
    let chunk_lengths = [chunk, chunk, CHUNK * width, (CHUNK + 1) * block, CHUNK * block];
    let lengths = [head_lengths.iter().sum(), chunk_lengths.iter().sum()];
    let one_head = |sequence: usize, head: usize, scratch: &mut [f32]| {
        let [head_scratch, chunk_scratch] = split(scratch, lengths);
        let [weight, transposed_weight, dweight, state, dstate] = split(head_scratch, head_lengths);
        let [inputs, gradients, dy_chunk, states, activations] = split(chunk_scratch, chunk_lengths);
        let (mut inputs, index) = (Chunk::new(sizes, inputs), sequence * shape.heads + head);
        let mut dweight = LongSum::new(dweight, sizes.weight());
        problem.weight.load(head, weight);
        problem.weight.load_transposed(head, transposed_weight);
        problem.states.load(dfinal_state, index, dstate);
        for (tokens, checkpoint) in problem.chunks(sequence, head).rev() {
            problem.states.load(checkpoints, checkpoint, state);
            problem.load_chunk(tokens.clone(), head, &mut inputs);
            dy.gather(tokens.clone(), head, dy_chunk, width);
            let gradients = &mut Chunk::new(sizes, gradients);
            gradients.v.fill(0.0);
            gradients.forget.fill(0.0);
            for (index, (state, dstate)) in state.chunks(block).zip(dstate.chunks_mut(block)).enumerate() {
                states[..block].copy_from_slice(state);
                let scan = Scan { sizes, weight, inputs: &inputs, steps: tokens.len(), first: index * BLOCK };
                let (dy, dweight) = (&*dy_chunk, dweight.term());
                scan.backward(Reverse {
                    transposed_weight,
                    dy,
                    limit,
                    states,
                    activations,
                    dstate,
                    gradients,
                    dweight,
                });
            }
            for (output, values) in outputs.iter().zip([&gradients.q, &gradients.k, &gradients.v, &gradients.forget]) {
                // SAFETY: this task alone has these tokens for this group, and takes its heads in order.
                unsafe {
                    output.scatter(tokens.clone(), head, Block::dense(values, tokens.len(), values.len() / CHUNK))
                };
            }
        }
        // SAFETY: each head of each sequence has its own state and its own row of weight gradients.
        unsafe {
            problem.states.store(dinitial.as_ref(), index, dstate);
            Matrices { rows: sizes.value, width: sizes.value }.store(parts.as_ref(), index, dweight.total());
        }
    };
    parallel::tasks_with_scratch(stream, shape.sequences * groups.count(), lengths.iter().sum(), |task, scratch| {
        groups.heads(task % groups.count()).for_each(|head| one_head(task / groups.count(), head, scratch));
    })?;

    outputs.into_iter().for_each(|output| output.finish(problem.sequences.unused()));
    dweights.map_or(Ok(()), |partial| partial.finish(stream))
}
