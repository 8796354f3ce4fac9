//! Any declared pass as one Python call, which validates its arguments, allocates its outputs and queues the work.

use pyo3::exceptions::{PyKeyError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};
use xma::internal::{self, Argument, DTypeRule, Declaration, Field, Given, Kind, Operator, Role, Size, Sizes, Value};
use xma::{DType, Error};

use crate::queue::{Queue, raised};
use crate::symbol::Symbolic;
use crate::tensor::{TorchTensor, dtype_of, element_of, new_empty, sizes_in, torch_dtype};

type Object<'py> = Bound<'py, PyAny>;

/// It is called with its [`arguments`](Self::arguments), a bit for each output that is wanted, and the dtype of the
/// output whose dtype may be chosen.
#[pyclass(frozen, module = "xma_rs._native")]
pub struct Pass {
    pass: internal::Pass,
    fields: Vec<&'static Field>,
    /// The outputs' places among the fields. Indices come last: `opcheck` adds the others to the first in place.
    outputs: Vec<usize>,
    free_sizes: Vec<&'static str>,
    /// What forward saves in f32. PyTorch holds each as a vector of integers: parts may never be written, and anomaly
    /// detection would find NaN there. Being flat, it also needs no new graph when one of its axes grows past 1.
    opaque: Vec<&'static str>,
}

/// An op's forward pass, and its backward pass if it has one.
#[pyfunction]
pub fn passes(op: &str) -> PyResult<(Pass, Option<Pass>)> {
    let Declaration { forward, backward } = Declaration::of(op).ok_or_else(|| PyKeyError::new_err(op.to_owned()))?;
    let is_opaque =
        |field: &&Field| matches!((field.role, field.dtypes), (Role::Saved, [DTypeRule::Exactly(DType::F32)]));
    let opaque: Vec<_> = forward.fields().into_iter().filter(is_opaque).map(|field| field.name).collect();
    let new = |pass: internal::Pass| {
        let fields = pass.fields();
        let mut outputs: Vec<_> = (0..fields.len()).filter(|&place| fields[place].is_output()).collect();
        outputs.sort_by_key(|&place| matches!(fields[place].dtypes, [DTypeRule::Exactly(DType::I32)]));
        Pass { pass, fields, outputs, free_sizes: pass.free_sizes(), opaque: opaque.clone() }
    };
    Ok((new(forward), backward.map(new)))
}

fn is_passed(field: &Field) -> bool {
    !field.is_output() && !matches!(field.role, Role::Write(_))
}

/// What a call has for one field.
enum Slot<'py, S> {
    Absent,
    Tensor(Object<'py>, DType, Vec<S>),
    Setting(Value),
    Symbol(S),
}

/// A field's tensor, and for an opaque one the shape that the op sees.
type Placed<'py, S> = Option<(Object<'py>, DType, Vec<S>)>;

#[pymethods]
impl Pass {
    /// The name of each argument, and its type in a schema of PyTorch's.
    #[getter]
    fn arguments(&self) -> Vec<(&'static str, String)> {
        let typed = self.fields.iter().filter(|field| is_passed(field)).zip('a'..).map(|(field, alias)| {
            let name = match field.role {
                Role::Updated => &format!("Tensor({alias}!)"),
                Role::Option { kind: Kind::Flag, .. } => "bool",
                Role::Option { kind: Kind::Integer, .. } => "int",
                Role::Option { kind: Kind::Count, .. } => "SymInt",
                Role::Option { kind: Kind::Number, .. } => "float",
                Role::Option { kind: Kind::Pair, .. } => "SymInt[]",
                Role::Option { kind: Kind::Choice(_), .. } => "str",
                _ => "Tensor",
            };
            (field.name, format!("{name}{}", if field.is_required { "" } else { "?" }))
        });
        typed.chain(self.free_sizes.iter().map(|&name| (name, "SymInt".into()))).collect()
    }

    /// The name of each output, and whether every call has it.
    #[getter]
    fn outputs(&self) -> Vec<(&'static str, bool)> {
        self.outputs.iter().map(|&place| (self.fields[place].name, self.fields[place].is_required)).collect()
    }

    /// The inputs that the pass does not read, each with what may stand in for it.
    #[getter]
    fn unread(&self) -> Vec<internal::Unread> {
        self.pass.unread.to_vec()
    }

    /// The outputs alone, for tensors whose sizes may be symbols.
    fn allocate<'py>(&self, arguments: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
        let slots = self.read::<Symbolic>(arguments, true)?;
        self.returned(arguments.py(), &self.place(arguments, &slots)?)
    }

    fn run<'py>(&self, queue: &Queue, arguments: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
        let slots = self.read::<usize>(arguments, false)?;
        let (placed, op) = (self.place(arguments, &slots)?, self.pass.name.usual);
        let outputs = self.returned(arguments.py(), &placed)?;
        let mut operands = Vec::with_capacity(slots.len());
        for ((field, slot), placed) in self.fields.iter().zip(slots).zip(placed) {
            operands.push(match (placed, slot) {
                (Some((tensor, dtype, shape)), _) if field.is_output() => {
                    (Some(TorchTensor::allocated(&tensor, queue, dtype, shape)?), None)
                }
                (Some((tensor, dtype, shape)), _) => (
                    Some(TorchTensor::read(&tensor, queue, op, field.name)?.seen_as(dtype, shape, op, field.name)?),
                    None,
                ),
                (None, Slot::Tensor(tensor, dtype, shape)) => {
                    (Some(TorchTensor::with_shape(&tensor, queue, op, field.name, dtype, shape)?), None)
                }
                (None, Slot::Setting(value)) => (None, Some(value)),
                _ => (None, None),
            });
        }
        queue.run(arguments.py(), |stream| {
            let mut operands = operands.iter_mut();
            self.pass.run(stream, &mut |field| match operands.next() {
                Some((Some(tensor), _)) => match field.is_input() {
                    true => tensor.input().map(Argument::Input),
                    false => tensor.output().map(Argument::Output),
                },
                Some((_, Some(value))) => Ok(Argument::Setting(*value)),
                _ => Ok(Argument::Absent),
            })
        })?;
        Ok(outputs)
    }
}

impl Pass {
    /// A slot for each field. A tracing compiler must not be asked for the value of a symbol.
    fn read<'py, S>(&self, arguments: &Bound<'py, PyTuple>, is_traced: bool) -> PyResult<Vec<Slot<'py, S>>>
    where
        S: FromPyObjectOwned<'py>,
    {
        let (mut given, op) = (arguments.iter(), self.pass.name.usual);
        let mut read = |field: &Field| {
            let Some(value) = is_passed(field).then(|| given.next()).flatten().filter(|value| !value.is_none()) else {
                return Ok(Slot::Absent);
            };
            let Role::Option { kind, .. } = field.role else {
                let dtype = match field.dtypes {
                    [DTypeRule::Any] => element_of(&value)?,
                    _ => dtype_of(&value, op, field.name)?,
                };
                let shape = sizes_in(&value.getattr(intern!(value.py(), "shape"))?)?;
                return Ok(Slot::Tensor(value, dtype, shape));
            };
            let setting = || match kind {
                Kind::Count if is_traced && !value.is_instance_of::<PyInt>() => {
                    value.extract().map(Slot::Symbol).map_err(Into::into)
                }
                Kind::Pair if is_traced => Ok(Slot::Absent),
                Kind::Flag => value.extract().map(|flag: bool| Slot::Setting(Value::Integer(flag.into()))),
                Kind::Integer | Kind::Count => value.extract().map(|n: i64| Slot::Setting(Value::Integer(n.into()))),
                Kind::Number => value.extract().map(Value::Number).map(Slot::Setting),
                Kind::Pair => value.extract().map(Value::Pair).map(Slot::Setting),
                Kind::Choice(_) => Ok(Slot::Absent),
            };
            if let Kind::Choice(_) = kind {
                return self.pass.choice(field, &value.str()?.to_cow()?).map(Slot::Setting).map_err(raised);
            }
            setting().map_err(|error| {
                let message = format!("{op}: `{}` has value {value}; {}", field.name, error.value(value.py()));
                match error.is_instance_of::<PyTypeError>(value.py()) {
                    true => PyTypeError::new_err(message),
                    false => PyValueError::new_err(message),
                }
            })
        };
        let mut slots = Vec::with_capacity(self.fields.len());
        self.fields.iter().try_for_each(|field| read(field).map(|slot| slots.push(slot)))?;
        Ok(slots)
    }

    /// Validates the arguments. Returns the new outputs and the opaque inputs, each with how the op is to see it.
    fn place<'py, S>(&self, arguments: &Bound<'py, PyTuple>, slots: &[Slot<'py, S>]) -> PyResult<Vec<Placed<'py, S>>>
    where
        S: Size + FromPyObjectOwned<'py> + IntoPyObject<'py>,
    {
        let mut sizes = Sizes::new(self.pass.name);
        for (field, slot) in self.fields.iter().zip(slots) {
            let given = match slot {
                Slot::Tensor(_, dtype, shape) if !self.opaque.contains(&field.name) => Given::Tensor(*dtype, shape),
                Slot::Setting(value) => Given::Setting(*value),
                Slot::Symbol(size) => Given::Size(size.clone()),
                _ => Given::Absent,
            };
            sizes.push(field, given);
        }
        let last = arguments.len().saturating_sub(2);
        for (place, name) in self.free_sizes.iter().rev().enumerate() {
            sizes.set(name, arguments.get_item(last.saturating_sub(place + 1))?.extract().map_err(Into::into)?);
        }
        let (wanted, chosen): (u64, _) = (arguments.get_item(last)?.extract()?, arguments.get_item(last + 1)?);
        let Some(Slot::Tensor(first, first_dtype, _)) = slots.first() else {
            return Err(raised(Error::invalid_argument(sizes.op(), self.fields[0].name, "no value", "a tensor")));
        };
        sizes.bind().map_err(raised)?;

        let (py, mut placed) = (arguments.py(), Vec::with_capacity(slots.len()));
        for (field, slot) in self.fields.iter().zip(slots) {
            let is_opaque = self.opaque.contains(&field.name);
            let is_wanted =
                self.outputs.iter().position(|&place| place == placed.len()).is_some_and(|bit| wanted >> bit & 1 == 1);
            placed.push(match slot {
                Slot::Tensor(tensor, ..) if is_opaque => {
                    Some((tensor.clone(), DType::F32, sizes.shape(field).to_vec()))
                }
                _ if is_wanted => {
                    let (shape, mut dtype) = (sizes.shape(field).to_vec(), sizes.dtype(field));
                    let tensor = if is_opaque {
                        let len = shape.iter().fold(S::constant(1), |len, size| len.apply(Operator::Multiply, size));
                        new_empty(first, &[len], torch_dtype(py, DType::I32)?)?
                    } else if field.has_chosen_dtype && !chosen.is_none() {
                        new_empty(first, &shape, Some(chosen.as_unbound()))?
                    } else if dtype != *first_dtype || matches!(self.fields[0].dtypes, [DTypeRule::Index]) {
                        new_empty(first, &shape, torch_dtype(py, dtype)?)?
                    } else {
                        new_empty(first, &shape, None)?
                    };
                    if field.has_chosen_dtype {
                        dtype = dtype_of(&tensor, sizes.op(), field.name)?;
                    }
                    Some((tensor, dtype, shape))
                }
                _ => None,
            });
        }
        Ok(placed)
    }

    fn returned<'py, S>(&self, py: Python<'py>, placed: &[Placed<'py, S>]) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.outputs.iter().map(|&place| placed[place].as_ref().map(|(tensor, ..)| tensor)))
    }
}
