use super::prelude::*;

/// The arguments of [`route`](crate::route).
#[derive(Clone, Debug)]
#[must_use]
pub struct Route {
    logits: Tensor,
    top_k: usize,
}

impl Route {
    /// `logits` is `[..., experts]`.
    pub fn new(logits: &Tensor, top_k: usize) -> Self {
        Self { logits: logits.clone(), top_k }
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::Route<'a>> {
        Ok(ops::Route::new(call.view(&self.logits)?, self.top_k))
    }
}

impl Op for Route {
    type Saved = ();

    fn name(&self) -> &'static str {
        "route"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![Argument::float("logits", &self.logits)]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let shape = op.output_shape()?;
        let (mut weights, mut experts) = (call.output(DType::F32, &shape)?, call.output(DType::U32, &shape)?);
        op.forward(experts.view_mut()?, weights.view_mut()?).run(call.stream)?;
        Ok((vec![weights, experts], ()))
    }

    fn backward(&self, call: &Call, _: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let mut dlogits = call.like(&self.logits)?;
        self.borrowed(call)?
            .backward(call.view(&from.dy)?, call.view(&from.outputs[1])?, dlogits.view_mut()?)
            .run(call.stream)?;
        Ok(vec![Some(dlogits)])
    }
}
