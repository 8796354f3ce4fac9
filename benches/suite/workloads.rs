//! What is timed, in bf16 unless named. A GPU has the shapes of `race/cases.py`, and a CPU has fewer rows.

use xma::DType::{BF16, F32};
use xma::{DType, Result, Stream, Tensor, Write, ops};

use super::data::{indices, random, several, uniform};

/// The least traffic, or the matrix work, of one step.
pub enum Work {
    Bytes(usize),
    Flops(usize),
}

type Step = Box<dyn FnMut() -> Result<()>>;
type Prepare = Box<dyn Fn(&Stream) -> Result<Step>>;

pub struct Workload {
    pub name: String,
    pub work: Work,
    pub prepare: Prepare,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Pass {
    Forward,
    /// Forward and backward.
    Train,
}

impl Pass {
    fn either(self, forward: usize, train: usize) -> usize {
        if self == Self::Forward { forward } else { train }
    }

    fn name(self, op: &str, sizes: &[usize]) -> String {
        format!("{}/{}", name(op, sizes), if self == Self::Forward { "forward" } else { "train" })
    }
}

fn name(op: &str, sizes: &[usize]) -> String {
    format!("{op}/{}", sizes.iter().map(usize::to_string).collect::<Vec<_>>().join("x"))
}

fn workload<S>(name: String, work: Work, prepare: impl Fn(Stream) -> Result<S> + 'static) -> Workload
where
    S: FnMut() -> Result<()> + 'static,
{
    Workload { name, work, prepare: Box::new(move |stream| Ok(Box::new(prepare(stream.clone())?))) }
}

/// The copy comes first, since the others are measured against it.
pub fn all(on_gpu: bool) -> Vec<Workload> {
    let sized = |gpu: usize, cpu: usize| if on_gpu { gpu } else { cpu };
    let mut all = vec![copy(sized(1 << 29, 1 << 25))];
    for pass in [Pass::Forward, Pass::Train] {
        all.extend([
            rmsnorm([sized(32768, 8192), 4096], false, pass),
            rmsnorm([sized(1 << 20, 1 << 18), 128], false, pass),
            rmsnorm([sized(4096, 1024), 32768], false, pass),
            rmsnorm([sized(32768, 8192), 4096], true, pass),
            swiglu([sized(16384, 2048), 14336], pass),
            swiglu_packed([sized(16384, 2048), 14336], pass),
            cross_entropy([sized(8192, 256), 128_256], pass),
            cross_entropy([sized(16384, 512), 50257], pass),
            embedding([sized(65536, 8192), 4096], sized(32768, 4096), pass),
            m2rnn([sized(8, 2), sized(4096, 256), 84, 64, 16], true, pass),
            m2rnn([1, sized(16384, 256), 132, 64, 16], true, pass),
            m2rnn([sized(8, 2), sized(4096, 128), 16, 64, 64], false, pass),
        ]);
    }
    all[1..].sort_by(|first, second| first.name.cmp(&second.name));
    all.extend([
        adamw(sized(1 << 27, 1 << 23)),
        matmul(BF16, sized(4096, 1024)),
        matmul(F32, sized(4096, 1024)),
        fused_linear_cross_entropy([sized(8192, 256), sized(2304, 512), sized(256_000, 32000)]),
    ]);
    all
}

fn copy(len: usize) -> Workload {
    workload(name("copy_f32", &[len]), Work::Bytes(8 * len), move |stream| {
        let (x, mut y) = (uniform(&stream, F32, &[len], -1.0, 1.0)?, Tensor::zeros(&stream, F32, &[len])?);
        Ok(move || ops::CopyInto::new(x.view(), y.view_mut()).run(&stream))
    })
}

fn rmsnorm(shape @ [rows, width]: [usize; 2], fused: bool, pass: Pass) -> Workload {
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

fn swiglu(shape @ [rows, width]: [usize; 2], pass: Pass) -> Workload {
    workload(pass.name("swiglu", &shape), Work::Bytes(pass.either(3, 8) * 2 * rows * width), move |stream| {
        let [gate, up, dy, mut y, mut dgate, mut dup] = several(&stream, &shape)?;
        Ok(move || {
            let op = ops::Swiglu::new(gate.view(), up.view());
            op.forward(y.view_mut()).run(&stream)?;
            if pass == Pass::Forward {
                Ok(())
            } else {
                op.backward(dy.view(), dgate.view_mut(), dup.view_mut()).run(&stream)
            }
        })
    })
}

fn swiglu_packed(shape @ [rows, width]: [usize; 2], pass: Pass) -> Workload {
    let name = pass.name("swiglu_packed", &[rows, 2 * width]);
    workload(name, Work::Bytes(pass.either(3, 8) * 2 * rows * width), move |stream| {
        let ([x, mut dx], [dy, mut y]) = (several(&stream, &[rows, 2 * width])?, several(&stream, &shape)?);
        Ok(move || {
            let op = ops::SwigluPacked::new(x.view());
            op.forward(y.view_mut()).run(&stream)?;
            if pass == Pass::Forward { Ok(()) } else { op.backward(dy.view(), dx.view_mut()).run(&stream) }
        })
    })
}

fn cross_entropy(shape @ [rows, classes]: [usize; 2], pass: Pass) -> Workload {
    workload(pass.name("cross_entropy", &shape), Work::Bytes(pass.either(1, 2) * 2 * rows * classes), move |stream| {
        let ([x, mut dx], labels) = (several(&stream, &shape)?, indices(&stream, rows, classes)?);
        let (mut loss, dloss) = (Tensor::empty(&stream, F32, &[])?, Tensor::full(&stream, F32, &[], 1.0)?);
        let mut saved = Tensor::empty(&stream, F32, &[ops::CrossEntropy::new(x.view(), labels.view()).saved_len()])?;
        Ok(move || {
            let op = ops::CrossEntropy::new(x.view(), labels.view());
            op.forward(loss.view_mut()).saved(saved.view_mut()).run(&stream)?;
            if pass == Pass::Forward {
                Ok(())
            } else {
                op.backward(dloss.view(), saved.view(), dx.view_mut()).run(&stream)
            }
        })
    })
}

fn fused_linear_cross_entropy(sizes @ [rows, width, classes]: [usize; 3]) -> Workload {
    let name = Pass::Train.name("fused_linear_cross_entropy", &sizes);
    workload(name, Work::Flops(6 * rows * width * classes), move |stream| {
        let ([x, mut dx], labels) = (several(&stream, &[rows, width])?, indices(&stream, rows, classes)?);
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

fn embedding(shape @ [tokens, width]: [usize; 2], entries: usize, pass: Pass) -> Workload {
    let rows_moved = pass.either(tokens + entries, 2 * (tokens + entries));
    workload(pass.name("embedding", &[tokens, width, entries]), Work::Bytes(2 * rows_moved * width), move |stream| {
        let ([table, mut dtable], [dy, mut y]) = (several(&stream, &[entries, width])?, several(&stream, &shape)?);
        let ids = indices(&stream, tokens, entries)?;
        Ok(move || {
            let op = ops::Embedding::new(table.view(), ids.view());
            op.forward(y.view_mut()).run(&stream)?;
            if pass == Pass::Forward {
                Ok(())
            } else {
                op.backward(dy.view(), dtable.view_mut(), Write::Set).run(&stream)
            }
        })
    })
}

fn m2rnn([batch, length, heads, key, value]: [usize; 5], shared: bool, pass: Pass) -> Workload {
    let name = format!("m2rnn_B{batch}_S{length}_N{heads}{}", if shared { "_shared_qk" } else { "" });
    let flops = pass.either(2, 6) * batch * length * heads * key * value * value;
    workload(pass.name(&name, &[key, value]), Work::Flops(flops), move |stream| {
        let (keys, gates) = ([batch, length, if shared { 1 } else { heads }, key], [batch, length, heads]);
        let (q, k) =
            (random(&stream, &keys, (key as f32).powf(-0.5))?, random(&stream, &keys, (key as f32).powf(-0.5))?);
        let ([mut dq, mut dk], [mut dforget]) = (several(&stream, &keys)?, several(&stream, &gates)?);
        let [v, dy, mut y, mut dv] = several(&stream, &[batch, length, heads, value])?;
        let weight = random(&stream, &[heads, value, value], 0.5 / (value as f32).sqrt())?;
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

/// Three f32 tensors are read and written, a bf16 gradient is read, and a bf16 copy is written.
fn adamw(len: usize) -> Workload {
    workload(name("adamw", &[len]), Work::Bytes(28 * len), move |stream| {
        let state = || uniform(&stream, F32, &[len], 0.1, 1.0);
        let ([gradient, mut copy], mut weight, mut mean, mut square) =
            (several(&stream, &[len])?, state()?, state()?, state()?);
        Ok(move || {
            let parameter =
                ops::AdamWParameter::new(weight.view_mut(), gradient.view(), mean.view_mut(), square.view_mut());
            ops::AdamW::new(1e-3).step(100, [parameter.working_copy(copy.view_mut())]).run(&stream)
        })
    })
}

/// `a bᵀ`, as in a linear layer.
fn matmul(dtype: DType, size: usize) -> Workload {
    workload(name(&format!("matmul_{dtype}"), &[size; 3]), Work::Flops(2 * size.pow(3)), move |stream| {
        let square = || uniform(&stream, dtype, &[size, size], -1.0, 1.0);
        let (a, b, mut y) = (square()?, square()?, square()?);
        Ok(move || ops::Matmul::new(a.view(), b.view().transpose(0, 1)?).forward(y.view_mut()).run(&stream))
    })
}
