use crate::backend::Fault;
use crate::ops::prelude::*;
use crate::ops::{with_width, write_empty_sum};

const CHECK: Check = Check("embedding");

/// `y[...] = table[ids[...]]`.
///
/// An id outside the table gives a row of NaN, adds nothing to the gradient, and is reported by a later call.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let table = Tensor::from_slice(&stream, &[2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
/// let ids = Tensor::from_slice(&stream, &[2], &[1, 0])?;
/// let y = xma::embedding(&stream, Embedding::new(table.view(), ids.view()))?;
/// assert_eq!(y.to_f32_vec()?, [3.0, 4.0, 1.0, 2.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Embedding<'a> {
    /// `[entries, width]`.
    pub table: View<'a>,
    /// i32 or i64, of any shape.
    pub ids: View<'a>,
}

/// [`Embedding`] with its output.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct EmbeddingForward<'a> {
    /// The inputs.
    pub op: Embedding<'a>,
    /// `[..., width]`.
    pub y: ViewMut<'a>,
}

/// [`Embedding`] with its gradients.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct EmbeddingBackward<'a> {
    /// The inputs.
    pub op: Embedding<'a>,
    /// The incoming gradient.
    pub dy: View<'a>,
    /// The gradient of the table. Repeated ids are summed in f32 in a fixed order.
    pub dtable: ViewMut<'a>,
    /// How `dtable` is written.
    pub dtable_write: Write,
}

/// Kernels for [`Embedding`]. `ids` is contiguous and not empty, and the other views have [`rows`](View::rows).
/// A bad id raises [`Embedding::fault`].
pub trait EmbeddingKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<EmbeddingForward<'_>>) -> Result<()>;
    /// Sets or adds to all of `dtable`. The table itself may have any layout and is not read.
    fn backward(&self, stream: &Stream, call: Checked<EmbeddingBackward<'_>>) -> Result<()>;
}

impl<'a> Embedding<'a> {
    /// Looks `ids` up in `table`.
    pub fn new(table: View<'a>, ids: View<'a>) -> Self {
        Self { table, ids }
    }

    /// Validates the inputs and returns the shape of `y`.
    pub fn output_shape(&self) -> Result<Vec<usize>> {
        CHECK.float("table", self.table)?;
        CHECK.index("ids", self.ids)?;
        match *self.table.shape() {
            [(1..), width @ (1..)] => Ok(with_width(self.ids.shape(), width)),
            _ => Err(CHECK.wrong_shape("table", self.table.shape(), "[entries, width], both at least 1")),
        }
    }

    /// Writes the rows to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> EmbeddingForward<'a> {
        EmbeddingForward { op: self, y }
    }

    /// Writes the table's gradient to `dtable`.
    pub fn backward(self, dy: View<'a>, dtable: ViewMut<'a>, write: Write) -> EmbeddingBackward<'a> {
        EmbeddingBackward { op: self, dy, dtable, dtable_write: write }
    }

    /// For backends: what a bad id raises.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("ids", "ids from 0 to one less than the table's number of rows")
    }
}

impl EmbeddingForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.floats("y", &call.y, &call.op.output_shape()?)?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.y.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::embedding)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl EmbeddingBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.floats("dy", call.dy, &call.op.output_shape()?)?;
        CHECK.floats("dtable", &call.dtable, call.op.table.shape())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.dy.is_empty() {
            return write_empty_sum(stream, Some(call.dtable), call.dtable_write);
        }
        let kernels = stream.kernels(Backend::embedding)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for EmbeddingForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("table", &mut self.op.table, Need::Rows)?;
        visit.input("ids", &mut self.op.ids, Need::Contiguous)?;
        visit.output("y", &mut self.y, Need::Rows)
    }
}

impl<'a> Call<'a> for EmbeddingBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("table", &mut self.op.table, Need::Any)?;
        visit.input("ids", &mut self.op.ids, Need::Contiguous)?;
        visit.input("dy", &mut self.dy, Need::Rows)?;
        visit.written("dtable", &mut self.dtable, Need::Rows, self.dtable_write)
    }
}
