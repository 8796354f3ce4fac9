use std::fmt;
use std::str::FromStr;

use half::{bf16, f16};

use crate::{Error, f8e4m3};

/// How a tensor's elements are stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision.
    F16,
    /// bfloat16.
    BF16,
    /// A 32-bit index.
    I32,
    /// A 64-bit index.
    I64,
    /// A byte.
    U8,
    /// An 8-bit float, [`f8e4m3`]. It is for storage: only ops that name it compute with it.
    F8E4M3,
}

impl DType {
    const ALL: [Self; 7] = [Self::F32, Self::F16, Self::BF16, Self::I32, Self::I64, Self::U8, Self::F8E4M3];

    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::U8 | Self::F8E4M3 => 1,
            Self::F16 | Self::BF16 => 2,
            Self::F32 | Self::I32 => 4,
            Self::I64 => 8,
        }
    }

    /// Whether this is f32, f16 or bf16.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::BF16)
    }

    /// Whether this is i32 or i64.
    pub const fn is_index(self) -> bool {
        matches!(self, Self::I32 | Self::I64)
    }

    /// The name as Rust spells the element type, such as `bf16`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::BF16 => "bf16",
            Self::I32 => "i32",
            Self::I64 => "i64",
            Self::U8 => "u8",
            Self::F8E4M3 => "f8e4m3",
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for DType {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Ok(Self::ALL[crate::check::Check("parse").choice("dtype", name, &Self::ALL.map(Self::name))?])
    }
}

mod sealed {
    pub trait Sealed: bytemuck::Pod {}
}

/// A Rust type that a tensor can hold.
pub trait Element: sealed::Sealed + Send + Sync {
    /// The matching run-time type.
    const DTYPE: DType;
}

macro_rules! elements {
    ($($element:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $element {}
        impl Element for $element {
            const DTYPE: DType = DType::$dtype;
        }
    )*};
}

elements!(f32 => F32, f16 => F16, bf16 => BF16, i32 => I32, i64 => I64, u8 => U8, f8e4m3 => F8E4M3);
