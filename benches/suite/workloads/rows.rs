//! The ops that work on each row by itself.

use xma::DType::{BF16, F32, I32};
use xma::{Tensor, Write, ops};

use super::data::{indices, random, several};
use super::{Pass, Work, Workload, name, workload};

pub fn rmsnorm(shape @ [rows, width]: [usize; 2], fused: bool, pass: Pass) -> Workload {
    let name = pass.name(if fused { "fused_residual_add_rmsnorm" } else { "rmsnorm" }, &shape);
    let tensors = if fused { pass.either(4, 8) } else { pass.either(2, 5) };
    workload(name, Work::Bytes(tensors * 2 * rows * width), move |stream| {
        let [x, residual, dy, dsum, mut y, mut sum, mut dx] = several(&stream, &shape)?;
        let ([weight, mut dweight], mut rstd) = (several(&stream, &[width])?, Tensor::empty(&stream, F32, &[rows])?);
        Ok(move || {
            let op = ops::RmsNorm::new(x.view(), 1e-5).weight(weight.view()).residual(fused.then(|| residual.view()));
            op.forward(y.view_mut()).rstd(rstd.view_mut()).sum(fused.then(|| sum.view_mut())).run(&stream)?;
            if pass == Pass::Forward {
                return Ok(());
            }
            let op = ops::RmsNorm::new(if fused { sum.view() } else { x.view() }, 1e-5).weight(weight.view());
            (op.backward(dy.view(), rstd.view(), dx.view_mut()).x_is_sum(fused).dsum(fused.then(|| dsum.view())))
                .dweight(dweight.view_mut(), Write::Set)
                .run(&stream)
        })
    })
}

pub fn swiglu(shape @ [rows, width]: [usize; 2], pass: Pass) -> Workload {
    workload(pass.name("swiglu", &shape), Work::Bytes(pass.either(3, 8) * 2 * rows * width), move |stream| {
        let [gate, up, dy, mut y, mut dgate, mut dup] = several(&stream, &shape)?;
        Ok(move || {
            let op = ops::Swiglu::new(gate.view(), up.view());
            op.forward(y.view_mut()).run(&stream)?;
            pass.then(|| op.backward(dy.view(), dgate.view_mut(), dup.view_mut()).run(&stream))
        })
    })
}

pub fn swiglu_packed(shape @ [rows, width]: [usize; 2], pass: Pass) -> Workload {
    let name = pass.name("swiglu_packed", &[rows, 2 * width]);
    workload(name, Work::Bytes(pass.either(3, 8) * 2 * rows * width), move |stream| {
        let ([x, mut dx], [dy, mut y]) = (several(&stream, &[rows, 2 * width])?, several(&stream, &shape)?);
        Ok(move || {
            let op = ops::SwigluPacked::new(x.view());
            op.forward(y.view_mut()).run(&stream)?;
            pass.then(|| op.backward(dy.view(), dx.view_mut()).run(&stream))
        })
    })
}

/// Forward reads the logits. Backward, a call of its own, must read them again, and writes their gradient.
pub fn cross_entropy(shape @ [rows, classes]: [usize; 2], pass: Pass) -> Workload {
    workload(pass.name("cross_entropy", &shape), Work::Bytes(pass.either(1, 3) * 2 * rows * classes), move |stream| {
        let ([x, mut dx], labels) = (several(&stream, &shape)?, indices::<i64>(&stream, rows, classes)?);
        let (mut loss, dloss) = (Tensor::empty(&stream, F32, &[])?, Tensor::full(&stream, F32, &[], 1.0)?);
        let mut saved = Tensor::empty(&stream, F32, &[ops::CrossEntropy::new(x.view(), labels.view()).saved_len()])?;
        Ok(move || {
            let op = ops::CrossEntropy::new(x.view(), labels.view());
            op.forward(loss.view_mut()).saved(saved.view_mut()).run(&stream)?;
            pass.then(|| op.backward(dloss.view(), saved.view(), dx.view_mut()).run(&stream))
        })
    })
}

pub fn fused_linear_cross_entropy(sizes @ [rows, width, classes]: [usize; 3]) -> Workload {
    let name = Pass::Train.name("fused_linear_cross_entropy", &sizes);
    workload(name, Work::Flops(6 * rows * width * classes), move |stream| {
        let ([x, mut dx], labels) = (several(&stream, &[rows, width])?, indices::<i64>(&stream, rows, classes)?);
        let (weight, mut dweight) =
            (random(&stream, &[classes, width], 0.02)?, Tensor::empty(&stream, BF16, &[classes, width])?);
        let (mut loss, dloss) = (Tensor::empty(&stream, F32, &[])?, Tensor::full(&stream, F32, &[], 1.0)?);
        Ok(move || {
            let op = ops::FusedLinearCrossEntropy::new(x.view(), weight.view(), labels.view());
            let mut saved = Tensor::empty(&stream, F32, &[op.saved_len()])?;
            op.forward(loss.view_mut()).saved(saved.view_mut()).run(&stream)?;
            let backward = op.backward(dloss.view()).saved(saved.view());
            backward.dx(dx.view_mut(), Write::Set).dweight(dweight.view_mut(), Write::Set).run(&stream)
        })
    })
}

pub fn embedding(shape @ [tokens, width]: [usize; 2], entries: usize, pass: Pass) -> Workload {
    let rows_moved = pass.either(tokens + entries, 2 * (tokens + entries));
    workload(pass.name("embedding", &[tokens, width, entries]), Work::Bytes(2 * rows_moved * width), move |stream| {
        let ([table, mut dtable], [dy, mut y]) = (several(&stream, &[entries, width])?, several(&stream, &shape)?);
        let ids = indices::<i64>(&stream, tokens, entries)?;
        Ok(move || {
            let op = ops::Embedding::new(table.view(), ids.view());
            op.forward(y.view_mut()).run(&stream)?;
            pass.then(|| op.backward(dy.view(), dtable.view_mut(), Write::Set).run(&stream))
        })
    })
}

pub fn cross_entropy_one_pass(shape @ [rows, classes]: [usize; 2]) -> Workload {
    workload(name("cross_entropy_one_pass", &shape), Work::Bytes(4 * rows * classes), move |stream| {
        let ([x, mut dx], labels) = (several(&stream, &shape)?, indices::<i64>(&stream, rows, classes)?);
        let mut loss = Tensor::empty(&stream, F32, &[])?;
        Ok(move || {
            ops::CrossEntropy::new(x.view(), labels.view()).one_pass(loss.view_mut(), dx.view_mut()).run(&stream)
        })
    })
}

pub fn softmax(shape @ [rows, width]: [usize; 2], pass: Pass) -> Workload {
    workload(pass.name("softmax", &shape), Work::Bytes(pass.either(2, 5) * 2 * rows * width), move |stream| {
        let [x, dy, mut y, mut dx] = several(&stream, &shape)?;
        Ok(move || {
            let op = ops::Softmax::new(x.view());
            op.forward(y.view_mut()).run(&stream)?;
            pass.then(|| op.backward(dy.view(), y.view(), dx.view_mut()).run(&stream))
        })
    })
}

pub fn p_norm(shape @ [rows, width]: [usize; 2], pass: Pass) -> Workload {
    workload(pass.name("p_norm", &shape), Work::Bytes(pass.either(1, 3) * 2 * rows * width), move |stream| {
        let ([x, mut dx], [dy, mut y]) = (several(&stream, &shape)?, several(&stream, &[rows])?);
        Ok(move || {
            let op = ops::PNorm::new(x.view(), 2.0);
            op.forward(y.view_mut()).run(&stream)?;
            pass.then(|| op.backward(dy.view(), dx.view_mut()).run(&stream))
        })
    })
}

pub fn continuous_count(len: usize, bins: usize) -> Workload {
    workload(name("continuous_count", &[len, bins]), Work::Bytes(4 * len), move |stream| {
        let (x, mut counts) = (indices::<i32>(&stream, len, bins)?, Tensor::empty(&stream, I32, &[bins])?);
        Ok(move || ops::ContinuousCount::new(x.view()).forward(counts.view_mut()).run(&stream))
    })
}

/// The sequences' lengths rise evenly up to the padded one.
pub fn pack_sequence(shape @ [batch, length, width]: [usize; 3]) -> Workload {
    let offsets: Vec<_> =
        (0..=batch).map(|end| (1..=end).map(|index| index * length / batch).sum::<usize>() as i32).collect();
    let tokens = offsets[batch] as usize;
    workload(name("pack_sequence", &shape), Work::Bytes(4 * tokens * width), move |stream| {
        let ([x], [mut y]) = (several(&stream, &shape)?, several(&stream, &[tokens, width])?);
        let offsets = Tensor::from_slice(&stream, &[batch + 1], &offsets)?;
        Ok(move || ops::PackSequence::pack(x.view(), offsets.view(), y.view_mut()).run(&stream))
    })
}
