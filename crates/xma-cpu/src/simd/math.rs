//! Elementary functions, each within about 1e-6 of the true value, relatively. NaN stays NaN.

use std::f32::consts::LOG2_E;

use super::{Register, Vector};

impl<R: Register> Vector<R> {
    /// The coefficients go from the highest power down.
    #[inline(always)]
    fn polynomial<const N: usize>(self, coefficients: [f32; N]) -> Self {
        let mut value = Self::splat(coefficients[0]);
        for &coefficient in &coefficients[1..] {
            value = value.mul_add(self, coefficient);
        }
        value
    }

    /// `2ⁿ⁺ˡⁱᶠᵗ` and `eʳ − 1`, where `self = n · ln 2 + r`. The first must be a normal number.
    #[inline(always)]
    fn reduced_exp(self, lift: f32) -> (Self, Self) {
        // Adding 1.5 · 2²³ rounds to an integer, and leaves it in the low bits with the exponent's bias.
        let shift = 12_582_912.0 + 127.0 + lift;
        // The high part of ln 2 is so short that its product with `n` is exact.
        const LN_2_HIGH: f32 = 2839.0 / 4096.0;
        const LN_2_LOW: f32 = (std::f64::consts::LN_2 - LN_2_HIGH as f64) as f32;
        let shifted = self.mul_add(LOG2_E, shift);
        let n = shifted - shift;
        let r = n.mul_add(-LN_2_LOW, n.mul_add(-LN_2_HIGH, self));
        // Two halves side by side: loops over this wait on its longest chain, not on the number of operations.
        let square = r * r;
        let (high, low) = (square.mul_add(1.0 / 720.0, r.mul_add(1.0 / 120.0, 1.0 / 24.0)), r.mul_add(1.0 / 6.0, 0.5));
        (shifted.low_bits_to_exponent(), (square * square).mul_add(high, square.mul_add(low, r)))
    }

    /// `eˣ` for `x ≤ 0`, subnormal results included.
    #[inline(always)]
    pub fn exp_of_negative(self) -> Self {
        const ROUNDS_TO_ZERO: f32 = -104.0;
        let (power, rest) = self.at_least(ROUNDS_TO_ZERO).reduced_exp(64.0);
        // An exact zero spares masked entries the slow handling of underflow.
        let power = self.if_less(ROUNDS_TO_ZERO, 0.0, power);
        power.mul_add(rest, power) * 2f32.powi(-64)
    }

    /// `ln x` for `0 < x ≤ 1`.
    #[inline(always)]
    pub fn ln_of_fraction(self) -> Self {
        // Doubles `x` until it is within a factor of √2 of 1, where the series is short.
        let (mut x, mut doublings) = (self, Self::zero());
        for step in [64, 64, 32, 16, 8, 4, 2, 1] {
            let (factor, bound) = (2f32.powi(step), std::f32::consts::SQRT_2 / 2f32.powi(step));
            (x, doublings) = (x.if_less(bound, x * factor, x), x.if_less(bound, doublings + step as f32, doublings));
        }
        let ratio = (x - 1.0) / (x + 1.0);
        let series = (ratio * ratio).polynomial([2.0 / 9.0, 2.0 / 7.0, 2.0 / 5.0, 2.0 / 3.0, 2.0]);
        doublings.mul_add(-std::f32::consts::LN_2, ratio * series)
    }

    #[inline(always)]
    pub fn tanh(self) -> Self {
        let (power, rest) = (self + self).within(20.0).reduced_exp(0.0);
        let exp_minus_one = power.mul_add(rest, power - 1.0);
        exp_minus_one / (exp_minus_one + 2.0)
    }

    /// [`tanh`](Self::tanh) in two thirds of the time, for recurrences. Near ±1 its error is a few times larger, which a
    /// large cap on logits would magnify.
    #[inline(always)]
    pub fn quick_tanh(self) -> Self {
        // Minimises the largest relative error up to 9, as polynomials in x². By 10 the ratio has passed 1.
        const ABOVE: [f32; 5] = [1.341_979_2e-8, 2.066_124_2e-5, 0.003_498_994_7, 0.133_839_79, 1.0];
        const BELOW: [f32; 5] = [7.804_717_4e-7, 0.000_329_103_6, 0.025_890_201, 0.467_173, 1.0];
        let x = self.within(10.0);
        let square = x * x;
        (x * square.polynomial(ABOVE) / square.polynomial(BELOW)).within(1.0)
    }

    /// `sigmoid(x)` and `1 − sigmoid(x)`, neither made by cancellation.
    #[inline(always)]
    pub fn sigmoid_and_complement(self) -> (Self, Self) {
        let exp = (self.abs() * -1.0).exp_of_negative();
        let large = Self::splat(1.0) / (exp + 1.0);
        let small = exp * large;
        (self.if_less(0.0, small, large), self.if_less(0.0, large, small))
    }

    /// `1 − tanh²(x)`, not made by cancellation.
    #[inline(always)]
    pub fn tanh_slope(self) -> Self {
        let (sigmoid, complement) = (self + self).sigmoid_and_complement();
        sigmoid * complement * 4.0
    }

    /// The normal distribution function and its density, for `|x| ≤ 15`.
    #[inline(always)]
    pub fn normal_distribution(self) -> (Self, Self) {
        // Interpolates `Φ(−x) · exp(x² / 2) / t` at Chebyshev nodes, as a polynomial in `t − ½`.
        const TAIL: [f32; 9] =
            [0.02783552, -0.05133801, -0.05892235, 0.06067466, 0.2417621, 0.3730212, 0.3871341, 0.3039486, 0.1888213];
        const INVERSE_ROOT_TAU: f32 = 0.398_942_3;
        let bell = (self * self * -0.5).exp_of_negative();
        let t = Self::splat(4.0) / (self.abs() + 4.0);
        let tail = (t - 0.5).polynomial(TAIL) * t * bell;
        (self.if_less(0.0, tail, Self::splat(1.0) - tail), bell * INVERSE_ROOT_TAU)
    }
}

#[cfg(test)]
mod tests {
    use super::super::LANES;
    use super::*;

    #[inline(always)]
    fn exp_and_tanh<R: Register>(x: f32) -> [f32; 3] {
        let mut lanes = [0.0; 3 * LANES];
        Vector::<R>::splat(-x.abs()).exp_of_negative().store(&mut lanes, 0);
        Vector::<R>::splat(x).tanh().store(&mut lanes, LANES);
        Vector::<R>::splat(x).quick_tanh().store(&mut lanes, 2 * LANES);
        [lanes[0], lanes[LANES], lanes[2 * LANES]]
    }

    #[inline(always)]
    fn ln<R: Register>(x: f32) -> f32 {
        Vector::<R>::splat(x).ln_of_fraction().largest()
    }

    #[test]
    fn ln_is_accurate_for_every_fraction() {
        for x in (1..=1f32.to_bits()).rev().step_by(4099).map(f32::from_bits) {
            let (value, exact) = (f64::from(vectorized!(ln(x))), f64::from(x).ln());
            assert!((value - exact).abs() <= 1e-6 * exact.abs(), "{x}: {value}, {exact}");
        }
    }

    #[test]
    fn exp_and_tanh_are_accurate_at_every_magnitude() {
        for magnitude in (0..=f32::INFINITY.to_bits()).step_by(1 << 15).map(f32::from_bits) {
            for x in [magnitude, -magnitude] {
                let exact = [(-f64::from(magnitude)).exp(), f64::from(x).tanh(), f64::from(x).tanh()];
                for (value, exact) in vectorized!(exp_and_tanh(x)).into_iter().zip(exact) {
                    assert!((f64::from(value) - exact).abs() <= 1e-6 * exact.abs() + 2e-45, "{x}: {value}, {exact}");
                }
            }
        }
        assert_eq!(vectorized!(exp_and_tanh(-10.0))[1..], [-1.0; 2]);
        assert!(vectorized!(exp_and_tanh(f32::NAN)).iter().all(|value| value.is_nan()));
    }
}
