use super::Parameter;
use crate::{DType, Error, Result, Stream, Tensor};

/// Seeded random numbers on the host, by the SplitMix64 method. They are not fit for secrets.
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    /// The sequence that `seed` names.
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// An unrelated sequence for each `key`, leaving this one where it is.
    pub fn fork(&self, key: u64) -> Self {
        Self(Self(self.clone().bits() ^ key).bits())
    }

    fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mix = |bits: u64, shift: u32, factor: u64| (bits ^ (bits >> shift)).wrapping_mul(factor);
        mix(mix(mix(self.0, 30, 0xBF58_476D_1CE4_E5B9), 27, 0x94D0_49BB_1331_11EB), 31, 1)
    }

    /// An integer in `0..bound`, or 0 if there is none.
    pub fn below(&mut self, bound: usize) -> usize {
        ((u128::from(self.bits()) * bound as u128) >> 64) as usize
    }

    /// A number in `0.0..1.0`.
    pub fn uniform(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 24) as f32
    }
}

/// Where and how layers make their parameters. The same seed gives the same weights on every device.
#[derive(Debug)]
pub struct Initializer {
    stream: Stream,
    dtype: DType,
    random: Random,
}

impl Initializer {
    /// For layers that compute in `dtype` on `stream`.
    pub fn new(stream: &Stream, dtype: DType, seed: u64) -> Result<Self> {
        if !dtype.is_float() {
            return Err(Error::invalid_argument("initializer", "dtype", format!("value {dtype}"), "f32, f16 or bf16"));
        }
        Ok(Self { stream: stream.clone(), dtype, random: Random::new(seed) })
    }

    /// Uniform values around 0 with this standard deviation.
    pub fn uniform(&mut self, shape: &[usize], deviation: f32) -> Result<Parameter> {
        let random = &mut self.random;
        let master = master(&self.stream, shape, |_| (2.0 * random.uniform() - 1.0) * 3f32.sqrt() * deviation)?;
        Parameter::new(master, self.dtype)
    }

    /// The value at each row-major index, in a parameter that ops read in f32, as suits small ones such as gains.
    pub fn in_f32(&mut self, shape: &[usize], mut value: impl FnMut(usize, &mut Random) -> f32) -> Result<Parameter> {
        Parameter::new(master(&self.stream, shape, |index| value(index, &mut self.random))?, DType::F32)
    }
}

fn master(stream: &Stream, shape: &[usize], mut value: impl FnMut(usize) -> f32) -> Result<Tensor> {
    // Written in pieces, so that a size that is too large fails on the device and not in a host allocation.
    const PIECE: usize = 1 << 20;
    let mut tensor = Tensor::empty(stream, DType::F32, shape)?;
    let len = tensor.view().len();
    for start in (0..len).step_by(PIECE) {
        let values: Vec<_> = (start..len.min(start + PIECE)).map(&mut value).collect();
        tensor.view_mut().reshape(&[len])?.narrow(0, start, values.len())?.write(&values)?;
    }
    Ok(tensor)
}
