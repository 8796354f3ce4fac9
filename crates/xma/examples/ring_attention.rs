//! Causal attention over one long sequence that the ranks share out, checked against attention on one rank.
//!
//! `torchrun --no-python --nproc-per-node 8 ring_attention [TOKENS_PER_RANK]`

use std::ops::Range;
use std::process::ExitCode;

use xma::distributed::{self, Group, Launch, Sharding};
use xma::layers::Random;
use xma::ops::{Attention, CopyInto};
use xma::{DType, Stream, Tensor};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const HEADS: usize = 32;
const KV_HEADS: usize = 8;
const SIZE: usize = 128;
const TOLERANCE: f64 = 2e-2;

/// The same on every rank. The values repeat after a prime number of them, which is quicker than drawing all.
fn noise(stream: &Stream, tokens: usize, heads: usize, seed: u64) -> xma::Result<Tensor> {
    let mut random = Random::new(seed);
    let drawn: Vec<_> = (0..100_003).map(|_| xma::bf16::from_f32(4.0 * random.uniform() - 2.0)).collect();
    let values: Vec<_> = drawn.into_iter().cycle().take(tokens * heads * SIZE).collect();
    Tensor::from_slice(stream, &[1, tokens, heads, SIZE], &values)
}

fn shard(whole: &Tensor, runs: &[Range<usize>]) -> xma::Result<Tensor> {
    let (stream, run) = (whole.stream(), runs[0].len());
    let mut shard = Tensor::empty(stream, whole.dtype(), &[1, runs.len() * run, whole.shape()[2], SIZE])?;
    for (place, tokens) in runs.iter().enumerate() {
        let to = shard.view_mut().narrow(1, place * run, run)?;
        CopyInto::new(whole.view().narrow(1, tokens.start, run)?, to).run(stream)?;
    }
    Ok(shard)
}

/// `y`, `dq`, `dk` and `dv`, round the ring if there is a group.
fn attend([q, k, v, dy]: &[Tensor; 4], group: Option<&mut Group>) -> xma::Result<[Tensor; 4]> {
    let (stream, op) = (q.stream(), Attention::new(q.view(), k.view(), v.view()).causal(true));
    let like = |tensor: &Tensor| Tensor::empty(stream, tensor.dtype(), tensor.shape());
    let (mut y, mut dq, mut dk, mut dv) = (like(dy)?, like(q)?, like(k)?, like(v)?);
    let mut lse = Tensor::empty(stream, DType::F32, &q.shape()[..3])?;
    let gradients = (dq.view_mut(), dk.view_mut(), dv.view_mut());
    if let Some(group) = group {
        group.ring_attention(Sharding::Balanced, op.forward(y.view_mut()).lse(lse.view_mut()))?;
        let backward = op.backward(dy.view(), y.view(), lse.view(), gradients.0, gradients.1, gradients.2);
        group.ring_attention_backward(Sharding::Balanced, backward)?;
    } else {
        op.forward(y.view_mut()).lse(lse.view_mut()).run(stream)?;
        op.backward(dy.view(), y.view(), lse.view(), gradients.0, gradients.1, gradients.2).run(stream)?;
    }
    Ok([y, dq, dk, dv])
}

fn relative_error(found: &Tensor, expected: &Tensor) -> xma::Result<f64> {
    let (found, expected) = (found.to_f32_vec()?, expected.to_f32_vec()?);
    let error: f64 = found.iter().zip(&expected).map(|(a, b)| f64::from(a - b).powi(2)).sum();
    Ok((error / expected.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>()).sqrt())
}

fn run() -> Result<()> {
    let launch = Launch::from_env()?.ok_or("start this with torchrun, mpirun or srun")?;
    let stream = &distributed::open("auto", &launch)?;
    let mut group = Group::join(stream, &launch)?;
    let tokens = std::env::args().nth(1).map_or(Ok(4096), |text| text.parse())?;
    let runs = Sharding::Balanced.runs(group.rank(), group.ranks(), tokens).ok_or("the tokens must be even")?;

    let draw = |heads, seed| noise(stream, group.ranks() * tokens, heads, seed);
    let whole = [draw(HEADS, 0)?, draw(KV_HEADS, 1)?, draw(KV_HEADS, 2)?, draw(HEADS, 3)?];
    let part = |input: usize| shard(&whole[input], &runs);
    let mine = [part(0)?, part(1)?, part(2)?, part(3)?];
    let (found, expected) = (attend(&mine, Some(&mut group))?, attend(&whole, None)?);
    let mut report = format!("rank {} of {}:", group.rank(), group.ranks());
    for ((name, found), expected) in ["y", "dq", "dk", "dv"].into_iter().zip(&found).zip(&expected) {
        let error = relative_error(found, &shard(expected, &runs)?)?;
        report += &format!(" {name} is off by {error:.1e};");
        if error.is_nan() || error > TOLERANCE {
            return Err(report.into());
        }
    }
    group.agree("timing", "ready")?;
    let in_ring = stream.time(|| attend(&mine, Some(&mut group)).map(drop))?;
    let alone = stream.time(|| attend(&whole, None).map(drop))?;
    println!("{report} forward and backward take {in_ring:.2?}, and {alone:.2?} on one rank");
    Ok(())
}

fn main() -> ExitCode {
    run().inspect_err(|error| eprintln!("error: {error}")).map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}
