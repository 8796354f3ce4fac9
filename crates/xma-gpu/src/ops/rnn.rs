//! RNN and GRU, which are one kernel with one gate or three. The structs mirror kernels/rnn.cu.

use xma_core::ViewMut;

use super::prelude::*;
use crate::sequences::{Sequences, SequencesArgument, Summed, Tokens, both_ways};

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Gate {
    x: Tokens,
    dx: Tokens,
    weight: u64,
    weight_readers: usize,
    inputs: u64,
    slopes: u64,
}

#[derive(Default)]
#[repr(C)]
struct Arguments {
    sequences: SequencesArgument,
    gates: [Gate; 3],
    y: Tokens,
    dy: Tokens,
    state: AnyFloats,
    dfinal_state: AnyFloats,
    new_state: AnyFloats,
    tokens: usize,
    heads: usize,
    size: usize,
    limit: f32,
}

/// Either op's inputs.
struct Scan<'a, const GATES: usize> {
    shape: RnnShape,
    /// Each gate's x and weight: the candidate, then forget and reset.
    gates: [(View<'a>, View<'a>); GATES],
    state: Option<View<'a>>,
    cu_seqlens: Option<View<'a>>,
    limit: Option<f32>,
}

/// A gate's dx, dweight, and how that is written.
type Gradients<'a> = (ViewMut<'a>, Option<ViewMut<'a>>, Write);

impl<'a> Scan<'a, 1> {
    fn rnn(op: &Rnn<'a>) -> Result<Self> {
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
    fn gru(op: &Gru<'a>) -> Result<Self> {
        let gates = [(op.x, op.weight), (op.forget_x, op.forget_weight), (op.reset_x, op.reset_weight)];
        Ok(Self { shape: op.shape()?, gates, state: op.state, cu_seqlens: op.cu_seqlens, limit: op.gradient_clipping })
    }
}

impl<const GATES: usize> Scan<'_, GATES> {
    /// Runs a pass, with `arguments` holding what only that pass has.
    fn launch(
        &self,
        gpu: &Gpu,
        stream: &Stream,
        backward: bool,
        y: View<'_>,
        mut arguments: Arguments,
    ) -> Result<Sequences> {
        let RnnShape { sequences, tokens, heads, size, .. } = self.shape;
        if size > Kernel::THREADS {
            return Err(stream.unsupported(format_args!("a head size of {size}; the most is {}", Kernel::THREADS)));
        }
        let checked = Sequences::new(gpu, stream, sequences, y.shape()[1], self.cu_seqlens)?;
        let weights =
            self.gates.iter().map(|(_, weight)| both_ways(stream, *weight, backward)).collect::<Result<Vec<_>>>()?;
        for ((gate, (x, _)), weight) in arguments.gates.iter_mut().zip(self.gates).zip(&weights) {
            *gate = Gate {
                x: Tokens::of(&x, heads),
                weight: weight.view().address(),
                weight_readers: heads / weight.shape()[0],
                ..*gate
            };
        }
        let (y_tokens, state, limit) =
            (Tokens::of(&y, heads), AnyFloats::of(&self.state), self.limit.map_or(f32::INFINITY, f32::abs));
        let arguments =
            Arguments { sequences: checked.argument(), y: y_tokens, state, tokens, heads, size, limit, ..arguments };

        let padded = size.next_power_of_two().max(16);
        let (threads, held) = (padded.max(gpu.wave()), padded * GATES * (1 + usize::from(backward)) <= 128);
        let kernel =
            kernel!("rnn.cu", if backward { "rnn_backward" } else { "rnn_forward" }, GATES, padded, held, y.dtype());
        let shared_bytes = (4 + (GATES + 2) * 8) * threads * 4;
        gpu.launch(kernel.with_threads(threads).with_shared_bytes(shared_bytes), sequences * heads, &arguments)
            .map(|()| checked)
    }

    fn forward(&self, gpu: &Gpu, stream: &Stream, y: View<'_>, final_state: &dyn Operand) -> Result<()> {
        self.launch(gpu, stream, false, y, Arguments { new_state: AnyFloats::of(final_state), ..Arguments::default() })?
            .fill_tail(gpu, &y)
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
        let [dfinal_state, new_state] = states.map(AnyFloats::of);
        let mut arguments = Arguments { dy: Tokens::of(&dy, heads), dfinal_state, new_state, ..Arguments::default() };
        // Tokens that are in no sequence are not written, and must add nothing to the products.
        let allocate = if self.cu_seqlens.is_some() { Tensor::zeros } else { Tensor::empty };
        let (mut summed, mut sides) = (Vec::new(), Vec::new());
        for (gate, (dx, dweight, _)) in arguments.gates.iter_mut().zip(&gradients) {
            let both = allocate(stream, y.dtype(), &[2, if dweight.is_some() { heads } else { 0 }, tokens, size])?;
            let dx = Summed::new(stream, dx.view(), heads)?;
            (gate.dx, gate.inputs, gate.slopes) =
                (dx.argument(), both.view().address(), both.view().select(0, 1)?.address());
            summed.push(dx);
            sides.push(both);
        }
        let sequences = self.launch(gpu, stream, true, y, arguments)?;
        summed.into_iter().try_for_each(|dx| sequences.finish(gpu, dx))?;

        for ((_, dweight, write), sides) in gradients.into_iter().zip(sides) {
            let Some(dweight) = dweight else { continue };
            // The readers of a shared weight are neighbours, so their tokens make one long sum.
            let sides = sides.view().reshape(&[2, dweight.shape()[0], heads / dweight.shape()[0] * tokens, size])?;
            let mut sum = Tensor::empty(stream, DType::F32, dweight.shape())?;
            Matmul::new(sides.select(0, 0)?.transpose(1, 2)?, sides.select(0, 1)?)
                .forward(sum.view_mut())
                .run(stream)?;
            CopyInto::new(sum.view(), dweight).write(write).run(stream)?;
        }
        Ok(())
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
