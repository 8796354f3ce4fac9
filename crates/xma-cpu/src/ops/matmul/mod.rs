//! Each task makes one tile of `y`, summing over all of `k` in a fixed order, so how `y` is cut changes no bit.
//! Operands are widened to f32 a cache-sized block at a time.

mod pack;
mod thin;

use std::ops::Range;

use self::pack::Matrix;
use super::prelude::*;
use crate::simd::product::{Strided, accumulate};

/// The part of `k` that is packed at once.
const DEPTH: usize = 256;
/// Rows of sums that are held in registers.
const REGISTER_ROWS: usize = 6;
/// Rows of `a` that are packed at once: whole register tiles, and whole blocks of a transposition.
const PANEL_ROWS: usize = 48;
/// The stride of packed `a`, padded so that its rows do not compete for cache sets.
const PANEL_STRIDE: usize = DEPTH + LANES;
const MOST_ROWS: usize = 6 * PANEL_ROWS;
const MOST_COLUMNS: usize = 256;
/// Tiles are cut at multiples of the widest register tile.
const COLUMN_STEP: usize = 4 * LANES;

/// What becomes of the sums.
struct Output<'a> {
    y: RowsMut<'a>,
    rows: usize,
    scale: f32,
    bias: Option<Row<'a>>,
    write: Write,
}

/// A rectangle of one matrix of the batch.
struct Tile {
    matrix: usize,
    rows: Range<usize>,
    columns: Range<usize>,
}

impl Output<'_> {
    /// Writes rows of sums that are `stride` apart.
    ///
    /// # Safety
    /// No other task may have any of the tile.
    unsafe fn finish(&self, tile: &Tile, sums: &[f32], stride: usize) {
        #[inline(always)]
        fn kernel<R: Register>(output: &Output<'_>, tile: &Tile, sums: &[f32], stride: usize) {
            let (scale, write) = (output.scale, output.write);
            let bias = output.bias.map(|bias| bias.slice(tile.columns.clone()));
            for (row, sums) in tile.rows.clone().zip(sums.chunks(stride)) {
                // SAFETY: the caller has the tile to itself.
                let mut y = unsafe { output.y.row(tile.matrix * output.rows + row) }.into_slice(tile.columns.clone());
                for at in steps(0..y.len()) {
                    let mut value = Vector::<R>::load(sums, at) * scale;
                    if let Some(bias) = bias {
                        value = value + bias.load(at);
                    }
                    y.put(at, value, write);
                }
            }
        }
        vectorized!(kernel(self, tile, sums, stride));
    }
}

impl MatmulKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<MatmulForward<'_>>) -> Result<()> {
        let MatmulForward { op, y, write, .. } = call.into_inner();
        let (a, b) = (Matrix::new(op.a), Matrix::new(op.b));
        let (batch, m, k, n) = (a.layout.batch, a.layout.rows, a.layout.columns, b.layout.columns);
        let output = Output { y: RowsMut::new(y), rows: m, scale: op.scale, bias: op.bias.map(Row::of), write };
        if thin::suits(a, b) {
            return thin::product(stream, a, b, &output);
        }
        let [rows, columns] = tile_size(batch, m, k, n);
        let (down, across) = (m.div_ceil(rows), n.div_ceil(columns));
        let sums_len = rows.next_multiple_of(PANEL_ROWS) * columns;
        let room = PANEL_ROWS * PANEL_STRIDE + DEPTH * columns + LongSum::room(sums_len);
        parallel::tasks_with_scratch(stream, batch * down * across, room, |task, scratch| {
            let (matrix, place) = (task / (down * across), task % (down * across));
            let tile =
                Tile { matrix, rows: piece(place / across, rows, m), columns: piece(place % across, columns, n) };
            product(a, b, &output, &tile, scratch);
        })
    }
}

/// Even tiles that fit the second-level cache, and enough of them for every thread if there is the work.
fn tile_size(batch: usize, m: usize, k: usize, n: usize) -> [usize; 2] {
    const LEAST_PRODUCTS: usize = 1 << 20;
    let threads = rayon::current_num_threads();
    let (mut down, mut across) = (m.div_ceil(MOST_ROWS), n.div_ceil(MOST_COLUMNS));
    loop {
        let rows = m.div_ceil(down).next_multiple_of(REGISTER_ROWS);
        let columns = n.div_ceil(across).next_multiple_of(COLUMN_STEP);
        let tiles = batch * m.div_ceil(rows) * n.div_ceil(columns);
        let balanced = tiles.is_multiple_of(threads) || tiles >= 4 * threads;
        if balanced || rows * columns * k <= LEAST_PRODUCTS || rows <= PANEL_ROWS && columns == COLUMN_STEP {
            return [rows, columns];
        }
        if rows > PANEL_ROWS && 2 * rows >= columns || columns == COLUMN_STEP { down += 1 } else { across += 1 }
    }
}

fn product(a: Matrix<'_>, b: Matrix<'_>, output: &Output<'_>, tile: &Tile, scratch: &mut [f32]) {
    let (k, width) = (a.layout.columns, tile.columns.len().next_multiple_of(LANES));
    let (packed_a, scratch) = scratch.split_at_mut(PANEL_ROWS * PANEL_STRIDE);
    let (packed_b, scratch) = scratch.split_at_mut(DEPTH * width);
    let strip = vectorized!(strip_width());
    let pack_b = |depth: Range<usize>, packed_b: &mut [f32]| {
        for (index, packed) in packed_b.chunks_mut(DEPTH * strip).enumerate() {
            let columns = part(&tile.columns, index, strip);
            let stride = columns.len().next_multiple_of(LANES);
            b.pack(&Tile { matrix: tile.matrix, rows: depth.clone(), columns }, packed, stride);
        }
    };
    let panels = 0..tile.rows.len().div_ceil(PANEL_ROWS);
    let mut multiply = |panel: usize, depth: Range<usize>, packed_b: &[f32], sums: &mut [f32], write: Write| {
        let block = Tile { matrix: tile.matrix, rows: part(&tile.rows, panel, PANEL_ROWS), columns: depth };
        a.pack(&block, packed_a, PANEL_STRIDE);
        let sums = &mut sums[..block.rows.len().next_multiple_of(REGISTER_ROWS) * width];
        vectorized!(multiply_panel(packed_a, packed_b, block.columns.len(), sums, width, write));
    };
    if k <= DEPTH {
        pack_b(0..k, packed_b);
        for panel in panels {
            multiply(panel, 0..k, packed_b, scratch, Write::Set);
            let rows = part(&tile.rows, panel, PANEL_ROWS);
            // SAFETY: each task has its own tile.
            unsafe { output.finish(&Tile { rows, columns: tile.columns.clone(), ..*tile }, scratch, width) };
        }
        return;
    }
    let mut sums = LongSum::new(scratch, tile.rows.len().next_multiple_of(REGISTER_ROWS) * width);
    for depth in (0..k.div_ceil(DEPTH)).map(|block| piece(block, DEPTH, k)) {
        pack_b(depth.clone(), packed_b);
        for (panel, sums) in panels.clone().zip(sums.term().chunks_mut(PANEL_ROWS * width)) {
            multiply(panel, depth.clone(), packed_b, sums, Write::Add);
        }
    }
    // SAFETY: each task has its own tile.
    unsafe { output.finish(tile, sums.total(), width) };
}

/// The `index`th piece of a range that is cut every `size`.
fn part(range: &Range<usize>, index: usize, size: usize) -> Range<usize> {
    let part = piece(index, size, range.len());
    range.start + part.start..range.start + part.end
}

/// Columns of sums that are held in registers. `b` is packed in strips of this width.
#[inline(always)]
fn strip_width<R: Register>() -> usize {
    if R::COUNT >= 32 { 4 * LANES } else { LANES }
}

/// Rows of `sums` past those of `a` get unspecified values.
#[inline(always)]
fn multiply_panel<R: Register>(a: &[f32], b: &[f32], depth: usize, sums: &mut [f32], width: usize, write: Write) {
    let strip = strip_width::<R>();
    for (a, sums) in a.chunks(REGISTER_ROWS * PANEL_STRIDE).zip(sums.chunks_mut(REGISTER_ROWS * width)) {
        for (index, b) in b.chunks(DEPTH * strip).enumerate() {
            let sums = &mut sums[index * strip..];
            match b.len() / (DEPTH * LANES) {
                4 if R::COUNT >= 32 => multiply_strip::<R, 4>(a, b, depth, sums, width, write),
                3 if R::COUNT >= 32 => multiply_strip::<R, 3>(a, b, depth, sums, width, write),
                2 if R::COUNT >= 32 => multiply_strip::<R, 2>(a, b, depth, sums, width, write),
                _ => multiply_strip::<R, 1>(a, b, depth, sums, width, write),
            }
        }
    }
}

#[inline(always)]
fn multiply_strip<R: Register, const VECTORS: usize>(
    a: &[f32],
    b: &[f32],
    depth: usize,
    sums: &mut [f32],
    width: usize,
    write: Write,
) {
    let a = Strided { values: a, down: PANEL_STRIDE, across: 1 };
    let products = accumulate([[Vector::<R>::zero(); VECTORS]; REGISTER_ROWS], a, b, VECTORS * LANES, depth);
    for (row, products) in products.iter().enumerate() {
        let sums = &mut sums[row * width..][..VECTORS * LANES];
        for (column, product) in products.iter().enumerate() {
            match write {
                Write::Set => product.store(sums, column * LANES),
                Write::Add => product.add_to(sums, column * LANES),
            }
        }
    }
}
