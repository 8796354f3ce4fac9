use super::prelude::*;
use super::{Activation, GateLayout};

/// The arguments of [`moe`](crate::moe).
#[derive(Clone, Debug)]
#[must_use]
pub struct Moe {
    x: Tensor,
    gate: Tensor,
    up: Tensor,
    down: Tensor,
    top_k: usize,
    activation: Activation,
    glu: Option<GateLayout>,
    up_bias: Option<Tensor>,
    down_bias: Option<Tensor>,
}

impl Moe {
    /// SwiGLU experts whose gate and up are interleaved. `x` is `[..., width]`, the router `gate` is `[experts, width]`,
    /// `up` is `[experts, 2 · inner, width]`, and `down` is `[experts, outputs, inner]`. They share a dtype.
    pub fn new(x: &Tensor, gate: &Tensor, up: &Tensor, down: &Tensor, top_k: usize) -> Self {
        Self {
            x: x.clone(),
            gate: gate.clone(),
            up: up.clone(),
            down: down.clone(),
            top_k,
            activation: Activation::Silu,
            glu: Some(GateLayout::Interleaved),
            up_bias: None,
            down_bias: None,
        }
    }

    setters! {
        /// Replaces SiLU.
        activation: Activation;
        /// Says how gate and up are packed, or with `None` that there is no gate and `up` has `inner` rows.
        glu: Some(GateLayout);
        /// Adds a bias `[experts, rows of up]`.
        up_bias: Some(&Tensor);
        /// Adds a bias `[experts, outputs]`.
        down_bias: Some(&Tensor);
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::Moe<'a>> {
        Ok(ops::Moe::new(
            call.view(&self.x)?,
            call.view(&self.gate)?,
            call.view(&self.up)?,
            call.view(&self.down)?,
            self.top_k,
        )
        .activation(self.activation)
        .glu(self.glu)
        .up_bias(call.optional(&self.up_bias)?)
        .down_bias(call.optional(&self.down_bias)?))
    }
}

impl Op for Moe {
    type Saved = ops::MoeSaved;

    fn name(&self) -> &'static str {
        "moe"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![
            Argument::float("x", &self.x),
            Argument::float("gate", &self.gate),
            Argument::float("up", &self.up),
            Argument::float("down", &self.down),
            Argument::float("up_bias", &self.up_bias),
            Argument::float("down_bias", &self.down_bias),
        ]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let mut y = call.output(self.x.dtype(), &op.output_shape()?)?;
        let saved = op.forward(y.view_mut()?).run(call.stream)?;
        let copy = |view: xma::View, dtype| {
            let mut output = call.output(dtype, view.shape())?;
            ops::CopyInto::new(view, output.view_mut()?).run(call.stream).map(|()| output)
        };
        Ok((vec![y, copy(saved.router_logits(), DType::F32)?, copy(saved.experts(), DType::U32)?], saved))
    }

    fn backward(&self, call: &Call, saved: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let mut dx = call.like(&self.x)?;
        let mut dgate = call.wanted(&self.gate)?;
        let (mut dup, mut ddown) = (call.wanted(&self.up)?, call.wanted(&self.down)?);
        let (mut dup_bias, mut ddown_bias) = (call.wanted(&self.up_bias)?, call.wanted(&self.down_bias)?);
        self.borrowed(call)?
            .backward(call.view(&from.dy)?, saved, dx.view_mut()?)
            .drouter_logits(call.optional(&from.dsecond)?)
            .dgate(optional_mut(&mut dgate)?, Write::Set)
            .dup(optional_mut(&mut dup)?, Write::Set)
            .ddown(optional_mut(&mut ddown)?, Write::Set)
            .dup_bias(optional_mut(&mut dup_bias)?, Write::Set)
            .ddown_bias(optional_mut(&mut ddown_bias)?, Write::Set)
            .run(call.stream)?;
        Ok(vec![Some(dx), dgate, dup, ddown, dup_bias, ddown_bias])
    }
}
