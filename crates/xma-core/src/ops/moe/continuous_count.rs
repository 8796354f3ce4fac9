use crate::ops::prelude::*;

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
#[op("continuous_count")]
pub struct ContinuousCount<'a> {
    #[input([..], dtype = index, Contiguous)]
    x: View<'a>,
}

#[forward(kernel = continuous_count, own_output_shape, rules)]
pub struct ContinuousCountForward<'a> {
    op: ContinuousCount<'a>,
    #[output([bins?], dtype = index, chosen, Contiguous)]
    counts: ViewMut<'a>,
}

/// Kernels for [`ContinuousCount`].
pub trait ContinuousCountKernels {
    /// Sets `counts`. Both views are contiguous and not empty.
    fn forward(&self, stream: &Stream, call: Checked<ContinuousCountForward<'_>>) -> Result<()>;
}

impl ContinuousCountForward<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        let fits = i32::try_from(self.op.x.len()).is_ok() || self.counts.dtype() == DType::I64;
        sizes.check().dtype_is("counts", self.counts.view(), fits, "i64")
    }
}
