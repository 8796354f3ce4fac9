//! The general product. A block of `b` is widened to f32 and kept in the second-level cache, while a few rows of `a`
//! at a time stay in the first and their sums in registers.

use std::ops::Range;

use super::Task;
use super::output::{self, Output};
use crate::ops::prelude::*;
use crate::simd::product::{Strided, accumulate};

/// The part of `k` that is packed at once.
const DEPTH: usize = 256;
/// Rows of sums that are held in registers.
const REGISTER_ROWS: usize = 6;
/// The most columns of sums that are held in registers. Tasks are cut at multiples of it.
const WIDEST_STRIP: usize = 4 * LANES;
/// Rows of `a` that are packed at once: whole register tiles, and whole blocks of a transposition.
const PANEL_ROWS: usize = 48;
/// The stride of packed `a`, padded so that its rows do not compete for cache sets.
const PANEL_STRIDE: usize = DEPTH + LANES;
const MOST_ROWS: usize = 12 * PANEL_ROWS;
const MOST_COLUMNS: usize = 256;

/// Even rectangles, and enough of them for every thread if there is the work.
pub fn task_size(batch: usize, m: usize, k: usize, n: usize) -> [usize; 2] {
    const LEAST_PRODUCTS: usize = 1 << 20;
    let threads = crate::team::size();
    // Sums that outlast a block of `b` share the cache with it.
    let most_rows = if k > DEPTH { MOST_ROWS / 2 } else { MOST_ROWS };
    let (mut down, mut across) = (m.div_ceil(most_rows), n.div_ceil(MOST_COLUMNS));
    loop {
        let rows = m.div_ceil(down).next_multiple_of(REGISTER_ROWS);
        let columns = n.div_ceil(across).next_multiple_of(WIDEST_STRIP);
        let tasks = batch * m.div_ceil(rows) * n.div_ceil(columns);
        let is_balanced = tasks.is_multiple_of(threads) || tasks >= 4 * threads;
        let (is_short, is_narrow) = (rows <= PANEL_ROWS, columns == WIDEST_STRIP);
        if is_balanced || rows * columns * k <= LEAST_PRODUCTS || (is_short && is_narrow) {
            return [rows, columns];
        }
        if is_narrow || (!is_short && 2 * rows >= columns) { down += 1 } else { across += 1 }
    }
}

/// The floats of scratch that a task needs.
pub fn room(rows: usize, columns: usize) -> usize {
    PANEL_ROWS * PANEL_STRIDE + DEPTH * columns + LongSum::room(rows * columns)
}

pub fn product(task: Task<'_>, scratch: &mut [f32]) {
    let Task { a, b, rows, columns, depth: k, output } = task;
    let width = columns.len().next_multiple_of(LANES);
    let (packed_a, scratch) = scratch.split_at_mut(PANEL_ROWS * PANEL_STRIDE);
    let (packed_b, scratch) = scratch.split_at_mut(DEPTH * width);
    let strip = vectorized!(strip_width());
    // Reading `a` in place lets its loads overlap the arithmetic, unless long rows would share cache sets.
    let in_place = a.lines.as_f32().filter(|_| !a.transposed && k <= 3 * DEPTH);
    let mut multiply = |depth: Range<usize>, mut output: Output<'_>| {
        for (index, packed) in packed_b.chunks_mut(DEPTH * strip).enumerate() {
            let columns = part(&columns, index, strip);
            b.pack(depth.clone(), columns.clone(), packed, columns.len().next_multiple_of(LANES));
        }
        for panel in 0..rows.len().div_ceil(PANEL_ROWS) {
            let own = part(&rows, panel, PANEL_ROWS);
            let a = match in_place {
                Some(values) if own.len().is_multiple_of(REGISTER_ROWS) => {
                    Strided { values: &values[own.start * k + depth.start..], down: k, across: 1 }
                }
                _ => {
                    a.pack(own, depth.clone(), packed_a, PANEL_STRIDE);
                    Strided { values: packed_a, down: PANEL_STRIDE, across: 1 }
                }
            };
            let width = output.size().1;
            let output = output.part(piece(panel, PANEL_ROWS, rows.len()), 0..width);
            vectorized!(multiply_panel(a, packed_b, depth.len(), output));
        }
    };
    if k <= DEPTH {
        return multiply(0..k, output);
    }
    let mut sums = LongSum::new(scratch, rows.len() * width);
    for block in 0..k.div_ceil(DEPTH) {
        let y = BlockMut::dense(sums.term(), rows.len(), width);
        multiply(piece(block, DEPTH, k), Output { y, scale: 1.0, bias: None, write: Write::Add });
    }
    output.finish(sums.total(), width);
}

/// The `index`th piece of a range that is cut every `size`.
fn part(range: &Range<usize>, index: usize, size: usize) -> Range<usize> {
    let part = piece(index, size, range.len());
    range.start + part.start..range.start + part.end
}

/// Columns of sums that are held in registers. `b` is packed in strips of this width.
#[inline(always)]
fn strip_width<R: Register>() -> usize {
    if R::COUNT >= 32 { WIDEST_STRIP } else { LANES }
}

/// `a` has whole register tiles of rows, of which those past the output's are ignored.
#[inline(always)]
fn multiply_panel<R: Register>(a: Strided<'_>, b: &[f32], depth: usize, mut output: Output<'_>) {
    let ((rows, width), strip) = (output.size(), strip_width::<R>());
    let mut sums = [0.0; REGISTER_ROWS * WIDEST_STRIP];
    for group in 0..rows.div_ceil(REGISTER_ROWS) {
        let a = Strided { values: &a.values[group * REGISTER_ROWS * a.down..], ..a };
        for (index, b) in b.chunks(DEPTH * strip).enumerate() {
            match b.len() / (DEPTH * LANES) {
                4 if R::COUNT >= 32 => multiply_strip::<R, 4>(a, b, depth, &mut sums),
                3 if R::COUNT >= 32 => multiply_strip::<R, 3>(a, b, depth, &mut sums),
                2 if R::COUNT >= 32 => multiply_strip::<R, 2>(a, b, depth, &mut sums),
                _ => multiply_strip::<R, 1>(a, b, depth, &mut sums),
            }
            // Written at once, so that the stores drain while the next strip is computed.
            let output = output.part(piece(group, REGISTER_ROWS, rows), piece(index, strip, width));
            output::finish::<R>(output, &sums, WIDEST_STRIP);
        }
    }
}

#[inline(always)]
fn multiply_strip<R: Register, const VECTORS: usize>(a: Strided<'_>, b: &[f32], depth: usize, sums: &mut [f32]) {
    let products = accumulate([[Vector::<R>::zero(); VECTORS]; REGISTER_ROWS], a, b, VECTORS * LANES, depth);
    for (row, products) in products.iter().enumerate() {
        for (column, product) in products.iter().enumerate() {
            product.store(sums, row * WIDEST_STRIP + column * LANES);
        }
    }
}
