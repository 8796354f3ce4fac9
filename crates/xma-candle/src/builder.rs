//! The macros that make a builder over candle's tensors from the fields of one of core's ops.

/// The type in which a required field is given, and how it is stored.
macro_rules! required {
    (tensor) => {
        &Tensor
    };
    ($kind:ident $type:ty) => {
        $type
    };
    ($fields:ident.$name:ident: tensor) => {
        $fields.set_tensor(stringify!($name), Some($name))
    };
    ($fields:ident.$name:ident: setting $type:ty) => {
        $fields.set(stringify!($name), $name.to_value())
    };
    ($fields:ident.$name:ident: nested $type:ty) => {
        $fields.extend($name.0)
    };
}

macro_rules! setter {
    ($(#[$doc:meta])* $name:ident: (tensor)) => {
        $(#[$doc])*
        pub fn $name<'a>(mut self, $name: impl Into<Option<&'a Tensor>>) -> Self {
            self.0.set_tensor(stringify!($name), $name.into());
            self
        }
    };
    ($(#[$doc:meta])* $name:ident: (optional $type:ty)) => {
        $(#[$doc])*
        pub fn $name(mut self, $name: impl Into<Option<$type>>) -> Self {
            self.0.set(stringify!($name), $name.into().to_value());
            self
        }
    };
    ($(#[$doc:meta])* $name:ident: (setting $type:ty)) => {
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.0.set(stringify!($name), $name.to_value());
            self
        }
    };
}

/// Takes the required and the optional fields that core's `fields_of_*` macros list.
macro_rules! setters {
    ($builder:ident $required:tt [$($(#[$doc:meta])* $name:ident: $kind:tt),*]) => {
        impl $builder {
            $(setter!($(#[$doc])* $name: $kind);)*
        }
    };
}

macro_rules! builder {
    ($builder:ident $(for $op:ident)? [$($(#[$doc:meta])* $name:ident: ($($kind:tt)+)),*] $optional:tt) => {
        #[doc = concat!("[`xma::ops::", stringify!($builder), "`] on candle's tensors.")]
        #[derive(Clone, Debug)]
        #[must_use]
        pub struct $builder(pub(crate) Fields);

        impl $builder {
            /// Takes what is required. The rest starts at its default.
            pub fn new($($name: required!($($kind)+)),*) -> Self {
                let mut fields = Fields::default();
                $(required!(fields.$name: $($kind)+);)*
                Self(fields)
            }
        }
        setters!($builder [] $optional);

        $(impl From<$builder> for Declared {
            fn from(builder: $builder) -> Self {
                Self::new(stringify!($op), builder.0)
            }
        })?
    };
}
