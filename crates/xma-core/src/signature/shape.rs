//! Declared shapes, such as `[.., shared(heads), width - 1]`.

#[derive(Clone, Copy, Debug)]
pub enum Shape {
    /// The axes, and how they are written in errors.
    Axes(&'static [Axis], &'static str),
    /// The first shape unless the formula is 0.
    If(Formula, &'static Shape, &'static Shape),
}

#[derive(Clone, Copy, Debug)]
pub enum Axis {
    /// Any number of axes, the same wherever the name is used. In a formula the name stands for their product.
    Group(&'static str),
    /// A size that the first tensor to have it settles, or an option of that name.
    Named {
        name: &'static str,
        may_be_empty: bool,
    },
    /// Any divisor of the largest size that a tensor has here. The name stands for the largest.
    Shared(&'static str),
    Formula(Formula),
}

impl Shape {
    /// The same shape, in other words.
    pub const fn described_as(self, text: &'static str) -> Self {
        if let Self::Axes(axes, _) = self { Self::Axes(axes, text) } else { self }
    }
}

impl Axis {
    pub(crate) fn name(&self) -> Option<&'static str> {
        match self {
            Self::Named { name, .. } | Self::Shared(name) | Self::Group(name) => Some(name),
            Self::Formula(_) => None,
        }
    }

    pub(crate) fn uses(&self, name: &str) -> bool {
        if let Self::Formula(formula) = self { formula.uses(name) } else { self.name() == Some(name) }
    }
}

impl Formula {
    fn uses(&self, name: &str) -> bool {
        match self {
            Self::Name(own) => *own == name,
            Self::Binary(_, left, right) | Self::Let(_, left, right) => left.uses(name) || right.uses(name),
            _ => false,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Formula {
    Constant(usize),
    Name(&'static str),
    /// 1 if this option has a value or this tensor is given, and otherwise 0.
    IsGiven(&'static str),
    /// 1 if this tensor is f16 or bf16, and otherwise 0.
    Is16Bit(&'static str),
    Binary(Operator, &'static Formula, &'static Formula),
    /// The second formula, in which the name stands for the first.
    Let(&'static str, &'static Formula, &'static Formula),
}

#[derive(Clone, Copy, Debug)]
pub enum Operator {
    Add,
    Subtract,
    Multiply,
    Divide,
    Max,
    /// 1 or 0.
    Equal,
}

/// The size of an axis: a number, or a symbol while a compiler traces the op.
pub trait Size: Clone + std::fmt::Debug {
    fn constant(size: usize) -> Self;

    /// Only known sizes are checked.
    fn known(&self) -> Option<usize>;

    fn apply(&self, operator: Operator, other: &Self) -> Self;
}

impl Size for usize {
    fn constant(size: usize) -> Self {
        size
    }

    fn known(&self) -> Option<usize> {
        Some(*self)
    }

    /// A size that saturates matches no tensor, and cannot be allocated.
    fn apply(&self, operator: Operator, &other: &Self) -> Self {
        match operator {
            Operator::Add => self.saturating_add(other),
            Operator::Subtract => self.saturating_sub(other),
            Operator::Multiply => self.saturating_mul(other),
            Operator::Divide => self.checked_div(other).unwrap_or(0),
            Operator::Max => other.max(*self),
            Operator::Equal => (*self == other).into(),
        }
    }
}
