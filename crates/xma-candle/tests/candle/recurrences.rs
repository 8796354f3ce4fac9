use candle_core::{CpuStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor};
use xma_candle::RecurrentOutput;
use xma_candle::ops::{GatedScan, Gru, LinearAttention, M2Rnn, Rnn};

use crate::compare::compare;
use crate::plain::{sigmoid, to_heads};

const HEADS: usize = 4;
const LIMIT: f32 = 0.5;

/// Two sequences with no options, or three packed ones, of which one is empty, with every option.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Batch,
    Packed,
}

impl Form {
    fn offsets(self) -> &'static [u32] {
        if self == Self::Packed { &[0, 4, 4, 6] } else { &[0, 3, 6] }
    }

    fn tokens(self, trailing: &[usize]) -> Vec<usize> {
        [if self == Self::Packed { &[6] } else { &[2, 3][..] }, trailing].concat()
    }

    /// The state, if this form has one, is the last input.
    fn compare(
        self,
        shapes: &[&[usize]],
        state: &[usize],
        ours: impl Fn(&[Tensor], Option<&Tensor>, Option<&Tensor>) -> Result<RecurrentOutput>,
        step: impl Fn(&[Tensor], Token, &Tensor) -> Result<[Tensor; 2]>,
    ) -> Result<()> {
        let (packed, states) = (self == Self::Packed, [&[3], state].concat());
        let all: Vec<_> = shapes.iter().copied().chain(packed.then_some(&states[..])).collect();
        let ours = |t: &[Tensor]| {
            let offsets = Tensor::new(self.offsets(), t[0].device())?;
            ours(t, t.get(shapes.len()), packed.then_some(&offsets)).map(|out| vec![out.y, out.final_state])
        };
        compare(&all, &ours, &|t| {
            let (mut ys, mut finals) = (vec![], vec![]);
            for (sequence, range) in self.offsets().windows(2).enumerate() {
                let zeros = || Tensor::zeros(state, DType::F64, &Device::Cpu);
                let mut state = t.get(shapes.len()).map_or_else(zeros, |states| states.get(sequence))?;
                for index in range[0]..range[1] {
                    let [y, next] = step(t, Token(self, index as usize), &state)?;
                    ys.push(y);
                    state = next;
                }
                finals.push(state);
            }
            Ok(vec![Tensor::stack(&ys, 0)?.reshape(self.tokens(ys[0].dims()))?, Tensor::stack(&finals, 0)?])
        })
    }

    fn limit(self) -> Option<f32> {
        (self == Self::Packed).then_some(LIMIT)
    }

    fn clipped(self, state: Tensor) -> Result<Tensor> {
        if self == Self::Packed { state.contiguous()?.apply_op1(ClipGradient) } else { Ok(state) }
    }
}

struct Token(Form, usize);

impl Token {
    fn of(&self, input: &Tensor) -> Result<Tensor> {
        let flat = if self.0 == Form::Packed { input.clone() } else { input.flatten_to(1)? };
        to_heads(&flat.get(self.1)?, 0, HEADS)
    }
}

struct ClipGradient;

impl CustomOp1 for ClipGradient {
    fn name(&self) -> &'static str {
        "clip_gradient"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((storage.clone(), layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        gradient.clamp(-LIMIT, LIMIT).map(Some)
    }
}

/// Each head's vector times its matrix.
fn times(vector: &Tensor, matrix: &Tensor) -> Result<Tensor> {
    vector.unsqueeze(1)?.matmul(&to_heads(matrix, 0, HEADS)?)?.squeeze(1)
}

fn outer(k: &Tensor, v: &Tensor) -> Result<Tensor> {
    k.unsqueeze(2)?.broadcast_mul(&v.unsqueeze(1)?)
}

/// `gate · old + (1 − gate) · new`
fn blend(gate: &Tensor, old: &Tensor, new: &Tensor) -> Result<Tensor> {
    old.broadcast_mul(gate)? + new.broadcast_mul(&(1.0 - gate)?)?
}

#[test]
fn rnn() -> Result<()> {
    [Form::Batch, Form::Packed].into_iter().try_for_each(|form| {
        form.compare(
            &[&form.tokens(&[2, 5]), &[4, 5, 5]],
            &[4, 5],
            |t, state, offsets| {
                xma_candle::rnn(Rnn::new(&t[0], &t[1]).state(state).cu_seqlens(offsets).gradient_clipping(form.limit()))
            },
            |t, token, state| {
                let state = form.clipped((times(state, &t[1])? + token.of(&t[0])?)?.tanh()?)?;
                Ok([state.clone(), state])
            },
        )
    })
}

#[test]
fn gru() -> Result<()> {
    [Form::Batch, Form::Packed].into_iter().try_for_each(|form| {
        let (x, shared_x) = (&form.tokens(&[4, 5]), &form.tokens(&[2, 5]));
        form.compare(
            &[x, &[4, 5, 5], x, &[2, 5, 5], shared_x, &[4, 5, 5]],
            &[4, 5],
            |t, state, offsets| {
                let op = Gru::new(&t[0], &t[1], &t[2], &t[3], &t[4], &t[5]);
                xma_candle::gru(op.state(state).cu_seqlens(offsets).gradient_clipping(form.limit()))
            },
            |t, token, state| {
                let forget = sigmoid(&(times(state, &t[3])? + token.of(&t[2])?)?)?;
                let reset = sigmoid(&(times(state, &t[5])? + token.of(&t[4])?)?)?;
                let candidate = (times(&(reset * state)?, &t[1])? + token.of(&t[0])?)?.tanh()?;
                let state = form.clipped(blend(&forget, state, &candidate)?)?;
                Ok([state.clone(), state])
            },
        )
    })
}

#[test]
fn m2rnn() -> Result<()> {
    [Form::Batch, Form::Packed].into_iter().try_for_each(|form| {
        let keys = &form.tokens(&[2, 3]);
        form.compare(
            &[keys, keys, &form.tokens(&[4, 5]), &[4, 5, 5], &form.tokens(&[4])],
            &[4, 3, 5],
            |t, state, offsets| {
                let op = M2Rnn::new(&t[0], &t[1], &t[2], &t[3], &t[4].abs()?);
                xma_candle::m2rnn(op.state(state).cu_seqlens(offsets).gradient_clipping(form.limit()))
            },
            |t, token, state| {
                let z = (state.matmul(&t[3])? + outer(&token.of(&t[1])?, &token.of(&t[2])?)?)?.tanh()?;
                let state = form.clipped(blend(&token.of(&t[4])?.abs()?.reshape((HEADS, 1, 1))?, state, &z)?)?;
                Ok([times(&token.of(&t[0])?, &state)?, state])
            },
        )
    })
}

#[test]
fn gated_scan() -> Result<()> {
    [Form::Batch, Form::Packed].into_iter().try_for_each(|form| {
        form.compare(
            &[
                &form.tokens(&[2, 4]),
                &form.tokens(&[2, 4]),
                &form.tokens(&[4, 5]),
                &form.tokens(&[4]),
                &form.tokens(&[4]),
            ],
            &[4, 4, 5],
            |t, state, offsets| {
                let op = GatedScan::new(&t[0], &t[1], &t[2]).decay(&t[3]).beta(&t[4]);
                xma_candle::gated_scan(op.state(state).cu_seqlens(offsets).max_step(0.0).beta_sigmoid(0.25))
            },
            |t, token, state| {
                let of_heads = |gate: &Tensor| token.of(&gate.unsqueeze(gate.rank())?);
                let state = state.broadcast_mul(&of_heads(&t[3])?.minimum(0.0)?.exp()?.unsqueeze(2)?)?;
                let (k, beta) = (token.of(&t[1])?, ((of_heads(&t[4])?.neg()?.exp()? + 1.0)?.recip()? * 0.25)?);
                let written = (token.of(&t[2])? - times(&k, &state)?)?.broadcast_mul(&beta)?;
                let state = (state + outer(&k, &written)?)?;
                Ok([(times(&token.of(&t[0])?, &state)? * 0.5)?, state])
            },
        )
    })
}

#[test]
fn linear_attention() -> Result<()> {
    [(Form::Batch, None), (Form::Packed, Some(0.75))].into_iter().try_for_each(|(form, scale)| {
        form.compare(
            &[&form.tokens(&[4, 4]), &form.tokens(&[2, 4]), &form.tokens(&[1, 5])],
            &[4, 4, 5],
            |t, state, offsets| {
                let op = LinearAttention::new(&t[0], &t[1], &t[2]);
                xma_candle::linear_attention(op.state(state).cu_seqlens(offsets).scale(scale))
            },
            |t, token, state| {
                let state = (state + outer(&token.of(&t[1])?, &token.of(&t[2])?)?)?;
                Ok([(times(&token.of(&t[0])?, &state)? * f64::from(scale.unwrap_or(0.5)))?, state])
            },
        )
    })
}
