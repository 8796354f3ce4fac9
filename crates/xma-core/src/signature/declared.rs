//! What a declared struct can do, by its type and by name.

use super::{Axis, Field, Kind, Operands, Role, Setting, Shape, Sizes, StandIns, Value};
use crate::backend::Checked;
use crate::check::Check;
use crate::{DType, Error, Result, Stream, View, ViewMut, Write};

/// What an op is called in errors.
#[derive(Clone, Copy, Debug)]
pub struct Name {
    pub usual: &'static str,
    /// An optional input, and the name when it is given.
    pub alias: Option<(&'static str, &'static str)>,
}

/// An input that the backward pass does not read, and the tensor that may stand in for it.
pub type Unread = (&'static str, Option<&'static str>);

/// The value of a field, from an adapter.
#[derive(Debug)]
pub enum Argument<'a> {
    /// The field gets its default.
    Absent,
    Input(View<'a>),
    Output(ViewMut<'a>),
    Setting(Value),
}

/// Is asked for each field once, in the order of [`Pass::fields`].
pub type Source<'s, 'a> = dyn FnMut(&'static Field) -> Result<Argument<'a>> + 's;

/// A struct that has one of `xma-macros`' attributes.
pub trait Declared<'a>: Operands<'a> {
    const NAME: Name;
    /// Without those of the structs inside it.
    const FIELDS: &'static [Field];

    /// With those of the structs inside it.
    fn list(fields: &mut Vec<&'static Field>);

    fn describe<'s>(&'s self, sizes: &mut Sizes<'s>);

    /// The rules that are written as code. Ranks are right by then, but shapes may still disagree.
    fn check(&self, sizes: &Sizes<'_>) -> Result<()>;

    fn take(source: &mut Source<'_, 'a>) -> Result<Self>;

    /// Validates the arguments.
    fn sizes(&self) -> Result<Sizes<'_>> {
        self.sizes_for(Self::NAME)
    }

    /// The same on behalf of another op.
    fn sizes_for(&self, name: Name) -> Result<Sizes<'_>> {
        let mut sizes = Sizes::new(name);
        self.validate(&mut sizes)?;
        Ok(sizes)
    }

    /// The same, into new `sizes`, which are too large to move on every call.
    fn validate<'s>(&'s self, sizes: &mut Sizes<'s>) -> Result<()> {
        self.describe(sizes);
        sizes.settle()?;
        self.check(sizes)?;
        sizes.check_shapes()
    }

    /// Validates a pass, and returns the handle that its parts run on.
    fn begin(&mut self, stream: &Stream) -> Result<Stream> {
        let op = self.sizes()?.op();
        self.enter(op, stream)
    }

    /// The whole of a pass that is one call of a kernel. That is never given an empty problem, and it sees packed tokens
    /// as `[1, tokens, ...]`.
    #[inline(always)]
    fn run_kernel(
        mut self,
        stream: &Stream,
        stand_ins: &'a StandIns,
        kernel: impl FnOnce(&Stream, Checked<Self>) -> Result<()>,
    ) -> Result<()> {
        let (op, has_work, is_packed) = {
            let mut sizes = Sizes::new(Self::NAME);
            self.validate(&mut sizes)?;
            (sizes.op(), sizes.has_work(), sizes.is_packed())
        };
        let stream = &self.enter(op, stream)?;
        if !has_work {
            return self.write_empty_results(stream);
        }
        if is_packed {
            self.add_batch_axis()?;
        }
        self.dispatch(stream, stand_ins, |call| kernel(stream, call))
    }
}

pub(crate) trait Take<'a>: Sized {
    fn from_argument(argument: Argument<'a>) -> Option<Self>;
}

impl<T: Setting> Take<'_> for T {
    fn from_argument(argument: Argument<'_>) -> Option<Self> {
        if let Argument::Setting(value) = argument { T::from_value(value) } else { None }
    }
}

macro_rules! take_views {
    ($($view:ident from $variant:ident),*) => {$(
        impl<'a> Take<'a> for $view<'a> {
            fn from_argument(argument: Argument<'a>) -> Option<Self> {
                if let Argument::$variant(view) = argument { Some(view) } else { None }
            }
        }

        impl<'a> Take<'a> for Option<$view<'a>> {
            fn from_argument(argument: Argument<'a>) -> Option<Self> {
                if let Argument::Absent = argument { Some(None) } else { $view::from_argument(argument).map(Some) }
            }
        }
    )*};
}
take_views!(View from Input, ViewMut from Output);

/// The op's name is filled in by [`Pass::run`].
const UNNAMED: &str = "op";

/// One copy for each type serves every op, which keeps a call's code in the cache.
#[inline(never)]
pub(crate) fn take<'a, T: Take<'a>>(field: &'static Field, source: &mut Source<'_, 'a>) -> Result<T> {
    let value = match (source(field)?, field.role) {
        (Argument::Absent, Role::Option { default: Some(default), .. }) => default(),
        (Argument::Absent, Role::Write(_)) => Write::Set.to_value(),
        (Argument::Setting(value), _) => value,
        (argument, _) => return T::from_argument(argument).ok_or_else(|| not_taken(field, Value::None)),
    };
    T::from_argument(Argument::Setting(value)).ok_or_else(|| not_taken(field, value))
}

#[cold]
fn not_taken(field: &Field, value: Value) -> Error {
    match value.numbers().reduce(f64::min) {
        Some(value) => Error::invalid_argument(UNNAMED, field.name, format!("value {value}"), "an integer in range"),
        None => Error::invalid_argument(UNNAMED, field.name, "no value", "one"),
    }
}

pub(crate) fn opaque<T>(name: &'static str) -> Result<T> {
    Err(Error::invalid_argument(UNNAMED, name, "no value", "one, which only the typed interface can give"))
}

/// An output, with its dtype and shape.
pub type Planned = (&'static Field, DType, Vec<usize>);

/// One pass of an op, whatever its type.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub name: Name,
    pub unread: &'static [Unread],
    pub(crate) list: fn(&mut Vec<&'static Field>),
    pub(crate) outputs: for<'a> fn(&mut Source<'_, 'a>) -> Result<Vec<Planned>>,
    pub(crate) run: for<'a> fn(&Stream, &mut Source<'_, 'a>) -> Result<()>,
}

impl Pass {
    /// The op's fields, and then the pass's own.
    pub fn fields(&self) -> Vec<&'static Field> {
        let mut fields = Vec::new();
        (self.list)(&mut fields);
        fields
    }

    /// The named sizes that no input or option settles, such as the bins of a histogram.
    pub fn free_sizes(&self) -> Vec<&'static str> {
        let names = |field: &&'static Field| {
            let axes = if let Shape::Axes(axes, _) = field.shape { axes } else { &[] };
            axes.iter().filter_map(Axis::name).chain(matches!(field.role, Role::Offsets(_)).then_some("sequences"))
        };
        let (outputs, others): (Vec<&Field>, Vec<&Field>) =
            self.fields().into_iter().partition(|field| field.is_output());
        let is_settled =
            |name: &&str| others.iter().any(|field| field.name == *name || names(field).any(|n| n == *name));
        outputs.iter().flat_map(names).filter(|name| !is_settled(name)).collect()
    }

    /// The value of an option that is given by name.
    pub fn choice(&self, field: &Field, name: &str) -> Result<Value> {
        let names = if let Role::Option { kind: Kind::Choice(names), .. } = field.role { names } else { &[] };
        Check(self.name.usual).choice(field.name, name, names).map(Setting::to_value)
    }

    /// Validates the op's inputs, and returns what the pass may write.
    pub fn outputs<'a>(&self, source: &mut Source<'_, 'a>) -> Result<Vec<Planned>> {
        (self.outputs)(source).map_err(|error| self.named(error))
    }

    /// Validates the arguments and queues the work.
    pub fn run<'a>(&self, stream: &Stream, source: &mut Source<'_, 'a>) -> Result<()> {
        (self.run)(stream, source).map_err(|error| self.named(error))
    }

    fn named(&self, mut error: Error) -> Error {
        if let Error::InvalidArgument { op: op @ UNNAMED, .. } = &mut error {
            *op = self.name.usual;
        }
        error
    }
}

/// An op's passes.
#[derive(Clone, Copy, Debug)]
pub struct Declaration {
    pub forward: Pass,
    pub backward: Option<Pass>,
}
