use crate::ops::prelude::*;
use crate::ops::write_empty_sum;

const CHECK: Check = Check("continuous_count");

/// `counts[bin]` is the number of elements of `x` that equal `bin`. Values outside the bins are not counted.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[4], &[2, 0, 2, 7])?;
/// let counts = xma::continuous_count(&stream, ContinuousCount::new(x.view()), 3)?;
/// assert_eq!(counts.to_vec::<i64>()?, [1, 0, 2]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct ContinuousCount<'a> {
    /// i32 or i64, of any shape.
    pub x: View<'a>,
}

/// [`ContinuousCount`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct ContinuousCountForward<'a> {
    /// The inputs.
    pub op: ContinuousCount<'a>,
    /// i32 or i64 `[bins]`.
    pub counts: ViewMut<'a>,
}

/// Kernels for [`ContinuousCount`].
pub trait ContinuousCountKernels {
    /// Sets `counts`. Both views are contiguous and not empty.
    fn forward(&self, stream: &Stream, call: Checked<ContinuousCountForward<'_>>) -> Result<()>;
}

impl<'a> ContinuousCount<'a> {
    /// Counts the values of `x`.
    pub fn new(x: View<'a>) -> Self {
        Self { x }
    }

    /// Writes the counts, whose length is the number of bins.
    pub fn forward(self, counts: ViewMut<'a>) -> ContinuousCountForward<'a> {
        ContinuousCountForward { op: self, counts }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.x, Need::Contiguous)
    }
}

impl ContinuousCountForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        CHECK.index("x", call.op.x)?;
        CHECK.index("counts", &call.counts)?;
        if call.counts.shape().len() != 1 {
            return Err(CHECK.wrong_shape("counts", call.counts.shape(), "[bins]"));
        }
        if call.op.x.len() > i32::MAX as usize {
            CHECK.dtype("counts", &call.counts, DType::I64)?;
        }
        let stream = &call.begin(CHECK.0, stream)?;
        if call.op.x.is_empty() || call.counts.is_empty() {
            return write_empty_sum(stream, Some(call.counts), Write::Set);
        }
        let kernels = stream.kernels(Backend::continuous_count)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> Call<'a> for ContinuousCountForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("counts", &mut self.counts, Need::Contiguous)
    }
}
