//! Causal softmax attention.

use xma::DType::F32;
use xma::{Tensor, ops};

use super::data::several;
use super::{Pass, Work, Workload, workload};

pub fn attention([batch, length, heads, kv_heads, size]: [usize; 5], pass: Pass) -> Workload {
    let name = format!("attention_B{batch}_S{length}_N{heads}_kv{kv_heads}");
    let flops = pass.either(2, 7) * batch * heads * length * length * size;
    workload(pass.name(&name, &[size]), Work::Flops(flops), move |stream| {
        let [q, dy, mut y, mut dq] = several(&stream, &[batch, length, heads, size])?;
        let [k, v, mut dk, mut dv] = several(&stream, &[batch, length, kv_heads, size])?;
        let mut lse = Tensor::empty(&stream, F32, &[batch, length, heads])?;
        Ok(move || {
            let op = ops::Attention::new(q.view(), k.view(), v.view()).causal(true);
            op.forward(y.view_mut()).lse(lse.view_mut()).run(&stream)?;
            pass.then(|| {
                op.backward(dy.view(), y.view(), lse.view(), dq.view_mut(), dk.view_mut(), dv.view_mut()).run(&stream)
            })
        })
    })
}
