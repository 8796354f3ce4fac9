use crate::ops::prelude::*;
use crate::ops::write_empty_sum;

const CHECK: Check = Check("sort_by_expert");

/// A stable sort of choices by their expert. Choices are numbered in row-major order.
///
/// A choice of an expert that does not exist is put after the last offset, and is reported by a later call.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let experts = Tensor::from_slice(&stream, &[2, 2], &[0, 1, 2, 0])?;
/// let out = xma::sort_by_expert(&stream, SortByExpert::new(experts.view()), 3)?;
/// assert_eq!(out.order.to_vec::<i32>()?, [0, 3, 1, 2]);
/// assert_eq!(out.offsets.to_vec::<i32>()?, [0, 2, 3, 4]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct SortByExpert<'a> {
    /// i32 or i64, of any shape: usually `[tokens, top_k]`.
    pub experts: View<'a>,
}

/// [`SortByExpert`] with its outputs.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct SortByExpertForward<'a> {
    /// The inputs.
    pub op: SortByExpert<'a>,
    /// i32 `[choices]`: the choice at each sorted place.
    pub order: ViewMut<'a>,
    /// i32, of the shape of `experts`: the sorted place of each choice.
    pub places: ViewMut<'a>,
    /// i32 `[experts + 1]`: where each expert's places start, and where the last one's end.
    pub offsets: ViewMut<'a>,
}

/// Kernels for [`SortByExpert`].
pub trait SortByExpertKernels {
    /// Every view is contiguous and not empty. A bad expert raises [`Route::fault`](crate::ops::Route::fault).
    fn forward(&self, stream: &Stream, call: Checked<SortByExpertForward<'_>>) -> Result<()>;
}

impl<'a> SortByExpert<'a> {
    /// Sorts the choices.
    pub fn new(experts: View<'a>) -> Self {
        Self { experts }
    }

    /// Writes the order, its inverse, and the offsets, whose length is one more than the number of experts.
    pub fn forward(self, order: ViewMut<'a>, places: ViewMut<'a>, offsets: ViewMut<'a>) -> SortByExpertForward<'a> {
        SortByExpertForward { op: self, order, places, offsets }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("experts", &mut self.experts, Need::Contiguous)
    }
}

impl SortByExpertForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let stand_ins = StandIns::default();
        let mut call = self;
        let experts = call.op.experts;
        CHECK.index("experts", experts)?;
        CHECK.fits_i32("experts", experts.len(), "choices")?;
        CHECK.exactly("order", &call.order, DType::I32, &[experts.len()])?;
        CHECK.exactly("places", &call.places, DType::I32, experts.shape())?;
        CHECK.dtype("offsets", &call.offsets, DType::I32)?;
        CHECK.fits_i32("offsets", CHECK.segments("offsets", &call.offsets.view(), "experts")? + 1, "entries")?;
        let stream = &call.begin(CHECK.0, stream)?;
        if experts.is_empty() {
            return write_empty_sum(stream, Some(call.offsets), Write::Set);
        }
        let kernels = stream.kernels(Backend::sort_by_expert)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl<'a> Call<'a> for SortByExpertForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("order", &mut self.order, Need::Contiguous)?;
        visit.output("places", &mut self.places, Need::Contiguous)?;
        visit.output("offsets", &mut self.offsets, Need::Contiguous)
    }
}
