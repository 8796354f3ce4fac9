//! One function for each pass of each op: inputs, then outputs, then options.

use pyo3::prelude::*;
use xma::Error;

/// Parsing an option's name does not know which op it is for.
fn blamed_on(op: &'static str, error: Error) -> Error {
    match error {
        Error::InvalidArgument { op: "parse", argument, given, expected, .. } => {
            Error::invalid_argument(op, argument, given, expected)
        }
        other => other,
    }
}

/// Defines Python functions whose bodies have each tensor as a view and run without the GIL, and `add_passes`, which
/// puts them in a module.
macro_rules! passes {
    ($(
        fn $pass:ident($($input:ident: $input_type:ty),+) -> ($($output:ident: $output_type:ty),+)
        with ($($option:ident: $option_type:ty),*) as $op:expr, |$stream:ident| $body:block
    )+) => {
        pub fn add_passes(module: &Bound<'_, PyModule>) -> PyResult<()> {
            $(module.add_function(wrap_pyfunction!($pass, module)?)?;)+
            Ok(())
        }
    $(
        #[pyfunction]
        #[allow(clippy::too_many_arguments, reason = "a flat list is the cheapest call from Python")]
        fn $pass(
            py: Python<'_>,
            queue: &Queue,
            $(mut $input: $input_type,)+
            $(mut $output: $output_type,)+
            $($option: $option_type,)*
        ) -> PyResult<()> {
            let op = $op;
            queue.run(py, |$stream| {
                $(let $input = $input.input(queue, op, stringify!($input))?;)+
                $(let $output = $output.output(queue, op, stringify!($output))?;)+
                let pass = || -> Result<()> { $body };
                pass().map_err(|error| super::blamed_on(op, error))
            })
        }
    )+};
}

mod attention;
mod losses;
mod moe;
mod paged_attention;
mod recurrences;
mod rows;
mod sgd;
mod swiglu_mlp;

/// What every file of passes uses.
mod prelude {
    pub(super) use pyo3::prelude::*;
    pub(super) use xma::{Result, Write, ops};

    pub(super) use crate::queue::Queue;
    pub(super) use crate::tensor::{Operand, TorchTensor as Tensor};

    pub(super) type Optional = Option<Tensor>;
}

pub fn add_to(module: &Bound<'_, PyModule>) -> PyResult<()> {
    attention::add_passes(module)?;
    losses::add_passes(module)?;
    moe::add_passes(module)?;
    paged_attention::add_passes(module)?;
    recurrences::add_passes(module)?;
    rows::add_passes(module)?;
    swiglu_mlp::add_passes(module)?;
    module.add_function(wrap_pyfunction!(recurrences::m2rnn_checkpoint_len, module)?)?;
    module.add_function(wrap_pyfunction!(sgd::sgd, module)?)
}
