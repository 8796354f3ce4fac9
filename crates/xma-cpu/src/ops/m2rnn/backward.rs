use super::per_token::PerToken;
use super::problem::Problem;
use super::shared::{Gradient, Groups};
use super::step::{BLOCK, CHUNK, Chunk, Reverse, Scan, Sizes, split};
use crate::ops::prelude::*;

/// Each task is one group of heads of one sequence.
pub fn run(stream: &Stream, problem: &Problem<'_>, call: M2RnnBackward<'_>) -> Result<()> {
    let (shape, sizes, groups) = (problem.shape, problem.sizes, Groups::new(problem.shape));
    let (width, block) = (sizes.padded_value, sizes.block());
    let outputs = [call.dq, call.dk, call.dv, call.dforget];
    let mut partials = outputs.iter().map(|output| groups.partial_sums(stream, output)).collect::<Result<Vec<_>>>()?;
    let outputs: Vec<_> =
        outputs.into_iter().zip(&mut partials).map(|(dx, sums)| Gradient::new(groups, dx, sums)).collect();
    let summed = if call.dweight.is_some() { shape.sequences } else { 0 };
    let mut dweights = Tensor::empty(stream, DType::F32, &[summed, shape.heads, shape.value * shape.value])?;
    let dweight_rows = RowsMut::new(dweights.view_mut());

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
        problem.load_weight(head, weight);
        transpose(sizes, weight, transposed_weight);
        problem.load_state(dfinal_state, index, dstate);
        for (tokens, checkpoint) in problem.chunks(sequence, head).rev() {
            problem.load_state(checkpoints, checkpoint, state);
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
                unsafe { output.scatter(tokens.clone(), head, values, values.len() / CHUNK) };
            }
        }
        // SAFETY: each head of each sequence has its own state and its own row of weight gradients.
        unsafe {
            problem.store_state(dinitial.as_ref(), index, dstate);
            if summed > 0 {
                let rows = dweight_rows.row(index).into_f32().chunks_mut(sizes.value);
                rows.zip(dweight.total().chunks(width)).for_each(|(to, from)| to.copy_from_slice(&from[..sizes.value]));
            }
        }
    };
    parallel::tasks_with_scratch(stream, shape.sequences * groups.count(), lengths.iter().sum(), |task, scratch| {
        groups.heads(task % groups.count()).for_each(|head| one_head(task / groups.count(), head, scratch));
    })?;

    outputs.into_iter().for_each(|output| output.finish(problem.unused_tokens()));
    call.dweight.map_or(Ok(()), |dweight| sum_weight_gradients(stream, dweights.view(), dweight, call.dweight_write))
}

fn transpose(sizes: Sizes, weight: &[f32], transposed: &mut [f32]) {
    transposed.fill(0.0);
    for (row, values) in weight.chunks(sizes.padded_value).take(sizes.value).enumerate() {
        for (column, &value) in values[..sizes.value].iter().enumerate() {
            transposed[column * sizes.padded_value + row] = value;
        }
    }
}

/// Sums `[sequences, heads, value²]` over the sequences and over the heads that share a weight.
fn sum_weight_gradients(stream: &Stream, parts: View<'_>, dweight: ViewMut<'_>, write: Write) -> Result<()> {
    let (sequences, heads, count) = (parts.shape()[0], parts.shape()[1], dweight.shape()[0]);
    let (parts, dweight, share) = (Rows::new(parts), RowsMut::flat(dweight), heads / count);
    let len = parts.width();
    parallel::tasks_with_scratch(stream, count, LongSum::room(len), |entry, scratch| {
        let mut sum = LongSum::new(scratch, len);
        for sequence in 0..sequences {
            piece(entry, share, heads).for_each(|head| sum.add(parts.row(sequence * heads + head)));
        }
        // SAFETY: each task has its own matrix.
        unsafe { dweight.part(entry * len..(entry + 1) * len) }.assign(sum.total(), write);
    })
}
