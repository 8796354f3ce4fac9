//! Copies rectangles of an operand into dense f32 rows.

use std::ops::Range;

use crate::ops::prelude::*;

/// One matrix of a batch.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    /// The dense rows, or the dense columns if the matrix is transposed.
    pub lines: Block<'a>,
    pub transposed: bool,
}

impl<'a> Matrix<'a> {
    pub fn new(view: &'a View<'_>, index: usize) -> Self {
        let layout = MatrixLayout::of(view).expect("core promises a matrix");
        let MatrixLayout { batch, rows, columns, transposed, stride, batch_stride, .. } = layout;
        let (lines, len) = if transposed { (columns, rows) } else { (rows, columns) };
        assert!(index < batch);
        let address = view.address() as usize + index * batch_stride * view.dtype().size();
        // SAFETY: the lines are the view's, which is borrowed for `'a`.
        Self { lines: unsafe { Block::from_raw(Row::from_raw(address, len, view.dtype()), lines, stride) }, transposed }
    }

    pub fn width(self) -> usize {
        if self.transposed { self.lines.rows() } else { self.lines.width() }
    }

    pub fn transpose(self) -> Self {
        Self { transposed: !self.transposed, ..self }
    }

    /// At least one row of a matrix that is not transposed.
    pub fn rows(self, rows: Range<usize>) -> Self {
        assert!(!self.transposed);
        Self { lines: self.lines.part(rows, 0..self.lines.width()), ..self }
    }

    /// Writes a rectangle's rows `stride` apart, padded with zeros to whole vectors. The rows after it, up to a
    /// multiple of a vector's lanes, may be overwritten.
    pub fn pack(self, rows: Range<usize>, columns: Range<usize>, packed: &mut [f32], stride: usize) {
        if self.transposed {
            self.lines.part(columns, rows).transpose(packed, stride);
        } else {
            let mut target = BlockMut::dense(packed, rows.len(), stride);
            let target = target.part(0..rows.len(), 0..columns.len().next_multiple_of(LANES));
            target.assign(self.lines.part(rows, columns), Write::Set);
        }
    }
}
