//! What is timed, in bf16 unless named. A GPU has the shapes of `race/cases.py`, and a CPU has fewer rows.

mod attention;
mod data;
mod experts;
mod recurrences;
mod rows;

use xma::DType::{BF16, F16, F32};
use xma::{DType, Result, Stream, Tensor, ops};

use self::data::{several, uniform};
use self::recurrences::Gated;

/// The least traffic, or the matrix work, of one step.
pub enum Work {
    Bytes(usize),
    Flops(usize),
}

pub type Step = Box<dyn FnMut() -> Result<()>>;
type Prepare = Box<dyn Fn(&Stream) -> Result<Step>>;

pub struct Workload {
    pub name: String,
    pub work: Work,
    pub prepare: Prepare,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pass {
    Forward,
    /// Forward and backward.
    Train,
}

impl Pass {
    fn either<T>(self, forward: T, train: T) -> T {
        if self == Self::Forward { forward } else { train }
    }

    /// Runs the backward pass, if there is one.
    fn then(self, backward: impl FnOnce() -> Result<()>) -> Result<()> {
        if self == Self::Forward { Ok(()) } else { backward() }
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

/// The copy comes first, since the others are measured against it. Rows and tokens are divided by `fewer`.
pub fn all(on_gpu: bool, fewer: usize) -> Vec<Workload> {
    let fixed = |gpu: usize, cpu: usize| if on_gpu { gpu } else { cpu };
    let sized = |gpu: usize, cpu: usize| fixed(gpu, cpu).div_ceil(fewer);
    let mut all = vec![
        copy(sized(1 << 29, 1 << 25)),
        rows::continuous_count(sized(1 << 26, 1 << 24), 256),
        rows::cross_entropy_one_pass([sized(8192, 256), 128_256]),
        rows::pack_sequence([32, sized(4096, 256), 4096]),
    ];
    for pass in [Pass::Forward, Pass::Train] {
        all.extend([
            rows::rmsnorm([sized(32768, 8192), 4096], false, pass),
            rows::rmsnorm([sized(1 << 20, 1 << 18), 128], false, pass),
            rows::rmsnorm([sized(4096, 1024), 32768], false, pass),
            rows::rmsnorm([sized(32768, 8192), 4096], true, pass),
            rows::softmax([sized(32768, 8192), 4096], pass),
            rows::softmax([sized(4096, 256), 131_072], pass),
            rows::p_norm([sized(65536, 8192), 4096], pass),
            rows::swiglu([sized(16384, 2048), 14336], pass),
            rows::swiglu_packed([sized(16384, 2048), 14336], pass),
            rows::cross_entropy([sized(8192, 256), 128_256], pass),
            rows::cross_entropy([sized(16384, 512), 50257], pass),
            rows::embedding([sized(65536, 8192), 4096], fixed(32768, 4096), pass),
            attention::attention([fixed(4, 1), sized(4096, 1024), fixed(32, 8), fixed(8, 2), 128], pass),
            attention::attention([fixed(8, 2), sized(2048, 512), fixed(32, 8), fixed(32, 8), 64], pass),
            attention::attention([fixed(4, 1), sized(4096, 512), fixed(16, 4), 2, 256], pass),
            recurrences::m2rnn([fixed(8, 2), sized(4096, 256), 84, 64, 16], true, pass),
            recurrences::m2rnn([1, sized(16384, 256), 132, 64, 16], true, pass),
            recurrences::m2rnn([fixed(8, 2), sized(4096, 128), 16, 64, 64], false, pass),
            recurrences::rnn([8, sized(4096, 512), 85, 16], pass),
            recurrences::rnn([32, sized(4096, 128), 16, 64], pass),
            recurrences::gru([8, sized(4096, 256), 85, 16], pass),
            recurrences::gru([32, sized(4096, 64), 16, 64], pass),
            recurrences::linear_attention([fixed(8, 2), sized(4096, 512), 16, 128], pass),
            recurrences::gated(Gated::DeltaRule, [fixed(4, 1), sized(4096, 256), 16, 32, 128, 128], pass),
            recurrences::gated(Gated::Kda, [fixed(4, 1), sized(4096, 256), 32, 32, 128, 128], pass),
            recurrences::gated(Gated::Mamba2, [fixed(4, 1), sized(4096, 256), 8, 64, 128, 64], pass),
            recurrences::causal_conv1d([8, sized(4096, 512), 2048], 4, pass),
            experts::moe([sized(16384, 512), fixed(2048, 512), fixed(1024, 256)], fixed(64, 16), fixed(8, 4), pass),
            experts::swiglu_mlp([sized(9456, 512), fixed(1536, 512), fixed(4096, 1024)], pass),
            experts::grouped_linear([sized(131_072, 2048), fixed(2048, 512), fixed(2048, 512)], fixed(64, 16), pass),
        ]);
    }
    all[1..].sort_by_key(|workload| workload.name.split(['/', '_']).next().map(str::to_owned));
    all.extend([
        adamw(sized(1 << 27, 1 << 23)),
        sgd(sized(1 << 27, 1 << 23)),
        matmul(BF16, fixed(4096, 1024)),
        matmul(BF16, fixed(8192, 512)),
        matmul(F16, fixed(4096, 1024)),
        matmul(F32, fixed(4096, 1024)),
        rows::fused_linear_cross_entropy([sized(8192, 256), fixed(2304, 512), fixed(256_000, 32000)]),
    ]);
    all
}

fn copy(len: usize) -> Workload {
    workload(name("copy_f32", &[len]), Work::Bytes(8 * len), move |stream| {
        let (x, mut y) = (uniform(&stream, F32, &[len], -1.0, 1.0)?, Tensor::zeros(&stream, F32, &[len])?);
        Ok(move || ops::CopyInto::new(x.view(), y.view_mut()).run(&stream))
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

/// With momentum: two f32 tensors are read and written, a bf16 gradient is read, and a bf16 copy is written.
fn sgd(len: usize) -> Workload {
    workload(name("sgd", &[len]), Work::Bytes(20 * len), move |stream| {
        let state = || uniform(&stream, F32, &[len], 0.1, 1.0);
        let ([gradient, mut copy], mut weight, mut velocity) = (several(&stream, &[len])?, state()?, state()?);
        Ok(move || {
            let parameter = ops::SgdParameter::new(weight.view_mut(), gradient.view()).velocity(velocity.view_mut());
            ops::Sgd::new(1e-3).momentum(0.9).step(100, [parameter.working_copy(copy.view_mut())]).run(&stream)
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
