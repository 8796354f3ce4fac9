//! Copies blocks of an operand into dense f32 rows.

use std::marker::PhantomData;

use super::Tile;
use crate::ops::prelude::*;

#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    address: usize,
    dtype: DType,
    borrow: PhantomData<View<'a>>,
    pub layout: MatrixLayout,
}

impl<'a> Matrix<'a> {
    pub fn new(view: View<'a>) -> Self {
        let layout = MatrixLayout::of(&view).expect("core promises a matrix");
        Self { address: view.address() as usize, dtype: view.dtype(), borrow: PhantomData, layout }
    }

    /// A dense row, or a dense column if the matrix is transposed.
    #[inline(always)]
    pub fn line(self, matrix: usize, index: usize) -> Row<'a> {
        let MatrixLayout { batch, rows, columns, transposed, stride, batch_stride, .. } = self.layout;
        let (lines, len) = if transposed { (columns, rows) } else { (rows, columns) };
        assert!(matrix < batch && index < lines);
        let address = self.address + (matrix * batch_stride + index * stride) * self.dtype.size();
        // SAFETY: the line is one of the view's, which is borrowed for `'a`.
        unsafe { Row::from_raw(address, len, self.dtype) }
    }

    /// Writes the block's rows `stride` apart, padded with zeros to whole vectors. Up to a whole vector of rows more
    /// may be overwritten.
    pub fn pack(self, block: &Tile, packed: &mut [f32], stride: usize) {
        if self.layout.transposed {
            vectorized!(transpose(self, block, packed, stride));
        } else {
            vectorized!(copy(self, block, packed, stride));
        }
    }
}

#[inline(always)]
fn copy<R: Register>(source: Matrix<'_>, block: &Tile, packed: &mut [f32], stride: usize) {
    for (row, packed) in block.rows.clone().zip(packed.chunks_mut(stride)) {
        let row = source.line(block.matrix, row).slice(block.columns.clone());
        for at in steps(0..row.len()) {
            row.load::<R>(at).store(packed, at);
        }
    }
}

#[inline(always)]
fn transpose<R: Register>(source: Matrix<'_>, block: &Tile, packed: &mut [f32], stride: usize) {
    for left in steps(0..block.columns.len()) {
        let mut columns = [Row::from(&[][..]); LANES];
        for (line, column) in columns.iter_mut().zip(block.columns.start + left..block.columns.end) {
            *line = source.line(block.matrix, column).slice(block.rows.clone());
        }
        for top in steps(0..block.rows.len()) {
            let mut vectors = [Vector::<R>::zero(); LANES];
            for (vector, column) in vectors.iter_mut().zip(&columns) {
                *vector = column.load(top);
            }
            let packed = &mut packed[top * stride + left..];
            for (row, vector) in Vector::transpose(vectors).iter().enumerate() {
                vector.store(packed, row * stride);
            }
        }
    }
}
