use crate::ops::prelude::*;

const CHECK: Check = Check("add");

/// `y = a + b`. Both gradients are `dy` itself. To add in place, use [`CopyInto`](crate::ops::CopyInto) with [`Write::Add`].
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[2], &[1.0f32, 2.0])?;
/// let y = xma::add(&stream, Add::new(x.view(), x.view()))?;
/// assert_eq!(y.to_f32_vec()?, [2.0, 4.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Add<'a> {
    /// The first term.
    pub a: View<'a>,
    /// The second term, of the same shape; see [`View::broadcast_to`].
    pub b: View<'a>,
}

/// [`Add`] with its output.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct AddForward<'a> {
    /// The inputs.
    pub op: Add<'a>,
    /// The sum.
    pub y: ViewMut<'a>,
}

/// Kernels for [`Add`].
pub trait AddKernels {
    /// Every view has [`rows`](View::rows) and is not empty.
    fn forward(&self, stream: &Stream, call: Checked<AddForward<'_>>) -> Result<()>;
}

impl<'a> Add<'a> {
    /// The sum of two tensors.
    pub fn new(a: View<'a>, b: View<'a>) -> Self {
        Self { a, b }
    }

    /// Writes the sum to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> AddForward<'a> {
        AddForward { op: self, y }
    }
}

impl AddForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.float("a", call.op.a)?;
        CHECK.floats("b", call.op.b, call.op.a.shape())?;
        CHECK.floats("y", &call.y, call.op.a.shape())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.y.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::add)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> Call<'a> for AddForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("a", &mut self.op.a, Need::Rows)?;
        visit.input("b", &mut self.op.b, Need::Rows)?;
        visit.output("y", &mut self.y, Need::Rows)
    }
}
