//! The macros behind the lists in `mod.rs`.

/// An op's sizes as a struct whose fields have their declared names.
macro_rules! named_sizes {
    ($op:expr, $shape:ident { $($name:ident),+ }) => {{
        let sizes = $op.sizes()?;
        $shape { $($name: sizes.size(stringify!($name))),+ }
    }};
}

macro_rules! declarations {
    ($($name:ident: $forward:ident $(, $backward:ident)?;)*) => {
        impl crate::signature::Declaration {
            /// The op of this name.
            pub fn of(name: &str) -> Option<Self> {
                match name {
                    $(stringify!($name) => Some(Self { forward: $forward::PASS, backward: None$(.or(Some($backward::PASS)))? }),)*
                    _ => None,
                }
            }
        }
    };
}

macro_rules! functions {
    ($($name:ident($op:ident),)*) => {
        #[doc(hidden)]
        pub mod functions {
            use crate::{Result, Stream, Tensor};
            $(
                #[doc = concat!("Runs [`", stringify!($op), "`](super::", stringify!($op), "), and returns its output.")]
                pub fn $name(stream: &Stream, op: super::$op<'_>) -> Result<Tensor> {
                    let [mut output] = op.allocate(stream)?;
                    op.forward(output.view_mut()).run(stream)?;
                    Ok(output)
                }
            )*
        }
    };
}
