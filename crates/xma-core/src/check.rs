//! The argument checks that ops share.

use std::fmt::Display;

use crate::{DType, Error, Result, View, ViewMut};

/// A view, writable or not, that may be absent. An absent one passes every check.
pub(crate) trait Argument {
    fn get(&self) -> Option<View<'_>>;
}

impl Argument for View<'_> {
    fn get(&self) -> Option<View<'_>> {
        Some(*self)
    }
}

impl Argument for ViewMut<'_> {
    fn get(&self) -> Option<View<'_>> {
        Some(self.view())
    }
}

impl<T: Argument> Argument for Option<T> {
    fn get(&self) -> Option<View<'_>> {
        self.as_ref()?.get()
    }
}

impl<T: Argument> Argument for &T {
    fn get(&self) -> Option<View<'_>> {
        (*self).get()
    }
}

/// Checks on behalf of the named op.
#[derive(Clone, Copy)]
pub(crate) struct Check(pub &'static str);

impl Check {
    pub fn wrong_shape(self, name: &'static str, shape: &[usize], expected: impl Display) -> Error {
        Error::invalid_argument(self.0, name, format!("shape {shape:?}"), expected)
    }

    fn dtype_is(
        self,
        name: &'static str,
        view: impl Argument,
        ok: impl Fn(DType) -> bool,
        expected: impl Display,
    ) -> Result<()> {
        match view.get().map(|view| view.dtype()) {
            Some(dtype) if !ok(dtype) => Err(Error::invalid_argument(self.0, name, format!("dtype {dtype}"), expected)),
            _ => Ok(()),
        }
    }

    pub fn dtype(self, name: &'static str, view: impl Argument, expected: DType) -> Result<()> {
        self.dtype_is(name, view, |dtype| dtype == expected, expected)
    }

    /// The dtype of a matrix product's result: its operands', or f32.
    pub fn dtype_or_f32(self, name: &'static str, view: impl Argument, expected: DType) -> Result<()> {
        let or_f32 = if expected == DType::F32 { "" } else { " or f32" };
        self.dtype_is(name, view, |dtype| dtype == expected || dtype == DType::F32, format_args!("{expected}{or_f32}"))
    }

    pub fn float(self, name: &'static str, view: impl Argument) -> Result<()> {
        self.dtype_is(name, view, DType::is_float, "f32, f16 or bf16")
    }

    pub fn index(self, name: &'static str, view: impl Argument) -> Result<()> {
        self.dtype_is(name, view, DType::is_index, "i32 or i64")
    }

    pub fn shape(self, name: &'static str, view: impl Argument, expected: &[usize]) -> Result<()> {
        match view.get() {
            Some(view) if view.shape() != expected => {
                Err(self.wrong_shape(name, view.shape(), format!("{expected:?}")))
            }
            _ => Ok(()),
        }
    }

    /// Any float dtype, and this shape.
    pub fn floats(self, name: &'static str, view: impl Argument, shape: &[usize]) -> Result<()> {
        self.float(name, &view)?;
        self.shape(name, view, shape)
    }

    /// This dtype and this shape.
    pub fn exactly(self, name: &'static str, view: impl Argument, dtype: DType, shape: &[usize]) -> Result<()> {
        self.dtype(name, &view, dtype)?;
        self.shape(name, view, shape)
    }

    /// This shape, and the dtype of a matrix product of `operands`.
    pub fn product(self, name: &'static str, view: impl Argument, operands: DType, shape: &[usize]) -> Result<()> {
        self.dtype_or_f32(name, &view, operands)?;
        self.shape(name, view, shape)
    }

    /// The leading axes and the last one, which must not be empty.
    pub fn rows<'v>(self, name: &'static str, view: &'v View<'_>) -> Result<(&'v [usize], usize)> {
        self.float(name, view)?;
        match view.shape() {
            [leading @ .., width] if *width > 0 => Ok((leading, *width)),
            shape => Err(self.wrong_shape(name, shape, "[..., width] with a width of at least 1")),
        }
    }

    /// The number of runs that offsets `[runs + 1]` describe.
    pub fn segments(self, name: &'static str, offsets: &View<'_>, runs: &str) -> Result<usize> {
        match *offsets.shape() {
            [entries @ (1..)] => Ok(entries - 1),
            _ => Err(self.wrong_shape(name, offsets.shape(), format!("[{runs} + 1]"))),
        }
    }

    /// For things that are numbered in i32.
    pub fn fits_i32(self, name: &'static str, count: usize, things: &str) -> Result<()> {
        let refuse = |_| Error::invalid_argument(self.0, name, format!("{count} {things}"), "fewer than 2^31");
        i32::try_from(count).map(drop).map_err(refuse)
    }

    pub fn value(self, name: &'static str, value: impl Display, ok: bool, expected: &str) -> Result<()> {
        if ok { Ok(()) } else { Err(Error::invalid_argument(self.0, name, format!("value {value}"), expected)) }
    }

    pub fn finite(self, name: &'static str, value: f32) -> Result<()> {
        self.value(name, value, value.is_finite(), "a finite number")
    }

    pub fn not_negative(self, name: &'static str, value: impl Into<f64> + Display + Copy) -> Result<()> {
        self.value(name, value, (0.0..f64::INFINITY).contains(&value.into()), "a finite number that is not negative")
    }
}

/// Parses an option that is one of a list of names.
pub(crate) fn by_name<T: Copy>(what: &'static str, name: &str, all: &[T], name_of: fn(T) -> &'static str) -> Result<T> {
    all.iter().copied().find(|&option| name_of(option) == name).ok_or_else(|| {
        let names: Vec<_> = all.iter().copied().map(name_of).collect();
        Error::invalid_argument("parse", what, format!("value {name:?}"), format!("one of {}", names.join(", ")))
    })
}
