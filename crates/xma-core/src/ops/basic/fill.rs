use half::{bf16, f16};

use crate::ops::prelude::*;

/// `y = value`, for any dtype.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let mut y = Tensor::zeros(&stream, DType::F32, &[3])?;
/// Fill::new(y.view_mut().narrow(0, 1, 2)?, 7.0).run(&stream)?;
/// assert_eq!(y.to_f32_vec()?, [0.0, 7.0, 7.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("fill", kernel = fill.fill, rules)]
pub struct Fill<'a> {
    #[output([..], dtype = any, Any)]
    y: ViewMut<'a>,
    /// Rounded for a float dtype. An integer dtype must hold it exactly.
    value: f64,
}

/// Kernels for [`Fill`].
pub trait FillKernels {
    /// Writes [`Fill::bits`] to every element. `y` is not empty and has any strides.
    fn fill(&self, stream: &Stream, call: Checked<Fill<'_>>) -> Result<()>;
}

impl Fill<'_> {
    /// The stored form of the value, in the low bits.
    pub fn bits(&self) -> u64 {
        match self.y.dtype() {
            DType::F32 => (self.value as f32).to_bits().into(),
            DType::F16 => f16::from_f64(self.value).to_bits().into(),
            DType::BF16 => bf16::from_f64(self.value).to_bits().into(),
            DType::I32 => (self.value as i32).cast_unsigned().into(),
            DType::I64 => (self.value as i64).cast_unsigned(),
            DType::U8 => (self.value as u8).into(),
            DType::F8E4M3 => crate::f8e4m3::from_f32(self.value as f32).to_bits().into(),
        }
    }

    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        let value = self.value;
        let fits = match self.y.dtype() {
            DType::I32 => f64::from(value as i32) == value,
            DType::I64 => value as i64 as f64 == value && value < i64::MAX as f64,
            DType::U8 => f64::from(value as u8) == value,
            DType::F32 | DType::F16 | DType::BF16 | DType::F8E4M3 => true,
        };
        sizes.check().value("value", value, fits, "an integer that the dtype holds")
    }
}
