//! Recurrent mixers over a pool of states. Single tokens go through an op's step, and prompts through its scan.

use xma::ops::*;
use xma::{DType, Result, Tensor, View, ViewMut};

use super::LanguageModel;
use super::description::{Cell, Convolution, Decay, GatedNorm, Heads, Recurrent};
use super::forward::{Normed, Run};

/// The projection's rows start on multiples of this many elements, which the fastest kernels need.
const ROW_ALIGNMENT: usize = 8;

/// Runs `$scan` for a [`Run`], as itself or within `$step`, and updates the pool.
macro_rules! advance {
    ($step:ident, $scan:expr, $run:expr, $pool:expr, $y:expr) => {{
        let stream = &$pool.stream().clone();
        match *$run {
            Run::Steps { slots, is_new, .. } => {
                $step::new($scan).slots(slots).is_new(is_new).forward($pool.view_mut(), $y).run(stream)
            }
            Run::Scan { slot, is_new, .. } => {
                let state = $pool.view_mut().narrow(0, slot, 1)?;
                let mut last = Tensor::empty(stream, DType::F32, state.shape())?;
                let scan = $scan.state((!is_new).then_some(state.view()));
                scan.forward($y).final_state(last.view_mut()).run(stream)?;
                CopyInto::new(last.view(), state).run(stream)
            }
        }
    }};
}

/// A run's rows of a view `[tokens, ...]`, as `[batch, length, ...]`.
macro_rules! rows_of {
    ($run:expr, $view:expr) => {{
        let (tokens, batch) = match $run {
            Run::Steps { tokens, .. } => (tokens, [tokens.len(), 1]),
            Run::Scan { tokens, .. } => (tokens, [1, tokens.len()]),
        };
        let rows = $view.narrow(0, tokens.start, tokens.len())?;
        let shape = [&batch, &rows.shape()[1..]].concat();
        rows.reshape(&shape)?
    }};
}

/// A mixer's projection, and what has been made of its columns.
struct Columns<'a> {
    projected: View<'a>,
    /// Each with the first of the columns that it stands for, and their number.
    replaced: Vec<(usize, usize, Tensor)>,
}

impl Columns<'_> {
    /// `[tokens, count, size]`.
    fn of(&self, heads: Heads) -> Result<View<'_>> {
        let (tokens, width) = (self.projected.shape()[0], heads.count * heads.size);
        let replaced = self.replaced.iter().find(|(start, len, _)| (*start..start + len).contains(&heads.start));
        match (replaced, heads.widening) {
            (Some((.., wide)), Some((linear, count))) => wide.view().reshape(&[tokens, count, linear.outputs / count]),
            (Some((start, _, made)), None) => {
                made.view().narrow(1, heads.start - start, width)?.reshape(&[tokens, heads.count, heads.size])
            }
            (None, _) => self.projected.narrow(1, heads.start, width)?.reshape(&[tokens, heads.count, heads.size]),
        }
    }

    /// Puts `make(columns)`, which is `[tokens, outputs]`, in the place of some columns.
    fn replace(
        &mut self,
        columns: std::ops::Range<usize>,
        mut made: Tensor,
        make: impl FnOnce(View<'_>, ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        make(self.projected.narrow(1, columns.start, columns.len())?, made.view_mut())?;
        self.replaced.push((columns.start, columns.len(), made));
        Ok(())
    }
}

impl LanguageModel {
    /// Returns what the output projection reads. `pools` has the recurrence's states, and then any convolution's.
    pub(super) fn recur(
        &self,
        mixer: &Recurrent,
        input: Normed<'_>,
        runs: &[Run<'_>],
        pools: &mut [Tensor],
    ) -> Result<Tensor> {
        let (stream, tokens, outputs) = (self.stream(), input.x.shape()[0], mixer.input.outputs);
        // A gated step works in f32 and waits for its states, so rounding its inputs would only lose accuracy.
        let is_gated_step = matches!(mixer.cell, Cell::Delta { .. } | Cell::Mamba2 { .. })
            && runs.iter().all(|run| matches!(run, Run::Steps { .. }));
        let dtype = if is_gated_step { DType::F32 } else { self.activations() };
        let mut projected = Tensor::empty(stream, dtype, &[tokens, outputs.next_multiple_of(ROW_ALIGNMENT)])?;
        self.project_normed(mixer.input, input).forward(projected.view_mut().narrow(1, 0, outputs)?).run(stream)?;
        let mut columns = Columns { projected: projected.view(), replaced: Vec::new() };
        if let Some(convolution) = &mixer.convolution {
            let convolved = Tensor::empty(stream, dtype, &[tokens, convolution.columns.len()])?;
            columns.replace(convolution.columns.clone(), convolved, |x, mut y| {
                runs.iter().try_for_each(|run| self.convolve(convolution, run, x, &mut pools[1], y.reborrow()))
            })?;
        }
        self.make_gates(mixer, &mut columns)?;

        let Heads { count, size, .. } = mixer.cell.values();
        let mut y = Tensor::empty(stream, dtype, &[tokens, count, size])?;
        for run in runs {
            self.scan(&mixer.cell, run, &columns, &mut pools[0], rows_of!(run, y.view_mut()))?;
        }
        if let Some(gated_norm) = &mixer.gated_norm {
            y = self.gated_norm(gated_norm, y.view(), columns.of(gated_norm.gate)?)?;
        }
        y.reshape(&[tokens, count * size])
    }

    fn convolve(&self, it: &Convolution, run: &Run<'_>, x: View<'_>, pool: &mut Tensor, y: ViewMut<'_>) -> Result<()> {
        let scan = CausalConv1d::new(rows_of!(run, x), self.weight(it.weight).select(1, 0)?);
        let scan = scan.bias(it.bias.map(|bias| self.weight(bias))).activation(it.activation);
        advance!(CausalConv1dStep, scan, run, pool, rows_of!(run, y))
    }

    /// Those that the scans do not make themselves.
    fn make_gates(&self, mixer: &Recurrent, columns: &mut Columns<'_>) -> Result<()> {
        let (stream, tokens) = (self.stream(), columns.projected.shape()[0]);
        let mut gates = Vec::from_iter(mixer.gated_norm.map(|norm| norm.gate));
        match mixer.cell {
            Cell::Delta { decay, .. } => gates.push(decay.input),
            Cell::M2Rnn { forget, .. } => {
                // 16 bits cannot tell long memories apart.
                let gate = Tensor::empty(stream, DType::F32, &[tokens, forget.count])?;
                columns.replace(forget.start..forget.end(), gate, |x, y| {
                    Activate::new(x, Activation::Sigmoid).forward(y).run(stream)
                })?;
            }
            _ => {}
        }
        for (gate, (linear, _)) in gates.into_iter().filter_map(|gate| Some((gate, gate.widening?))) {
            let wide = self.scratch(&[tokens, linear.outputs])?;
            columns.replace(gate.start..gate.end(), wide, |x, y| self.project(linear, x).forward(y).run(stream))?;
        }
        Ok(())
    }

    fn scan(&self, cell: &Cell, run: &Run<'_>, columns: &Columns<'_>, pool: &mut Tensor, y: ViewMut<'_>) -> Result<()> {
        let heads = |heads| -> Result<View<'_>> { Ok(rows_of!(run, columns.of(heads)?)) };
        let three = |[a, b, c]: [Heads; 3]| -> Result<_> { Ok([heads(a)?, heads(b)?, heads(c)?]) };
        let scalars = |of| heads(of)?.select(3, 0);
        let gated = match *cell {
            Cell::Rnn { x, weight } => {
                return advance!(RnnStep, Rnn::new(heads(x)?, self.weight(weight)), run, pool, y);
            }
            Cell::Gru { inputs, weights } => {
                let ([x, forget_x, reset_x], [weight, forget, reset]) =
                    (three(inputs)?, weights.map(|id| self.weight(id)));
                return advance!(GruStep, Gru::new(x, weight, forget_x, forget, reset_x, reset), run, pool, y);
            }
            Cell::M2Rnn { qkv, forget, weight } => {
                let [q, k, v] = three(qkv)?;
                return advance!(M2RnnStep, M2Rnn::new(q, k, v, self.weight(weight), scalars(forget)?), run, pool, y);
            }
            Cell::LinearAttention { qkv } => three(qkv).map(|[q, k, v]| GatedScan::new(q, k, v))?,
            Cell::Delta { qkv, decay, beta } => {
                let ([q, k, v], per_channel) = (three(qkv)?, decay.input.widening.is_some());
                let scan = GatedScan::new(q, k, v).normalize_qk(true).beta(scalars(beta)?).beta_sigmoid(1.0);
                let input = if per_channel { heads(decay.input)? } else { scalars(decay.input)? };
                self.decaying(scan.decay(input).per_channel(per_channel), decay)
            }
            Cell::Mamba2 { xbc, decay, skip, step_limits: [least, most] } => {
                let [x, b, c] = three(xbc)?;
                let scan = GatedScan::mamba2(x, scalars(decay.input)?, self.weight(decay.a_log), b, c);
                self.decaying(scan.skip(self.weight(skip)).min_step(least).max_step(most), decay)
            }
        };
        advance!(GatedStep, gated, run, pool, y)
    }

    fn decaying<'a>(&'a self, scan: GatedScan<'a>, decay: Decay) -> GatedScan<'a> {
        scan.decay_bias(self.weight(decay.bias)).softplus(true).decay_rate(self.weight(decay.a_log)).log_rate(true)
    }

    /// `x` and `gate` are `[tokens, heads, size]`.
    fn gated_norm(&self, it: &GatedNorm, x: View<'_>, gate: View<'_>) -> Result<Tensor> {
        let width = x.shape()[1] * x.shape()[2];
        let shape = if it.groups.is_some() { &[x.shape()[0], width] } else { x.shape() };
        let mut y = self.scratch(shape)?;
        RmsNorm::new(x.reshape(shape)?, it.norm.eps)
            .weight(self.weight(it.norm.weight))
            .gate(gate.reshape(shape)?)
            .activation(it.activation)
            .norm_before_gate(it.groups.is_none())
            .group_size(it.groups.map(|groups| width / groups))
            .forward(y.view_mut())
            .run(self.stream())?;
        Ok(y)
    }
}
