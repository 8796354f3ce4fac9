use super::prelude::*;

/// The arguments of [`linear_attention`](crate::linear_attention).
#[derive(Clone, Debug)]
#[must_use]
pub struct LinearAttention {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    state: Option<Tensor>,
    cu_seqlens: Option<Tensor>,
    scale: Option<f32>,
}

impl LinearAttention {
    /// `q` and `k` are `[batch, length, heads, key]`, and `v` is `[batch, length, heads, value]`. They share a dtype.
    pub fn new(q: &Tensor, k: &Tensor, v: &Tensor) -> Self {
        Self { q: q.clone(), k: k.clone(), v: v.clone(), state: None, cu_seqlens: None, scale: None }
    }

    setters! {
        /// Starts from this state, `[sequences, heads, key, value]`, in place of zeros.
        state: Some(&Tensor);
        /// Packs sequences end to end; see [`M2Rnn::cu_seqlens`](super::M2Rnn::cu_seqlens).
        cu_seqlens: Some(&Tensor);
        /// Scales the outputs by this in place of `1 / √key`.
        scale: Some(f32);
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::LinearAttention<'a>> {
        Ok(ops::LinearAttention::new(call.view(&self.q)?, call.view(&self.k)?, call.view(&self.v)?)
            .state(call.optional(&self.state)?)
            .cu_seqlens(call.optional(&self.cu_seqlens)?)
            .scale(self.scale))
    }
}

impl Op for LinearAttention {
    type Saved = ();

    fn name(&self) -> &'static str {
        "linear_attention"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![
            Argument::float("q", &self.q),
            Argument::float("k", &self.k),
            Argument::float("v", &self.v),
            Argument::float("state", &self.state),
            Argument::index("cu_seqlens", &self.cu_seqlens),
        ]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let mut y = call.output(self.q.dtype(), &op.output_shape()?)?;
        let mut final_state = call.output(DType::F32, &op.shape()?.state())?;
        op.forward(y.view_mut()?).final_state(final_state.view_mut()?).run(call.stream)?;
        Ok((vec![y, final_state], ()))
    }

    fn backward(&self, call: &Call, _: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let (mut dq, mut dk, mut dv) = (call.like(&self.q)?, call.like(&self.k)?, call.like(&self.v)?);
        let mut dstate = call.wanted(&self.state)?;
        self.borrowed(call)?
            .backward(call.view(&from.dy)?, dq.view_mut()?, dk.view_mut()?, dv.view_mut()?)
            .dfinal_state(call.optional(&from.dsecond)?)
            .dstate(optional_mut(&mut dstate)?)
            .run(call.stream)?;
        Ok(vec![Some(dq), Some(dk), Some(dv), dstate])
    }
}
