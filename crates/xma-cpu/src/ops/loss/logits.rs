//! A logit is `z = scale · u`, where `u` is `±x`, or `tanh(x · multiplier / softcap)`. Only the gaps
//! `scale · (u − max u)` are ever formed, so nothing overflows on the way.

use crate::ops::prelude::*;

pub const MASKED: f32 = f32::NEG_INFINITY;

#[derive(Clone, Copy)]
pub struct Logits {
    /// Multiplies `x` first: the multiplier's sign, or `multiplier / softcap`.
    pub inner: f32,
    pub capped: bool,
    scale: f32,
}

impl Logits {
    #[inline(always)]
    pub fn new(multiplier: f32, softcap: Option<f32>) -> Self {
        match softcap {
            Some(cap) => Self { inner: (multiplier / cap).clamp(f32::MIN, f32::MAX), capped: true, scale: cap },
            None if multiplier == 0.0 => Self { inner: 0.0, capped: false, scale: 1.0 },
            None => Self { inner: multiplier.signum(), capped: false, scale: multiplier.abs() },
        }
    }

    /// `x` and `u`. Masked entries, and lanes past the end of the row, give -inf.
    #[inline(always)]
    pub fn unscaled<R: Register>(self, row: Row<'_>, at: At) -> (Vector<R>, Vector<R>) {
        let x = if at.whole.is_some() { row.load(at) } else { row.load(at).first(row.len() - at.index, MASKED) };
        if self.inner == 1.0 && !self.capped {
            return (x, x);
        }
        let u = if self.capped { (x * self.inner).tanh() } else { x * self.inner };
        (x, x.if_equal(MASKED, MASKED, u))
    }

    /// `max u`, ignoring NaN.
    #[inline(always)]
    pub fn largest<R: Register>(self, row: Row<'_>) -> f32 {
        let mut largest = Vector::<R>::splat(MASKED);
        sweep!(0..row.len(), [row], |at| {
            largest = largest.at_least(self.unscaled(row, at).1);
        });
        largest.largest()
    }

    /// Halved on the way, since the difference of two f32s may overflow where its scaled value does not.
    #[inline(always)]
    pub fn gap<R: Register>(self, u: Vector<R>, largest: f32) -> Vector<R> {
        if self.scale == 1.0 { u - largest } else { u.mul_add(0.5, -0.5 * largest) * self.scale * 2.0 }
    }

    /// One entry's gap, from the same `u` as the vectors have.
    #[inline(always)]
    pub fn gap_at<R: Register>(self, row: Row<'_>, at: usize, largest: f32) -> f64 {
        let mut lanes = [0.0; LANES];
        self.unscaled::<R>(row, at.into()).1.store(&mut lanes, 0);
        self.scaled(f64::from(lanes[0]) - f64::from(largest))
    }

    /// `z` from `u`.
    #[inline(always)]
    pub fn scaled(self, u: impl Into<f64>) -> f64 {
        f64::from(self.scale) * u.into()
    }
}
