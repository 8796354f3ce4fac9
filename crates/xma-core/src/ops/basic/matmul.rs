use crate::ops::prelude::*;
use crate::ops::{CopyInto, SumRows};

/// `y = scale · a b + bias`, summed in f32: `[m, k]` by `[k, n]`, or a batch `[batch, m, k]` by `[batch, k, n]`.
///
/// `a`, `b` and `dy` share a dtype, and each result has that dtype or f32. Transposed views are read in place.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let a = Tensor::from_slice(&stream, &[2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
/// let y = xma::matmul(&stream, Matmul::new(a.view(), a.view().transpose(0, 1)?))?;
/// assert_eq!(y.to_f32_vec()?, [5.0, 11.0, 11.0, 25.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("matmul", rules)]
pub struct Matmul<'a> {
    #[input([..batch, m?, k?], dtype = a, Matrix)]
    a: View<'a>,
    #[input([..batch, k?, n?], dtype = a, Matrix)]
    b: View<'a>,
    #[input([n?], Contiguous)]
    bias: Option<View<'a>>,
    /// Scales the product, before it is rounded.
    #[option(default = 1.0, FINITE)]
    scale: f32,
    /// Lets f32 operands be rounded to TF32 where that is faster.
    #[option(default = false)]
    allow_tf32: bool,
}

#[forward]
pub struct MatmulForward<'a> {
    op: Matmul<'a>,
    #[output([..batch, m?, n?], adds, dtype = a | f32, RowMajorMatrix)]
    y: ViewMut<'a>,
}

/// Only those that are given a buffer are computed.
#[backward(composite)]
pub struct MatmulBackward<'a> {
    op: Matmul<'a>,
    #[gradient(dtype = a, Any)]
    dy: View<'a>,
    #[gradient(adds, dtype = a | f32, Any)]
    da: Option<ViewMut<'a>>,
    #[gradient(adds, dtype = a | f32, Any)]
    db: Option<ViewMut<'a>>,
    #[gradient(adds, Any)]
    dbias: Option<ViewMut<'a>>,
}

/// Kernels for [`Matmul`].
pub trait MatmulKernels {
    /// No size is 0. `a`, `b` and `y` have a [`MatrixLayout`], that of `y` is not transposed, and `bias` is contiguous.
    fn forward(&self, stream: &Stream, call: Checked<MatmulForward<'_>>) -> Result<()>;
}

/// A matrix, or a batch of them, in the terms of BLAS.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct MatrixLayout {
    /// The number of matrices.
    pub batch: usize,
    /// Rows of each.
    pub rows: usize,
    /// Columns of each.
    pub columns: usize,
    /// Whether the columns are dense, not the rows.
    pub transposed: bool,
    /// Elements from one dense row or column to the next; at least its length.
    pub stride: usize,
    /// Elements from one matrix to the next; may be 0.
    pub batch_stride: usize,
}

impl MatrixLayout {
    /// The layout of a view with two or three axes, if its rows or its columns are dense and apart.
    pub fn of(view: &View<'_>) -> Option<Self> {
        let (batch, batch_stride, rows, down, columns, across) = match (view.shape(), view.strides()) {
            (&[rows, columns], &[down, across]) => (1, 0, rows, down, columns, across),
            (&[batch, rows, columns], &[next, down, across]) => (batch, next, rows, down, columns, across),
            _ => return None,
        };
        let stride_between = |lines: usize, between: usize, length: usize, along: usize| {
            let between = if lines > 1 { between } else { length };
            ((along == 1 || length <= 1) && between >= length).then_some(between)
        };
        let row_major = stride_between(rows, down, columns, across).map(|stride| (false, stride));
        let (transposed, stride) =
            row_major.or(stride_between(columns, across, rows, down).map(|stride| (true, stride)))?;
        Some(Self { batch, rows, columns, transposed, stride, batch_stride })
    }
}

impl Matmul<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        sizes.check().shape_is("a", self.a, self.a.shape().len() <= 3, "[m, k] or [batch, m, k]")
    }
}

impl MatmulForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(mut self, stream: &Stream) -> Result<()> {
        let stream = &self.begin(stream)?;
        if self.y.is_empty() || self.op.a.is_empty() {
            let Some(bias) = self.op.bias else { return self.write_empty_results(stream) };
            return CopyInto::new(bias.broadcast_to(self.y.shape())?, self.y).write(self.write).run(stream);
        }
        if self.op.bias.is_none() && MatrixLayout::of(&self.y.view()).is_some_and(|layout| layout.transposed) {
            let last = self.y.shape().len() - 1;
            (self.op.a, self.op.b) = (transposed(self.op.b)?, transposed(self.op.a)?);
            self.y = self.y.transpose(last - 1, last)?;
        }
        self.dispatch(stream, &StandIns::default(), |call| stream.kernels(Backend::matmul)?.forward(stream, call))
    }
}

impl MatmulBackward<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        let Self { op, dy, .. } = self;
        if let Some(da) = self.da {
            Matmul { a: dy, b: transposed(op.b)?, bias: None, ..op }.forward(da).write(self.da_write).run(stream)?;
        }
        if let Some(db) = self.db {
            Matmul { a: transposed(op.a)?, b: dy, bias: None, ..op }.forward(db).write(self.db_write).run(stream)?;
        }
        self.dbias.map_or(Ok(()), |dbias| SumRows::new(dy).forward(dbias).write(self.dbias_write).run(stream))
    }
}

fn transposed(matrix: View<'_>) -> Result<View<'_>> {
    let last = matrix.shape().len() - 1;
    matrix.transpose(last - 1, last)
}
