use super::{Initializer, Module, Parameter};
use crate::{DType, Result, Tensor, View, ops};

/// RMS normalisation with a gain, after an optional residual is added.
#[derive(Debug)]
pub struct RmsNorm {
    weight: Parameter,
    eps: f32,
}

/// What [`RmsNorm::backward`] needs.
#[derive(Debug)]
pub struct RmsNormContext {
    sum: Tensor,
    rstd: Tensor,
    x_dtype: DType,
    had_residual: bool,
}

/// The results of [`RmsNorm::backward`].
#[derive(Debug)]
#[non_exhaustive]
pub struct RmsNormGradients {
    /// The gradient of `x`, in its dtype.
    pub dx: Tensor,
    /// The f32 gradient of the residual, if there was one.
    pub dresidual: Option<Tensor>,
}

module!(RmsNorm { own: [weight], optional: [], inner: [] });

impl RmsNormContext {
    /// `x + residual` in f32: the residual of the next normalisation.
    pub fn sum(&self) -> View<'_> {
        self.sum.view()
    }
}

impl RmsNorm {
    /// A layer whose gain starts at 1.
    pub fn new(initializer: &mut Initializer, width: usize, eps: f32) -> Result<Self> {
        Ok(Self { weight: initializer.in_f32(&[width], |_, _| 1.0)?, eps })
    }

    /// Normalises `x + residual` over the last axis, into the dtype of `x`.
    pub fn forward(&self, x: View<'_>, residual: Option<View<'_>>) -> Result<(Tensor, RmsNormContext)> {
        let (stream, shape) = (self.weight.stream(), x.shape());
        let mut y = Tensor::empty(stream, x.dtype(), shape)?;
        let mut sum = Tensor::empty(stream, DType::F32, shape)?;
        let mut rstd = Tensor::empty(stream, DType::F32, &shape[..shape.len().saturating_sub(1)])?;
        let op = ops::RmsNorm::new(x, self.eps).weight(self.weight.value()).residual(residual);
        op.forward(y.view_mut()).sum(sum.view_mut()).rstd(rstd.view_mut()).run(stream)?;
        Ok((y, RmsNormContext { sum, rstd, x_dtype: x.dtype(), had_residual: residual.is_some() }))
    }

    /// `dsum` is the gradient that later layers send to [`RmsNormContext::sum`].
    pub fn backward(
        &mut self,
        context: RmsNormContext,
        dy: View<'_>,
        dsum: Option<View<'_>>,
    ) -> Result<RmsNormGradients> {
        let (stream, shape) = (&self.weight.stream().clone(), context.sum.shape());
        let mut dx = Tensor::empty(stream, context.x_dtype, shape)?;
        let mut dresidual = context.had_residual.then(|| Tensor::empty(stream, DType::F32, shape)).transpose()?;
        self.weight.accumulate(|weight, dweight, write| {
            (ops::RmsNorm::new(context.sum(), self.eps).weight(weight))
                .backward(dy, context.rstd.view(), dx.view_mut())
                .x_is_sum(true)
                .dsum(dsum)
                .dresidual(dresidual.as_mut().map(Tensor::view_mut))
                .dweight(dweight, write)
                .run(stream)
        })?;
        Ok(RmsNormGradients { dx, dresidual })
    }
}
