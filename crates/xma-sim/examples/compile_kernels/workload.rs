//! Calls at the sizes of real models, for the kernels whose registers and spills depend on those. Only their plans are
//! made. A new op need not be here: the conformance suite's cases reach the other kernels.

use xma_core::DType::{BF16, F16, F32, I64};
use xma_core::ops::*;
use xma_core::{DType, Result, Stream, Tensor, View};

pub fn tensors<const N: usize>(stream: &Stream, dtype: DType, shape: &[usize]) -> Result<[Tensor; N]> {
    let made: Vec<_> = (0..N).map(|_| Tensor::empty(stream, dtype, shape)).collect::<Result<_>>()?;
    Ok(made.try_into().expect("there are N"))
}

pub fn run(stream: &Stream) -> Result<()> {
    elementwise(stream)?;

    other_rows(stream)?;
    experts(stream)?;
    gated_scans(stream)?;
    steps(stream)?;
    decoding(stream)?;
    quantize(stream)?;
    [(BF16, 64), (BF16, 128), (F16, 256), (F32, 64)]
        .into_iter()
        .try_for_each(|(dtype, size)| attention(stream, dtype, size))?;
    padded_attention_with_dropout(stream)?;
    fused_products(stream)?;
    for (dtype, size) in [(BF16, 16), (BF16, 64), (F16, 128), (F32, 256)] {
        recurrences(stream, dtype, size)?;
    }
    for (dtype, width) in [(BF16, 128), (BF16, 4096), (BF16, 32768), (F16, 50257), (F32, 1024)] {
        rmsnorm(stream, dtype, width)?;
    }
    other_norms(stream)?;
    for (dtype, classes, softcap) in [(BF16, 128256, None), (F32, 256, Some(30.0))] {
        let ([x, mut dx], [labels]) = (tensors(stream, dtype, &[8192, classes])?, tensors(stream, I64, &[8192])?);
        let op = CrossEntropy::new(x.view(), labels.view()).softcap(softcap);
        let ([mut loss], [mut saved]) = (tensors(stream, F32, &[])?, tensors(stream, F32, &[op.saved_len()])?);
        op.forward(loss.view_mut()).saved(saved.view_mut()).run(stream)?;
        op.backward(loss.view(), saved.view(), dx.view_mut()).run(stream)?;
        op.one_pass(loss.view_mut(), dx.view_mut()).run(stream)?;
    }
    for (dtype, size) in [(BF16, 4096), (F16, 100), (F32, 1024)] {
        let [x, weight, mut y, mut dx, mut dweight] = tensors(stream, dtype, &[size, size])?;
        let op = Linear::new(x.view(), weight.view());
        op.forward(y.view_mut()).run(stream)?;
        if dtype == BF16 {
            op.backward(y.view()).dx(dx.view_mut(), Write::Set).dweight(dweight.view_mut(), Write::Add).run(stream)?;
        }
    }
    [(BF16, 16), (F16, 32), (BF16, 64), (BF16, 128), (F32, 16), (BF16, 256)]
        .into_iter()
        .try_for_each(|(dtype, value)| m2rnn(stream, dtype, value))
}

pub fn attention(stream: &Stream, dtype: DType, size: usize) -> Result<()> {
    let [x, mut y, mut dk, mut dv] = tensors(stream, dtype, &[8192, 8, size])?;
    let ([mut lse], [offsets], x) = (tensors(stream, F32, &[8192, 8])?, tensors(stream, I64, &[9])?, x.view());
    let op = Attention::new(x, x, x).cu_seqlens_q(offsets.view()).cu_seqlens_k(offsets.view()).causal(true);
    op.forward(y.view_mut()).lse(lse.view_mut()).run(stream)?;
    let [mut merged] = tensors(stream, F32, x.shape())?;
    MergeAttention::new(x, lse.view(), merged.view_mut(), tensors::<1>(stream, F32, lse.shape())?[0].view_mut())
        .run(stream)?;
    op.backward(x, x, lse.view(), y.view_mut(), dk.view_mut(), dv.view_mut()).run(stream)
}

fn padded_attention_with_dropout(stream: &Stream) -> Result<()> {
    let [x, mut y, mut dk, mut dv] = tensors(stream, BF16, &[8, 1024, 8, 64])?;
    let ([mut lse], [sinks, mut dsinks]) = (tensors(stream, F32, &[8, 1024, 8])?, tensors(stream, BF16, &[8])?);
    let ([ranges], [seed], x) = (tensors(stream, I64, &[8, 2])?, tensors(stream, I64, &[])?, x.view());
    let op = Attention::new(x, x, x).sinks(sinks.view()).key_ranges(ranges.view()).dropout(0.1).seed(seed.view());
    op.forward(y.view_mut()).lse(lse.view_mut()).run(stream)?;
    let backward = op.backward(x, x, lse.view(), y.view_mut(), dk.view_mut(), dv.view_mut());
    backward.dsinks(dsinks.view_mut(), Write::Set).run(stream)
}

/// What only Hopper supports.
pub fn run_on_hopper(stream: &Stream) -> Result<()> {
    let ([x], [v]) =
        (tensors(stream, DType::F8E4M3, &[1, 1024, 8, 128])?, tensors(stream, DType::F8E4M3, &[1, 8, 128, 1024])?);
    let ([scales], [mut y]) = (tensors(stream, F32, &[1, 8, 8])?, tensors(stream, BF16, &[1, 1024, 8, 128])?);
    let [x, v] = [&x, &v].map(|values| Fp8Blocks::new(values.view(), scales.view()));
    AttentionFp8::new(x, x, v).forward(y.view_mut()).run(stream)?;
    let ([x], [mut sum]) = (tensors(stream, BF16, &[4096, 4096])?, tensors(stream, F32, &[4096, 4096])?);
    Matmul::new(x.view(), x.view()).forward(sum.view_mut()).write(Write::Add).run(stream)?;
    for (key, value, softcap) in [(192, 128, None), (256, 256, Some(50.0))] {
        let ([q, mut dq, mut dk], [mut lse]) =
            (tensors(stream, BF16, &[1, 1024, 8, key])?, tensors(stream, F32, &[1, 1024, 8])?);
        let [v, mut y] = tensors(stream, BF16, &[1, 1024, 8, value])?;
        let op = Attention::new(q.view(), q.view(), v.view()).softcap(softcap);
        op.forward(y.view_mut()).lse(lse.view_mut()).run(stream)?;
        op.backward(v.view(), v.view(), lse.view(), dq.view_mut(), dk.view_mut(), y.view_mut()).run(stream)?;
    }
    let ([x], [mut y]) = (tensors(stream, BF16, &[1024, 32768])?, tensors(stream, F32, &[1024, 1024])?);
    Matmul::new(x.view(), x.view().reshape(&[32768, 1024])?).forward(y.view_mut()).run(stream)?;
    run(stream)
}

fn quantize(stream: &Stream) -> Result<()> {
    let [x] = tensors(stream, BF16, &[2, 8192, 8, 128])?;
    [false, true].into_iter().try_for_each(|transposed| {
        let op = QuantizeFp8::new(x.view()).transposed(transposed);
        let (values, scales) = op.output_shapes()?;
        let ([mut values], [mut scales]) = (tensors(stream, DType::F8E4M3, &values)?, tensors(stream, F32, &scales)?);
        op.forward(values.view_mut(), scales.view_mut()).run(stream)
    })
}

fn elementwise(stream: &Stream) -> Result<()> {
    let [a, b, mut y, mut z] = tensors(stream, BF16, &[4096, 4096])?;
    let ([mut wide], [mut half], [ids]) =
        (tensors(stream, F32, &[4096, 4096])?, tensors(stream, BF16, &[4096, 2048])?, tensors(stream, I64, &[4096])?);
    Add::new(a.view(), b.view()).forward(y.view_mut()).run(stream)?;
    CopyInto::new(a.view(), y.view_mut()).run(stream)?;
    CopyInto::new(a.view(), wide.view_mut()).run(stream)?;
    CopyInto::new(a.view().transpose(0, 1)?, wide.view_mut()).run(stream)?;
    for activation in [Activation::Gelu, Activation::GeluTanh, Activation::Tanh] {
        Activate::new(a.view(), activation).backward(b.view(), y.view_mut()).run(stream)?;
    }
    Swiglu::new(a.view(), b.view()).forward(y.view_mut()).run(stream)?;
    Swiglu::new(a.view(), b.view()).backward(a.view(), y.view_mut(), z.view_mut()).run(stream)?;
    SwigluPacked::new(a.view()).forward(half.view_mut()).run(stream)?;
    SwigluPacked::new(a.view()).backward(half.view(), y.view_mut()).run(stream)?;
    let heads = [4096, 32, 128];
    Rope::new(a.view().reshape(&heads)?, Rotary::new(ids.view())).forward(y.view_mut().reshape(&heads)?).run(stream)?;
    let (q, k, table) = (a.view().reshape(&heads)?, b.view().reshape(&heads)?, a.view().narrow(1, 0, 64)?);
    let (yq, yk) = (y.view_mut().reshape(&heads)?, z.view_mut().reshape(&heads)?);
    RopeQk::new(q, k, table, table).forward(yq, yk).run(stream)?;
    Embedding::new(a.view(), ids.view()).forward(y.view_mut()).run(stream)?;
    Embedding::new(a.view(), ids.view()).backward(b.view(), wide.view_mut(), Write::Set).run(stream)
}

fn rmsnorm(stream: &Stream, dtype: DType, width: usize) -> Result<()> {
    let [x, residual, mut y, mut sum, mut dx] = tensors(stream, dtype, &[4096, width])?;
    let ([weight, mut dweight], [mut rstd]) = (tensors(stream, dtype, &[width])?, tensors(stream, F32, &[4096])?);
    let op = RmsNorm::new(x.view(), 1e-6).weight(weight.view());
    op.forward(y.view_mut()).rstd(rstd.view_mut()).run(stream)?;
    op.backward(y.view(), rstd.view(), dx.view_mut()).dweight(dweight.view_mut(), Write::Set).run(stream)?;
    if width == 4096 {
        op.residual(residual.view()).forward(y.view_mut()).sum(sum.view_mut()).run(stream)?;
        op.backward(y.view(), rstd.view(), dx.view_mut()).dsum(sum.view()).x_is_sum(true).run(stream)?;
    }
    Ok(())
}

/// The gated norms of Qwen3.5, Nemotron-H and Granite 4, whose gates are slices of a projection, and layer norm.
fn other_norms(stream: &Stream) -> Result<()> {
    let [x, mut y, mut dx] = tensors(stream, BF16, &[4096, 4096])?;
    let [projected, mut dprojected] = tensors(stream, BF16, &[4096, 12288])?;
    for (shape, group_size) in [(&[4096, 32, 128][..], None), (&[4096, 4096], Some(512)), (&[4096, 4096], Some(4096))] {
        let [weight, mut dweight] = tensors(stream, BF16, &shape[shape.len() - 1..])?;
        let gate = projected.view().narrow(1, 0, 4096)?.reshape(shape)?;
        let op = RmsNorm::new(x.view().reshape(shape)?, 1e-6).weight(weight.view()).gate(gate);
        let op = op.group_size(group_size).norm_before_gate(group_size.is_none());
        let [mut y, mut rstd] = op.allocate(stream)?;
        op.forward(y.view_mut()).rstd(rstd.view_mut()).run(stream)?;
        let backward = op.backward(y.view(), rstd.view(), dx.view_mut().reshape(shape)?);
        let dgate = dprojected.view_mut().narrow(1, 0, 4096)?.reshape(shape)?;
        backward.dgate(dgate).dweight(dweight.view_mut(), Write::Set).run(stream)?;
    }
    let ([weight, mut dweight, mut dbias], [mut rstd]) =
        (tensors(stream, BF16, &[4096])?, tensors(stream, F32, &[4096])?);
    let op = LayerNorm::new(x.view(), 1e-5).weight(weight.view()).bias(weight.view());
    op.forward(y.view_mut()).rstd(rstd.view_mut()).run(stream)?;
    let backward = op.backward(y.view(), rstd.view(), dx.view_mut());
    backward.dweight(dweight.view_mut(), Write::Set).dbias(dbias.view_mut(), Write::Set).run(stream)
}

pub fn m2rnn(stream: &Stream, dtype: DType, value: usize) -> Result<()> {
    let (tokens, heads) = (32768, 16);
    let [q, k, mut dq, mut dk] = tensors(stream, dtype, &[tokens, 1, 64])?;
    let [v, mut y, mut dv] = tensors(stream, dtype, &[tokens, heads, value])?;
    let ([weight, mut dweight], [forget, mut dforget]) =
        (tensors(stream, dtype, &[heads, value, value])?, tensors(stream, dtype, &[tokens, heads])?);
    let [offsets] = tensors(stream, I64, &[9])?;
    let op = M2Rnn::new(q.view(), k.view(), v.view(), weight.view(), forget.view()).cu_seqlens(offsets.view());
    op.forward(y.view_mut()).run(stream)?;
    let backward = op.backward(y.view(), dq.view_mut(), dk.view_mut(), dv.view_mut(), dforget.view_mut());
    backward.dweight(dweight.view_mut(), Write::Set).run(stream)
}

fn other_rows(stream: &Stream) -> Result<()> {
    let ([mut norms], [offsets, mut counts]) = (tensors(stream, F32, &[4096])?, tensors(stream, I64, &[33])?);
    for width in [4096, 131072] {
        let [x, mut y, mut dx] = tensors(stream, BF16, &[4096, width])?;
        Softmax::new(x.view()).forward(y.view_mut()).run(stream)?;
        Softmax::new(x.view()).backward(x.view(), y.view(), dx.view_mut()).run(stream)?;
    }
    let [x, mut y] = tensors(stream, BF16, &[4096, 4096])?;
    PNorm::new(x.view(), 2.0).forward(norms.view_mut()).run(stream)?;
    PNorm::new(x.view(), 3.0).backward(norms.view(), y.view_mut()).run(stream)?;
    ContinuousCount::new(offsets.view()).forward(counts.view_mut()).run(stream)?;
    PackSequence::pack(x.view().reshape(&[32, 128, 4096])?, offsets.view(), y.view_mut()).run(stream)
}

fn experts(stream: &Stream) -> Result<()> {
    let ([x, mut y, mut dx], [gate]) = (tensors(stream, BF16, &[4096, 1024])?, tensors(stream, BF16, &[64, 1024])?);
    let ([up, mut dup], [down, mut ddown]) =
        (tensors(stream, BF16, &[64, 1024, 1024])?, tensors(stream, BF16, &[64, 1024, 512])?);
    let op = Moe::new(x.view(), gate.view(), up.view(), down.view(), 8);
    let (saved, [mut losses]) = (op.forward(y.view_mut()).run(stream)?, tensors(stream, F32, &[2])?);
    let backward = op.backward(y.view(), &saved, dx.view_mut());
    backward.dup(dup.view_mut(), Write::Set).ddown(ddown.view_mut(), Write::Set).run(stream)?;
    let sigmoids = Route::new(saved.router_logits(), 8).scoring(Scoring::Sigmoid).renormalize(false);
    let [mut experts, mut weights] = sigmoids.allocate(stream)?;
    sigmoids.forward(experts.view_mut(), weights.view_mut()).run(stream)?;
    RouterLoss::new(saved.router_logits(), saved.experts()).forward(losses.view_mut()).run(stream)
}

fn fused_products(stream: &Stream) -> Result<()> {
    let ([x, weight, mut y], [mut hidden]) =
        (tensors(stream, BF16, &[4096, 4096])?, tensors(stream, BF16, &[4096, 8192])?);
    let ([mut dbias], [labels], [mut loss]) =
        (tensors(stream, BF16, &[4096])?, tensors(stream, I64, &[4096])?, tensors(stream, F32, &[])?);
    let op = SwigluMlp::new(x.view(), weight.view(), weight.view(), weight.view());
    op.forward(y.view_mut()).hidden(hidden.view_mut()).run(stream)?;
    op.backward(y.view(), hidden.view()).db1(dbias.view_mut(), Write::Set).run(stream)?;
    let op = LinearLogProbs::new(x.view(), weight.view(), labels.view()).bias(weight.view().select(1, 0)?);
    let [mut log_probs, mut entropy, mut top] = op.allocate(stream)?;
    op.forward(log_probs.view_mut(), entropy.view_mut(), top.view_mut()).run(stream)?;
    FusedLinearCrossEntropy::new(x.view(), weight.view(), labels.view()).forward(loss.view_mut()).run(stream)
}

pub fn recurrences(stream: &Stream, dtype: DType, size: usize) -> Result<()> {
    let ([x, mut y, mut a, mut b, mut c], [weight]) =
        (tensors(stream, dtype, &[8, 1024, 4, size])?, tensors(stream, dtype, &[4, size, size])?);
    let (x, weight) = (x.view(), weight.view());
    Rnn::new(x, weight).forward(y.view_mut()).run(stream)?;
    Rnn::new(x, weight).backward(x, x, a.view_mut()).run(stream)?;
    Gru::new(x, weight, x, weight, x, weight).forward(y.view_mut()).run(stream)?;
    Gru::new(x, weight, x, weight, x, weight).backward(x, x, a.view_mut(), b.view_mut(), c.view_mut()).run(stream)?;
    LinearAttention::new(x, x, x).forward(y.view_mut()).run(stream)?;

    let ([taps, mut dtaps], [mut dstate]) =
        (tensors(stream, dtype, &[4 * size, 4])?, tensors(stream, F32, &[8, 4 * size, 3])?);
    let (x, dx) = (x.reshape(&[8, 1024, 4 * size])?, a.view_mut().reshape(&[8, 1024, 4 * size])?);
    let op = CausalConv1d::new(x, taps.view()).activation(Activation::Silu);
    op.backward(x, dx).dweight(dtaps.view_mut(), Write::Set).dstate(dstate.view_mut()).run(stream)
}

/// Qwen3.5's gated delta rule, Nemotron-H's Mamba-2, and Kimi Linear's KDA.
fn gated_scans(stream: &Stream) -> Result<()> {
    for (dtype, key_heads, heads, value) in
        [(BF16, 16, 32, 128), (BF16, 8, 64, 64), (BF16, 32, 32, 128), (F16, 16, 32, 128), (F16, 32, 32, 128)]
    {
        let [q, mut dq, mut dk] = tensors(stream, dtype, &[4, 1024, key_heads, 128])?;
        let [v, mut y] = tensors(stream, dtype, &[4, 1024, heads, value])?;
        let ([gate], [rate]) = (tensors(stream, F32, &[4, 1024, heads])?, tensors(stream, F32, &[heads])?);
        let delta = GatedScan::new(q.view(), q.view(), v.view()).beta(gate.view()).normalize_qk(true);
        let op = match value {
            128 if key_heads == heads => delta.decay(q.view()).per_channel(true).softplus(true),
            128 => delta.decay(gate.view()),
            _ => GatedScan::mamba2(v.view(), gate.view(), rate.view(), q.view(), q.view()),
        };
        op.forward(y.view_mut()).run(stream)?;
        op.backward(v.view(), dq.view_mut(), dk.view_mut(), y.view_mut()).run(stream)?;
    }
    Ok(())
}

/// One token of 64 sequences.
fn steps(stream: &Stream) -> Result<()> {
    let [slots] = tensors(stream, I64, &[64])?;
    for (pool, size) in [(BF16, 16), (F32, 16), (BF16, 32), (BF16, 64), (F32, 128)] {
        let ([x, mut y], [q]) = (tensors(stream, BF16, &[64, 1, 16, size])?, tensors(stream, BF16, &[64, 1, 1, 64])?);
        let ([weight], [forget]) = (tensors(stream, BF16, &[16, size, size])?, tensors(stream, BF16, &[64, 1, 16])?);
        let ([mut vectors], [mut matrices]) =
            (tensors(stream, pool, &[64, 16, size])?, tensors(stream, pool, &[64, 16, 64, size])?);
        let (x, weight, slots) = (x.view(), weight.view(), slots.view());
        RnnStep::new(Rnn::new(x, weight)).slots(slots).forward(vectors.view_mut(), y.view_mut()).run(stream)?;
        let gru = Gru::new(x, weight, x, weight, x, weight);
        GruStep::new(gru).slots(slots).forward(vectors.view_mut(), y.view_mut()).run(stream)?;
        let m2rnn = M2Rnn::new(q.view(), q.view(), x, weight, forget.view());
        M2RnnStep::new(m2rnn).slots(slots).forward(matrices.view_mut(), y.view_mut()).run(stream)?;
    }
    let ([x, mut y], [weight]) = (tensors(stream, BF16, &[64, 1, 8192])?, tensors(stream, BF16, &[8192, 4])?);
    let [mut states] = tensors(stream, BF16, &[64, 8192, 4])?;
    let convolution = CausalConv1d::new(x.view(), weight.view()).activation(Activation::Silu);
    CausalConv1dStep::new(convolution).slots(slots.view()).forward(states.view_mut(), y.view_mut()).run(stream)
}

fn decoding(stream: &Stream) -> Result<()> {
    let ([ids], [table]) = (tensors(stream, I64, &[4])?, tensors(stream, I64, &[4, 256])?);
    let ([offsets], [mut tokens]) = (tensors(stream, I64, &[5])?, tensors(stream, I64, &[4])?);
    for (dtype, stored, queries) in [(BF16, BF16, 4), (BF16, BF16, 512), (F16, DType::F8E4M3, 4), (F32, F32, 4)] {
        let ([q, mut y], [k, v]) =
            (tensors(stream, dtype, &[queries, 32, 128])?, tensors(stream, stored, &[1024, 16, 8, 128])?);
        let op = PagedAttention::new(q.view(), k.view(), v.view(), table.view(), ids.view());
        op.cu_seqlens_q((queries > 4).then(|| offsets.view())).forward(y.view_mut()).run(stream)?;
    }
    let ([mut k, mut v], [mut q]) = (tensors(stream, BF16, &[1024, 16, 8, 64])?, tensors(stream, BF16, &[4, 32, 64])?);
    let new = q.view().narrow(1, 0, 8)?;
    AppendKv::new(new, new, ids.view()).forward(KvCacheMut::new(k.view_mut(), v.view_mut())).run(stream)?;
    let ([mut x], [norm], [mut h]) =
        (tensors(stream, F32, &[1, 2048])?, tensors(stream, BF16, &[2048])?, tensors(stream, BF16, &[1, 8192])?);
    let ([up], [down], id) =
        (tensors(stream, BF16, &[16384, 2048])?, tensors(stream, BF16, &[2048, 8192])?, ids.view().narrow(0, 0, 1)?);
    let (qkv, cache) =
        (Project::new(x.view(), up.view().narrow(0, 0, 3072)?), KvCacheMut::new(k.view_mut(), v.view_mut()));
    qkv.rmsnorm(norm.view(), 1e-5).heads(q.view_mut().narrow(0, 0, 1)?, Rotary::new(id), id, cache).run(stream)?;
    Project::new(x.view(), up.view()).rmsnorm(norm.view(), 1e-5).gated(h.view_mut(), Activation::Silu).run(stream)?;
    Project::new(h.view(), down.view()).add_to(x.view_mut()).run(stream)?;
    let ([mut x], [mut h]) = (tensors(stream, F32, &[32, 2048])?, tensors(stream, BF16, &[32, 8192])?);
    Project::new(x.view(), up.view()).rmsnorm(norm.view(), 1e-5).gated(h.view_mut(), Activation::Silu).run(stream)?;
    Project::new(h.view(), down.view()).add_to(x.view_mut()).run(stream)?;
    let [router, up, down] =
        [&[16, 2048][..], &[16, 1536, 2048], &[16, 2048, 768]].map(|shape| tensors(stream, BF16, shape));
    let ([router], [up], [down]) = (router?, up?, down?);
    let moe = Moe::new(h.view().narrow(0, 0, 1)?.narrow(1, 0, 2048)?, router.view(), up.view(), down.view(), 8);
    MoeStep::new(moe).forward(x.view_mut().narrow(0, 0, 1)?).run(stream)?;
    quantized(stream, x.view())?;
    let [logits] = tensors(stream, F32, &[4, 128256])?;
    Sample::new(logits.view()).temperature(1.0).top_k(50).draws(ids.view()).forward(tokens.view_mut()).run(stream)
}

/// An MLP in the common formats, for one token, for a batch and for a prompt.
fn quantized(stream: &Stream, x: View<'_>) -> Result<()> {
    use xma_core::quantized::{Quantization, WeightFormat::*};
    for (format, group) in [(Int4, 128), (Q4K, 256), (Q6K, 256), (Q8_0, 32), (Fp8, 8192), (Fp8, 128), (Int8, 8192)] {
        let of = |tiles, inputs| {
            tensors(stream, DType::U8, &[1, tiles, Quantization { format, group }.tile_layout(inputs)?.bytes])
        };
        let ([tiles], [down]) = (of(1024, 2048)?, of(128, 8192)?);
        for rows in [1, 16, 32, 512] {
            let x = x.narrow(0, 0, 1)?.broadcast_to(&[rows, 2048])?;
            let ([norm], [mut y]) = (tensors(stream, BF16, &[2048])?, tensors(stream, F32, &[rows, 2048])?);
            let project = Project::new(x, Quantized::new(tiles.view(), format, group, 16384, 2048));
            let project = project.rmsnorm(norm.view(), 1e-5).quantized_dtype(Some(BF16)).quantize_x(true);
            let down = Quantized::new(down.view(), format, group, 2048, 8192);
            project.gate_for(stream, Activation::Silu, down)?.project().add_to(y.view_mut()).run(stream)?;
        }
    }
    Ok(())
}
