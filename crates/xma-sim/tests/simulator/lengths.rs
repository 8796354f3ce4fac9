//! Kernels are specialised on widths and dtypes, so a new number of tokens must compile nothing.

use std::collections::HashSet;

use xma_core::DType::{BF16, F32, I32, I64};
use xma_core::ops::*;
use xma_core::{Result, Stream, Tensor};
use xma_gpu::{Limits, Platform};
use xma_sim::Simulator;

type Work = fn(&Stream, usize) -> Result<()>;

fn tensors<const N: usize>(stream: &Stream, shapes: [&[usize]; N]) -> [Tensor; N] {
    shapes.map(|shape| Tensor::empty(stream, BF16, shape).unwrap())
}

fn experts(stream: &Stream, tokens: usize) -> Result<()> {
    let [x, mut y, mut dx] = tensors(stream, [&[tokens, 24]; 3]);
    let shapes: [&[usize]; 5] = [&[6, 24], &[6, 32, 24], &[6, 24, 16], &[6, 32], &[6, 24]];
    let ([gate, up, down, up_bias, down_bias], [mut dgate, mut dup, mut ddown, mut dup_bias, _]) =
        (tensors(stream, shapes), tensors(stream, shapes));
    let op = Moe::new(x.view(), gate.view(), up.view(), down.view(), 3).up_bias(up_bias.view());
    [op, op.down_bias(down_bias.view())].into_iter().try_for_each(|op| {
        let saved = op.forward(y.view_mut()).run(stream)?;
        (op.backward(y.view(), &saved, dx.view_mut()).dgate(dgate.view_mut(), Write::Set))
            .dup(dup.view_mut(), Write::Set)
            .ddown(ddown.view_mut(), Write::Set)
            .dup_bias(dup_bias.view_mut(), Write::Set)
            .run(stream)
    })
}

fn mlp(stream: &Stream, tokens: usize) -> Result<()> {
    let [x, mut dx, mut y, mut hidden] = tensors(stream, [&[tokens, 24], &[tokens, 24], &[tokens, 8], &[tokens, 32]]);
    let shapes: [&[usize]; 4] = [&[32, 24], &[32], &[8, 16], &[8]];
    let ([w12, b12, w3, b3], [mut dw12, mut db12, mut dw3, mut db3]) =
        (tensors(stream, shapes), tensors(stream, shapes));
    let ((w1, w2), (b1, b2)) = (w12.view().split(0, 16)?, b12.view().split(0, 16)?);
    let ((dw1, dw2), (db1, db2)) = (dw12.view_mut().split(0, 16)?, db12.view_mut().split(0, 16)?);
    let op = SwigluMlp::new(x.view(), w1, w2, w3.view()).b1(b1).b2(b2).b3(b3.view());
    op.forward(y.view_mut()).hidden(hidden.view_mut()).run(stream)?;
    (op.backward(y.view(), hidden.view()).dx(dx.view_mut(), Write::Set).dw1(dw1, Write::Set).dw2(dw2, Write::Set))
        .dw3(dw3.view_mut(), Write::Set)
        .db1(db1, Write::Set)
        .db2(db2, Write::Set)
        .db3(db3.view_mut(), Write::Set)
        .run(stream)
}

fn loss(stream: &Stream, tokens: usize) -> Result<()> {
    let [x, mut dx, weight, mut dweight] = tensors(stream, [&[tokens, 24], &[tokens, 24], &[77, 24], &[77, 24]]);
    let (labels, dloss) = (Tensor::empty(stream, I64, &[tokens])?, Tensor::empty(stream, F32, &[])?);
    let op = FusedLinearCrossEntropy::new(x.view(), weight.view(), labels.view()).scratch_budget(1 << 18);
    let backward = op.backward(dloss.view());
    backward.dx(dx.view_mut(), Write::Set).dweight(dweight.view_mut(), Write::Set).run(stream)
}

fn attention(stream: &Stream, tokens: usize) -> Result<()> {
    let offsets = Tensor::empty(stream, I32, &[4])?;
    for (size, leading) in [(16, &[2, tokens][..]), (64, &[2, tokens]), (16, &[tokens]), (64, &[tokens])] {
        let [x, mut y, mut dk, mut dv] = tensors(stream, [&[leading, &[4, size]].concat(); 4]);
        let (x, mut lse) = (x.view(), Tensor::empty(stream, F32, &[leading, &[4]].concat())?);
        let (offsets, positions) = ((leading.len() == 1).then(|| offsets.view()), Tensor::empty(stream, I64, leading)?);
        let op = Attention::new(x, x, x).cu_seqlens_q(offsets).cu_seqlens_k(offsets);
        op.forward(y.view_mut()).lse(lse.view_mut()).run(stream)?;
        op.backward(x, x, lse.view(), y.view_mut(), dk.view_mut(), dv.view_mut()).run(stream)?;
        LinearAttention::new(x, x, x).cu_seqlens(offsets).forward(y.view_mut()).run(stream)?;
        Rope::new(x, Rotary::new(positions.view())).forward(y.view_mut()).run(stream)?;
    }
    Ok(())
}

/// A long first prompt must have compiled what short ones need, too.
fn prompt_from_long(stream: &Stream, tokens: usize) -> Result<()> {
    let tokens = if tokens == 40 { 500 } else { tokens.min(500) };
    let ([q, mut y], [cache]) = (tensors(stream, [&[tokens, 4, 64]; 2]), tensors(stream, [&[4, 16, 2, 64]]));
    let [table, lengths, offsets] = [&[1, 4][..], &[1], &[2]].map(|shape| Tensor::empty(stream, I32, shape).unwrap());
    let op = PagedAttention::new(q.view(), cache.view(), cache.view(), table.view(), lengths.view());
    op.cu_seqlens_q(offsets.view()).forward(y.view_mut()).run(stream)
}

fn shared_positions(stream: &Stream, tokens: usize) -> Result<()> {
    let ([x, mut y], positions) = (tensors(stream, [&[2, tokens, 3, 24]; 2]), Tensor::empty(stream, I64, &[tokens])?);
    let rotary = Rotary::new(positions.view().broadcast_to(&[2, tokens])?).rotary_dim(16);
    Rope::new(x.view(), rotary).forward(y.view_mut()).run(stream)
}

fn gated(stream: &Stream, tokens: usize) -> Result<()> {
    let ([q, mut dq, mut dk], [v, mut y]) =
        (tensors(stream, [&[1, tokens, 2, 64]; 3]), tensors(stream, [&[1, tokens, 4, 64]; 2]));
    let [gate, rate] = tensors(stream, [&[1, tokens, 4], &[4]]);
    let delta = GatedScan::new(q.view(), q.view(), v.view()).decay(gate.view()).beta(gate.view());
    let mamba2 = GatedScan::mamba2(v.view(), gate.view(), rate.view(), q.view(), q.view());
    let one = q.view().narrow(2, 0, 1)?;
    let group = GatedScan::mamba2(v.view(), gate.view(), rate.view(), one, one);
    [(delta, 2), (delta.decay(v.view()).per_channel(true), 2), (mamba2, 2), (group, 1)].into_iter().try_for_each(
        |(op, key_heads)| {
            let (dq, dk) = (dq.view_mut().narrow(2, 0, key_heads)?, dk.view_mut().narrow(2, 0, key_heads)?);
            op.forward(y.view_mut()).run(stream)?;
            op.backward(v.view(), dq, dk, y.view_mut()).run(stream)
        },
    )
}

/// A long first call must have compiled what short ones need, too.
fn gated_from_long(stream: &Stream, tokens: usize) -> Result<()> {
    gated(stream, if tokens == 40 { 100_000 } else { tokens })
}

#[test]
fn a_new_length_compiles_nothing() {
    let limits = Limits {
        platform: Platform::Nvidia,
        processors: 132,
        shared_bytes: 227 << 10,
        cluster_blocks: 8,
        blocks: Limits::MOST_BLOCKS,
    };
    let mut new = Vec::new();
    for overrides in [None, Some(xma_cuda::hopper::plans_only as fn(_) -> _)] {
        // A weight's gradient from one token multiplies a lone column, which has no stride to tell its layout by.
        let works: [(Work, _); 8] = [
            (experts, 2),
            (mlp, 2),
            (loss, 2),
            (attention, 1),
            (prompt_from_long, 2),
            (shared_positions, 1),
            (gated, 1),
            (gated_from_long, 1),
        ];
        for (work, fewest) in works {
            let kernels = |tokens| -> HashSet<_> {
                Simulator::kernels_of(limits, overrides, |stream| work(stream, tokens)).unwrap().into_iter().collect()
            };
            let usual = kernels(40);
            for tokens in [fewest, 7, 33, 1000, 4099, 100_000] {
                new.extend(kernels(tokens).difference(&usual).map(|kernel| format!("{tokens} tokens: {kernel}")));
            }
        }
    }
    assert!(new.is_empty(), "{new:#?}");
}
