use xma::ops::LossOptions;

use super::Reduction;
use super::cross_entropy::loss_setters;
use super::prelude::*;

/// The arguments of [`fused_linear_cross_entropy`](crate::fused_linear_cross_entropy).
#[derive(Clone, Debug)]
#[must_use]
pub struct FusedLinearCrossEntropy {
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    scratch_budget: usize,
    allow_tf32: bool,
    options: LossOptions,
}

impl FusedLinearCrossEntropy {
    /// The mean loss, ignoring labels of -100. `x` is `[..., width]`, `weight` is `[classes, width]` of the same dtype, and
    /// `labels` is `[...]`.
    pub fn new(x: &Tensor, weight: &Tensor, labels: &Tensor) -> Self {
        Self {
            x: x.clone(),
            weight: weight.clone(),
            labels: labels.clone(),
            scratch_budget: 1 << 30,
            allow_tf32: false,
            options: LossOptions::default(),
        }
    }

    loss_setters!();

    setters! {
        /// Limits the bytes that logits and their gradients take at once. 1 GiB by default.
        scratch_budget: usize;
        /// Lets f32 operands be rounded to TF32.
        allow_tf32: bool;
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::FusedLinearCrossEntropy<'a>> {
        Ok(ops::FusedLinearCrossEntropy::new(call.view(&self.x)?, call.view(&self.weight)?, call.view(&self.labels)?)
            .scratch_budget(self.scratch_budget)
            .allow_tf32(self.allow_tf32)
            .frozen_x(!self.x.track_op())
            .frozen_weight(!self.weight.track_op())
            .options(self.options))
    }
}

impl Op for FusedLinearCrossEntropy {
    type Saved = Option<xma::Tensor>;

    fn name(&self) -> &'static str {
        "fused_linear_cross_entropy"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![
            Argument::float("x", &self.x),
            Argument::float("weight", &self.weight),
            Argument::index("labels", &self.labels),
        ]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let mut loss = call.output(DType::F32, op.output_shape()?)?;
        let mut saved = call.saved(&[op.saved_len()])?;
        op.forward(loss.view_mut()?).saved(saved.as_mut().map(xma::Tensor::view_mut)).run(call.stream)?;
        Ok((vec![loss], saved))
    }

    fn backward(&self, call: &Call, saved: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let (mut dx, mut dweight) = (call.wanted(&self.x)?, call.wanted(&self.weight)?);
        self.borrowed(call)?
            .backward(call.view(&from.dy)?)
            .saved(saved.as_ref().map(xma::Tensor::view))
            .dx(optional_mut(&mut dx)?, Write::Set)
            .dweight(optional_mut(&mut dweight)?, Write::Set)
            .run(call.stream)?;
        Ok(vec![dx, dweight])
    }
}
