//! Paged attention with one query for each sequence, over blocks in a random order.

use xma::layers::Random;
use xma::ops::PagedAttention;
use xma::{DType, Stream, Tensor};

use super::{CopyRate, DecodeFlags, median_time, random};
use crate::{Result, print};

const HEADS: usize = 32;
const KV_HEADS: usize = 8;
const DIM: usize = 128;
const BLOCK_SIZE: usize = 16;
/// Calls take turns among caches that hold at least this much together, as layers do, so that none stays on the chip.
const LEAST_BYTES: usize = 1 << 28;

pub fn run(stream: &Stream, flags: &DecodeFlags, copy: CopyRate) -> Result<()> {
    let context = flags.context as usize;
    print(format_args!(
        "\npaged attention in bf16: {context} keys, {HEADS} heads on {KV_HEADS} of size {DIM}, blocks of {BLOCK_SIZE}"
    ))?;
    for batch in flags.batch.iter().map(|&batch| batch as usize) {
        for (dtype, heads_first) in [(DType::BF16, false), (DType::BF16, true), (DType::F8E4M3, true)] {
            let bytes = 2 * batch * context * KV_HEADS * DIM * dtype.size();
            let layers = LEAST_BYTES.div_ceil(bytes).min(64);
            let mut tensors = tensors(stream, dtype, [layers, batch, context], heads_first)?;
            let time = median_time(stream, &mut tensors, move |[q, k, v, tables, lengths, y]| {
                let [k, v] = [k, v].map(|cache| cache.view().transpose(1, if heads_first { 2 } else { 1 }));
                let (k, v) = (k?, v?);
                (0..layers).try_for_each(|layer| {
                    let op = PagedAttention::new(q.view(), k, v, tables.view().select(0, layer)?, lengths.view());
                    op.forward(y.view_mut()).run(q.stream())
                })
            })? / layers as u32;
            let (layout, microseconds) =
                (if heads_first { "heads first" } else { "tokens first" }, time.as_secs_f64() * 1e6);
            let cache = format!("{dtype} cache, {layout}");
            print(format_args!("  batch {batch:<4} {cache:26} {microseconds:9.1} us {}", copy.compare(bytes, time)))?;
        }
    }
    Ok(())
}

fn tensors(
    stream: &Stream,
    dtype: DType,
    [layers, batch, context]: [usize; 3],
    heads_first: bool,
) -> xma::Result<[Tensor; 6]> {
    let (width, queries) = (context.div_ceil(BLOCK_SIZE), [batch, HEADS, DIM]);
    let blocks = layers * batch * width;
    let shape = if heads_first { [blocks, KV_HEADS, BLOCK_SIZE, DIM] } else { [blocks, BLOCK_SIZE, KV_HEADS, DIM] };
    let (k, v) = (random(stream, dtype, &shape)?, random(stream, dtype, &shape)?);
    let (mut order, mut shuffle) = (Vec::from_iter(0..blocks as i32), Random::new(2));
    (1..blocks).for_each(|place| order.swap(place, shuffle.below(place + 1)));
    Ok([
        random(stream, DType::BF16, &queries)?,
        k,
        v,
        Tensor::from_slice(stream, &[layers, batch, width], &order)?,
        Tensor::full(stream, DType::I32, &[batch], context as f64)?,
        Tensor::empty(stream, DType::BF16, &queries)?,
    ])
}
