use super::prelude::*;

/// The arguments of [`rnn`](crate::rnn).
#[derive(Clone, Debug)]
#[must_use]
pub struct Rnn {
    x: Tensor,
    weight: Tensor,
    state: Option<Tensor>,
    cu_seqlens: Option<Tensor>,
    gradient_clipping: Option<f32>,
}

impl Rnn {
    /// `x` is `[batch, length, heads, size]`, and `weight` is `[heads, size, size]`.
    pub fn new(x: &Tensor, weight: &Tensor) -> Self {
        Self { x: x.clone(), weight: weight.clone(), state: None, cu_seqlens: None, gradient_clipping: None }
    }

    setters! {
        /// Starts from this state, `[sequences, heads, size]`, in place of zeros.
        state: Some(&Tensor);
        /// Packs sequences end to end; see [`M2Rnn::cu_seqlens`](super::M2Rnn::cu_seqlens).
        cu_seqlens: Some(&Tensor);
        /// Clamps each element of the gradient of the state to this magnitude, at every step.
        gradient_clipping: Some(f32);
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::Rnn<'a>> {
        Ok(ops::Rnn::new(call.view(&self.x)?, call.view(&self.weight)?)
            .state(call.optional(&self.state)?)
            .cu_seqlens(call.optional(&self.cu_seqlens)?)
            .gradient_clipping(self.gradient_clipping))
    }
}

impl Op for Rnn {
    type Saved = ();

    fn name(&self) -> &'static str {
        "rnn"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![
            Argument::float("x", &self.x),
            Argument::float("weight", &self.weight),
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
        let (mut dweight, mut dstate) = (call.wanted(&self.weight)?, call.wanted(&self.state)?);
        self.borrowed(call)?
            .backward(call.view(&from.dy)?, call.view(&from.outputs[0])?, dx.view_mut()?)
            .dweight(optional_mut(&mut dweight)?, Write::Set)
            .dfinal_state(call.optional(&from.dsecond)?)
            .dstate(optional_mut(&mut dstate)?)
            .run(call.stream)?;
        Ok(vec![Some(dx), dweight, dstate])
    }
}
