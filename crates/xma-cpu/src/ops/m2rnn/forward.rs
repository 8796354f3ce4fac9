use super::problem::Problem;
use super::step::{BLOCK, CHUNK, Chunk, Scan, split};
use crate::ops::prelude::*;

/// Each task is one head of one sequence.
pub fn run(stream: &Stream, problem: &Problem<'_>, call: M2RnnForward<'_>) -> Result<()> {
    let (sizes, heads, y) = (problem.sizes, problem.shape.heads, RowsMut::new(call.y));
    let (initial, last) = (call.op.state.map(Row::of), call.final_state.map(RowsMut::flat));
    let checkpoints = call.checkpoints.map(RowsMut::flat);
    let lengths =
        [sizes.chunk().iter().sum(), sizes.weight(), sizes.state(), sizes.block(), CHUNK * sizes.padded_value];
    parallel::tasks_with_scratch(stream, problem.shape.sequences * heads, lengths.iter().sum(), |task, scratch| {
        let [inputs, weight, state, spare, outputs] = split(scratch, lengths);
        let (sequence, head, mut inputs) = (task / heads, task % heads, Chunk::new(sizes, inputs));
        problem.load_weight(head, weight);
        problem.load_state(initial, task, state);
        for (tokens, checkpoint) in problem.chunks(sequence, head) {
            // SAFETY: each chunk of each task has its own checkpoint.
            unsafe { problem.store_state(checkpoints.as_ref(), checkpoint, state) };
            problem.load_chunk(tokens.clone(), head, &mut inputs);
            outputs.fill(0.0);
            for (index, block) in state.chunks_mut(sizes.block()).enumerate() {
                let scan = Scan { sizes, weight, inputs: &inputs, steps: tokens.len(), first: index * BLOCK };
                scan.forward(block, spare, outputs);
            }
            for (token, output) in tokens.zip(outputs.chunks(sizes.padded_value)) {
                // SAFETY: sequences do not overlap, so each task has its own rows.
                unsafe { y.row(token * heads + head) }.assign(output, Write::Set);
            }
        }
        // SAFETY: each task has its own final state.
        unsafe { problem.store_state(last.as_ref(), task, state) };
    })?;
    let (unused, value) = problem.unused_tokens();
    // SAFETY: each item has its own row.
    parallel::items(unused.len() * heads, sizes.value, |row| unsafe { y.row(unused.start * heads + row) }.fill(value));
    Ok(())
}
