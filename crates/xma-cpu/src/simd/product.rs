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

impl<'a> Strided<'a> {
    /// Dense rows that are `stride` apart.
    #[inline(always)]
    pub fn rows(values: &'a [f32], stride: usize) -> Self {
        Self { values, down: stride, across: 1 }
    }

    /// The transpose of [`rows`](Self::rows).
    #[inline(always)]
    pub fn columns(values: &'a [f32], stride: usize) -> Self {
        Self { values, down: 1, across: stride }
    }
}

/// `sums += a b`, where `sums` and `b` have dense rows of `width`, which is whole vectors.
#[inline(always)]
pub fn add_product<R: Register>(sums: &mut [f32], a: Strided<'_>, b: &[f32], width: usize, depth: usize) {
    let (mut row, rows) = (0, sums.len() / width);
    // The tallest tiles that fit go first. Single rows take several vectors, to hide the latency of each sum.
    if R::COUNT >= 32 {
        add_tiles::<R, 8, 2>(sums, a, b, [width, depth, rows], &mut row);
    }
    add_tiles::<R, 4, 1>(sums, a, b, [width, depth, rows], &mut row);
    add_tiles::<R, 1, 4>(sums, a, b, [width, depth, rows], &mut row);
}

/// Moves `row` on for as long as whole tiles fit.
#[inline(always)]
fn add_tiles<R: Register, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [f32],
    a: Strided<'_>,
    b: &[f32],
    [width, depth, rows]: [usize; 3],
    row: &mut usize,
) {
    while *row + ROWS <= rows {
        let (sums, a) =
            (&mut sums[*row * width..][..ROWS * width], Strided { values: &a.values[*row * a.down..], ..a });
        let mut left = 0;
        while left + VECTORS * LANES <= width {
            add_tile::<R, ROWS, VECTORS>(&mut sums[left..], a, &b[left..], width, depth);
            left += VECTORS * LANES;
        }
        while VECTORS > 1 && left < width {
            add_tile::<R, ROWS, 1>(&mut sums[left..], a, &b[left..], width, depth);
            left += LANES;
        }
        *row += ROWS;
    }
}

#[inline(always)]
fn add_tile<R: Register, const ROWS: usize, const VECTORS: usize>(
    sums: &mut [f32],
    a: Strided<'_>,
    b: &[f32],
    width: usize,
    depth: usize,
) {
    for (row, products) in accumulate([[Vector::<R>::zero(); VECTORS]; ROWS], a, b, width, depth).iter().enumerate() {
        for (column, product) in products.iter().enumerate() {
            product.add_to(sums, row * width + column * LANES);
        }
    }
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
