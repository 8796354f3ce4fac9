use crate::ops::prelude::*;

const CHECK: Check = Check("copy");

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
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct CopyInto<'a> {
    /// The source.
    pub x: View<'a>,
    /// The destination, of the same shape.
    pub y: ViewMut<'a>,
    /// A factor known on the host.
    pub scale: f32,
    /// A factor on the device: f32, of shape `[]`.
    pub scale_by: Option<View<'a>>,
    /// Whether to overwrite `y` or add to it.
    pub write: Write,
}

/// Kernels for [`CopyInto`].
pub trait CopyKernels {
    /// `x` and `y` are not empty and have any strides.
    fn copy(&self, stream: &Stream, call: Checked<CopyInto<'_>>) -> Result<()>;
}

impl<'a> CopyInto<'a> {
    /// Copies or casts `x` into `y`.
    pub fn new(x: View<'a>, y: ViewMut<'a>) -> Self {
        Self { x, y, scale: 1.0, scale_by: None, write: Write::Set }
    }

    setters! {
        /// Multiplies by a number.
        scale: f32;
        /// Multiplies by an f32 scalar on the device.
        scale_by: Some(View<'a>);
        /// Chooses between overwriting `y` and adding to it.
        write: Write;
    }

    /// Whether the elements move unchanged, bit for bit.
    pub fn is_bitwise(&self) -> bool {
        self.x.dtype() == self.y.dtype() && self.scale == 1.0 && self.scale_by.is_none() && self.write == Write::Set
    }

    /// Validates the arguments and queues the work.
    pub fn run(mut self, stream: &Stream) -> Result<()> {
        CHECK.shape("y", &self.y, self.x.shape())?;
        if !self.is_bitwise() {
            CHECK.float("x", self.x)?;
            CHECK.float("y", &self.y)?;
        }
        CHECK.finite("scale", self.scale)?;
        CHECK.exactly("scale_by", self.scale_by, DType::F32, &[])?;
        let stream = &self.begin(CHECK.0, stream)?;
        if self.y.is_empty() {
            return Ok(());
        }
        stream.kernels(Backend::copy)?.copy(stream, Checked(self))
    }
}

impl<'a> Call<'a> for CopyInto<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.x, Need::Any)?;
        visit.input("scale_by", &mut self.scale_by, Need::Any)?;
        visit.written("y", &mut self.y, Need::Any, self.write)
    }
}
