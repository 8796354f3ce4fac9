use super::prelude::*;

/// The arguments of [`router_loss`](crate::router_loss).
#[derive(Clone, Debug)]
#[must_use]
pub struct RouterLoss {
    logits: Tensor,
    experts: Tensor,
}

impl RouterLoss {
    /// `logits` is `[..., experts]`, and `experts` holds the choices, `[..., top_k]`.
    pub fn new(logits: &Tensor, experts: &Tensor) -> Self {
        Self { logits: logits.clone(), experts: experts.clone() }
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::RouterLoss<'a>> {
        Ok(ops::RouterLoss::new(call.view(&self.logits)?, call.view(&self.experts)?))
    }
}

impl Op for RouterLoss {
    type Saved = ();

    fn name(&self) -> &'static str {
        "router_loss"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![Argument::float("logits", &self.logits), Argument::index("experts", &self.experts)]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let mut y = call.output(DType::F32, &[2])?;
        op.forward(y.view_mut()?).run(call.stream)?;
        Ok((vec![y], ()))
    }

    fn backward(&self, call: &Call, _: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let mut dlogits = call.like(&self.logits)?;
        self.borrowed(call)?.backward(call.view(&from.dy)?, dlogits.view_mut()?).run(call.stream)?;
        Ok(vec![Some(dlogits)])
    }
}
