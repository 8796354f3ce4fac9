//! The checks that are written as code, beside those that an op's declaration makes.

use std::fmt::{Debug, Display};

use crate::signature::Rule;
use crate::{DType, Error, Result, View};

/// Checks on behalf of the named op.
#[derive(Clone, Copy)]
pub(crate) struct Check(pub &'static str);

impl Check {
    #[cold]
    pub fn wrong_shape(self, name: &'static str, shape: &[impl Debug], expected: impl Display) -> Error {
        Error::invalid_argument(self.0, name, format!("shape {shape:?}"), expected)
    }

    pub fn dtype_is(self, name: &'static str, view: View<'_>, ok: bool, expected: impl Display) -> Result<()> {
        if ok {
            Ok(())
        } else {
            Err(Error::invalid_argument(self.0, name, format!("dtype {}", view.dtype()), expected))
        }
    }

    pub fn dtype(self, name: &'static str, view: View<'_>, expected: DType) -> Result<()> {
        self.dtype_is(name, view, view.dtype() == expected, expected)
    }

    pub fn float(self, name: &'static str, view: View<'_>) -> Result<()> {
        self.dtype_is(name, view, view.dtype().is_float(), "f32, f16 or bf16")
    }

    pub fn shape_is(self, name: &'static str, view: View<'_>, ok: bool, expected: impl Display) -> Result<()> {
        if ok { Ok(()) } else { Err(self.wrong_shape(name, view.shape(), expected)) }
    }

    pub fn shape(self, name: &'static str, view: View<'_>, expected: &[usize]) -> Result<()> {
        self.shape_is(name, view, view.shape() == expected, format_args!("{expected:?}"))
    }

    /// Any float dtype, and this shape.
    pub fn floats(self, name: &'static str, view: View<'_>, shape: &[usize]) -> Result<()> {
        self.float(name, view)?;
        self.shape(name, view, shape)
    }

    /// This dtype and this shape.
    pub fn exactly(self, name: &'static str, view: View<'_>, dtype: DType, shape: &[usize]) -> Result<()> {
        self.dtype(name, view, dtype)?;
        self.shape(name, view, shape)
    }

    /// For things that are numbered in i32.
    pub fn fits_i32(self, name: &'static str, count: usize, things: &str) -> Result<()> {
        let refuse = |_| Error::invalid_argument(self.0, name, format!("{count} {things}"), "fewer than 2^31");
        i32::try_from(count).map(drop).map_err(refuse)
    }

    pub fn value(self, name: &'static str, value: impl Display, ok: bool, expected: &str) -> Result<()> {
        if ok { Ok(()) } else { Err(Error::invalid_argument(self.0, name, format!("value {value}"), expected)) }
    }

    pub fn number(self, name: &'static str, number: f64, Rule(holds, expected): Rule) -> Result<()> {
        // Most options are f32, and widened they would show digits that nobody gave.
        let shown: &dyn Display = if f64::from(number as f32) == number { &(number as f32) } else { &number };
        self.value(name, shown, holds(number), expected)
    }

    /// The place of `given` among the names.
    pub fn choice(self, name: &'static str, given: &str, names: &[&str]) -> Result<usize> {
        names.iter().position(|known| *known == given).ok_or_else(|| {
            Error::invalid_argument(self.0, name, format!("value {given:?}"), format!("one of {}", names.join(", ")))
        })
    }
}
