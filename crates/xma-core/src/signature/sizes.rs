//! Checks a call against its declaration, and works out the shapes and dtypes of its outputs.

use smallvec::SmallVec;

use super::{Axis, DTypeRule, Field, Formula, Name, Operator, Planned, Role, Setting, Shape, Size, Value};
use crate::check::Check;
use crate::{DType, Error, Result, Stream, Tensor, View, ViewMut};

/// What a call gives for a field.
#[derive(Clone, Debug)]
pub enum Given<'s, S = usize> {
    Absent,
    Tensor(DType, &'s [S]),
    Setting(Value),
    /// An integer option that may be a symbol.
    Size(S),
}

pub trait Describe {
    fn given(&self) -> Given<'_>;
}

impl<T: Setting> Describe for T {
    fn given(&self) -> Given<'_> {
        Given::Setting(self.to_value())
    }
}

macro_rules! describe_views {
    ($($view:ident)*) => {$(
        impl Describe for $view<'_> {
            fn given(&self) -> Given<'_> {
                Given::Tensor(self.dtype(), self.shape())
            }
        }

        impl Describe for Option<$view<'_>> {
            fn given(&self) -> Given<'_> {
                self.as_ref().map_or(Given::Absent, Describe::given)
            }
        }
    )*};
}
describe_views!(View ViewMut);

impl<'s> Given<'s> {
    pub fn of(value: &'s impl Describe) -> Self {
        value.given()
    }
}

/// The arguments of one call, and once they are [bound](Self::bind), the size that each name stands for.
pub struct Sizes<'s, S = usize> {
    name: Name,
    given: SmallVec<[(&'static Field, Given<'s, S>); 24]>,
    sizes: SmallVec<[(&'static str, S); 8]>,
    groups: SmallVec<[(&'static str, &'s [S]); 2]>,
    /// Whether any field is for offsets, and whether any such is given.
    can_be_packed: bool,
    is_packed: bool,
}

/// Equal names are most often one literal.
#[inline]
fn same(a: &str, b: &str) -> bool {
    a.len() == b.len() && (a.as_ptr() == b.as_ptr() || a.bytes().eq(b.bytes()))
}

fn differ<S: Size>(a: &S, b: &S) -> bool {
    a.known().zip(b.known()).is_some_and(|(a, b)| a != b)
}

impl<'s, S: Size> Sizes<'s, S> {
    pub fn new(name: Name) -> Self {
        Self {
            name,
            given: SmallVec::new(),
            sizes: SmallVec::new(),
            groups: SmallVec::new(),
            can_be_packed: false,
            is_packed: false,
        }
    }

    /// Fields come in their declared order. Where two disagree, the later one is blamed.
    #[inline]
    pub fn push(&mut self, field: &'static Field, given: Given<'s, S>) {
        if let (Some((input, alias)), Given::Tensor(..)) = (self.name.alias, &given)
            && same(input, field.name)
        {
            self.name.usual = alias;
        }
        match (field.role, &given) {
            (Role::Offsets(_), given) => {
                self.can_be_packed = true;
                self.is_packed |= matches!(given, Given::Tensor(..));
            }
            (Role::Option { .. }, _) | (_, Given::Tensor(..) | Given::Setting(_) | Given::Size(_)) => {}
            // Every lookup scans the list, and none would find this.
            (_, Given::Absent) => return,
        }
        self.given.push((field, given));
    }

    /// Settles a size that only the outputs have.
    pub fn set(&mut self, name: &'static str, size: S) {
        self.sizes.push((name, size));
    }

    /// The name of the op in errors.
    pub fn op(&self) -> &'static str {
        self.name.usual
    }

    pub(crate) fn check(&self) -> Check {
        Check(self.op())
    }

    /// Settles every named size, and checks every option, dtype and shape.
    pub fn bind(&mut self) -> Result<()> {
        self.settle()?;
        self.check_shapes()
    }

    /// Checks options, dtypes and ranks.
    pub(crate) fn settle(&mut self) -> Result<()> {
        for index in 0..self.given.len() {
            match self.given[index] {
                (field, Given::Tensor(dtype, shape)) => {
                    self.check_dtype(field, dtype)?;
                    self.bind_axes(field, shape)?;
                }
                (&Field { name, role: Role::Option { rule: Some(rule), .. }, .. }, Given::Setting(value)) => {
                    value.numbers().try_for_each(|number| self.check().number(name, number, rule))?;
                }
                (&Field { name, role: Role::Offsets(_), .. }, _) if self.is_packed() => {
                    return Err(Error::invalid_argument(
                        self.op(),
                        name,
                        "no value",
                        "both kinds of offsets, or neither",
                    ));
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(crate) fn check_shapes(&self) -> Result<()> {
        self.tensors().try_for_each(|(field, _, shape)| self.check_shape(field, shape))
    }

    fn tensors(&self) -> impl Iterator<Item = (&'static Field, DType, &'s [S])> {
        self.given.iter().filter_map(|(field, given)| match *given {
            Given::Tensor(dtype, shape) => Some((*field, dtype, shape)),
            _ => None,
        })
    }

    fn tensor(&self, name: &str) -> Option<(DType, &'s [S])> {
        self.tensors().find(|(field, ..)| same(field.name, name)).map(|(_, dtype, shape)| (dtype, shape))
    }

    pub(crate) fn is_packed(&self) -> bool {
        self.is_packed
    }

    /// False if there are no sequences, or if a tensor that every call has is empty.
    pub(crate) fn has_work(&self) -> bool {
        let is_zero = |size: &S| size.known() == Some(0);
        let mut required =
            self.tensors().filter(|(field, ..)| field.is_required && !matches!(field.role, Role::Updated));
        !required.any(|(.., shape)| shape.iter().any(is_zero)) && !self.find("sequences").is_some_and(|n| is_zero(&n))
    }

    /// The axes that `..name` stands for.
    pub fn group(&self, name: &str) -> Option<&'s [S]> {
        self.groups.iter().find(|(known, _)| same(known, name)).map(|&(_, axes)| axes)
    }

    fn find(&self, name: &str) -> Option<S> {
        if let Some((_, size)) = self.sizes.iter().find(|(known, _)| same(known, name)) {
            return Some(size.clone());
        }
        if let Some(axes) = self.group(name) {
            return Some(axes.iter().fold(S::constant(1), |product, size| product.apply(Operator::Multiply, size)));
        }
        self.given.iter().filter(|(field, _)| same(field.name, name)).find_map(|(field, given)| {
            match (given, field.role) {
                (Given::Size(size), _) => Some(size.clone()),
                (Given::Setting(value), _) => usize::from_value(*value).map(S::constant),
                (Given::Absent, Role::Option { default, .. }) => usize::from_value(default?()).map(S::constant),
                _ => None,
            }
        })
    }

    /// A named size or an option's value. One that is absent counts as 0.
    pub fn size(&self, name: &str) -> S {
        self.find(name).unwrap_or_else(|| S::constant(0))
    }

    fn evaluate(&self, formula: &Formula) -> S {
        self.evaluate_with(formula, &|name| self.size(name))
    }

    fn evaluate_with(&self, formula: &Formula, size_of: &dyn Fn(&str) -> S) -> S {
        let evaluate = |part| self.evaluate_with(part, size_of);
        match formula {
            Formula::Constant(size) => S::constant(*size),
            Formula::Name(name) => size_of(name),
            Formula::IsGiven(name) => S::constant((self.find(name).is_some() || self.tensor(name).is_some()).into()),
            Formula::Is16Bit(name) => S::constant(self.tensor(name).is_some_and(|(dtype, _)| dtype.size() == 2).into()),
            Formula::Binary(operator, left, right) => evaluate(left).apply(*operator, &evaluate(right)),
            Formula::Let(bound, value, rest) => {
                let value = evaluate(value);
                self.evaluate_with(rest, &|name| if name == *bound { value.clone() } else { size_of(name) })
            }
        }
    }

    fn axes(&self, shape: &Shape) -> (&'static [Axis], &'static str) {
        match shape {
            Shape::Axes(axes, text) => (axes, text),
            Shape::If(condition, _, otherwise) if self.evaluate(condition).known() == Some(0) => self.axes(otherwise),
            Shape::If(_, shape, _) => self.axes(shape),
        }
    }

    fn bind_axes(&mut self, field: &'static Field, shape: &'s [S]) -> Result<()> {
        if field.gradient_of.is_some() {
            return Ok(());
        }
        let ((axes, text), check) = (self.axes(&field.shape), self.check());
        let wrong = |expected: &str| check.wrong_shape(field.name, shape, expected);
        let has_group = axes.iter().any(|axis| matches!(axis, Axis::Group(_)));
        let in_group = (shape.len() + 1).checked_sub(axes.len()).filter(|&rank| has_group || rank == 1);
        let (in_group, mut rest) = (in_group.ok_or_else(|| wrong(text))?, shape);
        for axis in axes {
            let (sizes, later) = rest.split_at(if matches!(axis, Axis::Group(_)) { in_group } else { 1 });
            rest = later;
            match *axis {
                Axis::Group(name) => {
                    let why = if self.is_packed() { ", since it is packed" } else { "" };
                    self.bind_group(name, sizes).map_err(|tokens| wrong(&(text.replacen("...", &tokens, 1) + why)))?;
                }
                Axis::Named { name, may_be_empty: false } | Axis::Shared(name)
                    if sizes[0].known() == Some(0)
                        && (self.find(name).is_none() || matches!(axis, Axis::Shared(_))) =>
                {
                    return Err(wrong(&format!("{text} with `{name}` at least 1")));
                }
                Axis::Named { name, .. } if self.find(name).is_none() => self.set(name, sizes[0].clone()),
                Axis::Shared(name) => match self.sizes.iter_mut().find(|(known, _)| same(known, name)) {
                    Some((_, most)) => *most = most.apply(Operator::Max, &sizes[0]),
                    None => self.set(name, sizes[0].clone()),
                },
                _ => {}
            }
        }
        if matches!(field.role, Role::Offsets(_)) && self.find("sequences").is_none() {
            self.set("sequences", shape[0].apply(Operator::Subtract, &S::constant(1)));
        }
        Ok(())
    }

    /// Tokens that offsets can pack are `[batch, length]`, and once packed `[tokens]` or `[1, tokens]`. The error is what
    /// the group should have been.
    fn bind_group(&mut self, name: &'static str, axes: &'s [S]) -> Result<(), String> {
        if self.group(name).is_none() {
            self.groups.push((name, axes));
        }
        let packs_it = |(field, _): &(&Field, _)| matches!(field.role, Role::Offsets(group) if group == name);
        if !self.can_be_packed || !self.given.iter().any(packs_it) {
            return Ok(());
        }
        match (axes, self.is_packed(), self.find("sequences")) {
            ([batch, _], false, None) => self.set("sequences", batch.clone()),
            ([batch, _], false, Some(other)) if differ(batch, &other) => return Err(format!("{other:?}, length")),
            ([_, _], false, _) | ([_], true, _) => {}
            ([batch, _], true, _) if batch.known() == Some(1) => {}
            (_, true, _) => return Err("tokens".into()),
            (_, false, _) => return Err("batch, length".into()),
        }
        Ok(())
    }

    /// The shape that an output must have.
    pub fn shape(&self, field: &Field) -> SmallVec<[S; 8]> {
        let mut sizes = SmallVec::new();
        if let Some((_, shape)) = field.gradient_of.filter(|_| field.is_output()).and_then(|input| self.tensor(input)) {
            shape.iter().for_each(|size| sizes.push(size.clone()));
            return sizes;
        }
        for axis in self.axes(&field.shape).0 {
            match axis {
                Axis::Group(name) => {
                    self.group(name).unwrap_or_default().iter().for_each(|size| sizes.push(size.clone()))
                }
                Axis::Named { name, .. } | Axis::Shared(name) => sizes.push(self.size(name)),
                Axis::Formula(formula) => sizes.push(self.evaluate(formula)),
            }
        }
        sizes
    }

    fn check_shape(&self, field: &Field, shape: &[S]) -> Result<()> {
        let (mut expected, (axes, _)) = (self.shape(field), self.axes(&field.shape));
        // Counted from the end, since a group may come first.
        for ((axis, size), expected) in axes.iter().rev().zip(shape.iter().rev()).zip(expected.iter_mut().rev()) {
            let (Axis::Shared(name), true) = (axis, field.is_input()) else { continue };
            if let Some((own, most)) = size.known().zip(expected.known()).filter(|(own, most)| most % own != 0) {
                let expected = format!("a number of {name} that divides the largest, {most}");
                return Err(Error::invalid_argument(self.op(), field.name, format!("{own} {name}"), expected));
            }
            *expected = size.clone();
        }
        if shape.len() == expected.len() && !shape.iter().zip(&expected).any(|(a, b)| differ(a, b)) {
            return Ok(());
        }
        Err(self.wrong_shape(field, shape, &expected))
    }

    #[cold]
    fn wrong_shape(&self, field: &Field, shape: &[S], expected: &[S]) -> Error {
        let (axes, text) = self.axes(&field.shape);
        let mut expected = format!("{expected:?}");
        if text.contains(char::is_alphabetic) && !text.contains(['(', ':']) {
            expected += &format!(", which is {text}");
        }
        // Either of two tensors may be the wrong one, so the error names both.
        let is_used = |name| axes.iter().any(|axis| axis.uses(name));
        let has_an_axis = |other: &Field| self.axes(&other.shape).0.iter().filter_map(Axis::name).any(is_used);
        if let Some((first, _, shape)) = self.tensors().find(|(other, ..)| has_an_axis(other))
            && first.name != field.name
        {
            expected += &format!(", since `{}` has shape {shape:?}", first.name);
        }
        self.check().wrong_shape(field.name, shape, expected)
    }

    /// The one dtype that a rule allows, if it does not allow a whole class.
    fn exact_dtype(&self, rule: DTypeRule, field: &Field) -> Option<DType> {
        let of = |name| self.tensor(name).map(|(dtype, _)| dtype);
        match rule {
            DTypeRule::Exactly(dtype) => Some(dtype),
            DTypeRule::SameAs(other) if other != field.name => of(other),
            DTypeRule::Wider(a, b) if of(b).is_none_or(|b| Some(b) == of(a)) => of(a),
            DTypeRule::Wider(..) => Some(DType::F32),
            _ => None,
        }
    }

    fn check_dtype(&self, field: &Field, dtype: DType) -> Result<()> {
        let allows = |&rule: &DTypeRule| match (self.exact_dtype(rule, field), rule) {
            (Some(exact), _) => dtype == exact,
            (None, DTypeRule::Any) => true,
            (None, DTypeRule::Index) => dtype.is_index(),
            (None, _) => dtype.is_float(),
        };
        if field.dtypes.iter().any(allows) { Ok(()) } else { Err(self.wrong_dtype(field, dtype)) }
    }

    #[cold]
    fn wrong_dtype(&self, field: &Field, dtype: DType) -> Error {
        let words = |&rule: &DTypeRule| match (self.exact_dtype(rule, field), rule) {
            (Some(exact), _) => exact.name(),
            (None, DTypeRule::Index) => "i32 or i64",
            (None, _) => "f32, f16 or bf16",
        };
        let mut expected: Vec<_> = field.dtypes.iter().map(words).collect();
        expected.dedup();
        if expected.last() == Some(&"f32, f16 or bf16") {
            expected.drain(..expected.len() - 1);
        }
        Error::invalid_argument(self.op(), field.name, format!("dtype {dtype}"), expected.join(" or "))
    }

    /// The dtype in which an output is allocated: unless it is declared, that of the input whose gradient it is, or
    /// else of the first input.
    pub fn dtype(&self, field: &Field) -> DType {
        let of_input = field.gradient_of.and_then(|input| self.tensor(input)).map(|(dtype, _)| dtype);
        self.exact_dtype(field.dtypes[0], field).or(of_input).unwrap_or_else(|| match field.dtypes[0] {
            DTypeRule::Index => DType::I64,
            _ => self.tensors().next().map_or(DType::F32, |(_, dtype, _)| dtype),
        })
    }
}

impl Sizes<'_> {
    pub(crate) fn outputs(&self, fields: &'static [Field]) -> impl Iterator<Item = Planned> {
        let outputs = fields.iter().filter(|field| field.is_output());
        outputs.map(|field| (field, self.dtype(field), self.shape(field).to_vec()))
    }

    /// The first `N` outputs among `fields`.
    pub(crate) fn allocate<const N: usize>(&self, stream: &Stream, fields: &'static [Field]) -> Result<[Tensor; N]> {
        let tensors = self.outputs(fields).take(N).map(|(_, dtype, shape)| Tensor::empty(stream, dtype, &shape));
        Ok(tensors.collect::<Result<Vec<_>>>()?.try_into().expect("the pass has this many outputs"))
    }
}
