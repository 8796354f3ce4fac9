use crate::ops::prelude::*;
use crate::ops::write_empty_sum;

const CHECK: Check = Check("sum_rows");

/// `y[j] = Σ x[..., j]`, summed in f32 in a fixed order: the gradient of a bias.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
/// let mut y = Tensor::zeros(&stream, DType::F32, &[2])?;
/// SumRows::new(x.view()).forward(y.view_mut()).run(&stream)?;
/// assert_eq!(y.to_f32_vec()?, [4.0, 6.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct SumRows<'a> {
    /// `[..., width]`.
    pub x: View<'a>,
}

/// [`SumRows`] with its output.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct SumRowsForward<'a> {
    /// The inputs.
    pub op: SumRows<'a>,
    /// `[width]`.
    pub y: ViewMut<'a>,
    /// How `y` is written.
    pub write: Write,
}

/// Kernels for [`SumRows`].
pub trait SumRowsKernels {
    /// `x` has [`rows`](View::rows) and is not empty. `y` is contiguous.
    fn forward(&self, stream: &Stream, call: Checked<SumRowsForward<'_>>) -> Result<()>;
}

impl<'a> SumRows<'a> {
    /// The sum of the rows of `x`.
    pub fn new(x: View<'a>) -> Self {
        Self { x }
    }

    /// Writes the sum to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> SumRowsForward<'a> {
        SumRowsForward { op: self, y, write: Write::Set }
    }
}

impl SumRowsForward<'_> {
    setters! {
        /// Chooses between overwriting `y` and adding to it.
        write: Write;
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.float("x", call.op.x)?;
        let &width = call.op.x.shape().last().ok_or_else(|| CHECK.wrong_shape("x", &[], "[..., width]"))?;
        CHECK.floats("y", &call.y, &[width])?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.op.x.is_empty() {
            return write_empty_sum(stream, Some(call.y), call.write);
        }
        let kernels = stream.kernels(Backend::sum_rows)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> Call<'a> for SumRowsForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.op.x, Need::Rows)?;
        visit.written("y", &mut self.y, Need::Contiguous, self.write)
    }
}
