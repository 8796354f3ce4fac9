use super::prelude::*;

/// The arguments of [`gru`](crate::gru).
#[derive(Clone, Debug)]
#[must_use]
pub struct Gru {
    x: Tensor,
    weight: Tensor,
    forget_x: Tensor,
    forget_weight: Tensor,
    reset_x: Tensor,
    reset_weight: Tensor,
    state: Option<Tensor>,
    cu_seqlens: Option<Tensor>,
    gradient_clipping: Option<f32>,
}

impl Gru {
    /// The three inputs are `[batch, length, heads, size]` and share a dtype. The weights are `[heads, size, size]`.
    pub fn new(
        x: &Tensor,
        weight: &Tensor,
        forget_x: &Tensor,
        forget_weight: &Tensor,
        reset_x: &Tensor,
        reset_weight: &Tensor,
    ) -> Self {
        Self {
            x: x.clone(),
            weight: weight.clone(),
            forget_x: forget_x.clone(),
            forget_weight: forget_weight.clone(),
            reset_x: reset_x.clone(),
            reset_weight: reset_weight.clone(),
            state: None,
            cu_seqlens: None,
            gradient_clipping: None,
        }
    }

    setters! {
        /// Starts from this state, `[sequences, heads, size]`, in place of zeros.
        state: Some(&Tensor);
        /// Packs sequences end to end; see [`M2Rnn::cu_seqlens`](super::M2Rnn::cu_seqlens).
        cu_seqlens: Some(&Tensor);
        /// Clamps each element of the gradient of the state to this magnitude, at every step.
        gradient_clipping: Some(f32);
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::Gru<'a>> {
        Ok(ops::Gru::new(
            call.view(&self.x)?,
            call.view(&self.weight)?,
            call.view(&self.forget_x)?,
            call.view(&self.forget_weight)?,
            call.view(&self.reset_x)?,
            call.view(&self.reset_weight)?,
        )
        .state(call.optional(&self.state)?)
        .cu_seqlens(call.optional(&self.cu_seqlens)?)
        .gradient_clipping(self.gradient_clipping))
    }
}

impl Op for Gru {
    type Saved = ();

    fn name(&self) -> &'static str {
        "gru"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![
            Argument::float("x", &self.x),
            Argument::float("weight", &self.weight),
            Argument::float("forget_x", &self.forget_x),
            Argument::float("forget_weight", &self.forget_weight),
            Argument::float("reset_x", &self.reset_x),
            Argument::float("reset_weight", &self.reset_weight),
            Argument::float("state", &self.state),
            Argument::index("cu_seqlens", &self.cu_seqlens),
        ]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let mut y = call.output(self.x.dtype(), &op.output_shape()?)?;
        let mut final_state = call.output(DType::F32, &op.shape()?.state())?;
        op.forward(y.view_mut()?).final_state(final_state.view_mut()?).run(call.stream)?;
        Ok((vec![y, final_state], ()))
    }

    fn backward(&self, call: &Call, _: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let mut dx = call.like(&self.x)?;
        let (mut dforget_x, mut dreset_x) = (call.like(&self.forget_x)?, call.like(&self.reset_x)?);
        let (mut dweight, mut dstate) = (call.wanted(&self.weight)?, call.wanted(&self.state)?);
        let (mut dforget_weight, mut dreset_weight) =
            (call.wanted(&self.forget_weight)?, call.wanted(&self.reset_weight)?);
        self.borrowed(call)?
            .backward(
                call.view(&from.dy)?,
                call.view(&from.outputs[0])?,
                dx.view_mut()?,
                dforget_x.view_mut()?,
                dreset_x.view_mut()?,
            )
            .dweight(optional_mut(&mut dweight)?, Write::Set)
            .dforget_weight(optional_mut(&mut dforget_weight)?, Write::Set)
            .dreset_weight(optional_mut(&mut dreset_weight)?, Write::Set)
            .dfinal_state(call.optional(&from.dsecond)?)
            .dstate(optional_mut(&mut dstate)?)
            .run(call.stream)?;
        Ok(vec![Some(dx), dweight, Some(dforget_x), dforget_weight, Some(dreset_x), dreset_weight, dstate])
    }
}
