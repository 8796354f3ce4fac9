/// SplitMix64: the same numbers from the same seed on every machine and in every release.
#[derive(Clone)]
pub(crate) struct Random(u64);

impl Random {
    /// A generator that depends on both `seed` and `name`.
    pub fn new(seed: u64, name: &str) -> Self {
        Self(name.bytes().fold(seed, |state, byte| Self(state ^ u64::from(byte)).bits()))
    }

    fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9E37_79B9_7F4A_7C15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
        mixed ^ (mixed >> 31)
    }

    /// From 0 up to 1.
    pub fn unit(&mut self) -> f64 {
        (self.bits() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Bell-shaped, with mean 0 and variance 1.
    pub fn bell(&mut self) -> f64 {
        (self.unit() + self.unit() + self.unit() - 1.5) * 2.0
    }

    /// From `low` to `high`, both included.
    pub fn between(&mut self, low: usize, high: usize) -> usize {
        low + (self.bits() % (high - low + 1) as u64) as usize
    }

    pub fn coin(&mut self) -> bool {
        self.bits() & 1 == 1
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.between(0, choices.len() - 1)]
    }

    /// One to four leading axes that hold at least four rows, then `width`.
    pub fn shape(&mut self, width: usize) -> Vec<usize> {
        let mut shape: Vec<_> = (0..self.between(0, 3)).map(|_| self.between(1, 4)).collect();
        shape.insert(self.between(0, shape.len()), self.between(4, 11));
        shape.push(width);
        shape
    }

    /// Widths on both sides of the usual vector and warp sizes. Few, since a GPU backend compiles for each.
    pub fn width(&mut self) -> usize {
        self.pick(&[12, 33, 64, 96, 131, 256, 1000])
    }
}
