use std::sync::atomic::{AtomicU64, Ordering};

use crate::ops::prelude::*;

impl ClipKernels for Cpu {
    fn global_norm(&self, _: &Stream, call: Checked<GlobalNormForward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let tensors: Vec<_> = call.op.tensors.iter().copied().map(Row::of).collect();
        let pieces = parallel::pieces_of(tensors.iter().map(|tensor| tensor.len()));
        let sums: Vec<_> = pieces.iter().map(|_| AtomicU64::default()).collect();
        parallel::tasks(pieces.len(), |task| {
            let (tensor, range) = pieces[task].clone();
            sums[task].store(sum_of_squares(tensors[tensor].slice(range)).to_bits(), Ordering::Relaxed);
        });
        let sum: f64 = sums.into_iter().map(|sum| f64::from_bits(sum.into_inner())).sum();
        RowMut::of(call.norm).set(0, sum.sqrt() as f32);
        Ok(())
    }

    fn apply(&self, _: &Stream, call: Checked<ClipApply<'_>>) -> Result<()> {
        let call = call.into_inner();
        let factor = factor(call.op);
        if factor == 1.0 {
            return Ok(());
        }
        let tensors: Vec<_> = call.tensors.into_iter().map(RowsMut::flat).collect();
        parallel::pieces(&tensors, RowsMut::width, |tensor, range| {
            // SAFETY: each task has its own piece.
            let values = unsafe { tensor.part(range) };
            vectorized!(scale(values, factor));
        });
        Ok(())
    }
}

/// What clipping multiplies by.
pub fn factor(clip: Clip<'_>) -> f32 {
    let ratio = clip.max_norm / (Row::of(clip.norm).get(0) + Clip::EPS);
    // Unlike `min`, this keeps a NaN.
    if ratio > 1.0 { 1.0 } else { ratio }
}

/// Tries again with a power of two if the squares leave f32's range.
fn sum_of_squares(values: Row<'_>) -> f64 {
    let scaled = |exponent: i32| vectorized!(scaled_squares(values, 2f32.powi(exponent))) * 2f64.powi(-2 * exponent);
    match scaled(0) {
        f64::INFINITY => scaled(-90),
        ..1e-22 => scaled(90),
        sum => sum,
    }
}

#[inline(always)]
fn scaled_squares<R: Register>(values: Row<'_>, scale: f32) -> f64 {
    long_sum!(values.len(), [values], |at| {
        let value = values.load(at) * scale;
        value * value
    })
}

#[inline(always)]
fn scale<R: Register>(mut values: RowMut<'_>, factor: f32) {
    sweep!(0..values.len(), [values], |at| {
        values.store(at, values.as_row().load::<R>(at) * factor);
    });
}
