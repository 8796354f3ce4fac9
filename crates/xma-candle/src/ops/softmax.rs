use super::prelude::*;

/// The arguments of [`softmax`](crate::softmax).
#[derive(Clone, Debug)]
#[must_use]
pub struct Softmax {
    x: Tensor,
    multiplier: f32,
}

impl Softmax {
    /// `x` is `[..., width]`.
    pub fn new(x: &Tensor) -> Self {
        Self { x: x.clone(), multiplier: 1.0 }
    }

    setters! {
        /// Scales the logits.
        multiplier: f32;
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::Softmax<'a>> {
        Ok(ops::Softmax::new(call.view(&self.x)?).multiplier(self.multiplier))
    }
}

impl Op for Softmax {
    type Saved = ();

    fn name(&self) -> &'static str {
        "softmax"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![Argument::float("x", &self.x)]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let mut y = call.like(&self.x)?;
        op.forward(y.view_mut()?).run(call.stream)?;
        Ok((vec![y], ()))
    }

    fn backward(&self, call: &Call, _: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let mut dx = call.like(&self.x)?;
        self.borrowed(call)?
            .backward(call.view(&from.dy)?, call.view(&from.outputs[0])?, dx.view_mut()?)
            .run(call.stream)?;
        Ok(vec![Some(dx)])
    }
}
