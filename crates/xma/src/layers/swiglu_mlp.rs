use super::{Initializer, Linear, Module, Parameter};
use crate::{Result, SwigluMlpOutput, Tensor, View, Write, ops};

/// `y = (silu(gate) · up) Wᵀ`, where `gate` and `up` are the two halves of one projection of `x`.
#[derive(Debug)]
pub struct SwigluMlp {
    input_projection: Linear,
    output_projection: Linear,
}

/// What [`SwigluMlp::backward`] needs.
#[derive(Debug)]
pub struct SwigluMlpContext {
    x: Tensor,
    hidden: Tensor,
}

module!(SwigluMlp { own: [], optional: [], inner: [input_projection, output_projection] });

fn op<'a>(x: View<'a>, packed: View<'a>, w3: View<'a>) -> Result<ops::SwigluMlp<'a>> {
    let (w1, w2) = packed.split(0, packed.shape()[0] / 2)?;
    Ok(ops::SwigluMlp::new(x, w1, w2, w3))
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
        let op = op(x.view(), self.input_projection.weight.value(), self.output_projection.weight.value())?;
        let SwigluMlpOutput { y, hidden } = crate::swiglu_mlp(self.input_projection.stream(), op)?;
        Ok((y, SwigluMlpContext { x, hidden }))
    }

    /// Returns the gradient of `x`.
    pub fn backward(&mut self, context: SwigluMlpContext, dy: View<'_>) -> Result<Tensor> {
        let (SwigluMlpContext { x, hidden }, stream) = (context, &self.input_projection.stream().clone());
        let mut dx = Tensor::empty(stream, x.dtype(), x.shape())?;
        self.input_projection.weight.accumulate(|packed, dpacked, write| {
            self.output_projection.weight.accumulate(|w3, dw3, w3_write| {
                let (dw1, dw2) = dpacked.split(0, packed.shape()[0] / 2)?;
                let backward = op(x.view(), packed, w3)?.backward(dy, hidden.view()).dx(dx.view_mut(), Write::Set);
                backward.dw1(dw1, write).dw2(dw2, write).dw3(dw3, w3_write).run(stream)
            })
        })?;
        Ok(dx)
    }
}
