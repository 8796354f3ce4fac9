//! Inputs for the benchmarks. They are random, since matrix units and memory run faster on zeros.

use xma::ops::CopyInto;
use xma::{DType, Element, Result, Stream, Tensor};

/// Values made on the host; the device repeats them. A prime, so that rows differ.
const TILE: usize = 65_521;

/// A few multiplications, since the tests run it unoptimised.
fn scrambled(value: usize) -> u64 {
    let round = |bits: u64| (bits ^ (bits >> 32)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = round(round(round(value as u64)));
    bits ^ (bits >> 32)
}

/// Spread evenly from `low` to `high`.
pub fn uniform(stream: &Stream, dtype: DType, shape: &[usize], low: f32, high: f32) -> Result<Tensor> {
    let first = shape.iter().fold(1, |seed, size| scrambled(seed ^ size) as usize);
    let draw = |place| low + (high - low) * (scrambled(first ^ place) as f32 / u64::MAX as f32);
    let tile = Tensor::from_f32(stream, dtype, &[TILE], &(0..TILE).map(draw).collect::<Vec<_>>())?;
    let len = shape.iter().product();
    let mut tensor = Tensor::empty(stream, dtype, &[len])?;
    let (tiles, rest) = tensor.view_mut().split(0, len / TILE * TILE)?;
    CopyInto::new(tile.view().broadcast_to(&[len / TILE, TILE])?, tiles.reshape(&[len / TILE, TILE])?).run(stream)?;
    CopyInto::new(tile.view().narrow(0, 0, len % TILE)?, rest).run(stream)?;
    tensor.reshape(shape)
}

/// bf16, with this standard deviation.
pub fn random(stream: &Stream, shape: &[usize], deviation: f32) -> Result<Tensor> {
    let bound = deviation * 3f32.sqrt();
    uniform(stream, DType::BF16, shape, -bound, bound)
}

/// Several tensors of one shape, with a standard deviation of 1.
pub fn several<const N: usize>(stream: &Stream, shape: &[usize]) -> Result<[Tensor; N]> {
    let tensors = (0..N).map(|_| random(stream, shape, 1.0)).collect::<Result<Vec<_>>>()?;
    Ok(tensors.try_into().expect("there are N"))
}

pub fn indices<T: Element + From<i32>>(stream: &Stream, len: usize, below: usize) -> Result<Tensor> {
    let values: Vec<T> = (0..len).map(|place| ((scrambled(place) % below as u64) as i32).into()).collect();
    Tensor::from_slice(stream, &[len], &values)
}

/// `[count, outputs, inputs]`, scaled so that a product is about half as large as its input.
pub fn weights(stream: &Stream, shape @ [_, _, inputs]: [usize; 3]) -> Result<Tensor> {
    random(stream, &shape, 0.5 / (inputs as f32).sqrt())
}
