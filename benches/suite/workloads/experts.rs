//! Gated MLPs, and mixtures of them.

use xma::{Tensor, Write, ops};

use super::data::{random, several, weights};
use super::{Pass, Work, Workload, workload};

pub fn moe([tokens, width, inner]: [usize; 3], experts: usize, top_k: usize, pass: Pass) -> Workload {
    let flops = pass.either(6, 18) * tokens * top_k * width * inner;
    workload(pass.name("moe", &[tokens, width, inner, experts, top_k]), Work::Flops(flops), move |stream| {
        let ([x, dy, mut y, mut dx], gate) =
            (several(&stream, &[tokens, width])?, random(&stream, &[experts, width], 0.02)?);
        let (up, down) = (weights(&stream, [experts, 2 * inner, width])?, weights(&stream, [experts, width, inner])?);
        let (mut dgate, mut dup, mut ddown) =
            (gate.view().to_tensor()?, up.view().to_tensor()?, down.view().to_tensor()?);
        Ok(move || {
            let op = ops::Moe::new(x.view(), gate.view(), up.view(), down.view(), top_k);
            let saved = op.forward(y.view_mut()).run(&stream)?;
            pass.then(|| {
                (op.backward(dy.view(), &saved, dx.view_mut()).dgate(dgate.view_mut(), Write::Set))
                    .dup(dup.view_mut(), Write::Set)
                    .ddown(ddown.view_mut(), Write::Set)
                    .run(&stream)
            })
        })
    })
}

/// With a packed first weight and no biases.
pub fn swiglu_mlp([rows, width, inner]: [usize; 3], pass: Pass) -> Workload {
    let flops = pass.either(6, 18) * rows * width * inner;
    workload(pass.name("swiglu_mlp", &[rows, width, inner]), Work::Flops(flops), move |stream| {
        let ([x, dy, mut y, mut dx], [mut hidden]) =
            (several(&stream, &[rows, width])?, several(&stream, &[rows, 2 * inner])?);
        let (packed, w3) = (random(&stream, &[2 * inner, width], 0.02)?, random(&stream, &[width, inner], 0.02)?);
        let (mut dpacked, mut dw3) = (packed.view().to_tensor()?, w3.view().to_tensor()?);
        Ok(move || {
            let ((w1, w2), (dw1, dw2)) = (packed.view().split(0, inner)?, dpacked.view_mut().split(0, inner)?);
            let op = ops::SwigluMlp::new(x.view(), w1, w2, w3.view());
            op.forward(y.view_mut()).hidden(pass.either(None, Some(hidden.view_mut()))).run(&stream)?;
            let backward = op.backward(dy.view(), hidden.view()).dx(dx.view_mut(), Write::Set);
            pass.then(|| {
                backward.dw1(dw1, Write::Set).dw2(dw2, Write::Set).dw3(dw3.view_mut(), Write::Set).run(&stream)
            })
        })
    })
}

/// The experts have equal shares of the rows.
pub fn grouped_linear([rows, inputs, outputs]: [usize; 3], experts: usize, pass: Pass) -> Workload {
    let flops = pass.either(2, 6) * rows * inputs * outputs;
    workload(pass.name("grouped_linear", &[rows, inputs, outputs, experts]), Work::Flops(flops), move |stream| {
        let ([x, mut dx], [dy, mut y]) = (several(&stream, &[rows, inputs])?, several(&stream, &[rows, outputs])?);
        let (weight, offsets) = (
            weights(&stream, [experts, outputs, inputs])?,
            (0..=experts).map(|expert| (expert * rows / experts) as i32),
        );
        let (mut dweight, offsets) =
            (weight.view().to_tensor()?, Tensor::from_slice(&stream, &[experts + 1], &offsets.collect::<Vec<_>>())?);
        Ok(move || {
            let op = ops::GroupedLinear::new(x.view(), weight.view(), offsets.view());
            op.forward(y.view_mut()).run(&stream)?;
            pass.then(|| {
                op.backward(dy.view())
                    .dx(dx.view_mut(), Write::Set)
                    .dweight(dweight.view_mut(), Write::Set)
                    .run(&stream)
            })
        })
    })
}
