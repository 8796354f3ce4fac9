//! Loops over rows. Most of a row is whole vectors and most calls have one dtype, so that case gets a copy of the loop
//! with no branch on either. What is left over takes the general one.

use xma_core::DType;

use crate::row::{Row, RowMut};

/// Where in a row a vector starts.
#[derive(Clone, Copy)]
pub struct At {
    pub index: usize,
    /// The row's dtype, if the row is known to have a whole vector here. A constant once the loop is inlined.
    pub whole: Option<DType>,
}

impl At {
    /// Another place that as much is known about.
    #[inline(always)]
    pub fn moved_to(self, index: usize) -> Self {
        Self { index, ..self }
    }
}

impl From<usize> for At {
    #[inline(always)]
    fn from(index: usize) -> Self {
        Self { index, whole: None }
    }
}

/// A row, or one that may be absent.
pub trait Swept {
    fn allows(&self, dtype: DType) -> bool;
}

impl Swept for Row<'_> {
    #[inline(always)]
    fn allows(&self, dtype: DType) -> bool {
        self.dtype() == dtype
    }
}

impl Swept for RowMut<'_> {
    #[inline(always)]
    fn allows(&self, dtype: DType) -> bool {
        self.as_row().allows(dtype)
    }
}

impl<T: Swept> Swept for Option<T> {
    #[inline(always)]
    fn allows(&self, dtype: DType) -> bool {
        self.as_ref().is_none_or(|row| row.allows(dtype))
    }
}

/// Runs the body for each vector of a range, within a kernel whose registers are `R`. Only the rows that are listed may
/// be read or written at `at`, and each must reach to the end of the range.
macro_rules! sweep {
    ($range:expr, [$($row:expr),+], |$at:ident| $body:expr) => {{
        use $crate::sweep::{At, Swept};
        let std::ops::Range { start: mut index, end } = $range;
        let whole_end = end - (end - index) % $crate::simd::LANES;
        if R::IS_SIMD && $($row.allows(xma_core::DType::BF16))&&+ {
            sweep!(@until whole_end, index, Some(xma_core::DType::BF16), $at, $body);
        } else if R::IS_SIMD && $($row.allows(xma_core::DType::F32))&&+ {
            sweep!(@until whole_end, index, Some(xma_core::DType::F32), $at, $body);
        }
        sweep!(@until end, index, None, $at, $body);
    }};
    (@until $end:ident, $index:ident, $whole:expr, $at:ident, $body:expr) => {
        while $index < $end {
            let $at = At { index: $index, whole: $whole };
            $body;
            $index += $crate::simd::LANES;
        }
    };
}

/// The f64 sum of the vectors that the body of a [`sweep!`] over `0..len` gives.
macro_rules! long_sum {
    ($len:expr, [$($row:expr),+], |$at:ident| $term:expr) => {{
        let mut total = 0.0;
        for piece in $crate::sum::short_pieces($len) {
            let mut sum = $crate::simd::Vector::<R>::zero();
            sweep!(piece, [$($row),+], |$at| sum = sum + $term);
            total += f64::from(sum.sum());
        }
        total
    }};
}
