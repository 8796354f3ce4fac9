//! Evenly spaced rows: a matrix, or a rectangle of one.

use std::ops::Range;

use xma_core::{DType, Write};

use crate::row::{self, Row, RowMut};
use crate::simd::{self, LANES, Register, Vector, steps};

#[derive(Clone, Copy)]
pub struct Block<'a> {
    first: Row<'a>,
    rows: usize,
    /// In bytes.
    stride: usize,
}

pub struct BlockMut<'a>(Block<'a>);

impl<'a> Block<'a> {
    /// `first`, and the rows like it that follow every `stride` elements.
    ///
    /// # Safety
    /// All the rows must be readable, and not written by others, for `'a`.
    #[inline(always)]
    pub unsafe fn from_raw(first: Row<'a>, rows: usize, stride: usize) -> Self {
        Self { first, rows, stride: stride * first.dtype().size() }
    }

    /// Dense rows from the start of a slice.
    #[inline(always)]
    pub fn dense(values: &'a [f32], rows: usize, width: usize) -> Self {
        Self::of_row(Row::from(&values[..rows * width]), width)
    }

    /// A long row, cut every `width`.
    #[inline(always)]
    pub fn of_row(all: Row<'a>, width: usize) -> Self {
        Self { first: all.slice(0..width), rows: all.len() / width, stride: width * all.dtype().size() }
    }

    #[inline(always)]
    pub fn rows(self) -> usize {
        self.rows
    }

    #[inline(always)]
    pub fn width(self) -> usize {
        self.first.len()
    }

    #[inline(always)]
    pub fn row(self, index: usize) -> Row<'a> {
        assert!(index < self.rows);
        // SAFETY: the row is one of the block's.
        unsafe { Row::from_raw(self.first.address() + index * self.stride, self.width(), self.first.dtype()) }
    }

    /// Asks for a row, if the block has it.
    #[inline(always)]
    pub fn prefetch(self, index: usize) {
        const LINE: usize = 64;
        if index < self.rows {
            let start = self.first.address() + index * self.stride;
            (start / LINE..(start + self.width() * self.first.dtype().size()).div_ceil(LINE))
                .for_each(|line| simd::prefetch(line * LINE));
        }
    }

    /// A rectangle with at least one row.
    #[inline(always)]
    pub fn part(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.end <= self.rows);
        Self { first: self.row(rows.start).slice(columns), rows: rows.len(), ..self }
    }

    /// Writes the columns as rows that are `stride` apart, padded with zeros to whole vectors in both directions.
    pub fn transpose(self, target: &mut [f32], stride: usize) {
        vectorized!(transpose(self, target, stride));
    }

    /// The elements, if they are f32 and have no gaps.
    pub fn as_f32(self) -> Option<&'a [f32]> {
        let is_dense = self.first.dtype() == DType::F32 && self.stride == self.width() * size_of::<f32>();
        // SAFETY: with no gaps, the slice has only the block's elements.
        is_dense.then(|| unsafe { std::slice::from_raw_parts(self.first.address() as _, self.rows * self.width()) })
    }
}

impl<'a> BlockMut<'a> {
    /// # Safety
    /// The rows must be writable and apart. Nothing else may use the elements that the result uses, for `'a`.
    #[inline(always)]
    pub unsafe fn from_raw(block: Block<'a>) -> Self {
        Self(block)
    }

    /// Dense rows from the start of a slice.
    #[inline(always)]
    pub fn dense(values: &'a mut [f32], rows: usize, width: usize) -> Self {
        // SAFETY: the slice is lent exclusively, and has the rows.
        let first = unsafe { Row::from_raw(values[..rows * width].as_mut_ptr() as usize, width, DType::F32) };
        Self(Block { first, rows, stride: width * size_of::<f32>() })
    }

    #[inline(always)]
    pub fn as_block(&self) -> Block<'_> {
        self.0
    }

    #[inline(always)]
    pub fn row(&mut self, index: usize) -> RowMut<'_> {
        let row = self.0.row(index);
        // SAFETY: the block holds the row exclusively, and is borrowed for as long.
        unsafe { RowMut::from_raw(row.address(), row.len(), row.dtype()) }
    }

    /// See [`Block::part`].
    #[inline(always)]
    pub fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> BlockMut<'_> {
        BlockMut(self.0.part(rows, columns))
    }

    /// Sets or adds the rows of `source`, which count as zero past their ends.
    pub fn assign(self, source: Block<'_>, write: Write) {
        if self.0.width() > 1 {
            return vectorized!(assign(self, source, write));
        }
        let mut target = self;
        for index in 0..source.rows {
            let (value, mut target) = (source.row(index).get(0), target.row(index));
            target.set(0, if write == Write::Add { value + target.as_row().get(0) } else { value });
        }
    }
}

#[inline(always)]
fn assign<R: Register>(mut target: BlockMut<'_>, source: Block<'_>, write: Write) {
    for index in 0..source.rows {
        row::assign::<R>(&mut target.row(index), source.row(index), 1.0, write);
    }
}

#[inline(always)]
fn transpose<R: Register>(source: Block<'_>, packed: &mut [f32], stride: usize) {
    for left in steps(0..source.rows()) {
        for top in steps(0..source.width()) {
            let mut vectors = [Vector::<R>::zero(); LANES];
            for (vector, line) in vectors.iter_mut().zip(left..source.rows()) {
                *vector = source.row(line).load(top);
            }
            let packed = &mut packed[top * stride + left..];
            for (row, vector) in Vector::transpose(vectors).iter().enumerate() {
                vector.store(packed, row * stride);
            }
        }
    }
}
