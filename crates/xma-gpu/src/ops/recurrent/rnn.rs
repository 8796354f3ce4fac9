//! RNN and GRU, which are one kernel with one gate or three.

use xma_core::ViewMut;

use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{
    CheckedSequences, Sequences, Summed, Tokens, are_regular, both_ways, sum_weight_parts,
};
use crate::ops::recurrent::steps::{Slots, is_small};

use_kernel!("recurrent/rnn.cuh": Gate, RnnArguments, RnnStepArguments);
use_kernel!("recurrent/rnn_tiles.cuh": SEQUENCES);

const TILE: usize = 16;

/// The most tiles across a head on the matrix cores.
const MOST_WIDE: usize = 8;

/// The most weights that a thread of the plain kernels keeps in registers.
const MOST_HELD: usize = 128;

/// Either op's inputs.
pub(super) struct Scan<'a, const GATES: usize> {
    shape: RnnShape,
    /// Each gate's x and weight: the candidate, then forget and reset.
    gates: [(View<'a>, View<'a>); GATES],
    state: Option<View<'a>>,
    cu_seqlens: Option<View<'a>>,
    limit: Option<f32>,
}

/// The kernel of one pass.
struct Plan {
    kernel: Kernel,
    /// Blocks for each head.
    groups: usize,
    backward: bool,
    is_plain: bool,
    /// Whether a GEMM makes the weights' gradients, in place of the scan.
    gemm_dweight: bool,
}

/// A gate's dx, dweight, and how that is written.
type Gradients<'a> = (ViewMut<'a>, Option<ViewMut<'a>>, Write);

impl Gate {
    fn read_from(&mut self, x: View<'_>, weight: View<'_>, heads: usize) {
        self.x = Tokens::of(&x, heads);
        self.weight = AnyFloats::of(&weight);
        self.weight_readers = Divisor::of(heads / weight.shape()[0]);
        self.weight_stride = weight.len() / weight.shape()[0];
    }
}

impl<'a> Scan<'a, 1> {
    pub fn rnn(op: &Rnn<'a>) -> Result<Self> {
        Ok(Self {
            shape: op.shape()?,
            gates: [(op.x, op.weight)],
            state: op.state,
            cu_seqlens: op.cu_seqlens,
            limit: op.gradient_clipping,
        })
    }
}

impl<'a> Scan<'a, 3> {
    pub fn gru(op: &Gru<'a>) -> Result<Self> {
        let gates = op.gates();
        Ok(Self { shape: op.shape()?, gates, state: op.state, cu_seqlens: op.cu_seqlens, limit: op.gradient_clipping })
    }
}

impl<const GATES: usize> Scan<'_, GATES> {
    /// A power of two, and at least a tile.
    fn padded_size(&self, stream: &Stream) -> Result<usize> {
        match self.shape.size {
            size @ ..=Kernel::THREADS => Ok(size.next_power_of_two().max(TILE)),
            size => Err(stream.unsupported(format_args!("a head size of {size}; the most is {}", Kernel::THREADS))),
        }
    }

    /// `others` are the per-token tensors besides each gate's x.
    fn plan(&self, gpu: &Gpu, stream: &Stream, backward: bool, others: &[View<'_>]) -> Result<Plan> {
        let (sequences, dtype, padded) = (self.shape.sequences, others[0].dtype(), self.padded_size(stream)?);
        Ok(self.tiles_plan(gpu, backward, others).unwrap_or_else(|| {
            let (threads, held) = (padded.max(gpu.warp()), padded * GATES * (1 + usize::from(backward)) <= MOST_HELD);
            let name = if backward { "rnn_plain_backward" } else { "rnn_plain_forward" };
            let kernel = kernel!("recurrent/rnn_plain.cu", name, GATES, padded, held, dtype).with_threads(threads);
            Plan { kernel, groups: sequences, backward, is_plain: true, gemm_dweight: true }
        }))
    }

    fn tiles_plan(&self, gpu: &Gpu, backward: bool, others: &[View<'_>]) -> Option<Plan> {
        let (wide, groups, dtype) = (
            self.shape.size.div_ceil(TILE).next_power_of_two(),
            self.shape.sequences.div_ceil(SEQUENCES),
            others[0].dtype(),
        );
        if dtype == DType::F32 || wide > MOST_WIDE {
            return None;
        }
        let gemm_dweight = GATES * wide > 12;
        let shared_bytes = |steps: usize| {
            let chunk = steps * SEQUENCES * wide * TILE * 2;
            let weights = wide * TILE * (wide * TILE + 8) * 2 * if backward && gemm_dweight { GATES } else { 1 };
            let parked = if !gemm_dweight && GATES * wide > 6 { GATES * (wide * TILE).pow(2) * 4 } else { 32 };
            let indices = (2 * GATES + 2 + usize::from(gemm_dweight)) * wide * gpu.warp() * 8;
            weights + if backward { 2 * chunk * (GATES + 2) + parked + indices } else { 2 * chunk * GATES }
        };
        // Long chunks hide the fetches, but no block should have to wait for another's shared memory.
        let resident = (groups * self.shape.heads).div_ceil(gpu.limits.processors);
        let fits =
            |steps: usize| gpu.limits.resident_blocks(shared_bytes(steps)) >= if steps > 4 { resident } else { 1 };
        let steps: usize = [16, 8, 4].into_iter().find(|&steps| fits(steps))?;
        let kernel = match backward {
            true => kernel!("recurrent/rnn_tiles_backward.cu", "rnn_tiles_backward", GATES, steps, gemm_dweight, dtype),
            false => kernel!("recurrent/rnn_tiles_forward.cu", "rnn_tiles_forward", GATES, steps, dtype),
        };
        let tensors = self.gates.iter().map(|(x, _)| *x).chain(others.iter().copied());
        // A regular kernel counts steps in 32 bits.
        let regular = are_regular(tensors, self.shape.heads) && others[0].shape()[1] <= 1 << 30;
        let kernel =
            kernel.with_threads(wide * gpu.warp()).with_planned_shared_bytes(shared_bytes(steps)).with_regular(regular);
        Some(Plan { kernel, groups, backward, is_plain: false, gemm_dweight })
    }

    /// Runs a pass, with `arguments` holding what only that pass has.
    fn launch(
        &self,
        gpu: &Gpu,
        stream: &Stream,
        plan: &Plan,
        y: View<'_>,
        mut arguments: RnnArguments,
    ) -> Result<CheckedSequences> {
        let RnnShape { sequences, heads, size, .. } = self.shape;
        let checked = CheckedSequences::new(gpu, stream, sequences, y.shape()[1], self.cu_seqlens)?;
        let mut copies = Vec::new();
        for (gate, (x, weight)) in arguments.gates.iter_mut().zip(self.gates) {
            let copy = plan.is_plain.then(|| both_ways(stream, weight, plan.backward)).transpose()?;
            gate.read_from(x, copy.as_ref().map_or(weight, Tensor::view), heads);
            copies.push(copy);
        }
        let (y, state, limit) =
            (Tokens::of(&y, heads), AnyFloats::of(&self.state), self.limit.map_or(f32::INFINITY, f32::abs));
        let arguments = RnnArguments { sequences: checked.argument(), y, state, heads, size, limit, ..arguments };
        gpu.launch(plan.kernel, plan.groups * heads, &arguments).map(|()| checked)
    }

    fn forward(&self, gpu: &Gpu, stream: &Stream, y: View<'_>, final_state: &dyn Operand) -> Result<()> {
        let arguments = RnnArguments { new_state: AnyFloats::of(final_state), ..RnnArguments::default() };
        self.launch(gpu, stream, &self.plan(gpu, stream, false, &[y])?, y, arguments)?.fill_tail(gpu, &y)
    }

    pub fn step(&self, gpu: &Gpu, stream: &Stream, pool: &Pool<'_>, y: View<'_>) -> Result<()> {
        let (RnnShape { sequences, heads, size, .. }, padded) = (self.shape, self.padded_size(stream)?);
        let mut scan = RnnArguments {
            sequences: CheckedSequences::even(sequences, y.shape()[1]).argument(),
            y: Tokens::of(&y, heads),
            state: AnyFloats::of(&pool.states),
            heads,
            size,
            ..RnnArguments::default()
        };
        // A kernel is compiled for one dtype of the weights.
        let first = self.gates[0].1.dtype();
        let weights = if self.gates.iter().all(|(_, weight)| weight.dtype() == first) { first } else { DType::F32 };
        let mut copies = Vec::new();
        for (gate, (x, weight)) in scan.gates.iter_mut().zip(self.gates) {
            let copy = (weight.dtype() != weights).then(|| both_ways(stream, weight, false)).transpose()?;
            gate.read_from(x, copy.as_ref().map_or(weight, Tensor::view), heads);
            copies.push(copy);
        }
        let arguments = RnnStepArguments { slots: Slots::of(gpu, stream, pool), by_heads: Divisor::of(heads), scan };
        let wide = padded / TILE;
        if y.dtype() == DType::F32 || wide > MOST_WIDE {
            let held = padded * GATES <= MOST_HELD;
            let kernel = kernel!("recurrent/rnn_plain.cu", "rnn_plain_step", GATES, padded, held, weights, y.dtype());
            return gpu.launch(kernel.with_threads(padded.max(gpu.warp())), sequences * heads, &arguments);
        }
        let addresses = scan.gates.iter().fold(scan.state.address, |all, gate| all | gate.weight.address);
        let per_token = self.gates.iter().map(|(x, _)| *x).chain([y]);
        let blocks = sequences.div_ceil(TILE) * heads;
        let regular = size == padded
            && addresses.is_multiple_of(16)
            && are_regular(per_token.clone(), heads)
            && is_small(gpu, blocks, per_token.chain(self.gates.map(|(_, weight)| weight)));
        let (indexed, states) = (arguments.slots.are_indexed(), pool.states.dtype());
        let kernel =
            kernel!("recurrent/rnn_tiles_step.cu", "rnn_tiles_step", GATES, indexed, states, weights, y.dtype());
        gpu.launch(kernel.with_threads(wide * gpu.warp()).with_regular(regular), blocks, &arguments)
    }

    /// `states` are dfinal_state and dstate.
    fn backward(
        &self,
        gpu: &Gpu,
        stream: &Stream,
        [y, dy]: [View<'_>; 2],
        states: [&dyn Operand; 2],
        gradients: [Gradients<'_>; GATES],
    ) -> Result<()> {
        let RnnShape { tokens, heads, size, .. } = self.shape;
        let others: Vec<_> = [y, dy].into_iter().chain(gradients.iter().map(|(dx, ..)| dx.view())).collect();
        let (plan, [dfinal_state, new_state]) = (self.plan(gpu, stream, true, &others)?, states.map(AnyFloats::of));
        let mut arguments =
            RnnArguments { dy: Tokens::of(&dy, heads), dfinal_state, new_state, ..RnnArguments::default() };
        // Tokens that are in no sequence are not written, and must add nothing to the products.
        let allocate = if self.cu_seqlens.is_some() { Tensor::zeros } else { Tensor::empty };
        let (mut summed, mut scratch) = (Vec::new(), Vec::new());
        for (gate, (dx, dweight, _)) in arguments.gates.iter_mut().zip(&gradients) {
            let dx = Summed::new(stream, dx.view(), heads)?;
            gate.dx = dx.argument();
            summed.push(dx);
            if dweight.is_some() && plan.gemm_dweight {
                let operands = allocate(stream, y.dtype(), &[2, heads, y.shape()[0], y.shape()[1], size])?;
                let operand = |operand| operands.view().select(0, operand)?.transpose(0, 1)?.transpose(1, 2);
                (gate.inputs, gate.slopes) = (Tokens::of(&operand(0)?, heads), Tokens::of(&operand(1)?, heads));
                scratch.push(operands);
            } else if dweight.is_some() {
                let parts = Tensor::empty(stream, DType::F32, &[heads, plan.groups, size, size])?;
                gate.dweight_parts = parts.view().address();
                scratch.push(parts);
            }
        }
        let sequences = self.launch(gpu, stream, &plan, y, arguments)?;
        summed.into_iter().try_for_each(|dx| sequences.finish(gpu, dx))?;

        let dweights = gradients.into_iter().filter_map(|(_, dweight, write)| Some((dweight?, write)));
        dweights.zip(scratch).try_for_each(|((dweight, write), scratch)| {
            if !plan.gemm_dweight {
                return sum_weight_parts(gpu, &scratch, dweight.view(), write);
            }
            // The readers of a shared weight are neighbours, so their tokens make one long sum.
            let operands =
                scratch.view().reshape(&[2, dweight.shape()[0], heads / dweight.shape()[0] * tokens, size])?;
            let mut sum = Tensor::empty(stream, DType::F32, dweight.shape())?;
            Matmul::new(operands.select(0, 0)?.transpose(1, 2)?, operands.select(0, 1)?)
                .forward(sum.view_mut())
                .run(stream)?;
            CopyInto::new(sum.view(), dweight).write(write).run(stream)
        })
    }
}

impl RnnKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<RnnForward<'_>>) -> Result<()> {
        Scan::rnn(&call.op)?.forward(self, stream, call.y.view(), &call.final_state)
    }

    fn backward(&self, stream: &Stream, call: Checked<RnnBackward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let gradients = [(call.dx, call.dweight, call.dweight_write)];
        Scan::rnn(&call.op)?.backward(self, stream, [call.y, call.dy], [&call.dfinal_state, &call.dstate], gradients)
    }
}

impl GruKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<GruForward<'_>>) -> Result<()> {
        Scan::gru(&call.op)?.forward(self, stream, call.y.view(), &call.final_state)
    }

    fn backward(&self, stream: &Stream, call: Checked<GruBackward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let gradients = [
            (call.dx, call.dweight, call.dweight_write),
            (call.dforget_x, call.dforget_weight, call.dforget_weight_write),
            (call.dreset_x, call.dreset_weight, call.dreset_weight_write),
        ];
        Scan::gru(&call.op)?.backward(self, stream, [call.y, call.dy], [&call.dfinal_state, &call.dstate], gradients)
    }
}
