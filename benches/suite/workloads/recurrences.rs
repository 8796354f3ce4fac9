//! The ops that run along sequences.

use xma::DType::{BF16, F32};
use xma::{Tensor, Write, ops};

use super::data::{random, several, uniform, weights};
use super::{Pass, Work, Workload, workload};

pub fn m2rnn([batch, length, heads, key, value]: [usize; 5], shared: bool, pass: Pass) -> Workload {
    let name = format!("m2rnn_B{batch}_S{length}_N{heads}{}", if shared { "_shared_qk" } else { "" });
    let flops = pass.either(2, 6) * batch * length * heads * key * value * value;
    workload(pass.name(&name, &[key, value]), Work::Flops(flops), move |stream| {
        let (keys, gates) = ([batch, length, if shared { 1 } else { heads }, key], [batch, length, heads]);
        let (q, k) =
            (random(&stream, &keys, (key as f32).powf(-0.5))?, random(&stream, &keys, (key as f32).powf(-0.5))?);
        let ([mut dq, mut dk], [mut dforget]) = (several(&stream, &keys)?, several(&stream, &gates)?);
        let [v, dy, mut y, mut dv] = several(&stream, &[batch, length, heads, value])?;
        let weight = weights(&stream, [heads, value, value])?;
        let ([mut dweight], forget) = (several(&stream, weight.shape())?, uniform(&stream, BF16, &gates, 0.0, 1.0)?);
        let shape = ops::M2Rnn::new(q.view(), k.view(), v.view(), weight.view(), forget.view()).shape()?;
        let mut checkpoints = Tensor::empty(&stream, F32, &shape.checkpoints())?;
        Ok(move || {
            let op = ops::M2Rnn::new(q.view(), k.view(), v.view(), weight.view(), forget.view()).gradient_clipping(1.0);
            if pass == Pass::Forward {
                return op.forward(y.view_mut()).run(&stream);
            }
            op.forward(y.view_mut()).checkpoints(checkpoints.view_mut()).run(&stream)?;
            (op.backward(dy.view(), dq.view_mut(), dk.view_mut(), dv.view_mut(), dforget.view_mut()))
                .checkpoints(checkpoints.view())
                .dweight(dweight.view_mut(), Write::Set)
                .run(&stream)
        })
    })
}

pub fn rnn(shape @ [_, _, heads, size]: [usize; 4], pass: Pass) -> Workload {
    let flops = pass.either(2, 6) * shape.iter().product::<usize>() * size;
    workload(pass.name("rnn", &shape), Work::Flops(flops), move |stream| {
        let ([x, dy, mut y, mut dx], weight) = (several(&stream, &shape)?, weights(&stream, [heads, size, size])?);
        let [mut dweight] = several(&stream, weight.shape())?;
        Ok(move || {
            let op = ops::Rnn::new(x.view(), weight.view());
            op.forward(y.view_mut()).run(&stream)?;
            pass.then(|| {
                op.backward(dy.view(), y.view(), dx.view_mut()).dweight(dweight.view_mut(), Write::Set).run(&stream)
            })
        })
    })
}

pub fn gru(shape @ [_, _, heads, size]: [usize; 4], pass: Pass) -> Workload {
    let flops = pass.either(6, 18) * shape.iter().product::<usize>() * size;
    workload(pass.name("gru", &shape), Work::Flops(flops), move |stream| {
        let [x, forget, reset, dy, mut y, mut dx, mut dforget, mut dreset] = several(&stream, &shape)?;
        let weight = || weights(&stream, [heads, size, size]);
        let weights = [weight()?, weight()?, weight()?];
        let mut dweights: [_; 3] = several(&stream, weights[0].shape())?;
        Ok(move || {
            let [of_candidate, of_forget, of_reset] = weights.each_ref().map(|weight| weight.view());
            let op = ops::Gru::new(x.view(), of_candidate, forget.view(), of_forget, reset.view(), of_reset);
            let [dcandidate, dforget_gate, dreset_gate] = dweights.each_mut().map(|gradient| gradient.view_mut());
            op.forward(y.view_mut()).run(&stream)?;
            pass.then(|| {
                (op.backward(dy.view(), y.view(), dx.view_mut(), dforget.view_mut(), dreset.view_mut()))
                    .dweight(dcandidate, Write::Set)
                    .dforget_weight(dforget_gate, Write::Set)
                    .dreset_weight(dreset_gate, Write::Set)
                    .run(&stream)
            })
        })
    })
}

pub fn linear_attention(shape @ [.., size]: [usize; 4], pass: Pass) -> Workload {
    let flops = pass.either(4, 12) * shape.iter().product::<usize>() * size;
    workload(pass.name("linear_attention", &shape), Work::Flops(flops), move |stream| {
        let [q, k, v, dy, mut y, mut dq, mut dk, mut dv] = several(&stream, &shape)?;
        Ok(move || {
            let op = ops::LinearAttention::new(q.view(), k.view(), v.view());
            op.forward(y.view_mut()).run(&stream)?;
            pass.then(|| op.backward(dy.view(), dq.view_mut(), dk.view_mut(), dv.view_mut()).run(&stream))
        })
    })
}

/// The gated recurrences that models use.
#[derive(Clone, Copy, PartialEq)]
pub enum Gated {
    DeltaRule,
    Kda,
    Mamba2,
}

pub fn gated(member: Gated, [batch, length, key_heads, heads, key, value]: [usize; 6], pass: Pass) -> Workload {
    let (op, products) = match member {
        Gated::DeltaRule => ("gated_delta_rule", 3),
        Gated::Kda => ("kda", 3),
        Gated::Mamba2 => ("mamba2", 2),
    };
    let name = format!("{op}_B{batch}_S{length}_N{key_heads}on{heads}");
    let flops = pass.either(2, 6) * products * batch * length * heads * key * value;
    workload(pass.name(&name, &[key, value]), Work::Flops(flops), move |stream| {
        let [q, k, mut dq, mut dk] = several(&stream, &[batch, length, key_heads, key])?;
        let [v, dy, mut y, mut dv] = several(&stream, &[batch, length, heads, value])?;
        let gates = &[batch, length, heads, key][..if member == Gated::Kda { 4 } else { 3 }];
        let (decay, beta) = (uniform(&stream, BF16, gates, -0.1, 0.0)?, uniform(&stream, BF16, &gates[..3], 0.0, 1.0)?);
        let ([mut ddecay], [mut dbeta]) = (several(&stream, gates)?, several(&stream, beta.shape())?);
        let rate = uniform(&stream, F32, &[heads], -0.2, -0.1)?;
        Ok(move || {
            let op = if member == Gated::Mamba2 {
                ops::GatedScan::mamba2(v.view(), beta.view(), rate.view(), k.view(), q.view())
            } else {
                let op = ops::GatedScan::new(q.view(), k.view(), v.view()).normalize_qk(true);
                op.decay(decay.view()).beta(beta.view()).per_channel(member == Gated::Kda)
            };
            op.forward(y.view_mut()).run(&stream)?;
            pass.then(|| {
                (op.backward(dy.view(), dq.view_mut(), dk.view_mut(), dv.view_mut()).ddecay(ddecay.view_mut()))
                    .dbeta((member != Gated::Mamba2).then(|| dbeta.view_mut()))
                    .run(&stream)
            })
        })
    })
}

pub fn causal_conv1d(shape @ [_, _, channels]: [usize; 3], width: usize, pass: Pass) -> Workload {
    let bytes = pass.either(2, 5) * 2 * shape.iter().product::<usize>();
    workload(pass.name("causal_conv1d", &[&shape[..], &[width]].concat()), Work::Bytes(bytes), move |stream| {
        let ([x, dy, mut y, mut dx], [weight, mut dweight]) =
            (several(&stream, &shape)?, several(&stream, &[channels, width])?);
        Ok(move || {
            let op = ops::CausalConv1d::new(x.view(), weight.view()).activation(ops::Activation::Silu);
            op.forward(y.view_mut()).run(&stream)?;
            pass.then(|| op.backward(dy.view(), dx.view_mut()).dweight(dweight.view_mut(), Write::Set).run(&stream))
        })
    })
}
