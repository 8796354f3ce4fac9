//! How the functions behave within candle's graph.

use candle_core::{CpuStorage, CudaStorage, CustomOp1, DType, Device, Layout, Result, Shape, Tensor, Var};
use xma_candle::RecurrentOutput;
use xma_candle::ops::{Attention, M2Rnn, RmsNorm, Rnn};

use crate::compare::compare;
use crate::support::{assert_close, device, random, values};

/// Longer than the interval between checkpoints.
const M2RNN: [&[usize]; 5] = [&[1, 70, 2, 4], &[1, 70, 2, 4], &[1, 70, 2, 3], &[2, 3, 3], &[1, 70, 2]];

fn variables(device: &Device) -> Result<Vec<Tensor>> {
    let variable = |(seed, shape)| Ok(Var::from_tensor(&(random(seed, shape, device)?.abs()? * 0.5)?)?.into_inner());
    M2RNN.into_iter().enumerate().map(variable).collect()
}

fn m2rnn(t: &[Tensor], start: usize, len: usize, state: Option<&Tensor>) -> Result<RecurrentOutput> {
    let part = |index: usize| t[index].narrow(1, start, len);
    xma_candle::m2rnn(M2Rnn::new(&part(0)?, &part(1)?, &part(2)?, &t[3], &part(4)?).state(state))
}

fn gradients(loss: &Tensor, t: &[Tensor]) -> Result<Tensor> {
    let store = loss.backward()?;
    Tensor::cat(&t.iter().map(|input| store.get(input).unwrap().flatten_all()).collect::<Result<Vec<_>>>()?, 0)
}

#[test]
fn a_state_carries_gradients_from_call_to_call() -> Result<()> {
    let device = device()?;
    let t = variables(&device)?;
    let first = m2rnn(&t, 0, 37, None)?;
    let second = m2rnn(&t, 37, 33, Some(&first.final_state))?;
    let (pieces, whole) = (Tensor::cat(&[first.y, second.y], 1)?, m2rnn(&t, 0, 70, None)?.y);
    assert_close("y", &pieces, &whole, DType::F32)?;
    assert_close("gradients", &gradients(&pieces.sqr()?, &t)?, &gradients(&whole.sqr()?, &t)?, DType::F32)
}

#[test]
fn one_tensor_may_be_several_inputs() -> Result<()> {
    let ours = |t: &[Tensor]| {
        let out = xma_candle::rmsnorm(RmsNorm::new(&t[0], 0.0).residual(&t[0]).weight(&t[0]))?;
        Ok(vec![out.y, out.sum.unwrap()])
    };
    compare(&[&[12]], &ours, &|t| {
        Ok(vec![t[0].sqr()?.broadcast_div(&t[0].sqr()?.mean_all()?.sqrt()?)?, (&t[0] * 2.0)?])
    })
}

#[test]
fn f32_weights_get_f32_gradients_beside_bf16_tokens() -> Result<()> {
    let device = device()?;
    let x = random(0, &[2, 3, 1, 4], &device)?.to_dtype(DType::BF16)?;
    let weight = Var::from_tensor(&random(1, &[1, 4, 4], &device)?)?;
    let gradient = |x: &Tensor| gradients(&xma_candle::rnn(Rnn::new(x, &weight))?.y, std::slice::from_ref(&weight));
    let mixed = gradient(&x)?;
    assert_eq!(mixed.dtype(), DType::F32);
    assert_close("weight", &mixed, &gradient(&x.to_dtype(DType::F32)?)?, DType::BF16)
}

#[test]
fn a_variable_in_place_of_a_constant_gets_no_gradient() -> Result<()> {
    let device = device()?;
    let (x, slopes) = (Var::from_tensor(&random(0, &[1, 3, 2, 8], &device)?)?, Var::ones(2, DType::F32, &device)?);
    let y = xma_candle::attention(Attention::new(&x, &x, &x).alibi_slopes(&slopes.sqr()?))?.y;
    let store = y.backward()?;
    assert!(store.get(&x).is_some() && store.get(&slopes).is_none());
    Ok(())
}

#[test]
fn no_tokens_pass_the_state_and_its_gradient_through() -> Result<()> {
    let device = device()?;
    let (x, weight) = (Var::zeros((2, 0, 1, 3), DType::F32, &device)?, Var::ones((1, 3, 3), DType::F32, &device)?);
    let state = Var::from_tensor(&random(0, &[2, 1, 3], &device)?)?;
    let out = xma_candle::rnn(Rnn::new(&x, &weight).state(state.as_tensor()))?;
    assert_eq!((out.y.dims(), values(&out.final_state)?), (x.dims(), values(&state)?));
    let store = out.final_state.backward()?;
    assert_eq!(values(store.get(&state).unwrap())?, [1.0; 6]);
    assert_eq!(values(store.get(&weight).unwrap())?, [0.0; 9]);
    Ok(())
}

/// A copy, whose backward pass first calls a function.
struct Hook(Box<dyn Fn() -> Result<()> + Send + Sync>);

impl CustomOp1 for Hook {
    fn name(&self) -> &'static str {
        "hook"
    }

    fn cpu_fwd(&self, storage: &CpuStorage, layout: &Layout) -> Result<(CpuStorage, Shape)> {
        Ok((storage.clone(), layout.shape().clone()))
    }

    fn cuda_fwd(&self, storage: &CudaStorage, layout: &Layout) -> Result<(CudaStorage, Shape)> {
        Ok((candle_core::backend::BackendStorage::try_clone(storage, layout)?, layout.shape().clone()))
    }

    fn bwd(&self, _: &Tensor, _: &Tensor, gradient: &Tensor) -> Result<Option<Tensor>> {
        self.0().map(|()| Some(gradient.clone()))
    }
}

/// A loss whose backward pass calls `hook` after it has reached the final state, and before it reaches `y`.
fn interrupted(out: &RecurrentOutput, hook: impl Fn() -> Result<()> + Send + Sync + 'static) -> Result<Tensor> {
    let hooked = out.y.apply_op1(Hook(Box::new(hook)))?;
    let loss = (hooked.sum_all()? + out.final_state.sum_all()?)?;
    let place = |tensor: &Tensor| loss.sorted_nodes().iter().position(|node| node.id() == tensor.id());
    assert!(place(&out.final_state) < place(&hooked));
    Ok(loss)
}

#[test]
fn a_failed_pass_leaves_nothing_for_the_next() -> Result<()> {
    let device = device()?;
    let t = variables(&device)?;
    let out = m2rnn(&t, 0, 70, None)?;
    let expected = values(&gradients(&out.y, &t)?)?;
    assert!(interrupted(&out, || candle_core::bail!("failed"))?.backward().is_err());
    assert_eq!(values(&gradients(&out.y, &t)?)?, expected);
    Ok(())
}

#[test]
fn two_threads_may_cross_a_graph_at_once() -> Result<()> {
    let device = device()?;
    let t = variables(&device)?;
    let out = m2rnn(&t, 0, 70, None)?;
    let expected = values(&gradients(&interrupted(&out, || Ok(()))?, &t)?)?;
    let y = out.y.clone();
    let pass = move || y.backward().map(drop);
    let on_another_thread = move || std::thread::scope(|scope| scope.spawn(&pass).join().unwrap());
    assert_eq!(values(&gradients(&interrupted(&out, on_another_thread)?, &t)?)?, expected);
    Ok(())
}
