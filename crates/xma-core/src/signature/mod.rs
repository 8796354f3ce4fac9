//! An op's arguments as data. The attributes of `xma-macros` make it from the op's structs, and validation, allocation
//! and the adapters for PyTorch, candle and the test kit all read it.

mod declared;
mod setting;
mod shape;
mod sizes;

pub use declared::{Argument, Declaration, Declared, Name, Pass, Planned, Source, Unread};
pub(crate) use declared::{opaque, take};
pub(crate) use setting::{AT_LEAST_ONE, FINITE, NOT_NAN, NOT_NEGATIVE, POSITIVE, choices};
pub use setting::{Kind, Rule, Setting, Value};
pub use shape::{Axis, Formula, Operator, Shape, Size};
pub use sizes::{Given, Sizes};

use crate::DType;
pub use crate::dispatch::{Need, Operands, StandIns, Visit};

/// One argument of a pass.
#[derive(Clone, Copy, Debug)]
pub struct Field {
    pub name: &'static str,
    pub role: Role,
    pub is_required: bool,
    pub shape: Shape,
    /// Any of these. An output is allocated by the first.
    pub dtypes: &'static [DTypeRule],
    /// Whether an adapter lets its caller choose this output's dtype.
    pub has_chosen_dtype: bool,
    /// The layout that kernels are promised.
    pub need: Need,
    pub gradient_of: Option<&'static str>,
    /// What an output is set to when there is nothing to compute.
    pub empty_value: f64,
}

#[derive(Clone, Copy, Debug)]
pub enum Role {
    Input,
    /// An input that packs this group of axes: `[batch, length]` becomes `[tokens]`.
    Offsets(&'static str),
    Output,
    /// An output that only the backward pass reads.
    Saved,
    /// Read and written in place.
    Updated,
    Option {
        kind: Kind,
        default: Option<fn() -> Value>,
        rule: Option<Rule>,
    },
    /// Whether this output is set or added to.
    Write(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub enum DTypeRule {
    Any,
    Float,
    Index,
    Exactly(DType),
    /// That of another tensor. A tensor that names itself may have any float dtype.
    SameAs(&'static str),
    /// The one that holds the values of both tensors.
    Wider(&'static str, &'static str),
}

impl Field {
    pub const fn tensor(name: &'static str, role: Role, shape: Shape) -> Self {
        Self {
            name,
            role,
            is_required: true,
            shape,
            dtypes: &[DTypeRule::Float],
            has_chosen_dtype: false,
            need: Need::Rows,
            gradient_of: None,
            empty_value: 0.0,
        }
    }

    /// A tensor whose op checks its shape and dtype by hand.
    pub const fn undeclared(name: &'static str, role: Role, need: Need) -> Self {
        Self { need, ..Self::tensor(name, role, Shape::Axes(&[], "")) }
    }

    pub const fn offsets(name: &'static str, group: &'static str) -> Self {
        const ENTRIES: Formula = Formula::Binary(Operator::Add, &Formula::Name("sequences"), &Formula::Constant(1));
        let shape = Shape::Axes(&[Axis::Formula(ENTRIES)], "[sequences + 1]");
        Self { dtypes: &[DTypeRule::Index], need: Need::Contiguous, ..Self::tensor(name, Role::Offsets(group), shape) }
    }

    pub const fn option(name: &'static str, kind: Kind, default: Option<fn() -> Value>, rule: Option<Rule>) -> Self {
        let role = Role::Option { kind, default, rule };
        Self { is_required: default.is_none(), ..Self::undeclared(name, role, Need::Any) }
    }

    pub const fn write(name: &'static str, output: &'static str) -> Self {
        Self { is_required: false, ..Self::undeclared(name, Role::Write(output), Need::Any) }
    }

    /// Runs at compile time, where a wrong name stops the build.
    pub const fn find(fields: &[Self], name: &str) -> Self {
        match fields {
            [first, ..] if first.name.as_bytes().eq_ignore_ascii_case(name.as_bytes()) => *first,
            [_, rest @ ..] => Self::find(rest, name),
            [] => panic!("the op has no field of this name"),
        }
    }

    /// An input's gradient is an output, and an output's is an input. It has the same shape, dtypes and layout.
    pub const fn gradient(self, name: &'static str) -> Self {
        let role = if self.is_input() { Role::Output } else { Role::Input };
        Self { name, role, gradient_of: Some(self.name), has_chosen_dtype: false, empty_value: 0.0, ..self }
    }

    /// An output of forward, as backward takes it.
    pub const fn read_back(self) -> Self {
        Self { role: Role::Input, has_chosen_dtype: false, ..self }
    }

    pub const fn is_input(&self) -> bool {
        matches!(self.role, Role::Input | Role::Offsets(_))
    }

    /// Whether an adapter allocates it.
    pub const fn is_output(&self) -> bool {
        matches!(self.role, Role::Output | Role::Saved)
    }
}
