use crate::ops::prelude::*;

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
#[op("sort_by_expert")]
pub struct SortByExpert<'a> {
    /// Usually `[tokens, top_k]`.
    #[input([..choices], dtype = index, Contiguous)]
    experts: View<'a>,
}

#[forward(kernel = sort_by_expert, rules)]
pub struct SortByExpertForward<'a> {
    op: SortByExpert<'a>,
    /// The choice at each sorted place.
    #[output([choices?], dtype = i32, Contiguous)]
    order: ViewMut<'a>,
    /// The sorted place of each choice.
    #[output([..choices], dtype = i32, Contiguous)]
    places: ViewMut<'a>,
    /// Where each expert's places start, and where the last one's end: one entry more than there are experts.
    #[output([entries], dtype = i32, Contiguous)]
    offsets: ViewMut<'a>,
}

/// Kernels for [`SortByExpert`].
pub trait SortByExpertKernels {
    /// Every view is contiguous and not empty. A bad expert raises [`Route::fault`](crate::ops::Route::fault).
    fn forward(&self, stream: &Stream, call: Checked<SortByExpertForward<'_>>) -> Result<()>;
}

impl SortByExpertForward<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        sizes.check().fits_i32("experts", self.order.len(), "choices")?;
        sizes.check().fits_i32("offsets", self.offsets.len(), "entries")
    }
}
