//! Checks, on the first adapter, that ops give the same results when their tensors are cut to fit a device's limits.
//!
//! Each runs on a device with WebGPU's default limits, where the conformance suite has checked it, and on one whose
//! bindings and buffers are far smaller than its weights.

mod common;

use common::{Result, assert_close, first_adapter, open};
use xma_core::ops::*;
use xma_core::quantized::{Quantization, QuantizedTensor, WeightFormat};
use xma_core::{DType, Stream, Tensor, Write, f16};
use xma_wgpu::Shared;

const BINDING_BYTES: u64 = 40_000;
/// No row divides it, so that some lie across two buffers.
const BUFFER_BYTES: u64 = 70_000;
const CLASSES: usize = 1501;
const WIDTH: usize = 40;

/// Ops' results.
type Case = fn(&Stream) -> Result<Vec<Tensor>>;

const CASES: [(&str, Case); 11] = [
    ("copies", copies),
    ("embedding", embedding),
    ("head", head),
    ("sampling", sampling),
    ("quantised weights", quantized),
    ("experts", experts),
    ("losses", losses),
    ("saved logits", saved_logits),
    ("optimizers", optimizers),
    ("one allocation", one_allocation),
    ("paged cache", paged_cache),
];

fn main() -> Result {
    let adapter = first_adapter()?;
    let shared = |binding, buffer| -> Result<_> {
        let (device, queue) = open(&adapter, binding, buffer)?;
        Ok(Shared::new(device, queue)?)
    };
    let (roomy, cramped) = (shared(128 << 20, 256 << 20)?, shared(BINDING_BYTES, BUFFER_BYTES)?);
    for (name, case) in CASES {
        println!("{name}");
        for (given, expected) in case(cramped.stream())?.iter().zip(case(roomy.stream())?) {
            assert_close(&given.to_f32_vec()?, &expected.to_f32_vec()?);
        }
    }
    bad_id(cramped.stream())?;
    large_vocabulary(roomy.stream())?;
    println!("{}: all checks passed", roomy.stream().device().name);
    Ok(())
}

/// Eighths from −1 to 1, without a period. Their products sum exactly in any order, so a result rounds the same way.
fn noise(stream: &Stream, dtype: DType, shape: &[usize], seed: u64) -> Result<Tensor> {
    let values: Vec<_> = (0..shape.iter().product()).map(|at| scattered(at, seed, 17) as f32 / 8.0 - 1.0).collect();
    let mut tensor = Tensor::empty(stream, dtype, shape)?;
    CopyInto::new(Tensor::from_slice(stream, shape, &values)?.view(), tensor.view_mut()).run(stream)?;
    Ok(tensor)
}

fn scattered(at: usize, seed: u64, end: usize) -> usize {
    let mixed = (at as u64 + 1 + (seed << 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ (mixed >> 29)).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 40) as usize % end
}

fn indices(stream: &Stream, shape: &[usize], index: impl Fn(usize) -> usize) -> Result<Tensor> {
    let values: Vec<_> = (0..shape.iter().product()).map(|at| index(at) as i32).collect();
    Ok(Tensor::from_slice(stream, shape, &values)?)
}

fn copies(stream: &Stream) -> Result<Vec<Tensor>> {
    let x = noise(stream, DType::F16, &[CLASSES, 41], 1)?;
    let mut turned = x.view().transpose(0, 1)?.to_tensor()?;
    Fill::new(turned.view_mut().narrow(1, 3, 1001)?, 5.0).run(stream)?;
    let mut sum = noise(stream, DType::F32, x.shape(), 2)?;
    CopyInto::new(x.view(), sum.view_mut()).scale(3.0).write(Write::Add).run(stream)?;
    let mut twice = Tensor::empty(stream, DType::F16, x.shape())?;
    Add::new(x.view(), x.view()).forward(twice.view_mut()).run(stream)?;
    let mut ragged = x.view().to_tensor()?;
    ragged.view_mut().narrow(0, 1, 1400)?.write(&vec![f16::ONE; 1400 * 41])?;
    let tail = ragged.view().narrow(0, 801, 700)?.to_f32_vec()?;
    Ok(vec![turned, sum, twice, ragged, Tensor::from_slice(stream, &[tail.len()], &tail)?])
}

fn embedding(stream: &Stream) -> Result<Vec<Tensor>> {
    let table = noise(stream, DType::BF16, &[CLASSES, WIDTH], 1)?;
    let (mut y, mut dtable) =
        (noise(stream, DType::BF16, &[301, WIDTH], 2)?, noise(stream, DType::F32, table.shape(), 3)?);
    let mut results = Vec::new();
    // Together these take every entry.
    for first in 0..5 {
        let ids = indices(stream, &[301], |at| (5 * at + first) % CLASSES)?;
        let op = Embedding::new(table.view(), ids.view());
        op.forward(y.view_mut()).run(stream)?;
        op.backward(y.view(), dtable.view_mut(), if first == 0 { Write::Set } else { Write::Add }).run(stream)?;
        results.push(y.view().to_tensor()?);
    }
    results.push(dtable);
    Ok(results)
}

/// With 16-bit gradients, which must be rounded once however their terms are cut.
fn head(stream: &Stream) -> Result<Vec<Tensor>> {
    let (weight, bias) = (noise(stream, DType::BF16, &[CLASSES, WIDTH], 1)?, noise(stream, DType::F32, &[CLASSES], 2)?);
    let (token, mut logits) =
        (noise(stream, DType::F32, &[2, WIDTH], 3)?, noise(stream, DType::F32, &[2, CLASSES], 4)?);
    Project::new(token.view(), weight.view()).bias(bias.view()).add_to(logits.view_mut()).run(stream)?;

    let x = noise(stream, DType::BF16, &[30, WIDTH], 5)?;
    let op = Linear::new(x.view(), weight.view()).bias(bias.view());
    let (dy, mut y) = (noise(stream, DType::BF16, &[30, CLASSES], 6)?, noise(stream, DType::F32, &[30, CLASSES], 7)?);
    op.forward(y.view_mut()).run(stream)?;
    let (mut dx, mut dweight, mut dbias) =
        (x.view().to_tensor()?, weight.view().to_tensor()?, bias.view().to_tensor()?);
    (op.backward(dy.view()).dx(dx.view_mut(), Write::Set).dweight(dweight.view_mut(), Write::Add))
        .dbias(dbias.view_mut(), Write::Add)
        .run(stream)?;
    Ok(vec![logits, y, dx, dweight, dbias])
}

fn sampling(stream: &Stream) -> Result<Vec<Tensor>> {
    let (logits, draws) = (noise(stream, DType::F32, &[14, CLASSES], 1)?, indices(stream, &[14], |at| at)?);
    let mut tokens = Tensor::zeros(stream, DType::I32, &[14])?;
    Sample::new(logits.view())
        .draws(draws.view())
        .temperature(1.0)
        .top_k(500)
        .forward(tokens.view_mut())
        .run(stream)?;
    let tokens: Vec<_> = tokens.to_vec::<i32>()?.into_iter().map(|token| token as f32).collect();
    Ok(vec![Tensor::from_slice(stream, &[14], &tokens)?])
}

fn quantized_noise(stream: &Stream, shape: [usize; 3]) -> Result<QuantizedTensor> {
    let quantization = Quantization { format: WeightFormat::Q4_0, group: 32 };
    Ok(QuantizedTensor::from_rows(stream, quantization, shape, |index, row| {
        row.codes().iter_mut().enumerate().for_each(|(at, code)| *code = scattered(at, index as u64, 16) as u8);
        row.block_scales().fill(f16::from_f32(0.125).to_bits());
    })?)
}

fn quantized(stream: &Stream) -> Result<Vec<Tensor>> {
    let (weight, bias) = (quantized_noise(stream, [1, CLASSES, 128])?, noise(stream, DType::F32, &[CLASSES], 1)?);
    let ids = indices(stream, &[200], |at| scattered(at, 2, CLASSES))?;
    let mut rows = Tensor::zeros(stream, DType::F32, &[200, 128])?;
    Dequantize::new(weight.view()).ids(ids.view()).forward(rows.view_mut()).run(stream)?;
    let mut results = vec![rows];
    for tokens in [2, 12] {
        let (x, mut y) =
            (noise(stream, DType::F32, &[tokens, 128], 3)?, noise(stream, DType::F32, &[tokens, CLASSES], 4)?);
        let op = QuantizedLinear::new(x.view(), weight.view()).bias(bias.view());
        op.forward(y.view_mut()).write(Write::Add).run(stream)?;
        results.push(y);
    }
    let (up, down) = (quantized_noise(stream, [12, 128, 128])?, quantized_noise(stream, [12, 128, 64])?);
    let (x, gate) = (noise(stream, DType::F32, &[3, 128], 5)?, noise(stream, DType::F32, &[12, 128], 6)?);
    let mut y = x.view().to_tensor()?;
    QuantizedMoeStep::new(x.view(), gate.view(), up.view(), down.view(), 8).forward(y.view_mut()).run(stream)?;
    results.push(y);
    Ok(results)
}

/// One expert has no rows, and the last rows have no expert.
fn experts(stream: &Stream) -> Result<Vec<Tensor>> {
    let (x, weight) = (noise(stream, DType::F32, &[300, WIDTH], 1)?, noise(stream, DType::F32, &[7, 100, WIDTH], 2)?);
    let (bias, dy) = (noise(stream, DType::F32, &[7, 100], 3)?, noise(stream, DType::F32, &[300, 100], 4)?);
    let offsets = Tensor::from_slice(stream, &[8], &[0, 5, 5, 150, 151, 170, 240, 270])?;
    let op = GroupedLinear::new(x.view(), weight.view(), offsets.view()).bias(bias.view());
    let (mut y, mut dx) = (dy.view().to_tensor()?, x.view().to_tensor()?);
    let (mut dweight, mut dbias) = (weight.view().to_tensor()?, bias.view().to_tensor()?);
    op.forward(y.view_mut()).run(stream)?;
    (op.backward(dy.view()).dx(dx.view_mut(), Write::Set).dweight(dweight.view_mut(), Write::Add))
        .dbias(dbias.view_mut(), Write::Set)
        .run(stream)?;
    Ok(vec![y, dx, dweight, dbias])
}

/// In 16 bits, forward saves the logits' gradients, and backward multiplies them.
fn saved_logits(stream: &Stream) -> Result<Vec<Tensor>> {
    let (x, weight) = (noise(stream, DType::BF16, &[30, WIDTH], 1)?, noise(stream, DType::BF16, &[CLASSES, WIDTH], 2)?);
    let labels = indices(stream, &[30], |at| scattered(at, 3, CLASSES))?;
    let op = FusedLinearCrossEntropy::new(x.view(), weight.view(), labels.view());
    let ([mut loss, mut saved], mut dweight) =
        (op.allocate(stream)?, Tensor::zeros(stream, DType::F32, weight.shape())?);
    op.forward(loss.view_mut()).saved(saved.view_mut()).run(stream)?;
    op.backward(loss.view()).saved(saved.view()).dweight(dweight.view_mut(), Write::Set).run(stream)?;
    Ok(vec![loss, dweight])
}

fn losses(stream: &Stream) -> Result<Vec<Tensor>> {
    let (x, weight) = (noise(stream, DType::F32, &[30, WIDTH], 1)?, noise(stream, DType::F32, &[CLASSES, WIDTH], 2)?);
    let labels = indices(stream, &[30], |at| if at % 7 == 3 { 0 } else { scattered(at, 3, CLASSES) })?;
    let zeros = |shape: &[usize]| Tensor::zeros(stream, DType::F32, shape);
    let op = FusedLinearCrossEntropy::new(x.view(), weight.view(), labels.view()).ignore_index(0);
    let (mut loss, mut saved) = (zeros(&[])?, zeros(&[op.saved_len()])?);
    op.forward(loss.view_mut()).saved(saved.view_mut()).run(stream)?;
    let (mut dx, mut dweight) = (zeros(x.shape())?, zeros(weight.shape())?);
    (op.backward(loss.view()).saved(saved.view()).dx(dx.view_mut(), Write::Set))
        .dweight(dweight.view_mut(), Write::Set)
        .run(stream)?;

    let op = LinearLogProbs::new(x.view(), weight.view(), labels.view()).ignore_index(0);
    let (mut log_probs, mut entropy, mut by_entropy) = (zeros(&[30])?, zeros(&[30])?, zeros(x.shape())?);
    let mut top = Tensor::zeros(stream, DType::I32, &[30])?;
    op.forward(log_probs.view_mut(), entropy.view_mut(), top.view_mut()).run(stream)?;
    op.backward(log_probs.view()).dentropy(entropy.view()).dx(by_entropy.view_mut(), Write::Set).run(stream)?;

    let (logits, mut plain_loss) = (noise(stream, DType::F32, &[30, CLASSES], 4)?, zeros(&[])?);
    let mut dlogits = zeros(logits.shape())?;
    CrossEntropy::new(logits.view(), labels.view()).one_pass(plain_loss.view_mut(), dlogits.view_mut()).run(stream)?;
    Ok(vec![loss, dx, dweight, log_probs, entropy, by_entropy, plain_loss, dlogits])
}

fn optimizers(stream: &Stream) -> Result<Vec<Tensor>> {
    let tensor = |dtype, seed| noise(stream, dtype, &[CLASSES, WIDTH], seed);
    let (mut gradient, mut weight, mut first) =
        (tensor(DType::F32, 1)?, tensor(DType::F32, 2)?, tensor(DType::F32, 3)?);
    let (mut second, mut copy) = (Tensor::zeros(stream, DType::F32, weight.shape())?, tensor(DType::BF16, 4)?);
    let parameter = AdamWParameter::new(weight.view_mut(), gradient.view(), first.view_mut(), second.view_mut());
    AdamW::new(0.1).step(1, [parameter.working_copy(copy.view_mut())]).run(stream)?;
    let parameter = SgdParameter::new(weight.view_mut(), gradient.view()).velocity(first.view_mut());
    Sgd::new(0.1).momentum(0.5).step(2, [parameter]).run(stream)?;
    let mut norm = Tensor::zeros(stream, DType::F32, &[])?;
    GlobalNorm::new([gradient.view(), copy.view()]).forward(norm.view_mut()).run(stream)?;
    Clip::new(norm.view(), 1.0).apply([gradient.view_mut()]).run(stream)?;
    Ok(vec![gradient, weight, first, second, copy, norm])
}

/// What is read and what is written lie too far apart in one allocation to share a binding.
fn one_allocation(stream: &Stream) -> Result<Vec<Tensor>> {
    let mut both = noise(stream, DType::F32, &[2, 12_001], 1)?;
    let (gradient, weight) = both.view_mut().split(0, 1)?;
    Sgd::new(0.5).step(1, [SgdParameter::new(weight, gradient.view())]).run(stream)?;
    Ok(vec![both])
}

/// Two sequences whose blocks lie all over the cache.
fn paged_cache(stream: &Stream) -> Result<Vec<Tensor>> {
    let (blocks, block_size) = (151, 12);
    let cache = |seed| noise(stream, DType::F16, &[blocks, block_size, 1, 30], seed);
    let (mut keys, mut values, new) = (cache(1)?, cache(2)?, noise(stream, DType::F16, &[300, 1, 30], 3)?);
    let slots = indices(stream, &[300], |at| 6 * at + 1)?;
    let caches = KvCacheMut::new(keys.view_mut(), values.view_mut());
    AppendKv::new(new.view(), new.view(), slots.view()).forward(caches).run(stream)?;

    let (table, lengths) =
        (indices(stream, &[2, 50], |at| at * 7 % blocks)?, Tensor::from_slice(stream, &[2], &[595, 77])?);
    let (q, offsets) = (noise(stream, DType::F32, &[40, 2, 30], 4)?, Tensor::from_slice(stream, &[3], &[0, 1, 40])?);
    let mut y = q.view().to_tensor()?;
    let op = PagedAttention::new(q.view(), keys.view(), values.view(), table.view(), lengths.view());
    op.cu_seqlens_q(offsets.view()).forward(y.view_mut()).run(stream)?;
    Ok(vec![keys, values, y])
}

/// An id past the last piece belongs to none.
fn bad_id(stream: &Stream) -> Result {
    let (table, ids) = (noise(stream, DType::BF16, &[CLASSES, WIDTH], 1)?, indices(stream, &[1], |_| CLASSES)?);
    let mut y = Tensor::zeros(stream, DType::BF16, &[1, WIDTH])?;
    Embedding::new(table.view(), ids.view()).forward(y.view_mut()).run(stream)?;
    assert!(stream.synchronize().is_err());
    assert!(y.to_f32_vec()?.iter().all(|value| value.is_nan()));
    Ok(())
}

/// At the default limits themselves: the table takes two buffers, and the second entry below lies across both.
fn large_vocabulary(stream: &Stream) -> Result {
    let (classes, width, entries) = (250_000, 288, [120_000, (256 << 20) / (4 * 288), 249_999]);
    let (mut table, ids) =
        (Tensor::zeros(stream, DType::F32, &[classes, width])?, indices(stream, &[3], |at| entries[at])?);
    let (dy, mut y) = (noise(stream, DType::F32, &[3, width], 1)?, noise(stream, DType::F32, &[3, width], 2)?);
    let unused = Tensor::empty(stream, DType::F32, table.shape())?;
    Embedding::new(unused.view(), ids.view()).backward(dy.view(), table.view_mut(), Write::Add).run(stream)?;
    Embedding::new(table.view(), ids.view()).forward(y.view_mut()).run(stream)?;
    assert_eq!(y.to_f32_vec()?, dy.to_f32_vec()?);

    let (ones, mut logits) =
        (Tensor::full(stream, DType::F32, &[1, width], 1.0)?, Tensor::zeros(stream, DType::F32, &[1, classes])?);
    Project::new(ones.view(), table.view()).add_to(logits.view_mut()).run(stream)?;
    let mut expected = vec![0.0; classes];
    entries.iter().zip(dy.to_f32_vec()?.chunks(width)).for_each(|(&entry, row)| expected[entry] = row.iter().sum());
    assert!(logits.to_f32_vec()? == expected);
    Ok(())
}
