//! Any declared pass as one Python call, which validates its arguments, allocates its outputs and queues the work.

use pyo3::exceptions::{PyKeyError, PyTypeError, PyValueError};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyTuple};
use smallvec::SmallVec;
use xma::internal::{self, Argument, DTypeRule, Declaration, Field, Given, Kind, Operator, Role, Size, Sizes, Value};
use xma::{DType, Error};

use crate::dtype::{dtype_of, of_size, torch_dtype};
use crate::outputs::{new_empty, new_plain};
use crate::queue::{Queue, raised};
use crate::symbol::Symbolic;
use crate::tensor::{Axes, TorchTensor};
use crate::torch::Import;

type Object<'py> = Bound<'py, PyAny>;

static INCREMENT_VERSION: Import = Import::new("torch.autograd.graph", "increment_version");

/// It is called with its [`arguments`](Self::arguments), a bit for each output that is wanted, and the dtype of the
/// output whose dtype may be chosen.
#[pyclass(frozen, module = "xma_rs._native")]
pub struct Pass {
    pass: internal::Pass,
    fields: Vec<&'static Field>,
    /// The outputs' places among the fields. Indices come last: `opcheck` adds the others to the first in place.
    outputs: Vec<usize>,
    free_sizes: Vec<&'static str>,
    /// The places of what forward saves in f32. PyTorch holds each as a vector of integers: parts may never be written,
    /// and anomaly detection would find NaN there. Being flat, it also needs no new graph when an axis grows past 1.
    opaque: Vec<usize>,
    /// The places among the arguments of the tensors that are written in place.
    updated: Vec<usize>,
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
        let opaque = (0..fields.len()).filter(|&place| opaque.contains(&fields[place].name)).collect();
        let passed = fields.iter().filter(|field| is_passed(field)).enumerate();
        let updated = passed.filter(|(_, field)| matches!(field.role, Role::Updated)).map(|(place, _)| place).collect();
        Pass { pass, fields, outputs, free_sizes: pass.free_sizes(), opaque, updated }
    };
    Ok((new(forward), backward.map(new)))
}

fn is_passed(field: &Field) -> bool {
    !field.is_output() && !matches!(field.role, Role::Write(_))
}

/// A tensor as validation sees it.
trait Shaped {
    type Size: Size;
    /// A tracing compiler must not be asked for the value of a symbol.
    const IS_TRACED: bool;

    fn dtype(&self) -> DType;

    fn shape(&self) -> &[Self::Size];
}

impl Shaped for TorchTensor {
    type Size = usize;
    const IS_TRACED: bool = false;

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn shape(&self) -> &[usize] {
        &self.shape
    }
}

/// A tensor that may have no memory, and whose sizes may be symbols.
struct Traced(DType, Vec<Symbolic>);

impl Shaped for Traced {
    type Size = Symbolic;
    const IS_TRACED: bool = true;

    fn dtype(&self) -> DType {
        self.0
    }

    fn shape(&self) -> &[Symbolic] {
        &self.1
    }
}

/// What a call has for one field.
enum Slot<T: Shaped> {
    Absent,
    Tensor(T),
    Setting(Value),
    Symbol(T::Size),
}

/// A slot for each field. It is filled in place, since it is too large to move quickly.
type Slots<T> = SmallVec<[Slot<T>; 32]>;

/// What a call has for each of a few fields, by the field's place.
type ByPlace<T> = SmallVec<[(usize, T); 4]>;

/// What validation has made of a call.
struct Placed<'py, S> {
    /// The new outputs, each with the dtype that the op sees.
    outputs: ByPlace<(Object<'py>, DType)>,
    /// The shape that the op sees of each opaque tensor.
    opaque: ByPlace<Axes<S>>,
}

#[pymethods]
impl Pass {
    /// The name of each argument, and its type in a schema of PyTorch's.
    #[getter]
    fn arguments(&self) -> Vec<(&'static str, String)> {
        let typed = self.parameters().zip('a'..).map(|((name, field), alias)| {
            let Some(field) = field else { return (name, "SymInt".into()) };
            let kind = match field.role {
                Role::Updated => &format!("Tensor({alias}!)"),
                Role::Option { kind: Kind::Flag, .. } => "bool",
                Role::Option { kind: Kind::Integer, .. } => "int",
                Role::Option { kind: Kind::Count, .. } => "SymInt",
                Role::Option { kind: Kind::Number, .. } => "float",
                Role::Option { kind: Kind::Pair, .. } => "SymInt[]",
                Role::Option { kind: Kind::Choice(_), .. } => "str",
                _ => "Tensor",
            };
            (name, format!("{kind}{}", if field.is_required { "" } else { "?" }))
        });
        typed.collect()
    }

    /// The name of each output, and whether every call has it.
    #[getter]
    fn outputs(&self) -> Vec<(&'static str, bool)> {
        self.output_fields().map(|field| (field.name, field.is_required)).collect()
    }

    /// The outputs alone, for tensors whose sizes may be symbols.
    fn allocate<'py>(&self, arguments: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
        let (py, mut slots) = (arguments.py(), Slots::new());
        self.read(arguments, &mut slots, |field, tensor| {
            let dtype = match field.dtypes {
                [DTypeRule::Any] => of_size(tensor.call_method0(intern!(py, "element_size"))?.extract()?)?,
                _ => dtype_of(tensor, self.pass.name.usual, field.name)?,
            };
            Ok(Traced(dtype, tensor.getattr(intern!(py, "shape"))?.extract()?))
        })?;
        self.returned(py, &self.place(arguments, &slots, new_empty)?)
    }

    /// Queues the work on PyTorch's current stream.
    pub fn run<'py>(&self, arguments: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
        let leader = arguments.get_borrowed_item(0)?;
        Queue::with(&leader, self.pass.name.usual, self.fields[0].name, |queue| self.run_on(queue, arguments))
    }
}

impl Pass {
    /// The name of each argument, with its field unless it is a free size.
    pub fn parameters(&self) -> impl Iterator<Item = (&'static str, Option<&'static Field>)> {
        let fields = self.fields.iter().filter(|field| is_passed(field)).map(|&field| (field.name, Some(field)));
        fields.chain(self.free_sizes.iter().map(|&name| (name, None)))
    }

    pub fn output_fields(&self) -> impl Iterator<Item = &'static Field> {
        self.outputs.iter().map(|&place| self.fields[place])
    }

    /// The inputs that the pass does not read, each with what may stand in for it.
    pub fn unread(&self) -> &'static [internal::Unread] {
        self.pass.unread
    }

    fn run_on<'py>(&self, queue: &Queue, arguments: &Bound<'py, PyTuple>) -> PyResult<Bound<'py, PyTuple>> {
        let (py, op, mut slots) = (arguments.py(), self.pass.name.usual, Slots::new());
        self.read(arguments, &mut slots, |field, tensor| match field.dtypes {
            [DTypeRule::Any] => TorchTensor::read_bits(tensor, queue, op, field.name),
            _ => TorchTensor::read(tensor, queue, op, field.name),
        })?;
        let placed = self.place(arguments, &slots, |like, shape, dtype| new_plain(like, queue.device, shape, dtype))?;
        let outputs = self.returned(py, &placed)?;
        for (place, (tensor, dtype)) in &placed.outputs {
            slots[*place] = Slot::Tensor(TorchTensor::allocated(tensor, queue, *dtype)?);
        }
        for (place, shape) in placed.opaque {
            if let Slot::Tensor(tensor) = &mut slots[place] {
                tensor.see_as(shape, op, self.fields[place].name)?;
            }
        }
        let mut slots = slots.iter_mut();
        queue.run(py, |stream| {
            self.pass.run(stream, &mut |field| match slots.next() {
                Some(Slot::Tensor(tensor)) => match field.is_input() {
                    true => tensor.input().map(Argument::Input),
                    false => tensor.output().map(Argument::Output),
                },
                Some(Slot::Setting(value)) => Ok(Argument::Setting(*value)),
                _ => Ok(Argument::Absent),
            })
        })?;
        if !self.updated.is_empty() {
            let updated = self.updated.iter().filter_map(|&place| arguments.get_item(place).ok());
            INCREMENT_VERSION.get(py)?.call1((updated.filter(|tensor| !tensor.is_none()).collect::<Vec<_>>(),))?;
        }
        Ok(outputs)
    }

    fn read<'py, T: Shaped<Size: FromPyObjectOwned<'py>>>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        slots: &mut Slots<T>,
        tensor: impl Fn(&Field, &Object<'py>) -> PyResult<T>,
    ) -> PyResult<()> {
        let mut given = arguments.iter_borrowed();
        for field in &self.fields {
            let value = is_passed(field).then(|| given.next()).flatten().filter(|value| !value.is_none());
            match (value, field.role) {
                (None, _) => slots.push(Slot::Absent),
                (Some(value), Role::Option { kind, .. }) => slots.push(self.setting(field, kind, &value)?),
                (Some(value), _) => slots.push(Slot::Tensor(tensor(field, &value)?)),
            }
        }
        Ok(())
    }

    fn setting<'py, T: Shaped<Size: FromPyObjectOwned<'py>>>(
        &self,
        field: &Field,
        kind: Kind,
        value: &Object<'py>,
    ) -> PyResult<Slot<T>> {
        let setting = match kind {
            Kind::Count if T::IS_TRACED && !value.is_instance_of::<PyInt>() => {
                value.extract().map(Slot::Symbol).map_err(Into::into)
            }
            Kind::Pair if T::IS_TRACED => Ok(Slot::Absent),
            Kind::Flag => value.extract().map(|flag: bool| Slot::Setting(Value::Integer(flag.into()))),
            Kind::Integer | Kind::Count => value.extract().map(|n: i64| Slot::Setting(Value::Integer(n.into()))),
            Kind::Number => value.extract().map(Value::Number).map(Slot::Setting),
            Kind::Pair => value.extract().map(Value::Pair).map(Slot::Setting),
            Kind::Choice(_) => {
                return self.pass.choice(field, &value.str()?.to_cow()?).map(Slot::Setting).map_err(raised);
            }
        };
        setting.map_err(|error| {
            let (op, py) = (self.pass.name.usual, value.py());
            let message = format!("{op}: `{}` has value {value}; {}", field.name, error.value(py));
            match error.is_instance_of::<PyTypeError>(py) {
                true => PyTypeError::new_err(message),
                false => PyValueError::new_err(message),
            }
        })
    }

    /// Validates the arguments, and allocates the outputs that are wanted.
    fn place<'py, T: Shaped<Size: FromPyObjectOwned<'py>>>(
        &self,
        arguments: &Bound<'py, PyTuple>,
        slots: &[Slot<T>],
        empty: impl Fn(&Object<'py>, &[T::Size], Option<&Object<'py>>) -> PyResult<Object<'py>>,
    ) -> PyResult<Placed<'py, T::Size>> {
        let mut sizes = Sizes::new(self.pass.name);
        for (place, (field, slot)) in self.fields.iter().zip(slots).enumerate() {
            let given = match slot {
                Slot::Tensor(tensor) if !self.opaque.contains(&place) => Given::Tensor(tensor.dtype(), tensor.shape()),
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
        let Some(Slot::Tensor(leader)) = slots.first() else {
            return Err(raised(Error::invalid_argument(sizes.op(), self.fields[0].name, "no value", "a tensor")));
        };
        sizes.bind().map_err(raised)?;

        let (py, first) = (arguments.py(), arguments.get_borrowed_item(0)?);
        let mut placed = Placed { outputs: ByPlace::new(), opaque: ByPlace::new() };
        for &place in self.opaque.iter().filter(|&&place| matches!(slots[place], Slot::Tensor(_))) {
            placed.opaque.push((place, sizes.shape(self.fields[place]).into_iter().collect()));
        }
        for (_, &place) in self.outputs.iter().enumerate().filter(|(bit, _)| wanted >> bit & 1 == 1) {
            let field = self.fields[place];
            let (shape, mut dtype) = (sizes.shape(field), sizes.dtype(field));
            let tensor = if self.opaque.contains(&place) {
                let len = shape.iter().fold(T::Size::constant(1), |len, size| len.apply(Operator::Multiply, size));
                placed.opaque.push((place, shape.into_iter().collect()));
                empty(&first, &[len], torch_dtype(py, DType::I32)?)?
            } else if field.has_chosen_dtype && !chosen.is_none() {
                let tensor = empty(&first, &shape, Some(&chosen))?;
                dtype = dtype_of(&tensor, sizes.op(), field.name)?;
                tensor
            } else if dtype != leader.dtype() || matches!(self.fields[0].dtypes, [DTypeRule::Index]) {
                empty(&first, &shape, torch_dtype(py, dtype)?)?
            } else {
                empty(&first, &shape, None)?
            };
            placed.outputs.push((place, (tensor, dtype)));
        }
        Ok(placed)
    }

    fn returned<'py, S>(&self, py: Python<'py>, placed: &Placed<'py, S>) -> PyResult<Bound<'py, PyTuple>> {
        let find = |place| placed.outputs.iter().find(|(made, _)| made == place).map(|(_, (tensor, _))| tensor);
        PyTuple::new(py, self.outputs.iter().map(find))
    }
}
