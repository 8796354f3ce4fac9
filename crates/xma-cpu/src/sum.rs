//! Long sums. An f32 sum of many like terms drifts, so a few dozen are added in f32 and those results in f64.

use std::ops::Range;

use xma_core::{DType, Result, Stream, Tensor, Write};

use crate::parallel::{self, GRAIN, piece};
use crate::row::{Row, RowMut, Rows, RowsMut};
use crate::simd::{LANES, Register};

/// The most terms that are added in f32.
const SHORT: usize = 64;

/// Cuts a row into pieces short enough to be summed in the lanes of one vector.
#[inline(always)]
pub fn short_pieces(len: usize) -> impl Iterator<Item = Range<usize>> {
    (0..len.div_ceil(SHORT * LANES)).map(move |index| piece(index, SHORT * LANES, len))
}

#[inline(always)]
pub fn dot<R: Register>(first: Row<'_>, second: Row<'_>) -> f64 {
    long_sum!(first.len(), [first, second], |at| first.load(at) * second.load(at))
}

/// A sum of rows.
pub struct LongSum<'a> {
    recent: &'a mut [f32],
    earlier: &'a mut [f64],
    terms: usize,
}

impl<'a> LongSum<'a> {
    /// The floats of scratch that rows of this width need.
    pub fn room(width: usize) -> usize {
        3 * width.next_multiple_of(LANES)
    }

    /// Zero. The scratch must be aligned for f64.
    pub fn new(scratch: &'a mut [f32], width: usize) -> Self {
        let (recent, earlier) = scratch[..Self::room(width)].split_at_mut(width.next_multiple_of(LANES));
        recent.fill(0.0);
        Self { recent, earlier: bytemuck::cast_slice_mut(earlier), terms: 0 }
    }

    /// Where to add one more row. It is padded to whole vectors.
    #[inline]
    pub fn term(&mut self) -> &mut [f32] {
        if self.terms > 0 && self.terms.is_multiple_of(SHORT) {
            self.carry();
        }
        self.terms += 1;
        self.recent
    }

    fn carry(&mut self) {
        if self.terms == SHORT {
            self.earlier.fill(0.0);
        }
        for (recent, earlier) in self.recent.iter_mut().zip(&mut *self.earlier) {
            *earlier += f64::from(std::mem::take(recent));
        }
    }

    pub fn add<'r>(&mut self, row: impl Into<Row<'r>>) {
        RowMut::from(self.term()).assign(row, Write::Add);
    }

    /// The sum, padded to whole vectors.
    pub fn total(self) -> &'a [f32] {
        if self.terms > SHORT {
            for (recent, earlier) in self.recent.iter_mut().zip(self.earlier) {
                *recent = (f64::from(*recent) + *earlier) as f32;
            }
        }
        self.recent
    }
}

/// Sets or adds to `output` the sum of what `add_row(row, sum)` adds for each row. The shape alone fixes the order.
pub fn over_rows(
    stream: &Stream,
    rows: usize,
    mut output: RowMut<'_>,
    write: Write,
    add_row: &(dyn Fn(usize, &mut [f32]) + Sync),
) -> Result<()> {
    const MOST_PARTS: usize = 128;
    const FEWEST_ROWS: usize = 16;
    let width = output.len();
    let size = rows.div_ceil(MOST_PARTS).max(GRAIN.div_ceil(width)).max(FEWEST_ROWS);
    let parts = rows.div_ceil(size);
    let mut partial = Tensor::empty(stream, DType::F32, &[parts, width])?;
    let targets = RowsMut::new(partial.view_mut());
    parallel::tasks_with_scratch(stream, parts, LongSum::room(width), |part, scratch| {
        let mut sum = LongSum::new(scratch, width);
        piece(part, size, rows).for_each(|row| add_row(row, sum.term()));
        // SAFETY: each task has its own row.
        unsafe { targets.row(part) }.assign(sum.total(), Write::Set);
    })?;
    let mut scratch = Tensor::empty(stream, DType::F32, &[LongSum::room(width)])?;
    let (mut sum, partial) =
        (LongSum::new(RowMut::of(scratch.view_mut()).into_elements(), width), Rows::new(partial.view()));
    (0..parts).for_each(|part| sum.add(partial.row(part)));
    output.assign(sum.total(), write);
    Ok(())
}
