use super::prelude::*;
use super::{Activation, GateLayout};

/// The arguments of [`swiglu_packed`](crate::swiglu_packed).
#[derive(Clone, Debug)]
#[must_use]
pub struct SwigluPacked {
    x: Tensor,
    layout: GateLayout,
    activation: Activation,
}

impl SwigluPacked {
    /// `x` is `[..., 2 · width]`, with gate and up interleaved.
    pub fn new(x: &Tensor) -> Self {
        Self { x: x.clone(), layout: GateLayout::Interleaved, activation: Activation::Silu }
    }

    setters! {
        /// Says how gate and up are packed.
        layout: GateLayout;
        /// Replaces SiLU.
        activation: Activation;
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::SwigluPacked<'a>> {
        Ok(ops::SwigluPacked::new(call.view(&self.x)?).layout(self.layout).activation(self.activation))
    }
}

impl Op for SwigluPacked {
    type Saved = ();

    fn name(&self) -> &'static str {
        "swiglu_packed"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![Argument::float("x", &self.x)]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let mut y = call.output(self.x.dtype(), &op.output_shape()?)?;
        op.forward(y.view_mut()?).run(call.stream)?;
        Ok((vec![y], ()))
    }

    fn backward(&self, call: &Call, _: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let mut dx = call.like(&self.x)?;
        self.borrowed(call)?.backward(call.view(&from.dy)?, dx.view_mut()?).run(call.stream)?;
        Ok(vec![Some(dx)])
    }
}
