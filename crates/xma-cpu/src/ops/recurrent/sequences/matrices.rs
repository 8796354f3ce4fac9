//! States and weights: lists of matrices, each of which a task holds as f32 with padded rows.

use std::ops::Range;

use crate::ops::prelude::*;

/// The size of each matrix of a contiguous tensor.
#[derive(Clone, Copy)]
pub struct Matrices {
    pub rows: usize,
    pub width: usize,
}

impl Matrices {
    fn range(self, index: usize) -> Range<usize> {
        index * self.rows * self.width..(index + 1) * self.rows * self.width
    }

    /// The length of a matrix's dense runs, as stored and as padded.
    fn runs(self) -> (usize, usize) {
        let Self { rows, width } = self;
        if width.is_multiple_of(LANES) { (rows * width, rows * width) } else { (width, padded(width)) }
    }

    /// Fills `target` with matrix number `index` and then zeros. An absent tensor is zero.
    pub fn load(self, tensor: Option<Row<'_>>, index: usize, target: &mut [f32]) {
        let (source, (run, padded_run)) = (tensor.map(|tensor| tensor.slice(self.range(index))), self.runs());
        let (used, padding) = target.split_at_mut(source.map_or(0, |_| self.rows * padded(self.width)));
        padding.fill(0.0);
        let Some(source) = source else { return };
        for (row, target) in used.chunks_mut(padded_run).enumerate() {
            RowMut::from(target).assign(source.slice(piece(row, run, source.len())), Write::Set);
        }
    }

    /// Like [`load`](Self::load), for the transpose. `target` is padded in both directions.
    pub fn load_transposed(self, tensor: Option<Row<'_>>, index: usize, target: &mut [f32]) {
        match tensor {
            Some(tensor) => {
                Block::of_row(tensor.slice(self.range(index)), self.width).transpose(target, padded(self.rows))
            }
            None => target.fill(0.0),
        }
    }

    /// The reverse of [`load`](Self::load).
    ///
    /// # Safety
    /// No other task may use that matrix.
    pub unsafe fn store(self, tensor: Option<&RowsMut<'_>>, index: usize, source: &[f32]) {
        let (Some(tensor), (run, padded_run)) = (tensor, self.runs()) else { return };
        for (start, source) in self.range(index).step_by(run).zip(source.chunks(padded_run)) {
            // SAFETY: the caller's promise.
            unsafe { tensor.part(start..start + run) }.assign(source, Write::Set);
        }
    }
}

/// `[entries, size, size]`, which heads may share.
pub struct Weight<'a> {
    values: Row<'a>,
    matrices: Matrices,
    share: usize,
}

impl<'a> Weight<'a> {
    pub fn new(view: View<'a>, heads: usize) -> Self {
        let matrices = Matrices { rows: view.shape()[1], width: view.shape()[2] };
        Self { values: Row::of(view), matrices, share: heads / view.shape()[0] }
    }

    pub fn load(&self, head: usize, target: &mut [f32]) {
        self.matrices.load(Some(self.values), head / self.share, target);
    }

    pub fn load_transposed(&self, head: usize, target: &mut [f32]) {
        self.matrices.load_transposed(Some(self.values), head / self.share, target);
    }
}

/// A weight's gradient as each head of each batch of sequences has it, before those are added up.
pub struct PartialWeights<'a> {
    parts: Tensor,
    matrices: Matrices,
    total: ViewMut<'a>,
    write: Write,
}

impl<'a> PartialWeights<'a> {
    /// `None` if the gradient is not wanted.
    pub fn new(
        stream: &Stream,
        (total, write): (Option<ViewMut<'a>>, Write),
        batches: usize,
        heads: usize,
    ) -> Result<Option<Self>> {
        let Some(total) = total else { return Ok(None) };
        let size = total.shape()[1];
        let parts = Tensor::empty(stream, DType::F32, &[batches, heads, size * size])?;
        Ok(Some(Self { parts, matrices: Matrices { rows: size, width: size }, total, write }))
    }

    /// For [`Matrices::store`], with the index `batch · heads + head`.
    pub fn parts(&mut self) -> RowsMut<'_> {
        RowsMut::flat(self.parts.view_mut())
    }

    /// Sums over the batches and over the heads that share a weight.
    pub fn finish(self, stream: &Stream) -> Result<()> {
        let (batches, heads, count) = (self.parts.shape()[0], self.parts.shape()[1], self.total.shape()[0]);
        let (parts, total, share) = (Rows::new(self.parts.view()), RowsMut::flat(self.total), heads / count);
        parallel::tasks_with_scratch(stream, count, LongSum::room(parts.width()), |entry, scratch| {
            let mut sum = LongSum::new(scratch, parts.width());
            for batch in 0..batches {
                piece(entry, share, heads).for_each(|head| sum.add(parts.row(batch * heads + head)));
            }
            // SAFETY: each task has its own matrix.
            unsafe { total.part(self.matrices.range(entry)) }.assign(sum.total(), self.write);
        })
    }
}
