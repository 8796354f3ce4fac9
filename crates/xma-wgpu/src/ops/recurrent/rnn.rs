//! `rnn` and `gru`, which is an RNN with two more gates.

use super::bands::{Bands, gradient_limit};
use crate::ops::basic::matmul::Product;
use crate::ops::prelude::*;

/// The tokens in one f32 sum of a weight's gradient.
const RUN_LENGTH: usize = 512;

struct Cell<'a> {
    shape: RnnShape,
    /// Of the candidate, and then of a GRU's forget and reset gates.
    inputs: Vec<View<'a>>,
    weights: Vec<View<'a>>,
    state: Option<View<'a>>,
    cu_seqlens: Option<View<'a>>,
    clipping: Option<f32>,
}

/// A gate's dx, its dweight, and how that is written.
type GateGradients<'a> = (View<'a>, Option<View<'a>>, Write);

impl<'a> Cell<'a> {
    fn of_rnn(op: &Rnn<'a>) -> Result<Self> {
        let (inputs, weights) = (vec![op.x], vec![op.weight]);
        Ok(Self {
            shape: op.shape()?,
            inputs,
            weights,
            state: op.state,
            cu_seqlens: op.cu_seqlens,
            clipping: op.gradient_clipping,
        })
    }

    fn of_gru(op: &Gru<'a>) -> Result<Self> {
        let (inputs, weights) = op.gates().into_iter().unzip();
        Ok(Self {
            shape: op.shape()?,
            inputs,
            weights,
            state: op.state,
            cu_seqlens: op.cu_seqlens,
            clipping: op.gradient_clipping,
        })
    }

    /// The plan, the sequences, and a thread's iterations for each step.
    fn plan(&self, gpu: &Wgpu, stream: &Stream, is_backward: bool) -> Result<(Bands, Sequences, usize)> {
        let bands = Bands::of_one_row(stream, self.shape.size, self.weights.len(), 1 + usize::from(is_backward))?;
        let step_iterations = 2 * self.weights.len() * if bands.slices > 1 { 10 } else { bands.quads } + 8;
        Ok((bands, Sequences::new(gpu, stream, self.inputs[0], self.cu_seqlens)?, step_iterations))
    }

    fn describe(&self, launch: Launch<'a>) -> Launch<'a> {
        let input =
            |gate: usize| self.inputs.get(gate).map(|&x| Operand::tokens(x, self.shape.heads)).unwrap_or_default();
        launch
            .reads("x", input(0))
            .reads("forget_x", input(1))
            .reads("reset_x", input(2))
            .count("size", self.shape.size)
    }

    fn forward(&self, gpu: &Wgpu, stream: &Stream, y: View<'_>, final_state: Option<View<'_>>) -> Result<()> {
        let (RnnShape { heads, size, .. }, (bands, sequences, step_iterations)) =
            (self.shape, self.plan(gpu, stream, false)?);
        let scratch = Scratch::new(stream, [&bands.weights_shape(heads), &[sequences.count, heads, size]])?;
        let [weights, carry] = scratch.views()?;
        bands.lay_out(gpu, &self.weights, weights)?;
        gpu.assign(self.state, carry)?;
        let launch = self.describe(bands.describe(gpu, gpu.kernel("recurrent/rnn", "forward"), weights));
        let launch = launch.writes("y", Operand::strided(y)).writes("carry", carry).reads("dy", None);
        let launch = launch.constant("INPUTS", self.inputs.len()).in_packs(&["x", "forget_x", "reset_x"]);
        for segment in sequences.segments(LOOP_BUDGET / step_iterations) {
            sequences.scan(&launch, segment, step_iterations, sequences.count * heads)?;
        }
        sequences.fill_tail(gpu, y)?;
        gpu.assign(carry, final_state)
    }

    fn backward(
        &self,
        gpu: &Wgpu,
        stream: &Stream,
        [y, dy]: [View<'_>; 2],
        [dfinal_state, dstate]: [Option<View<'_>>; 2],
        gates: &[GateGradients<'_>],
    ) -> Result<()> {
        let (RnnShape { heads, size, .. }, (bands, sequences, step_iterations)) =
            (self.shape, self.plan(gpu, stream, true)?);
        let (weights, state) = (bands.weights_shape(heads), [sequences.count, heads, size]);
        let (batch, length, planes) = (y.shape()[0], y.shape()[1], [gates.len(), gates.len().min(2)]);
        // The scratch holds a window of the length: all of it, if that fits in a binding.
        let fixed = weights.iter().product::<usize>() + 2 * state.iter().product::<usize>();
        let room = (gpu.most_bound_bytes(DType::F32.size()) / DType::F32.size()).saturating_sub(fixed);
        let widest = (room / (planes.iter().sum::<usize>() * batch * heads * size)).clamp(1, length);
        let [slopes, factors] = planes.map(|planes| [planes, batch * widest, heads, size]);
        let scratch = Scratch::new(stream, [&weights, &state, &state, &slopes, &factors])?;
        let [weights, initial, carry, slopes, factors] = scratch.views()?;
        let dweights = Tensor::empty(stream, DType::F32, &[gates.len(), heads, size * size])?;
        bands.lay_out(gpu, &self.weights, weights)?;
        gpu.assign(self.state, initial)?;
        gpu.assign(dfinal_state, carry)?;
        let launch = (self.describe(bands.describe(gpu, gpu.kernel("recurrent/rnn", "backward"), weights)))
            .reads("y", Operand::strided(y))
            .reads("dy", Operand::strided(dy))
            .reads("initial", initial)
            .writes("carry", carry)
            .writes("slopes", slopes)
            .writes("factors", factors)
            .constant("INPUTS", self.inputs.len() + 2)
            .in_packs(&["x", "forget_x", "reset_x", "y", "dy"])
            .count("slots", batch * widest)
            .float("limit", gradient_limit(self.clipping));
        for start in (0..length).step_by(widest).rev() {
            if self.cu_seqlens.is_some() {
                // The sums below run over the tokens that no sequence has too.
                gpu.zero(slopes).and_then(|()| gpu.zero(factors))?;
            }
            let width = widest.min(length - start);
            let window = Sequences::new(gpu, stream, y.narrow(1, start, width)?, None)?;
            let launch = launch.clone().count("window_start", start).count("window", width);
            for segment in window.segments(LOOP_BUDGET / step_iterations).rev() {
                sequences.scan(&launch, segment, step_iterations, sequences.count * heads)?;
            }
            let write = if start + width == length { Write::Set } else { Write::Add };
            for (gate, &(dx, dweight, _)) in gates.iter().enumerate() {
                let [factors, slopes] = [(factors, gate.min(1)), (slopes, gate)]
                    .map(|(planes, plane)| planes.select(0, plane)?.narrow(0, 0, window.tokens));
                let (factors, slopes) = (factors?, slopes?);
                window.sum_parts(gpu, window.whole(), slopes, dx.narrow(1, start, width)?)?;
                if dweight.is_some() {
                    sum_outer_products(gpu, stream, [factors, slopes], dweights.view().select(0, gate)?, write)?;
                }
            }
        }
        for (gate, &(dx, dweight, write)) in gates.iter().enumerate() {
            sequences.fill_tail(gpu, dx)?;
            dweight.map_or(Ok(()), |dweight| gpu.add_up(stream, dweights.view().select(0, gate)?, dweight, write))?;
        }
        gpu.assign(carry, dstate)
    }
}

/// Writes each head's sum over the tokens of `a bᵀ`. Both are `[tokens, heads, size]`. The tokens are dealt out to runs,
/// since one long sum would lose digits and keep only one workgroup busy.
fn sum_outer_products(gpu: &Wgpu, stream: &Stream, [a, b]: [View<'_>; 2], sums: View<'_>, write: Write) -> Result<()> {
    let [tokens, heads, size] = [0, 1, 2].map(|axis| a.shape()[axis]);
    let runs = tokens.div_ceil(RUN_LENGTH.max(size));
    let (length, left_over) = (tokens / runs, tokens % runs);
    let parts = Tensor::empty(stream, DType::F32, &[runs + usize::from(left_over > 0), heads * size * size])?;
    let multiply = |first: usize, length: usize, first_run: usize, runs: usize| {
        let [a, b] =
            [a, b].map(|x| x.narrow(0, first, length * runs)?.reshape(&[length, runs * heads, size])?.transpose(0, 1));
        let sums = parts.view().narrow(0, first_run, runs)?.reshape(&[runs * heads, size, size])?;
        Product::new(a?.transpose(1, 2)?, b?, sums).run(gpu, stream)
    };
    multiply(0, length, 0, runs)?;
    if left_over > 0 {
        multiply(tokens - left_over, left_over, runs, 1)?;
    }
    gpu.add_up(stream, parts.view(), sums, write)
}

impl RnnKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<RnnForward<'_>>) -> Result<()> {
        Cell::of_rnn(&call.op)?.forward(self, stream, call.y.view(), view_of(&call.final_state))
    }

    fn backward(&self, stream: &Stream, call: Checked<RnnBackward<'_>>) -> Result<()> {
        let gates = [(call.dx.view(), view_of(&call.dweight), call.dweight_write)];
        Cell::of_rnn(&call.op)?.backward(
            self,
            stream,
            [call.y, call.dy],
            [call.dfinal_state, view_of(&call.dstate)],
            &gates,
        )
    }
}

impl GruKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<GruForward<'_>>) -> Result<()> {
        Cell::of_gru(&call.op)?.forward(self, stream, call.y.view(), view_of(&call.final_state))
    }

    fn backward(&self, stream: &Stream, call: Checked<GruBackward<'_>>) -> Result<()> {
        let gates = [
            (call.dx.view(), view_of(&call.dweight), call.dweight_write),
            (call.dforget_x.view(), view_of(&call.dforget_weight), call.dforget_weight_write),
            (call.dreset_x.view(), view_of(&call.dreset_weight), call.dreset_weight_write),
        ];
        Cell::of_gru(&call.op)?.backward(
            self,
            stream,
            [call.y, call.dy],
            [call.dfinal_state, view_of(&call.dstate)],
            &gates,
        )
    }
}
