use super::prelude::*;

/// The arguments of [`m2rnn`](crate::m2rnn).
#[derive(Clone, Debug)]
#[must_use]
pub struct M2Rnn {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    weight: Tensor,
    forget: Tensor,
    state: Option<Tensor>,
    cu_seqlens: Option<Tensor>,
    gradient_clipping: Option<f32>,
}

impl M2Rnn {
    /// `q` and `k` are `[batch, length, heads, key]`, `v` is `[batch, length, heads, value]`, `weight` is
    /// `[heads, value, value]`, and `forget` is `[batch, length, heads]`. `q`, `k` and `v` share a dtype.
    pub fn new(q: &Tensor, k: &Tensor, v: &Tensor, weight: &Tensor, forget: &Tensor) -> Self {
        Self {
            q: q.clone(),
            k: k.clone(),
            v: v.clone(),
            weight: weight.clone(),
            forget: forget.clone(),
            state: None,
            cu_seqlens: None,
            gradient_clipping: None,
        }
    }

    setters! {
        /// Starts from this state, `[sequences, heads, key, value]`, in place of zeros.
        state: Some(&Tensor);
        /// Packs sequences end to end, so that tokens are `[tokens]` in place of `[batch, length]`. The offsets,
        /// `[sequences + 1]`, start at 0 and never fall. An empty sequence keeps its state, and tokens past the last
        /// offset get zeros.
        cu_seqlens: Some(&Tensor);
        /// Clamps each element of the gradient of the state to this magnitude, at every step.
        gradient_clipping: Some(f32);
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::M2Rnn<'a>> {
        Ok(ops::M2Rnn::new(
            call.view(&self.q)?,
            call.view(&self.k)?,
            call.view(&self.v)?,
            call.view(&self.weight)?,
            call.view(&self.forget)?,
        )
        .state(call.optional(&self.state)?)
        .cu_seqlens(call.optional(&self.cu_seqlens)?)
        .gradient_clipping(self.gradient_clipping))
    }
}

impl Op for M2Rnn {
    type Saved = Option<xma::Tensor>;

    fn name(&self) -> &'static str {
        "m2rnn"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![
            Argument::float("q", &self.q),
            Argument::float("k", &self.k),
            Argument::float("v", &self.v),
            Argument::float("weight", &self.weight),
            Argument::float("forget", &self.forget),
            Argument::float("state", &self.state),
            Argument::index("cu_seqlens", &self.cu_seqlens),
        ]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let mut y = call.output(self.q.dtype(), &op.output_shape()?)?;
        let mut final_state = call.output(DType::F32, &op.shape()?.state())?;
        let mut checkpoints = call.saved(&op.shape()?.checkpoints())?;
        op.forward(y.view_mut()?)
            .final_state(final_state.view_mut()?)
            .checkpoints(checkpoints.as_mut().map(xma::Tensor::view_mut))
            .run(call.stream)?;
        Ok((vec![y, final_state], checkpoints))
    }

    fn backward(&self, call: &Call, saved: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let (mut dq, mut dk) = (call.like(&self.q)?, call.like(&self.k)?);
        let (mut dv, mut dforget) = (call.like(&self.v)?, call.like(&self.forget)?);
        let (mut dweight, mut dstate) = (call.wanted(&self.weight)?, call.wanted(&self.state)?);
        self.borrowed(call)?
            .backward(call.view(&from.dy)?, dq.view_mut()?, dk.view_mut()?, dv.view_mut()?, dforget.view_mut()?)
            .checkpoints(saved.as_ref().map(xma::Tensor::view))
            .dweight(optional_mut(&mut dweight)?, Write::Set)
            .dfinal_state(call.optional(&from.dsecond)?)
            .dstate(optional_mut(&mut dstate)?)
            .run(call.stream)?;
        Ok(vec![Some(dq), Some(dk), Some(dv), dweight, Some(dforget), dstate])
    }
}
