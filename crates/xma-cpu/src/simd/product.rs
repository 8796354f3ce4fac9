//! The innermost loop of every matrix product: a tile of sums that stays in registers.

use super::{LANES, Register, Vector};

/// A matrix within a slice.
#[derive(Clone, Copy)]
pub struct Strided<'a> {
    pub values: &'a [f32],
    /// From one row to the next.
    pub down: usize,
    /// From one column to the next.
    pub across: usize,
}

/// `sums + a b`, where `a` is `[ROWS, depth]`, and `b` has `depth` dense rows that are `b_stride` apart.
#[inline(always)]
pub fn accumulate<R: Register, const ROWS: usize, const VECTORS: usize>(
    mut sums: [[Vector<R>; VECTORS]; ROWS],
    a: Strided<'_>,
    b: &[f32],
    b_stride: usize,
    depth: usize,
) -> [[Vector<R>; VECTORS]; ROWS] {
    assert!(depth > 0 && (ROWS - 1) * a.down + (depth - 1) * a.across < a.values.len());
    assert!((depth - 1) * b_stride + VECTORS * LANES <= b.len());
    for step in 0..depth {
        let mut b_row = [Vector::zero(); VECTORS];
        for (column, vector) in b_row.iter_mut().enumerate() {
            // SAFETY: the last vector was checked above.
            *vector = Vector(unsafe { R::load(b.as_ptr().add(step * b_stride + column * LANES)) });
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the last element was checked above.
            let factor = Vector::splat(unsafe { *a.values.get_unchecked(row * a.down + step * a.across) });
            for column in 0..VECTORS {
                sums[column] = factor.mul_add(b_row[column], sums[column]);
            }
        }
    }
    sums
}
