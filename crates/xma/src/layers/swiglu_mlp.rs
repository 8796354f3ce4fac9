use super::{Initializer, Linear, LinearContext, Module, Parameter};
use crate::ops::{GateLayout, SwigluPacked};
use crate::{Result, Tensor, View};

/// `y = (silu(gate) · up) Wᵀ`, where `gate` and `up` are the two halves of one projection of `x`.
#[derive(Debug)]
pub struct SwigluMlp {
    input_projection: Linear,
    output_projection: Linear,
}

/// What [`SwigluMlp::backward`] needs.
#[derive(Debug)]
pub struct SwigluMlpContext {
    input: LinearContext,
    projected: Tensor,
    output: LinearContext,
}

module!(SwigluMlp { own: [], optional: [], inner: [input_projection, output_projection] });

fn gated(projected: &Tensor) -> SwigluPacked<'_> {
    SwigluPacked::new(projected.view()).layout(GateLayout::Halves)
}

impl SwigluMlp {
    /// A block with no biases, from `width` through `hidden` and back.
    pub fn new(initializer: &mut Initializer, width: usize, hidden: usize) -> Result<Self> {
        Ok(Self {
            input_projection: Linear::new(initializer, width, hidden.saturating_mul(2))?,
            output_projection: Linear::new(initializer, hidden, width)?,
        })
    }

    /// Maps `[..., width]` to the same shape.
    pub fn forward(&self, x: Tensor) -> Result<(Tensor, SwigluMlpContext)> {
        let (projected, input) = self.input_projection.forward(x)?;
        let hidden = crate::swiglu_packed(projected.stream(), gated(&projected))?;
        let (y, output) = self.output_projection.forward(hidden)?;
        Ok((y, SwigluMlpContext { input, projected, output }))
    }

    /// Returns the gradient of `x`.
    pub fn backward(&mut self, context: SwigluMlpContext, dy: View<'_>) -> Result<Tensor> {
        let SwigluMlpContext { input, projected, output } = context;
        let dhidden = self.output_projection.backward(output, dy)?;
        let mut dprojected = Tensor::empty(projected.stream(), projected.dtype(), projected.shape())?;
        gated(&projected).backward(dhidden.view(), dprojected.view_mut()).run(projected.stream())?;
        self.input_projection.backward(input, dprojected.view())
    }
}
