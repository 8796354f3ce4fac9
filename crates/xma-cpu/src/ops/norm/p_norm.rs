//! A norm is `unit · (Σ |x / unit|ᵖ)^(1/p)`. The unit is the largest magnitude, unless 1 is seen to serve.

use crate::ops::prelude::*;

#[derive(Clone, Copy)]
struct Norm {
    p: f32,
    unit: f32,
    sum: f64,
}

impl PNormKernels for Cpu {
    fn forward(&self, _: &Stream, call: Checked<PNormForward<'_>>) -> Result<()> {
        let PNormForward { op, y, .. } = call.into_inner();
        let (x, y) = (Rows::new(op.x), RowsMut::flat(y));
        parallel::items(x.count(), x.width(), |row| {
            let Norm { p, unit, sum } = vectorized!(measure(x.row(row), op.p));
            let norm = f64::from(unit) * sum.powf(f64::from(p).recip());
            // SAFETY: each item has its own element.
            unsafe { y.part(row..row + 1) }.set(0, (norm * f64::from(op.multiplier.abs())) as f32);
        });
        Ok(())
    }

    fn backward(&self, _: &Stream, call: Checked<PNormBackward<'_>>) -> Result<()> {
        let PNormBackward { op, dy, dx, .. } = call.into_inner();
        let (x, dy, dx) = (Rows::new(op.x), Row::of(dy), RowsMut::new(dx));
        parallel::items(x.count(), x.width(), |row| {
            // SAFETY: each item has its own row.
            let (norm, dx) = (vectorized!(measure(x.row(row), op.p)), unsafe { dx.row(row) });
            let factor =
                f64::from(dy.get(row)) * f64::from(op.multiplier.abs()) * norm.sum.powf(f64::from(op.p).recip() - 1.0);
            vectorized!(gradient(x.row(row), norm, factor as f32, dx));
        });
        Ok(())
    }
}

#[inline(always)]
fn measure<R: Register>(x: Row<'_>, p: f32) -> Norm {
    // Above this, the terms that underflow do not matter.
    const LEAST_SUM: f64 = 1e-22;
    let sum = match p {
        1.0 => sum_of_powers::<R>(x, 1.0, 1.0),
        2.0 => sum_of_powers::<R>(x, 1.0, 2.0),
        _ => 0.0,
    };
    if (LEAST_SUM..f64::INFINITY).contains(&sum) {
        return Norm { p, unit: 1.0, sum };
    }
    let [mut largest, mut nan] = [Vector::<R>::zero(); 2];
    sweep!(0..x.len(), [x], |at| {
        let size = x.load(at).abs();
        (largest, nan) = (largest.at_least(size), size.if_equal(size, nan, size));
    });
    let unit = largest.largest() + nan.sum();
    Norm { p, unit, sum: if unit > 0.0 && unit.is_finite() { sum_of_powers::<R>(x, unit, p) } else { 1.0 } }
}

/// `|x / unit|` to a power. With an infinite one it is 1 at the largest magnitudes and 0 elsewhere.
#[inline(always)]
fn power<R: Register>(x: Vector<R>, unit: f32, exponent: f32) -> Vector<R> {
    let size = if unit == 1.0 { x.abs() } else { x.abs() / unit };
    match exponent {
        0.0 => size.if_equal(size, 1.0, size),
        1.0 => size,
        2.0 => size * size,
        f32::INFINITY => size.if_less(1.0, 0.0, size),
        _ => {
            let small = size.if_equal(0.0, 0.0, (size.ln_of_fraction() * exponent.abs()).exp_of_negative());
            if exponent < 0.0 { Vector::splat(1.0) / small } else { small }
        }
    }
}

#[inline(always)]
fn sum_of_powers<R: Register>(x: Row<'_>, unit: f32, p: f32) -> f64 {
    long_sum!(x.len(), [x], |at| {
        x.prefetch_ahead(at);
        power(x.load(at), unit, p)
    })
}

#[inline(always)]
fn gradient<R: Register>(row: Row<'_>, norm: Norm, factor: f32, mut dx: RowMut<'_>) {
    sweep!(0..row.len(), [row, dx], |at| {
        let x = row.load::<R>(at);
        row.prefetch_next(at);
        let slope = power(x, norm.unit, norm.p - 1.0) * x.if_less(0.0, -factor, factor);
        dx.store(at, x.if_equal(0.0, 0.0, slope));
    });
}
