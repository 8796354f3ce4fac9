use crate::ops::prelude::*;

/// `y = x · scale · scale_by`, or `y += ...`: a copy between any two layouts, and a cast between float dtypes.
///
/// Casts round to nearest, ties to even. A plain copy within one dtype keeps every bit, and is the only form that
/// takes integers.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[2, 2], &[1.0f32, 2.0, 3.0, 4.0])?;
/// let mut y = Tensor::empty(&stream, DType::BF16, &[2, 2])?;
/// CopyInto::new(x.view().transpose(0, 1)?, y.view_mut()).scale(2.0).run(&stream)?;
/// assert_eq!(y.to_f32_vec()?, [2.0, 6.0, 4.0, 8.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("copy", kernel = copy.copy, rules)]
pub struct CopyInto<'a> {
    /// The source.
    #[input([..], dtype = any, Any)]
    x: View<'a>,
    /// The destination.
    #[output([..], adds, dtype = any, Any)]
    y: ViewMut<'a>,
    /// A factor known on the host.
    #[option(default = 1.0, FINITE)]
    scale: f32,
    /// A factor on the device.
    #[input([], dtype = f32, Any)]
    scale_by: Option<View<'a>>,
}

/// Kernels for [`CopyInto`].
pub trait CopyKernels {
    /// `x` and `y` are not empty and have any strides.
    fn copy(&self, stream: &Stream, call: Checked<CopyInto<'_>>) -> Result<()>;
}

impl CopyInto<'_> {
    /// Whether the elements move unchanged, bit for bit.
    pub fn is_bitwise(&self) -> bool {
        self.x.dtype() == self.y.dtype() && self.scale == 1.0 && self.scale_by.is_none() && self.write == Write::Set
    }

    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        if self.is_bitwise() {
            return Ok(());
        }
        sizes.check().float("x", self.x)?;
        sizes.check().float("y", self.y.view())
    }
}
