use crate::ops::prelude::*;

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
#[op("sum_rows")]
pub struct SumRows<'a> {
    #[input([.., width?])]
    x: View<'a>,
}

#[forward(kernel = sum_rows)]
pub struct SumRowsForward<'a> {
    op: SumRows<'a>,
    #[output([width?], adds, Contiguous)]
    y: ViewMut<'a>,
}

/// Kernels for [`SumRows`].
pub trait SumRowsKernels {
    /// `x` has [`rows`](View::rows) and is not empty. `y` is contiguous.
    fn forward(&self, stream: &Stream, call: Checked<SumRowsForward<'_>>) -> Result<()>;
}
