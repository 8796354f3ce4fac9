//! A row is read twice, the second time from the cache. Its exponentials wait in f32 for their sum.

use crate::ops::loss::logits::{Logits, MASKED};
use crate::ops::prelude::*;

impl SoftmaxKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<SoftmaxForward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let (x, y) = (Rows::new(call.op.x), RowsMut::new(call.y));
        parallel::items_with_scratch(stream, x.count(), x.width(), x.width(), |row, scratch| {
            // SAFETY: each item has its own row.
            softmax(x.row(row), call.op.multiplier, scratch, unsafe { y.row(row) });
        })
    }

    fn backward(&self, _: &Stream, call: Checked<SoftmaxBackward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let (y, dy, dx) = (Rows::new(call.y), Rows::new(call.dy), RowsMut::new(call.dx));
        parallel::items(y.count(), y.width(), |row| {
            // SAFETY: each item has its own row.
            gradient(y.row(row), dy.row(row), call.op.multiplier, unsafe { dx.row(row) });
        });
        Ok(())
    }
}

/// Writes a row's probabilities, and returns the logarithm of its sum of exponentials. `scratch` holds a padded row.
pub fn softmax(x: Row<'_>, multiplier: f32, scratch: &mut [f32], y: RowMut<'_>) -> f64 {
    #[inline(always)]
    fn kernel<R: Register>(x: Row<'_>, multiplier: f32, exps: &mut [f32], mut y: RowMut<'_>) -> f64 {
        let logits = Logits::new(multiplier, None);
        let largest = match logits.largest::<R>(x) {
            MASKED => 0.0,
            largest => largest,
        };
        let total = long_sum!(x.len(), [x], |at| {
            let exp = logits.gap(logits.unscaled(x, at).1, largest).exp_of_negative();
            x.prefetch_next(at);
            exp.store(exps, at.index);
            exp
        });
        let share = if total == 0.0 { 0.0 } else { total.recip() as f32 };
        sweep!(0..y.len(), [y], |at| {
            y.store(at, Vector::<R>::load(exps, at.index) * share);
        });
        logits.scaled(largest) + total.ln()
    }
    vectorized!(kernel(x, multiplier, scratch, y))
}

/// Writes the gradient of the row whose probabilities are `y`.
pub fn gradient(y: Row<'_>, dy: Row<'_>, multiplier: f32, dx: RowMut<'_>) {
    #[inline(always)]
    fn kernel<R: Register>(y: Row<'_>, dy: Row<'_>, multiplier: f32, mut dx: RowMut<'_>) {
        let mean = sum::dot::<R>(y, dy) as f32;
        sweep!(0..dx.len(), [y, dy, dx], |at| {
            y.prefetch_next(at);
            dy.prefetch_next(at);
            dx.store(at, (dy.load::<R>(at) - mean) * y.load(at) * multiplier);
        });
    }
    vectorized!(kernel(y, dy, multiplier, dx));
}
