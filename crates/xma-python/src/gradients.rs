//! A declared op in autograd: what its forward pass saves, and how that becomes a call of its backward pass.
//!
//! On a GPU, backward runs on autograd's own thread, which has just woken and is slow. So it follows tables, and a
//! plain call runs no Python there.

use std::collections::HashMap;

use pyo3::exceptions::PyKeyError;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyBool, PyInt, PyTuple};
use smallvec::SmallVec;
use xma::internal::Role;

use crate::pass::Pass;
use crate::route;

type Object<'py> = Bound<'py, PyAny>;
type Tuple<'py> = Bound<'py, PyTuple>;

/// One of forward's values.
#[derive(Clone, Copy)]
enum Value {
    Nothing,
    Argument(usize),
    Output(usize),
}

/// Where backward finds an argument.
#[derive(Clone, Copy)]
enum Source {
    Nowhere,
    True,
    Tensor(usize),
    Setting(usize),
    /// The gradient of this output.
    Incoming(usize),
}

#[pyclass(frozen, module = "xma_rs._native")]
pub struct Gradients {
    backward: Py<Pass>,
    /// Calls the backward pass by any route.
    call: Py<PyAny>,
    /// Takes the place of that call.
    instead: Option<Py<PyAny>>,
    /// Calls the forward pass so that it makes all that backward reads.
    call_again: Py<PyAny>,
    /// What autograd saves.
    tensors: Vec<Value>,
    /// The places of forward's other arguments.
    settings: Vec<usize>,
    /// The places among `tensors` of the outputs that backward cannot do without.
    needed: Vec<usize>,
    /// A bit for each of forward's outputs that has no gradient.
    constants: u64,
    /// A source for each of forward's arguments.
    forward_sources: Vec<Source>,
    /// A source for each of backward's.
    sources: Vec<Source>,
    /// For each of forward's arguments, the output of backward that is its gradient.
    results: Vec<Option<usize>>,
    /// A bit for each output that backward always makes.
    required: u64,
}

/// What a call keeps besides tensors, as the attribute `kept` of autograd's context.
#[pyclass(frozen, module = "xma_rs._native")]
struct Kept {
    gradients: Py<Gradients>,
    settings: Py<PyTuple>,
    /// The dtype of the gradient whose dtype may be chosen.
    dtype: Option<Py<PyAny>>,
    /// The first output's shape and dtype, if a gradient may come through another output alone.
    like_first: Option<(Py<PyAny>, Py<PyAny>)>,
}

fn bits(flags: impl Iterator<Item = bool>) -> u64 {
    flags.enumerate().map(|(place, flag)| u64::from(flag) << place).sum()
}

fn has(bits: u64, place: usize) -> bool {
    bits >> place & 1 == 1
}

fn place_of(output: &str, pass: &Pass) -> PyResult<usize> {
    pass.output_fields().position(|field| field.name == output).ok_or_else(|| PyKeyError::new_err(output.to_owned()))
}

#[pymethods]
impl Gradients {
    /// The keywords depart from the declaration:
    /// - `saved` gives, for an input, the output that is saved in its place, or `None`.
    /// - `flags` are options of the backward pass that are set.
    /// - `results` gives, for an input, the output of the backward pass that is its gradient.
    /// - `constants` has a bit for each output that has no gradient.
    /// - `instead` is called in place of the backward pass, with its arguments.
    #[new]
    #[pyo3(signature = (
        forward, backward, call, call_again, *,
        saved=HashMap::new(), flags=Vec::new(), results=HashMap::new(), constants=None, instead=None,
    ))]
    #[expect(clippy::too_many_arguments, reason = "most are keywords")]
    fn new(
        forward: &Pass,
        backward: Py<Pass>,
        call: Py<PyAny>,
        call_again: Py<PyAny>,
        saved: HashMap<String, Option<String>>,
        flags: Vec<String>,
        results: HashMap<String, String>,
        constants: Option<u64>,
        instead: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let (pass, unread) = (backward.get(), backward.get().unread());
        let outputs: Vec<_> = forward.output_fields().map(|field| field.name).collect();
        let is_gradient = |name: &str, of: &str| name.strip_prefix('d') == Some(of);

        let (mut tensors, mut settings, mut needed, mut kept) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for (place, (name, field)) in forward.parameters().enumerate() {
            if field.is_none_or(|field| matches!(field.role, Role::Option { .. })) {
                kept.push((name, Source::Setting(settings.len())));
                settings.push(place);
            } else if !unread.iter().any(|(input, _)| *input == name) {
                kept.push((name, Source::Tensor(tensors.len())));
                tensors.push(match saved.get(name) {
                    None => Value::Argument(place),
                    Some(None) => Value::Nothing,
                    Some(Some(output)) => Value::Output(place_of(output, forward)?),
                });
            }
        }
        for (place, &output) in outputs.iter().enumerate() {
            if let Some((_, field)) = pass.parameters().find(|(name, _)| *name == output) {
                needed.extend(field.is_some_and(|field| field.is_required).then_some(tensors.len()));
                kept.push((output, Source::Tensor(tensors.len())));
                tensors.push(Value::Output(place));
            }
        }
        let source = |name: &str| {
            let saved = kept.iter().find(|(known, _)| *known == name).map(|&(_, source)| source);
            let incoming = || outputs.iter().position(|output| is_gradient(name, output)).map(Source::Incoming);
            saved.or_else(incoming).unwrap_or(Source::Nowhere)
        };
        let source_or_stand_in = |name| match unread.iter().find(|(input, _)| *input == name) {
            Some((_, stand_in)) => stand_in.map_or(Source::Nowhere, source),
            None if flags.iter().any(|flag| flag == name) => Source::True,
            None => source(name),
        };
        let result = |input| match results.get(input) {
            Some(output) => place_of(output, pass).map(Some),
            None => Ok(pass.output_fields().position(|field| is_gradient(field.name, input))),
        };
        let is_constant = |output: &&str| !pass.parameters().any(|(name, _)| is_gradient(name, output));
        Ok(Self {
            constants: constants.unwrap_or(bits(outputs.iter().map(is_constant))),
            forward_sources: forward.parameters().map(|(name, _)| source(name)).collect(),
            sources: pass.parameters().map(|(name, _)| source_or_stand_in(name)).collect(),
            results: forward.parameters().map(|(name, _)| result(name)).collect::<PyResult<_>>()?,
            required: bits(pass.output_fields().map(|field| field.is_required)),
            backward,
            call,
            instead,
            call_again,
            tensors,
            settings,
            needed,
        })
    }

    /// Returns a bit for each output that has no gradient.
    #[pyo3(signature = (ctx, inputs, outputs, dtype=None))]
    fn save<'py>(
        gradients: Bound<'py, Self>,
        ctx: &Object<'py>,
        inputs: &Tuple<'py>,
        outputs: &Tuple<'py>,
        dtype: Option<Py<PyAny>>,
    ) -> PyResult<u64> {
        let (py, this) = (ctx.py(), gradients.get());
        let tensors = this.tensors.iter().map(|value| match *value {
            Value::Nothing => None,
            Value::Argument(place) => inputs.get_borrowed_item(place).ok(),
            Value::Output(place) => outputs.get_borrowed_item(place).ok(),
        });
        ctx.call_method1(intern!(py, "save_for_backward"), PyTuple::new(py, tensors)?)?;
        let settings = PyTuple::new(py, this.settings.iter().map(|&place| inputs.get_borrowed_item(place).ok()))?;
        let (constants, mut like_first) = (this.constants, None);
        if outputs.len() > 1 {
            let made = outputs.iter_borrowed().enumerate().filter(|(_, output)| !output.is_none());
            let mut variables = made.filter(|(place, _)| !has(constants, *place));
            if let (Some((0, first)), Some(_)) = (variables.next(), variables.next()) {
                let (shape, dtype) = (first.getattr(intern!(py, "shape"))?, first.getattr(intern!(py, "dtype"))?);
                like_first = Some((shape.unbind(), dtype.unbind()));
            }
            ctx.call_method1(intern!(py, "set_materialize_grads"), (false,))?;
        }
        let kept = Kept { gradients: gradients.unbind(), settings: settings.unbind(), dtype, like_first };
        ctx.setattr(intern!(py, "kept"), kept)?;
        Ok(constants)
    }
}

/// After [`Gradients::save`], takes the gradient of each output that autograd knows of, and returns that of each such
/// argument.
#[pyfunction]
#[pyo3(signature = (ctx, *incoming))]
pub fn run_backward<'py>(ctx: &Object<'py>, incoming: &Tuple<'py>) -> PyResult<Tuple<'py>> {
    let kept = ctx.getattr(intern!(ctx.py(), "kept"))?.cast_into::<Kept>()?;
    kept.get().gradients.get().run(ctx, kept.get(), incoming)
}

impl Gradients {
    fn run<'py>(&self, ctx: &Object<'py>, kept: &Kept, incoming: &Tuple<'py>) -> PyResult<Tuple<'py>> {
        let py = ctx.py();
        let needs = ctx.getattr(intern!(py, "needs_input_grad"))?.cast_into::<PyTuple>()?;
        let Some(incoming) = kept.completed(incoming)? else {
            return PyTuple::new(py, needs.iter().map(|_| py.None()));
        };
        let mut tensors = ctx.getattr(intern!(py, "saved_tensors"))?.cast_into::<PyTuple>()?;
        if self.needed.iter().any(|&place| tensors.get_borrowed_item(place).is_ok_and(|tensor| tensor.is_none())) {
            tensors = self.with_saved_outputs(kept, &tensors)?;
        }

        let mut results = SmallVec::<[_; 32]>::new();
        for (place, is_needed) in needs.iter_borrowed().enumerate() {
            results.push(if is_needed.is_truthy()? { self.results.get(place).copied().flatten() } else { None });
        }
        let wanted = results.iter().flatten().fold(self.required, |wanted, output| wanted | 1 << output);
        let count = self.sources.len();
        let arguments = (0..count + 2).map(|place| match self.sources.get(place) {
            Some(&source) => kept.find(source, &tensors, &incoming),
            None if place == count => Some(PyInt::new(py, wanted).into_any()),
            None => kept.dtype.as_ref().map(|dtype| dtype.bind(py).clone()),
        });
        let gradients = self.call_backward(&PyTuple::new(py, arguments)?)?;
        PyTuple::new(py, results.iter().map(|result| result.and_then(|output| gradients.get_item(output).ok())))
    }

    fn call_backward<'py>(&self, arguments: &Tuple<'py>) -> PyResult<Tuple<'py>> {
        // Forward has refused any number that needs a gradient.
        if self.instead.is_none() && route::needs(arguments, 0)? == 0 {
            return self.backward.get().run(arguments);
        }
        let call = self.instead.as_ref().unwrap_or(&self.call);
        Ok(call.bind(arguments.py()).call1((arguments,))?.cast_into()?)
    }

    /// Runs forward again, since it was traced where nothing needed a gradient.
    #[cold]
    fn with_saved_outputs<'py>(&self, kept: &Kept, tensors: &Tuple<'py>) -> PyResult<Tuple<'py>> {
        let py = tensors.py();
        let arguments = PyTuple::new(py, self.forward_sources.iter().map(|&source| kept.find(source, tensors, &[])))?;
        let outputs = self.call_again.bind(py).call1(arguments)?;
        let filled = self.tensors.iter().zip(tensors).map(|(value, tensor)| match *value {
            Value::Output(place) if tensor.is_none() => outputs.get_item(place),
            _ => Ok(tensor),
        });
        PyTuple::new(py, filled.collect::<PyResult<Vec<_>>>()?)
    }
}

impl Kept {
    /// The outputs' gradients as the backward pass takes them, unless there are none.
    fn completed<'py>(&self, given: &Tuple<'py>) -> PyResult<Option<SmallVec<[Object<'py>; 8]>>> {
        let (py, constants) = (given.py(), self.gradients.get().constants);
        let variable = |(place, dy)| if has(constants, place) { py.None().into_bound(py) } else { dy };
        let mut incoming: SmallVec<[_; 8]> = given.iter().enumerate().map(variable).collect();
        let Some(first_given) = incoming.iter().position(|dy| !dy.is_none()) else { return Ok(None) };
        // Only the first output's gradient is ever required.
        if let Some((shape, dtype)) = self.like_first.as_ref().filter(|_| first_given > 0) {
            let options = [(intern!(py, "dtype"), dtype)].into_py_dict(py)?;
            incoming[0] = incoming[first_given].call_method(intern!(py, "new_zeros"), (shape,), Some(&options))?;
        }
        Ok(Some(incoming))
    }

    #[inline]
    fn find<'py>(&self, source: Source, tensors: &Tuple<'py>, incoming: &[Object<'py>]) -> Option<Object<'py>> {
        match source {
            Source::Nowhere => None,
            Source::True => Some(PyBool::new(tensors.py(), true).to_owned().into_any()),
            Source::Tensor(place) => tensors.get_item(place).ok(),
            Source::Setting(place) => self.settings.bind(tensors.py()).get_item(place).ok(),
            Source::Incoming(place) => incoming.get(place).cloned(),
        }
    }
}
