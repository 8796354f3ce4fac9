//! A case's operands on the device, which is what an op's `run` function sees.

use std::cell::RefCell;
use std::collections::BTreeMap;

use xma_core::{Error, Result, Stream, Tensor, View, ViewMut};

use crate::Failure;
use crate::case::{Case, Demand, Operand, Role};
use crate::encoding::{GUARD, POISON, encode};
use crate::layout::Placement;

pub(crate) struct Call<'a> {
    pub stream: &'a Stream,
    pub case: &'a Case,
    pub inputs: BTreeMap<&'a str, View<'a>>,
    outputs: RefCell<BTreeMap<&'a str, ViewMut<'a>>>,
    /// What each pass raised, in a case that has bad values.
    faults: RefCell<Vec<Option<Error>>>,
}

impl<'a> Call<'a> {
    /// `views` is in the order of the case's operands.
    pub fn new(stream: &'a Stream, case: &'a Case, views: Vec<Borrowed<'a>>) -> Self {
        let (mut inputs, mut outputs) = (BTreeMap::new(), BTreeMap::new());
        for (Operand { name, .. }, view) in case.operands.iter().zip(views) {
            match view {
                Borrowed::Input(view) => inputs.extend([(name.as_str(), view)]),
                Borrowed::Output(view) => outputs.extend([(name.as_str(), view)]),
            }
        }
        Self { stream, case, inputs, outputs: RefCell::new(outputs), faults: RefCell::default() }
    }

    pub fn optional(&self, name: &str) -> Option<View<'a>> {
        self.inputs.get(name).copied()
    }

    pub fn input(&self, name: &str) -> View<'a> {
        self.optional(name).unwrap_or_else(|| panic!("{} needs the input `{name}`", self.case.op))
    }

    pub fn wanted(&self, name: &str) -> Option<ViewMut<'a>> {
        self.outputs.borrow_mut().remove(name)
    }

    pub fn output(&self, name: &str) -> ViewMut<'a> {
        self.wanted(name).unwrap_or_else(|| panic!("{} needs the output `{name}`", self.case.op))
    }

    /// Applies an option only if the case sets it, so that the op's own defaults are tested too.
    pub fn option<T>(&self, op: T, option: &str, set: impl FnOnce(T, f32) -> T) -> T {
        match self.case.number(option) {
            Some(value) => set(op, value as f32),
            None => op,
        }
    }

    /// Collects the fault that a pass is meant to raise, which would otherwise stop the next pass.
    pub fn end_pass(&self) {
        if matches!(self.case.demand, Demand::Fault(_)) {
            self.faults.borrow_mut().push(self.stream.synchronize().err());
        }
    }

    /// Ends the forward pass, and returns the incoming gradient if the case has a backward pass.
    pub fn backward_from(&self, gradient: &str) -> Option<View<'a>> {
        self.end_pass();
        self.optional(gradient)
    }

    pub fn into_faults(self) -> Vec<Option<Error>> {
        self.end_pass();
        self.faults.into_inner()
    }
}

pub(crate) enum Borrowed<'a> {
    Input(View<'a>),
    Output(ViewMut<'a>),
}

impl Borrowed<'_> {
    pub fn view(&self) -> View<'_> {
        match self {
            Self::Input(view) => *view,
            Self::Output(view) => view.view(),
        }
    }
}

/// An operand in a buffer with guards around it and in its gaps.
pub(crate) struct Resident<'a> {
    pub operand: &'a Operand,
    placement: Placement,
    before: Vec<u8>,
    tensor: Tensor,
}

impl<'a> Resident<'a> {
    /// Elements without `values` are NaN. So are an input's guards, so that reading one spoils the result.
    pub fn upload(stream: &Stream, operand: &'a Operand, values: Option<&[f64]>) -> Result<Self> {
        let (placement, size) = (operand.layout.place(&operand.shape), operand.dtype.size());
        let mut before = vec![if operand.role == Role::Input { POISON } else { GUARD }; placement.capacity * size];
        for (place, position) in placement.positions.iter().enumerate() {
            let element = &mut before[position * size..][..size];
            match values {
                Some(values) => encode(operand.dtype, values[place], element),
                None => element.fill(POISON),
            }
        }
        let tensor = Tensor::from_bytes(stream, operand.dtype, &[placement.capacity], &before)?;
        Ok(Self { operand, placement, before, tensor })
    }

    pub fn reset(&mut self) -> Result<()> {
        self.tensor.view_mut().write_bytes(&self.before)
    }

    /// Takes on the first values of another resident of the same operand.
    pub fn reset_to(&mut self, other: &Resident<'_>) -> Result<()> {
        self.before.clone_from(&other.before);
        self.reset()
    }

    pub fn borrow(&mut self) -> Result<Borrowed<'_>> {
        let (Placement { offset, strides, .. }, shape) = (&self.placement, &self.operand.shape);
        Ok(match self.operand.role {
            Role::Input => Borrowed::Input(self.tensor.strided(*offset, shape, strides)?),
            _ => Borrowed::Output(self.tensor.strided_mut(*offset, shape, strides)?),
        })
    }

    fn read(&self) -> Result<Vec<u8>> {
        let mut bytes = vec![0; self.before.len()];
        self.tensor.view().read_bytes(&mut bytes).map(|()| bytes)
    }

    pub fn is_untouched(&self) -> Result<bool> {
        Ok(self.read()? == self.before)
    }

    /// The bytes of an output's elements, after checking that nothing else in the buffer changed.
    pub fn download(&self) -> Result<Vec<u8>, Failure> {
        let (mut after, size, mut elements) = (self.read()?, self.operand.dtype.size(), Vec::new());
        if self.operand.role != Role::Input {
            for position in &self.placement.positions {
                let bytes = position * size..(position + 1) * size;
                elements.extend_from_slice(&after[bytes.clone()]);
                after[bytes.clone()].copy_from_slice(&self.before[bytes]);
            }
        }
        if after == self.before {
            return Ok(elements);
        }
        let byte = after.iter().zip(&self.before).take_while(|(after, before)| after == before).count();
        let (name, distance) = (&self.operand.name, (byte / size) as isize - self.placement.offset as isize);
        Err(format!("memory that the op does not own changed, {distance} elements from the start of `{name}`").into())
    }
}
