use super::Activation;
use super::prelude::*;

/// The arguments of [`swiglu`](crate::swiglu).
#[derive(Clone, Debug)]
#[must_use]
pub struct Swiglu {
    gate: Tensor,
    up: Tensor,
    activation: Activation,
}

impl Swiglu {
    /// `gate` and `up` have one shape.
    pub fn new(gate: &Tensor, up: &Tensor) -> Self {
        Self { gate: gate.clone(), up: up.clone(), activation: Activation::Silu }
    }

    setters! {
        /// Replaces SiLU.
        activation: Activation;
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::Swiglu<'a>> {
        Ok(ops::Swiglu::new(call.view(&self.gate)?, call.view(&self.up)?).activation(self.activation))
    }
}

impl Op for Swiglu {
    type Saved = ();

    fn name(&self) -> &'static str {
        "swiglu"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![Argument::float("gate", &self.gate), Argument::float("up", &self.up)]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let mut y = call.like(&self.gate)?;
        op.forward(y.view_mut()?).run(call.stream)?;
        Ok((vec![y], ()))
    }

    fn backward(&self, call: &Call, _: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let (mut dgate, mut dup) = (call.like(&self.gate)?, call.like(&self.up)?);
        self.borrowed(call)?.backward(call.view(&from.dy)?, dgate.view_mut()?, dup.view_mut()?).run(call.stream)?;
        Ok(vec![Some(dgate), Some(dup)])
    }
}
