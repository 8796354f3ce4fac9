use xma::ops::LossOptions;

use super::Reduction;
use super::prelude::*;

/// The builder methods of an op with a [`LossOptions`] field called `options`.
macro_rules! loss_setters {
    () => {
        loss_setters! {
            /// Chooses how the rows' losses are combined.
            reduction: Reduction;
            /// Scales the logits.
            multiplier: f32;
            /// Sets the label of rows that have no loss and no gradient.
            ignore_index: i64;
            /// Spreads this share of the target over all classes.
            label_smoothing: f32;
            /// Adds this multiple of the squared log-sum-exp.
            z_loss: f32;
        }

        /// Bounds the scaled logits by `softcap · tanh(logit / softcap)`.
        pub fn softcap(mut self, softcap: impl Into<Option<f32>>) -> Self {
            self.options.softcap = softcap.into();
            self
        }
    };
    ($($(#[$doc:meta])* $name:ident: $type:ty;)+) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.options.$name = $name;
            self
        }
    )+};
}
pub(super) use loss_setters;

/// The arguments of [`cross_entropy`](crate::cross_entropy).
#[derive(Clone, Debug)]
#[must_use]
pub struct CrossEntropy {
    x: Tensor,
    labels: Tensor,
    options: LossOptions,
}

impl CrossEntropy {
    /// The mean loss of logits `[..., classes]` against labels `[...]`, ignoring labels of -100.
    pub fn new(x: &Tensor, labels: &Tensor) -> Self {
        Self { x: x.clone(), labels: labels.clone(), options: LossOptions::default() }
    }

    loss_setters!();

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::CrossEntropy<'a>> {
        Ok(ops::CrossEntropy::new(call.view(&self.x)?, call.view(&self.labels)?).options(self.options))
    }
}

impl Op for CrossEntropy {
    type Saved = xma::Tensor;

    fn name(&self) -> &'static str {
        "cross_entropy"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![Argument::float("x", &self.x), Argument::index("labels", &self.labels)]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let mut loss = call.output(DType::F32, op.output_shape()?)?;
        let mut saved = xma::Tensor::empty(call.stream, xma::DType::F32, &[op.saved_len()])?;
        op.forward(loss.view_mut()?).saved(saved.view_mut()).run(call.stream)?;
        Ok((vec![loss], saved))
    }

    fn backward(&self, call: &Call, saved: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let mut dx = call.like(&self.x)?;
        self.borrowed(call)?.backward(call.view(&from.dy)?, saved.view(), dx.view_mut()?).run(call.stream)?;
        Ok(vec![Some(dx)])
    }
}
