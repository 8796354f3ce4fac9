use crate::ops::prelude::*;
use crate::ops::{CopyInto, SumRows, write_empty_sum};

const CHECK: Check = Check("matmul");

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
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Matmul<'a> {
    /// The left matrix.
    pub a: View<'a>,
    /// The right matrix.
    pub b: View<'a>,
    /// `[n]`, of any float dtype.
    pub bias: Option<View<'a>>,
    /// Scales the product, before it is rounded.
    pub scale: f32,
    /// Whether f32 operands may be rounded to TF32 where that is faster.
    pub allow_tf32: bool,
}

/// [`Matmul`] with its output.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct MatmulForward<'a> {
    /// The inputs.
    pub op: Matmul<'a>,
    /// `[m, n]` or `[batch, m, n]`.
    pub y: ViewMut<'a>,
    /// How `y` is written.
    pub write: Write,
}

/// [`Matmul`] with its gradients. Only those that are given a buffer are computed.
#[derive(Debug)]
#[must_use]
pub struct MatmulBackward<'a> {
    op: Matmul<'a>,
    dy: View<'a>,
    da: Option<ViewMut<'a>>,
    da_write: Write,
    db: Option<ViewMut<'a>>,
    db_write: Write,
    dbias: Option<ViewMut<'a>>,
    dbias_write: Write,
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

impl<'a> Matmul<'a> {
    /// The product of `a` and `b`.
    pub fn new(a: View<'a>, b: View<'a>) -> Self {
        Self { a, b, bias: None, scale: 1.0, allow_tf32: false }
    }

    setters! {
        /// Adds a vector to every row.
        bias: Some(View<'a>);
        /// Scales the product.
        scale: f32;
        /// Lets f32 operands be rounded to TF32.
        allow_tf32: bool;
    }

    /// Validates the inputs and returns the shape of `y`.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        CHECK.float("a", self.a)?;
        CHECK.dtype("b", self.b, self.a.dtype())?;
        CHECK.finite("scale", self.scale)?;
        let shape = match (self.a.shape(), self.b.shape()) {
            (&[m, k], &[rows, n]) if rows == k => vec![m, n],
            (&[batch, m, k], &[count, rows, n]) if (count, rows) == (batch, k) => vec![batch, m, n],
            (&[_, k], b) => return Err(CHECK.wrong_shape("b", b, format!("[{k}, n]"))),
            (&[batch, _, k], b) => return Err(CHECK.wrong_shape("b", b, format!("[{batch}, {k}, n]"))),
            (a, _) => return Err(CHECK.wrong_shape("a", a, "[m, k] or [batch, m, k]")),
        };
        CHECK.floats("bias", self.bias, &shape[shape.len() - 1..])?;
        Ok(shape)
    }

    /// Writes the product to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> MatmulForward<'a> {
        MatmulForward { op: self, y, write: Write::Set }
    }

    /// Starts the backward pass.
    pub fn backward(self, dy: View<'a>) -> MatmulBackward<'a> {
        let set = Write::Set;
        MatmulBackward { op: self, dy, da: None, da_write: set, db: None, db_write: set, dbias: None, dbias_write: set }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("a", &mut self.a, Need::Matrix)?;
        visit.input("b", &mut self.b, Need::Matrix)?;
        visit.input("bias", &mut self.bias, Need::Contiguous)
    }
}

impl MatmulForward<'_> {
    setters! {
        /// Chooses between overwriting `y` and adding to it.
        write: Write;
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        let shape = call.op.output_shape()?;
        CHECK.product("y", &call.y, call.op.a.dtype(), &shape)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.y.is_empty() || call.op.a.is_empty() {
            return match call.op.bias {
                Some(bias) => CopyInto::new(bias.broadcast_to(&shape)?, call.y).write(call.write).run(stream),
                None => write_empty_sum(stream, Some(call.y), call.write),
            };
        }
        if call.op.bias.is_none() && MatrixLayout::of(&call.y.view()).is_some_and(|layout| layout.transposed) {
            (call.op.a, call.op.b) = (transposed(call.op.b)?, transposed(call.op.a)?);
            call.y = call.y.transpose(shape.len() - 2, shape.len() - 1)?;
        }
        let kernels = stream.kernels(Backend::matmul)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> MatmulBackward<'a> {
    setters! {
        /// Writes the gradient of `a`.
        da: ViewMut<'a>, da_write;
        /// Writes the gradient of `b`.
        db: ViewMut<'a>, db_write;
        /// Writes the gradient of the bias.
        dbias: ViewMut<'a>, dbias_write;
    }

    /// Validates the arguments and queues the work.
    pub fn run(mut self, stream: &Stream) -> Result<()> {
        let (op, shape) = (self.op, self.op.output_shape()?);
        CHECK.exactly("dy", self.dy, op.a.dtype(), &shape)?;
        CHECK.product("da", &self.da, op.a.dtype(), op.a.shape())?;
        CHECK.product("db", &self.db, op.a.dtype(), op.b.shape())?;
        CHECK.floats("dbias", &self.dbias, &shape[shape.len() - 1..])?;
        let stream = &self.begin(CHECK.0, stream)?;
        if let Some(da) = self.da {
            Matmul { a: self.dy, b: transposed(op.b)?, bias: None, ..op }
                .forward(da)
                .write(self.da_write)
                .run(stream)?;
        }
        if let Some(db) = self.db {
            Matmul { a: transposed(op.a)?, b: self.dy, bias: None, ..op }
                .forward(db)
                .write(self.db_write)
                .run(stream)?;
        }
        self.dbias.map_or(Ok(()), |dbias| SumRows::new(self.dy).forward(dbias).write(self.dbias_write).run(stream))
    }
}

fn transposed(matrix: View<'_>) -> Result<View<'_>> {
    let last = matrix.shape().len() - 1;
    matrix.transpose(last - 1, last)
}

impl<'a> Call<'a> for MatmulForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.written("y", &mut self.y, Need::RowMajorMatrix, self.write)
    }
}

impl<'a> Call<'a> for MatmulBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::Any)?;
        visit.output("da", &mut self.da, Need::Any)?;
        visit.output("db", &mut self.db, Need::Any)?;
        visit.output("dbias", &mut self.dbias, Need::Any)
    }
}
