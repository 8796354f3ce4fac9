use std::ops::Range;

use crate::ops::prelude::*;

/// A rectangle that sums go to, and what is done to them on the way.
pub struct Output<'a> {
    pub y: BlockMut<'a>,
    pub scale: f32,
    pub bias: Option<Row<'a>>,
    pub write: Write,
}

impl Output<'_> {
    #[inline(always)]
    pub fn size(&self) -> (usize, usize) {
        (self.y.as_block().rows(), self.y.as_block().width())
    }

    #[inline(always)]
    pub fn part(&mut self, rows: Range<usize>, columns: Range<usize>) -> Output<'_> {
        let bias = self.bias.map(|bias| bias.slice(columns.clone()));
        Output { y: self.y.part(rows, columns), scale: self.scale, bias, write: self.write }
    }

    /// Writes rows of sums that are `stride` apart and padded to whole vectors.
    pub fn finish(self, sums: &[f32], stride: usize) {
        vectorized!(finish(self, sums, stride));
    }
}

/// [`Output::finish`], for use within a kernel.
#[inline(always)]
pub fn finish<R: Register>(mut output: Output<'_>, sums: &[f32], stride: usize) {
    for row in 0..output.size().0 {
        let mut y = output.y.row(row);
        for at in steps(0..y.len()) {
            let mut value = Vector::<R>::load(sums, row * stride + at) * output.scale;
            if let Some(bias) = output.bias {
                value = value + bias.load(at);
            }
            y.put(at, value, output.write);
        }
    }
}
