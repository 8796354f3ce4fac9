//! Enters an eager call into autograd's graph, once its kernel is queued.
//!
//! `Function.apply` spends time on every argument and output, even on `None`. So it is shown the arguments only up to
//! the last tensor, and only the outputs that have gradients. Each keeps its place.

use pyo3::prelude::*;
use pyo3::types::PyTuple;
use smallvec::SmallVec;

use crate::route::is_setting;

type Object<'py> = Bound<'py, PyAny>;
type Tuple<'py> = Bound<'py, PyTuple>;

/// `apply` is that of a function whose forward is [`recorded_forward`]. `save(ctx, arguments, outputs)` returns a bit for
/// each output that has no gradient.
#[pyfunction]
pub fn record<'py>(
    apply: &Object<'py>,
    save: &Object<'py>,
    arguments: &Tuple<'py>,
    outputs: &Tuple<'py>,
) -> PyResult<Tuple<'py>> {
    let py = apply.py();
    let count = arguments.iter_borrowed().rposition(|argument| !is_setting(&argument)).map_or(0, |last| last + 1);
    let mut shown = SmallVec::<[_; 32]>::new();
    arguments.iter().take(count).for_each(|argument| shown.push(argument));
    shown.push(PyTuple::new(py, [save, arguments.as_any(), outputs.as_any()])?.into_any());
    let variables = apply.call1(PyTuple::new(py, &shown)?)?.cast_into::<PyTuple>()?;
    let mut variables = variables.iter();
    PyTuple::new(py, outputs.iter().map(|output| variables.next().filter(|y| !y.is_none()).unwrap_or(output)))
}

#[pyfunction]
#[pyo3(signature = (ctx, *shown))]
pub fn recorded_forward<'py>(ctx: &Object<'py>, shown: &Tuple<'py>) -> PyResult<Tuple<'py>> {
    let (save, arguments, outputs): (Object, Tuple, Tuple) =
        shown.get_item(shown.len().saturating_sub(1))?.extract()?;
    let constants: u64 = save.call1((ctx, arguments, &outputs))?.extract()?;
    let is_variable = |(place, output): &(usize, Object)| constants >> place & 1 == 0 && !output.is_none();
    let count = outputs.iter().enumerate().rfind(is_variable).map_or(0, |(last, _)| last + 1);
    let variables = outputs.iter().enumerate().take(count).map(|output| is_variable(&output).then_some(output.1));
    PyTuple::new(ctx.py(), variables)
}
