use super::prelude::*;

/// The arguments of [`rmsnorm`](crate::rmsnorm).
#[derive(Clone, Debug)]
#[must_use]
pub struct RmsNorm {
    x: Tensor,
    eps: f32,
    weight: Option<Tensor>,
    pub(crate) residual: Option<Tensor>,
    multiplier: f32,
    weight_offset: f32,
}

impl RmsNorm {
    /// Normalises the rows of `x`, which is `[..., width]`. `eps` is added to the mean square.
    pub fn new(x: &Tensor, eps: f32) -> Self {
        Self { x: x.clone(), eps, weight: None, residual: None, multiplier: 1.0, weight_offset: 0.0 }
    }

    setters! {
        /// Scales each column of the result by a `[width]` weight.
        weight: Some(&Tensor);
        /// Adds a residual of the shape of `x` first, which makes this `fused_residual_add_rmsnorm`.
        residual: Some(&Tensor);
        /// Scales `x` before the residual is added.
        multiplier: f32;
        /// Adds a number to the weight: 1 in Gemma.
        weight_offset: f32;
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::RmsNorm<'a>> {
        Ok(ops::RmsNorm::new(call.view(&self.x)?, self.eps)
            .weight(call.optional(&self.weight)?)
            .residual(call.optional(&self.residual)?)
            .multiplier(self.multiplier)
            .weight_offset(self.weight_offset))
    }
}

impl Op for RmsNorm {
    type Saved = xma::Tensor;

    fn name(&self) -> &'static str {
        if self.residual.is_some() { "fused_residual_add_rmsnorm" } else { "rmsnorm" }
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![
            Argument::float("x", &self.x),
            Argument::float("weight", &self.weight),
            Argument::float("residual", &self.residual),
        ]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let (op, shape) = (self.borrowed(call)?, self.x.dims());
        let mut y = call.like(&self.x)?;
        let mut sum = self.residual.as_ref().map(|residual| call.output(residual.dtype(), shape)).transpose()?;
        let mut rstd = xma::Tensor::empty(call.stream, xma::DType::F32, &shape[..shape.len().saturating_sub(1)])?;
        op.forward(y.view_mut()?).rstd(rstd.view_mut()).sum(optional_mut(&mut sum)?).run(call.stream)?;
        Ok(([y].into_iter().chain(sum).collect(), rstd))
    }

    fn backward(&self, call: &Call, saved: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let mut dx = call.like(&self.x)?;
        let (mut dweight, mut dresidual) = (call.wanted(&self.weight)?, call.wanted(&self.residual)?);
        self.borrowed(call)?
            .backward(call.view(&from.dy)?, saved.view(), dx.view_mut()?)
            .dsum(call.optional(&from.dsecond)?)
            .dresidual(optional_mut(&mut dresidual)?)
            .dweight(optional_mut(&mut dweight)?, Write::Set)
            .run(call.stream)?;
        Ok(vec![Some(dx), dweight, dresidual])
    }
}
