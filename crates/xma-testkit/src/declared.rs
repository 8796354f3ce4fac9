//! Runs any declared op on a case, whose operands and settings have the names of the op's fields.

use std::collections::BTreeMap;

use xma_core::internal::{Argument, Declaration, Field, Kind, Pass, Role, Setting, Value};
use xma_core::{Result, Tensor, ViewMut};

use crate::call::Call;

/// The forward pass, and the backward pass if the case has an incoming gradient. With the setting `nothing_saved`,
/// forward saves only what backward cannot do without.
pub(crate) fn run(call: &Call<'_>) -> Result<()> {
    Passes::of(call).run()
}

pub(crate) struct Passes<'c, 'a> {
    call: &'c Call<'a>,
    declaration: Declaration,
    fallbacks: BTreeMap<&'static str, f64>,
    stand_ins: &'c [(&'static str, &'static str)],
}

impl<'c, 'a> Passes<'c, 'a> {
    pub fn of(call: &'c Call<'a>) -> Self {
        Self::named(call, call.case.op)
    }

    pub fn named(call: &'c Call<'a>, op: &str) -> Self {
        let declaration = Declaration::of(op).unwrap_or_else(|| panic!("{op} is not declared"));
        Self { call, declaration, fallbacks: BTreeMap::new(), stand_ins: &[] }
    }

    /// The value of a required option that the case does not set. Others keep the op's own defaults, which tests those.
    pub fn or(mut self, option: &'static str, value: f64) -> Self {
        self.fallbacks.insert(option, value);
        self
    }

    /// Gives backward the second tensor of each pair in place of the first.
    pub fn with_stand_ins(self, stand_ins: &'c [(&'static str, &'static str)]) -> Self {
        Self { stand_ins, ..self }
    }

    fn setting(&self, field: &Field) -> Result<Option<Value>> {
        let case = self.call.case;
        let kind = match field.role {
            Role::Option { kind, .. } => kind,
            Role::Write(output) => return Ok(Some(case.write(output).to_value())),
            _ => return Ok(None),
        };
        if let (Kind::Choice(_), Some(name)) = (kind, case.choice(field.name)) {
            return self.declaration.forward.choice(field, name).map(Some);
        }
        let number = case.number(field.name).or(self.fallbacks.get(field.name).copied());
        Ok(match kind {
            Kind::Flag => case.enabled(field.name).then(|| (number != Some(0.0)).to_value()),
            Kind::Number => number.map(Value::Number),
            Kind::Pair => number.map(|first| Value::Pair([first, case.number("key_offset").unwrap_or(0.0)])),
            _ => number.map(|integer| Value::Integer(integer as i128)),
        })
    }

    /// Room for what backward reads of forward's outputs, where the case does not look at them itself.
    fn saved(&self, backward: &[&Field]) -> Result<BTreeMap<&'static str, Tensor>> {
        let (call, saves_all) = (self.call, !self.call.case.enabled("nothing_saved"));
        let is_read = |name| backward.iter().any(|field| field.name == name && (field.is_required || saves_all));
        let mut outputs = self.declaration.forward.outputs(&mut |field| self.input(field, field.name))?;
        outputs.retain(|(field, ..)| is_read(field.name) && call.case.operand(field.name).is_none());
        outputs
            .iter()
            .map(|(field, dtype, shape)| Ok((field.name, Tensor::empty(call.stream, *dtype, shape)?)))
            .collect()
    }

    pub fn run(self) -> Result<()> {
        let (call, Declaration { forward, backward }) = (self.call, self.declaration);
        let fields = backward.as_ref().map(Pass::fields).unwrap_or_default();
        let trains = fields.iter().any(|field| field.gradient_of.is_some() && call.optional(field.name).is_some());
        let mut saved = if trains { self.saved(&fields)? } else { BTreeMap::new() };
        let mut outputs: BTreeMap<&str, ViewMut<'_>> = BTreeMap::new();
        outputs.extend(forward.fields().iter().filter_map(|field| Some((field.name, call.wanted(field.name)?))));
        // A case without outputs is of the backward pass alone.
        if !outputs.is_empty() {
            outputs.extend(saved.iter_mut().map(|(name, tensor)| (*name, tensor.view_mut())));
            let mut unused: BTreeMap<_, _> = outputs.iter_mut().map(|(name, view)| (*name, view.reborrow())).collect();
            forward.run(call.stream, &mut |field| match unused.remove(field.name) {
                Some(output) => Ok(Argument::Output(output)),
                None => self.input(field, field.name),
            })?;
            if backward.is_some() {
                call.end_pass();
            }
        }
        let Some(backward) = backward.filter(|_| trains) else { return Ok(()) };
        backward.run(call.stream, &mut |field| {
            let name = self.stand_ins.iter().find(|(input, _)| *input == field.name).map_or(field.name, |pair| pair.1);
            match (outputs.get(name), call.wanted(name)) {
                (Some(output), _) => Ok(Argument::Input(output.view())),
                (None, Some(gradient)) => Ok(Argument::Output(gradient)),
                (None, None) => self.input(field, name),
            }
        })
    }

    fn input(&self, field: &Field, name: &str) -> Result<Argument<'a>> {
        let tensor = self.call.optional(name).map(Argument::Input);
        Ok(tensor.or(self.setting(field)?.map(Argument::Setting)).unwrap_or(Argument::Absent))
    }
}
