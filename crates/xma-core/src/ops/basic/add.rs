use crate::ops::prelude::*;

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
#[op("add")]
pub struct Add<'a> {
    #[input([..])]
    a: View<'a>,
    /// It has the shape of `a`; see [`View::broadcast_to`].
    #[input([..])]
    b: View<'a>,
}

#[forward(kernel = add)]
pub struct AddForward<'a> {
    op: Add<'a>,
    #[output([..])]
    y: ViewMut<'a>,
}

/// Kernels for [`Add`].
pub trait AddKernels {
    /// Every view has [`rows`](View::rows) and is not empty.
    fn forward(&self, stream: &Stream, call: Checked<AddForward<'_>>) -> Result<()>;
}
