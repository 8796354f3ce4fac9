//! A declared op in autograd: what its forward pass saves, and how that becomes a call of its backward pass.
//!
//! On a GPU, backward runs on autograd's own thread, which has just woken. A Python frame costs it several times what
//! it costs the caller, so a plain call has none.

use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyInt, PyTuple};
use smallvec::SmallVec;
use xma::internal::Role;

use crate::pass::Pass;
use crate::route;

type Object<'py> = Bound<'py, PyAny>;
type Tuple<'py> = Bound<'py, PyTuple>;

/// One of forward's values.
#[derive(Clone, Copy, PartialEq)]
enum Value {
    Argument(usize),
    Output(usize),
}

/// Where backward finds an argument.
#[derive(Clone, Copy)]
enum Source {
    Nowhere,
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
    settings: Py<PyTuple>,
    constants: u64,
    /// The first output's shape and dtype, if a gradient may come through another output alone.
    like_first: Option<(Py<PyAny>, Py<PyAny>)>,
    gradients: Option<Py<PyAny>>,
}

fn bits(flags: impl Iterator<Item = bool>) -> u64 {
    flags.enumerate().map(|(place, flag)| u64::from(flag) << place).sum()
}

fn has(bits: u64, place: usize) -> bool {
    bits >> place & 1 == 1
}

#[pymethods]
impl Gradients {
    #[new]
    fn new(forward: &Pass, backward: Py<Pass>, call: Py<PyAny>, call_again: Py<PyAny>) -> Self {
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
                tensors.push(Value::Argument(place));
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
            None => source(name),
        };
        let result = |input| pass.output_fields().position(|field| is_gradient(field.name, input));
        Self {
            constants: bits(outputs.iter().map(|output| !pass.parameters().any(|(name, _)| is_gradient(name, output)))),
            forward_sources: forward.parameters().map(|(name, _)| source(name)).collect(),
            sources: pass.parameters().map(|(name, _)| source_or_stand_in(name)).collect(),
            results: forward.parameters().map(|(name, _)| result(name)).collect(),
            required: bits(pass.output_fields().map(|field| field.is_required)),
            backward,
            call,
            call_again,
            tensors,
            settings,
            needed,
        }
    }

    /// Returns a bit for each output that has no gradient. `constants` replaces the declared ones, and
    /// `gradients(arguments, wanted)` replaces the call of the backward pass.
    #[pyo3(signature = (ctx, inputs, outputs, gradients=None, constants=None))]
    fn save<'py>(
        &self,
        ctx: &Object<'py>,
        inputs: &Tuple<'py>,
        outputs: &Tuple<'py>,
        gradients: Option<Py<PyAny>>,
        constants: Option<u64>,
    ) -> PyResult<u64> {
        let py = ctx.py();
        let tensors = self.tensors.iter().map(|value| match *value {
            Value::Argument(place) => inputs.get_borrowed_item(place).ok(),
            Value::Output(place) => outputs.get_borrowed_item(place).ok(),
        });
        ctx.call_method1(intern!(py, "save_for_backward"), PyTuple::new(py, tensors)?)?;
        let settings = PyTuple::new(py, self.settings.iter().map(|&place| inputs.get_borrowed_item(place).ok()))?;
        let mut kept = Kept { settings: settings.unbind(), constants: 0, like_first: None, gradients };
        if outputs.len() > 1 {
            kept.constants = constants.unwrap_or(self.constants);
            let made = outputs.iter_borrowed().enumerate().filter(|(_, output)| !output.is_none());
            let mut variables = made.filter(|(place, _)| !has(kept.constants, *place));
            if let (Some((0, first)), Some(_)) = (variables.next(), variables.next()) {
                let (shape, dtype) = (first.getattr(intern!(py, "shape"))?, first.getattr(intern!(py, "dtype"))?);
                kept.like_first = Some((shape.unbind(), dtype.unbind()));
            }
            ctx.call_method1(intern!(py, "set_materialize_grads"), (false,))?;
        }
        let constants = kept.constants;
        ctx.setattr(intern!(py, "kept"), kept)?;
        Ok(constants)
    }

    /// Takes the gradient of each output that autograd knows of, and returns that of each such argument.
    #[pyo3(signature = (ctx, *incoming))]
    fn run<'py>(&self, ctx: &Object<'py>, incoming: &Tuple<'py>) -> PyResult<Tuple<'py>> {
        let py = ctx.py();
        let needs = ctx.getattr(intern!(py, "needs_input_grad"))?.cast_into::<PyTuple>()?;
        let kept = ctx.getattr(intern!(py, "kept"))?.cast_into::<Kept>()?;
        let Some(incoming) = kept.get().completed(incoming)? else {
            return PyTuple::new(py, needs.iter().map(|_| py.None()));
        };
        let mut tensors = ctx.getattr(intern!(py, "saved_tensors"))?.cast_into::<PyTuple>()?;
        if self.needed.iter().any(|&place| tensors.get_borrowed_item(place).is_ok_and(|tensor| tensor.is_none())) {
            tensors = self.with_saved_outputs(kept.get(), &tensors)?;
        }

        let mut results = SmallVec::<[_; 32]>::new();
        for (place, is_needed) in needs.iter_borrowed().enumerate() {
            results.push(if is_needed.is_truthy()? { self.results.get(place).copied().flatten() } else { None });
        }
        let wanted = results.iter().flatten().fold(self.required, |wanted, output| wanted | 1 << output);
        let argument = |source: &Source| kept.get().find(*source, &tensors, &incoming);
        let gradients = match &kept.get().gradients {
            Some(gradients) => {
                let arguments = PyTuple::new(py, self.sources.iter().map(argument))?;
                gradients.bind(py).call1((arguments, wanted))?.cast_into()?
            }
            None => {
                let ending = [Some(PyInt::new(py, wanted).into_any()), None];
                let count = self.sources.len();
                let each =
                    |place: usize| self.sources.get(place).map_or_else(|| ending[place - count].clone(), argument);
                self.call_backward(&PyTuple::new(py, (0..count + ending.len()).map(each))?)?
            }
        };
        PyTuple::new(py, results.iter().map(|result| result.and_then(|output| gradients.get_item(output).ok())))
    }
}

impl Gradients {
    fn call_backward<'py>(&self, arguments: &Tuple<'py>) -> PyResult<Tuple<'py>> {
        // Forward has refused any number that needs a gradient.
        match route::needs(arguments, 0)? {
            0 => self.backward.get().run(arguments),
            _ => Ok(self.call.bind(arguments.py()).call1((arguments,))?.cast_into()?),
        }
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
        let py = given.py();
        let variable = |(place, dy)| if has(self.constants, place) { py.None().into_bound(py) } else { dy };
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
            Source::Tensor(place) => tensors.get_item(place).ok(),
            Source::Setting(place) => self.settings.bind(tensors.py()).get_item(place).ok(),
            Source::Incoming(place) => incoming.get(place).cloned(),
        }
    }
}
