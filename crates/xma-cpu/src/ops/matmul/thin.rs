//! A few rows times a transposed matrix, as in decoding: dot products that read the large operand in place.

use super::pack::Matrix;
use super::{Output, Tile};
use crate::ops::prelude::*;

const MOST_ROWS: usize = 4;
/// Dot products that run together, to hide the latency of each.
const TOGETHER: usize = 4;

pub fn suits(a: Matrix<'_>, b: Matrix<'_>) -> bool {
    a.layout.rows <= MOST_ROWS && !a.layout.transposed && b.layout.transposed
}

pub fn product(stream: &Stream, a: Matrix<'_>, b: Matrix<'_>, output: &Output<'_>) -> Result<()> {
    let (m, k, n) = (a.layout.rows, a.layout.columns, b.layout.columns);
    let width = (8 * parallel::GRAIN).div_ceil(k).min(n).next_multiple_of(LANES);
    let across = n.div_ceil(width);
    parallel::tasks_with_scratch(stream, a.layout.batch * across, m * width, |task, sums| {
        let tile = Tile { matrix: task / across, rows: 0..m, columns: piece(task % across, width, n) };
        vectorized!(dot_products(a, b, &tile, sums, width));
        // SAFETY: each task has its own tile.
        unsafe { output.finish(&tile, sums, width) };
    })
}

#[inline(always)]
fn dot_products<R: Register>(a: Matrix<'_>, b: Matrix<'_>, tile: &Tile, sums: &mut [f32], width: usize) {
    for first in tile.columns.clone().step_by(TOGETHER) {
        let columns: [_; TOGETHER] =
            std::array::from_fn(|i| b.line(tile.matrix, (first + i).min(tile.columns.end - 1)));
        for (row, sums) in tile.rows.clone().zip(sums.chunks_mut(width)) {
            let (row, mut totals) = (a.line(tile.matrix, row), [0.0; TOGETHER]);
            for piece in sum::short_pieces(row.len()) {
                let mut products = [Vector::<R>::zero(); TOGETHER];
                for at in steps(piece) {
                    let factors = row.load(at);
                    for (product, column) in products.iter_mut().zip(&columns) {
                        *product = factors.mul_add(column.load(at), *product);
                    }
                }
                for (total, product) in totals.iter_mut().zip(products) {
                    *total += f64::from(product.sum());
                }
            }
            sums[first - tile.columns.start..][..TOGETHER].copy_from_slice(&totals.map(|total| total as f32));
        }
    }
}
