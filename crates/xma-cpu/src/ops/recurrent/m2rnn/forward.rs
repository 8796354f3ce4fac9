use super::problem::Problem;
use super::step::{BLOCK, CHUNK, Chunk, Scan};
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::PerTokenMut;

/// Each task is one head of one sequence.
pub fn run(stream: &Stream, problem: &Problem<'_>, call: M2RnnForward<'_>) -> Result<()> {
    let (sizes, heads, y) = (problem.sizes, problem.shape.heads, PerTokenMut::new(call.y));
    let (initial, last) = (call.op.state.map(Row::of), call.final_state.map(RowsMut::flat));
    let checkpoints = call.checkpoints.map(RowsMut::flat);
    let lengths =
        [sizes.chunk().iter().sum(), sizes.weight(), sizes.state(), sizes.block(), CHUNK * sizes.padded_value];
    parallel::tasks_with_scratch(stream, problem.shape.sequences * heads, lengths.iter().sum(), |task, scratch| {
        let [inputs, weight, state, spare, outputs] = split(scratch, lengths);
        let (sequence, head, mut inputs) = (task / heads, task % heads, Chunk::new(sizes, inputs));
        problem.weight.load(head, weight);
        problem.states.load(initial, task, state);
        for (tokens, checkpoint) in problem.chunks(sequence, head) {
            // SAFETY: each chunk of each task has its own checkpoint.
            unsafe { problem.states.store(checkpoints.as_ref(), checkpoint, state) };
            problem.load_chunk(tokens.clone(), head, &mut inputs);
            outputs.fill(0.0);
            for (index, block) in state.chunks_mut(sizes.block()).enumerate() {
                let scan = Scan { sizes, weight, inputs: &inputs, steps: tokens.len(), first: index * BLOCK };
                scan.forward(block, spare, outputs);
            }
            let outputs = Block::dense(outputs, tokens.len(), sizes.padded_value);
            // SAFETY: sequences do not overlap, so each task has its own rows.
            unsafe { y.block(tokens, head) }.assign(outputs, Write::Set);
        }
        // SAFETY: each task has its own final state.
        unsafe { problem.states.store(last.as_ref(), task, state) };
    })?;
    y.fill(problem.sequences.unused());
    Ok(())
}
