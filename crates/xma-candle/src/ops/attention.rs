use super::prelude::*;

/// The arguments of [`attention`](crate::attention).
#[derive(Clone, Debug)]
#[must_use]
pub struct Attention {
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Option<Tensor>,
    cu_seqlens_k: Option<Tensor>,
    causal: bool,
    scale: Option<f32>,
    window: Option<usize>,
    softcap: Option<f32>,
    alibi_slopes: Option<Tensor>,
    position_offsets: Option<[usize; 2]>,
}

impl Attention {
    /// `q` is `[batch, queries, heads, key]`, `k` is `[batch, keys, kv_heads, key]`, and `v` is
    /// `[batch, keys, kv_heads, value]`. They share a dtype, and `kv_heads` divides `heads`.
    pub fn new(q: &Tensor, k: &Tensor, v: &Tensor) -> Self {
        Self {
            q: q.clone(),
            k: k.clone(),
            v: v.clone(),
            cu_seqlens_q: None,
            cu_seqlens_k: None,
            causal: false,
            scale: None,
            window: None,
            softcap: None,
            alibi_slopes: None,
            position_offsets: None,
        }
    }

    setters! {
        /// Packs the queries end to end, as `[tokens, heads, key]`, at these `[sequences + 1]` offsets. Needs
        /// [`cu_seqlens_k`](Self::cu_seqlens_k) too.
        cu_seqlens_q: Some(&Tensor);
        /// Packs the keys and values end to end.
        cu_seqlens_k: Some(&Tensor);
        /// Hides the keys that come after each query.
        causal: bool;
        /// Scales the scores by this in place of `1 / √key`.
        scale: Some(f32);
        /// Shows each query only the keys that are fewer than this many positions away.
        window: Some(usize);
        /// Bounds the scaled scores by `softcap · tanh(score / softcap)`.
        softcap: Some(f32);
        /// Lowers each score by its head's slope times the key's distance. The slopes, `[heads]`, get no gradient.
        alibi_slopes: Some(&Tensor);
        /// Places each sequence's first query and first key at these positions. Otherwise its last ones line up.
        position_offsets: Some([usize; 2]);
    }

    fn borrowed<'a>(&self, call: &'a Call) -> Result<ops::Attention<'a>> {
        Ok(ops::Attention::new(call.view(&self.q)?, call.view(&self.k)?, call.view(&self.v)?)
            .cu_seqlens_q(call.optional(&self.cu_seqlens_q)?)
            .cu_seqlens_k(call.optional(&self.cu_seqlens_k)?)
            .causal(self.causal)
            .scale(self.scale)
            .window(self.window)
            .softcap(self.softcap)
            .alibi_slopes(call.optional(&self.alibi_slopes)?)
            .position_offsets(self.position_offsets))
    }
}

impl Op for Attention {
    type Saved = ();

    fn name(&self) -> &'static str {
        "attention"
    }

    fn arguments(&self) -> Vec<Argument<'_>> {
        vec![
            Argument::float("q", &self.q),
            Argument::float("k", &self.k),
            Argument::float("v", &self.v),
            Argument::index("cu_seqlens_q", &self.cu_seqlens_q),
            Argument::index("cu_seqlens_k", &self.cu_seqlens_k),
            Argument::constant("alibi_slopes", &self.alibi_slopes),
        ]
    }

    fn forward(&self, call: &Call) -> Result<(Vec<Output>, Self::Saved)> {
        let op = self.borrowed(call)?;
        let shape = op.output_shape()?;
        let mut y = call.output(self.q.dtype(), &shape)?;
        let mut lse = call.output(DType::F32, &shape[..shape.len() - 1])?;
        op.forward(y.view_mut()?).lse(lse.view_mut()?).run(call.stream)?;
        Ok((vec![y, lse], ()))
    }

    fn backward(&self, call: &Call, _: &Self::Saved, from: &Upstream) -> Result<Vec<Option<Output>>> {
        let (mut dq, mut dk, mut dv) = (call.like(&self.q)?, call.like(&self.k)?, call.like(&self.v)?);
        let (y, lse) = (call.view(&from.outputs[0])?, call.view(&from.outputs[1])?);
        self.borrowed(call)?
            .backward(call.view(&from.dy)?, y, lse, dq.view_mut()?, dk.view_mut()?, dv.view_mut()?)
            .dlse(call.optional(&from.dsecond)?)
            .run(call.stream)?;
        Ok(vec![Some(dq), Some(dk), Some(dv)])
    }
}
