//! A few rows times a transposed matrix, as in decoding: dot products that read the large operand in place.

use super::{Matrix, Task};
use crate::ops::prelude::*;

const MOST_ROWS: usize = 4;
/// Dot products that run together, to hide the latency of each.
const TOGETHER: usize = 4;

/// The columns of a task, if this method suits the operands.
pub fn columns(a: Matrix<'_>, b: Matrix<'_>) -> Option<usize> {
    let columns = padded((8 * parallel::GRAIN).div_ceil(a.width()).min(b.width()));
    (!a.transposed && a.lines.rows() <= MOST_ROWS && b.transposed).then_some(columns)
}

/// The scratch has a padded row for each row of `a`.
pub fn product(task: Task<'_>, scratch: &mut [f32]) {
    let (a, stride) = (task.a.lines, task.columns.len().next_multiple_of(LANES));
    vectorized!(dot_products(a, task.b.lines.part(task.columns.clone(), 0..a.width()), scratch, stride));
    task.output.finish(scratch, stride);
}

#[inline(always)]
fn dot_products<R: Register>(a: Block<'_>, b: Block<'_>, sums: &mut [f32], stride: usize) {
    for first in (0..b.rows()).step_by(TOGETHER) {
        let columns: [_; TOGETHER] = std::array::from_fn(|index| b.row((first + index).min(b.rows() - 1)));
        for row in 0..a.rows() {
            let mut totals = [0.0; TOGETHER];
            for piece in sum::short_pieces(a.width()) {
                let mut products = [Vector::<R>::zero(); TOGETHER];
                for at in steps(piece) {
                    let factors = a.row(row).load(at);
                    for (product, column) in products.iter_mut().zip(&columns) {
                        *product = factors.mul_add(column.load(at), *product);
                    }
                }
                for (total, product) in totals.iter_mut().zip(products) {
                    *total += f64::from(product.sum());
                }
            }
            sums[row * stride + first..][..TOGETHER].copy_from_slice(&totals.map(|total| total as f32));
        }
    }
}
