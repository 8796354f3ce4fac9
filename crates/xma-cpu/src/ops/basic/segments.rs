//! Runs of rows between offsets: packed sequences, or the rows of experts.

use std::ops::Range;

use crate::ops::prelude::*;

#[derive(Clone, Copy)]
pub struct Segments<'a> {
    /// Without them the segments are of equal length.
    offsets: Option<Row<'a>>,
    are_bad: bool,
    count: usize,
    rows: usize,
}

impl<'a> Segments<'a> {
    /// Bad offsets leave every segment empty.
    pub fn new(offsets: Option<View<'a>>, count: usize, rows: usize) -> Self {
        let offsets = offsets.map(Row::of);
        let are_bad = offsets.is_some_and(|offsets| {
            let rising = (0..offsets.len()).map(|at| offsets.index(at)).is_sorted();
            !rising || offsets.index(0) != 0 || offsets.index(count) > rows as i64
        });
        Self { offsets, are_bad, count, rows }
    }

    /// Raises `fault` if the offsets are bad.
    pub fn checked(self, cpu: &Cpu, fault: Fault) -> Self {
        if self.are_bad {
            cpu.raise(fault);
        }
        self
    }

    /// Counts the offsets as bad if a segment is longer than this.
    pub fn at_most(self, longest: usize) -> Self {
        Self { are_bad: self.are_bad || (0..self.count).any(|index| self.range(index).len() > longest), ..self }
    }

    /// Counts the offsets as bad if those of `other` are.
    pub fn along_with(self, other: Self) -> Self {
        Self { are_bad: self.are_bad || other.are_bad, ..self }
    }

    fn start(&self, index: usize) -> usize {
        match self.offsets {
            Some(_) if self.are_bad => 0,
            Some(offsets) => offsets.index(index) as usize,
            None => index * (self.rows / self.count),
        }
    }

    pub fn range(&self, index: usize) -> Range<usize> {
        self.start(index)..self.start(index + 1)
    }

    /// A segment, cut every `size` rows.
    pub fn chunks(&self, index: usize, size: usize) -> impl DoubleEndedIterator<Item = Range<usize>> + use<> {
        let Range { start, end } = self.range(index);
        (start..end).step_by(size).map(move |first| first..end.min(first + size))
    }

    /// The rows of no segment, and the value of their results.
    pub fn unused(&self) -> (Range<usize>, f32) {
        (self.start(self.count)..self.rows, if self.are_bad { f32::NAN } else { 0.0 })
    }
}
