//! Each op's reference, the calls that run it, and its cases.

mod activation;
mod adamw;
mod add;
mod append_kv;
mod attention;
mod attention_fp8;
mod causal_conv1d;
mod clip;
mod combine_tokens;
mod continuous_count;
mod copy;
mod cross_entropy;
mod cross_entropy_one_pass;
mod dispatch_tokens;
mod embedding;
mod fill;
mod fused_linear_cross_entropy;
mod graph;
mod grouped_linear;
mod gru;
mod linear;
mod linear_attention;
mod m2rnn;
mod matmul;
mod merge_attention;
mod moe;
mod p_norm;
mod pack_sequence;
mod paged_attention;
mod pieces;
mod project;
mod quantize_fp8;
mod rmsnorm;
mod rnn;
mod rope;
mod route;
mod router_loss;
mod sample;
mod sequences;
mod sgd;
mod softmax;
mod sort_by_expert;
mod stream;
mod sum_rows;
mod swiglu;
mod swiglu_mlp;
mod swiglu_packed;

/// What every op's module uses.
mod prelude {
    pub(super) use xma_core::DType::{self, BF16, F16, F32};
    pub(super) use xma_core::{Result, ops};

    pub(super) use super::Op;
    pub(super) use crate::call::Call;
    pub(super) use crate::case::{Accuracy, Case, Demand, Values};
    pub(super) use crate::cases::{Cases, FLOATS};
    pub(super) use crate::given::{Arrays, Given, arrays};
    pub(super) use crate::golden::golden;
    pub(super) use crate::layout::Layout;
}

use prelude::*;

pub(crate) struct Op {
    /// Every result, forward and backward, in f64, whether or not the case asks for it.
    pub reference: fn(&Given<'_>) -> Arrays,
    pub run: fn(&Call<'_>) -> Result<()>,
    pub cases: fn(&mut Cases),
}

/// The slowest come first, so that the threads finish together.
const ALL: &[Op] = &[
    m2rnn::OP,
    attention::OP,
    attention_fp8::OP,
    quantize_fp8::OP,
    merge_attention::OP,
    gru::OP,
    rnn::OP,
    linear_attention::OP,
    causal_conv1d::OP,
    moe::OP,
    swiglu_mlp::OP,
    grouped_linear::OP,
    fused_linear_cross_entropy::OP,
    matmul::OP,
    linear::OP,
    rmsnorm::OP,
    cross_entropy::OP,
    cross_entropy_one_pass::OP,
    softmax::OP,
    p_norm::OP,
    swiglu::OP,
    swiglu_packed::OP,
    activation::OP,
    embedding::OP,
    rope::OP,
    paged_attention::OP,
    project::OP,
    append_kv::OP,
    sample::OP,
    route::OP,
    router_loss::OP,
    sort_by_expert::OP,
    dispatch_tokens::OP,
    combine_tokens::OP,
    continuous_count::OP,
    pack_sequence::PACK,
    pack_sequence::UNPACK,
    adamw::OP,
    sgd::OP,
    clip::GLOBAL_NORM,
    clip::CLIP,
    add::OP,
    sum_rows::OP,
    copy::OP,
    fill::OP,
    graph::OP,
    stream::OP,
];

pub(crate) fn cases(seed: u64) -> Vec<(&'static Op, Case)> {
    let of = |op: &'static Op| {
        let mut cases = Cases::new(seed);
        (op.cases)(&mut cases);
        cases.list.into_iter().map(move |case| (op, case))
    };
    ALL.iter().flat_map(of).collect()
}

/// Three axes, with rows that whole vectors fill, so that only a layout can turn a fast path off.
const USUAL_SHAPE: [usize; 3] = [3, 5, 128];

/// Tiles of `[3, 4096]` that make 524289 rows: the last lies past element 2³¹.
const HUGE_TILE: [usize; 2] = [3, 4096];
const HUGE_REPEATS: usize = 174_763;

/// From rows that one block holds in registers to rows that no cluster holds.
const REDUCTION_WIDTHS: [usize; 6] = [4096, 32768, 50257, 65536, 131_072, 300_000];

/// Checks rows of a tensor that is too big to read whole, each of which must hold one value throughout.
fn expect_rows(name: &str, tensor: xma_core::View<'_>, rows: &[(usize, f32)]) -> Result<(), crate::Failure> {
    rows.iter().try_for_each(|&(row, expected)| {
        let is_right = tensor.select(0, row)?.to_f32_vec()?.iter().all(|&value| value == expected);
        crate::Failure::unless(is_right, format!("entry {row} of `{name}` is not {expected}"))
    })
}

/// Zeros, with `value` in the last entry of the first axis.
fn ending_in(stream: &xma_core::Stream, shape: &[usize], value: f64) -> Result<xma_core::Tensor> {
    let mut tensor = xma_core::Tensor::zeros(stream, BF16, shape)?;
    ops::Fill::new(tensor.view_mut().select(0, shape[0] - 1)?, value).run(stream).map(|()| tensor)
}

fn with_width(shape: &[usize], width: usize) -> Vec<usize> {
    [leading(shape), &[width]].concat()
}

fn leading(shape: &[usize]) -> &[usize] {
    &shape[..shape.len() - 1]
}

// This and the next are most of the suite's time. Test builds do not inline iterators, so they use none.
fn dot(first: &[f64], second: &[f64]) -> f64 {
    let (len, mut at, mut sum) = (first.len().min(second.len()), 0, -0.0);
    while at < len {
        sum += first[at] * second[at];
        at += 1;
    }
    sum
}

/// `sum += factor · term`.
fn add_scaled(sum: &mut [f64], factor: f64, term: &[f64]) {
    let (len, mut at) = (sum.len().min(term.len()), 0);
    while at < len {
        sum[at] += factor * term[at];
        at += 1;
    }
}
