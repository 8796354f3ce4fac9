//! The 8-bit float that caches and Hopper's tensor cores use.

use std::fmt;

/// A float with 4 bits of exponent and 3 of mantissa, as in PyTorch's `float8_e4m3fn`. It has NaN but no infinity.
#[derive(Clone, Copy, Default)]
#[repr(transparent)]
#[allow(non_camel_case_types, reason = "named like `f16` and `bf16`")]
pub struct f8e4m3(u8);

// SAFETY: a transparent byte, of which every value is valid.
unsafe impl bytemuck::Zeroable for f8e4m3 {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for f8e4m3 {}

const NAN: u32 = 0x7f;
const SMALLEST_NORMAL: f32 = 1.0 / 64.0;
/// The difference between the exponent biases of f32 and this type, in the place of this type's exponent.
const REBIAS: u32 = (127 - 7) << 3;

impl f8e4m3 {
    /// The largest value.
    pub const MAX: f32 = 448.0;

    /// The value that is stored so.
    pub const fn from_bits(bits: u8) -> Self {
        Self(bits)
    }

    /// The stored form.
    pub const fn to_bits(self) -> u8 {
        self.0
    }

    /// Rounds to nearest, ties to even. Magnitudes past [`MAX`](Self::MAX), infinity too, become `MAX`.
    #[inline]
    pub fn from_f32(value: f32) -> Self {
        let size = value.abs().min(Self::MAX);
        let magnitude = match size.to_bits() {
            _ if value.is_nan() => NAN,
            // The last bit of 2¹⁴ is worth one subnormal step, so the sum rounds.
            _ if size < SMALLEST_NORMAL => (size + 16384.0).to_bits() & 0xf,
            bits => ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - REBIAS,
        };
        Self((value.to_bits() >> 24 & 0x80 | magnitude) as u8)
    }

    /// The same value.
    #[inline]
    pub fn to_f32(self) -> f32 {
        let size = match u32::from(self.0) & 0x7f {
            NAN => f32::NAN,
            steps @ ..8 => steps as f32 * (SMALLEST_NORMAL / 8.0),
            magnitude => f32::from_bits((magnitude + REBIAS) << 20),
        };
        f32::from_bits(size.to_bits() | (u32::from(self.0) & 0x80) << 24)
    }
}

impl fmt::Debug for f8e4m3 {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_f32().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::f8e4m3;

    #[test]
    fn known_values_and_limits() {
        for (bits, value) in [(0x00, 0.0), (0x01, 1.0 / 512.0), (0x08, 1.0 / 64.0), (0x38, 1.0), (0xfe, -448.0)] {
            assert_eq!(f8e4m3::from_bits(bits).to_f32(), value);
        }
        assert_eq!([470.0, f32::NEG_INFINITY].map(|value| f8e4m3::from_f32(value).to_bits()), [0x7e, 0xfe]);
        assert!(f8e4m3::from_f32(f32::NAN).to_f32().is_nan());
    }

    #[test]
    fn every_value_rounds_to_the_nearest_and_ties_to_even() {
        for bits in (0..0x7e).chain(0x80..0xfe) {
            let [near, far] = [bits, bits + 1].map(|bits| f8e4m3::from_bits(bits).to_f32());
            let tie = ((near + far) / 2.0).to_bits();
            let rounded =
                [near.to_bits(), tie - 1, tie, tie + 1].map(|x| f8e4m3::from_f32(f32::from_bits(x)).to_bits());
            assert_eq!(rounded, [bits, bits, bits + bits % 2, bits + 1]);
        }
    }
}
