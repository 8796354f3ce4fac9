use super::prelude::*;

/// The arguments of [`p_norm`](crate::p_norm).
#[derive(Clone, Debug)]
#[must_use]
pub struct PNorm {
    x: Tensor,
    p: f32,
    multiplier: f32,
}

impl PNorm {
    /// `x` is `[..., width]`. `p` is above 0, and may be infinite.
    pub fn new(x: &Tensor, p: f32) -> Self {
        Self { x: x.clone(), p, multiplier: 1.0 }
    }

    setters! {
        /// Scales `x`.
        multiplier: f32;
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::PNorm<'a>> {
        Ok(ops::PNorm::new(call.view(&self.x)?, self.p).multiplier(self.multiplier))
    }
}

impl Op for PNorm {
    type Saved = ();

    fn name(&self) -> &'static str {
        "p_norm"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![Argument::float("x", &self.x)]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let mut y = call.output(DType::F32, op.output_shape()?)?;
        op.forward(y.view_mut()?).run(call.stream)?;
        Ok((vec![y], ()))
    }

    fn backward(&self, call: &Call, _: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let mut dx = call.like(&self.x)?;
        self.borrowed(call)?.backward(call.view(&from.dy)?, dx.view_mut()?).run(call.stream)?;
        Ok(vec![Some(dx)])
    }
}
