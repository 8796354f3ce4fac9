//! Mixtures of experts.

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
            pass.then(|| op.backward(dy.view()).dx(dx.view_mut()).dweight(dweight.view_mut(), Write::Set).run(&stream))
        })
    })
}
