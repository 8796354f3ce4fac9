//! The values of options, and the rules that they must meet.

use crate::Write;

/// An option's value, whatever its type.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Value {
    None,
    /// Also a flag, as 0 or 1, and a choice, as its place among the names.
    Integer(i128),
    Number(f64),
    Pair([f64; 2]),
}

#[derive(Clone, Copy, Debug)]
pub enum Kind {
    Flag,
    Integer,
    /// An integer that is not negative.
    Count,
    Number,
    Pair,
    Choice(&'static [&'static str]),
}

/// A type that an option can have.
pub trait Setting: Copy {
    const KIND: Kind;

    fn to_value(self) -> Value;

    /// `None` if the type cannot hold it.
    fn from_value(value: Value) -> Option<Self>;
}

/// A test of a number, and the words for what passes it.
#[derive(Clone, Copy, Debug)]
pub struct Rule(pub fn(f64) -> bool, pub &'static str);

pub(crate) const FINITE: Rule = Rule(f64::is_finite, "a finite number");
pub(crate) const NOT_NAN: Rule = Rule(|x| !x.is_nan(), "a number");
pub(crate) const NOT_NEGATIVE: Rule = Rule(|x| x.is_finite() && x >= 0.0, "a finite number that is not negative");
pub(crate) const POSITIVE: Rule = Rule(|x| x > 0.0 && (x as f32).is_normal(), "a finite number above 0");
pub(crate) const AT_LEAST_ONE: Rule = Rule(|x| x >= 1.0, "at least 1");

impl Value {
    pub fn numbers(self) -> impl Iterator<Item = f64> {
        let numbers = match self {
            Self::None => [None; 2],
            Self::Integer(integer) => [Some(integer as f64), None],
            Self::Number(number) => [Some(number), None],
            Self::Pair(pair) => pair.map(Some),
        };
        numbers.into_iter().flatten()
    }
}

macro_rules! settings {
    ($($type:ty: $kind:ident, $variant:ident($to:expr, $from:expr);)*) => {$(
        impl Setting for $type {
            const KIND: Kind = Kind::$kind;

            fn to_value(self) -> Value {
                Value::$variant($to(self))
            }

            fn from_value(value: Value) -> Option<Self> {
                let Value::$variant(inner) = value else { return None };
                $from(inner)
            }
        }
    )*};
}

settings! {
    bool: Flag, Integer(i128::from, |flag| Some(flag != 0));
    Write: Flag, Integer(|write| write as i128, |adds| Some(if adds != 0 { Write::Add } else { Write::Set }));
    i64: Integer, Integer(i128::from, |integer| i64::try_from(integer).ok());
    u64: Count, Integer(i128::from, |count| u64::try_from(count).ok());
    usize: Count, Integer(|count| count as i128, |count| usize::try_from(count).ok());
    f32: Number, Number(f64::from, |number| Some(number as f32));
    f64: Number, Number(f64::from, Some);
    (f64, f64): Pair, Pair(<[f64; 2]>::from, |[first, second]: [f64; 2]| Some((first, second)));
    [usize; 2]: Pair, Pair(
        |pair: [usize; 2]| pair.map(|count| count as f64),
        |pair: [f64; 2]| pair.iter().all(|count| *count >= 0.0).then(|| pair.map(|count| count as usize))
    );
}

impl<T: Setting> Setting for Option<T> {
    const KIND: Kind = T::KIND;

    fn to_value(self) -> Value {
        self.map_or(Value::None, T::to_value)
    }

    fn from_value(value: Value) -> Option<Self> {
        if value == Value::None { Some(None) } else { T::from_value(value).map(Some) }
    }
}

/// An enum that is an option, with a name for each variant. `what` is the argument that a wrong name is blamed on.
macro_rules! choices {
    ($(#[$meta:meta])* $type:ident($what:literal) { $($(#[$doc:meta])* $variant:ident = $name:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $type {
            $($(#[$doc])* $variant,)+
        }

        impl $type {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The name that [`str::parse`] takes.
            pub const fn name(self) -> &'static str {
                [$($name),+][self as usize]
            }
        }

        impl std::str::FromStr for $type {
            type Err = crate::Error;

            fn from_str(name: &str) -> crate::Result<Self> {
                Ok(Self::ALL[crate::check::Check("parse").choice($what, name, &[$($name),+])?])
            }
        }

        impl crate::signature::Setting for $type {
            const KIND: crate::signature::Kind = crate::signature::Kind::Choice(&[$($name),+]);

            fn to_value(self) -> crate::signature::Value {
                (self as usize).to_value()
            }

            fn from_value(value: crate::signature::Value) -> Option<Self> {
                Self::ALL.get(usize::from_value(value)?).copied()
            }
        }
    };
}
pub(crate) use choices;
