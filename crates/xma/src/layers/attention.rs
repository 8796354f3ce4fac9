use super::*;
use crate::{AttentionOutput, Error, Result, Tensor, View, ops};

const NAME: &str = "attention";

/// How an [`Attention`] layer turns its queries and keys; see [`ops::Rope`].
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct RotaryConfig {
    /// The base of the frequencies.
    pub theta: f64,
    /// How many elements of a head turn. All, if absent.
    pub rotary_dim: Option<usize>,
    /// Whether neighbours make a pair.
    pub interleaved: bool,
}

impl RotaryConfig {
    /// Whole heads, paired by halves.
    pub fn new(theta: f64) -> Self {
        Self { theta, rotary_dim: None, interleaved: false }
    }

    fn at(self, positions: View<'_>) -> ops::Rotary<'_> {
        ops::Rotary::new(positions).theta(self.theta).rotary_dim(self.rotary_dim).interleaved(self.interleaved)
    }
}

/// The sizes and options of an [`Attention`] layer.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttentionConfig {
    /// The width of `x`.
    pub input_size: usize,
    /// The width of `y`.
    pub output_size: usize,
    /// Heads of `q`.
    pub heads: usize,
    /// Heads of `k` and `v`. It must divide `heads`.
    pub kv_heads: usize,
    /// The size of a head of `q` and `k`.
    pub key_size: usize,
    /// The size of a head of `v`.
    pub value_size: usize,
    /// Whether both projections have a bias.
    pub bias: bool,
    /// See [`ops::Attention::causal`].
    pub causal: bool,
    /// See [`ops::Attention::window`].
    pub window: Option<usize>,
    /// See [`ops::Attention::softcap`].
    pub softcap: Option<f32>,
    /// Without it, only the mask tells positions apart.
    pub rotary: Option<RotaryConfig>,
}

impl AttentionConfig {
    /// Causal, from `width` to `width` through `heads` heads that share nothing, with rope at a `theta` of 10000.
    pub fn new(width: usize, heads: usize, head_size: usize) -> Self {
        Self {
            input_size: width,
            output_size: width,
            heads,
            kv_heads: heads,
            key_size: head_size,
            value_size: head_size,
            bias: false,
            causal: true,
            window: None,
            softcap: None,
            rotary: Some(RotaryConfig::new(10000.0)),
        }
    }

    /// The columns of the queries and keys, which rope turns in one pass.
    fn scored_width(&self) -> usize {
        (self.heads + self.kv_heads) * self.key_size
    }
}

/// The arguments of [`Attention::forward`].
#[derive(Debug)]
#[non_exhaustive]
pub struct AttentionInput {
    /// `[batch, length, input_size]`, or `[tokens, input_size]` with `cu_seqlens`.
    pub x: Tensor,
    /// i32 or i64, one for each token, for rope. If absent they count up, and are copied from the host, which a graph
    /// cannot capture. Only their differences matter, so that suits packed sequences too.
    pub positions: Option<Tensor>,
    /// See [`ops::Attention::cu_seqlens_q`].
    pub cu_seqlens: Option<Tensor>,
}

impl AttentionInput {
    /// A batch whose positions count from 0.
    pub fn new(x: Tensor) -> Self {
        Self { x, positions: None, cu_seqlens: None }
    }

    /// Gives each token's position.
    pub fn positions(self, positions: impl Into<Option<Tensor>>) -> Self {
        Self { positions: positions.into(), ..self }
    }

    /// Packs sequences end to end.
    pub fn cu_seqlens(self, cu_seqlens: impl Into<Option<Tensor>>) -> Self {
        Self { cu_seqlens: cu_seqlens.into(), ..self }
    }

    fn tokens(&self) -> &[usize] {
        &self.x.shape()[..self.x.shape().len() - 1]
    }

    fn counting_positions(&self) -> Result<Tensor> {
        let length = self.tokens()[self.tokens().len() - 1];
        let counted = Tensor::from_slice(self.x.stream(), &[length], &Vec::from_iter(0..length as i64))?;
        counted.view().broadcast_to(self.tokens())?.to_tensor()
    }
}

/// Self-attention: a projection that is split into `q`, `k` and `v`, rope, [`ops::Attention`], and a projection.
#[derive(Debug)]
pub struct Attention {
    config: AttentionConfig,
    input_projection: Linear,
    output_projection: Linear,
}

/// What [`Attention::backward`] needs.
#[derive(Debug)]
pub struct AttentionContext {
    config: AttentionConfig,
    input: AttentionInput,
    projected: Tensor,
    /// The queries and keys after rope.
    turned: Option<Tensor>,
    attended: AttentionOutput,
}

module!(Attention { own: [], optional: [], inner: [input_projection, output_projection] });

/// A projection, or its gradient, as the heads of the queries and keys, and those of the values.
macro_rules! cut {
    ($config:expr, $tokens:expr, $projected:expr) => {{
        let (scored, v) = $projected.split($tokens.len(), $config.scored_width())?;
        (
            scored.reshape(&[$tokens, &[$config.heads + $config.kv_heads, $config.key_size]].concat())?,
            v.reshape(&[$tokens, &[$config.kv_heads, $config.value_size]].concat())?,
        )
    }};
}

impl Attention {
    /// A layer that is ready to train.
    pub fn new(initializer: &mut Initializer, config: AttentionConfig) -> Result<Self> {
        let AttentionConfig { input_size, output_size, heads, kv_heads, key_size, value_size, .. } = config;
        check_sizes(NAME, &named![input_size, output_size, heads, kv_heads, key_size, value_size])?;
        if !heads.is_multiple_of(kv_heads) {
            let expected = format!("a divisor of `heads`, {heads}");
            return Err(Error::invalid_argument(NAME, "kv_heads", format!("value {kv_heads}"), expected));
        }
        let mut projection = |inputs: usize, outputs: usize| -> Result<_> {
            let weight = initializer.uniform(&[outputs, inputs], 0.5 / (inputs as f32).sqrt())?;
            let bias = config.bias.then(|| initializer.in_f32(&[outputs], |_, _| 0.0)).transpose()?;
            Ok(Linear::from_parameters(weight, bias))
        };
        Ok(Self {
            config,
            input_projection: projection(input_size, config.scored_width() + kv_heads * value_size)?,
            output_projection: projection(heads * value_size, output_size)?,
        })
    }

    /// Returns `[..., output_size]`.
    pub fn forward(&self, mut input: AttentionInput) -> Result<(Tensor, AttentionContext)> {
        let (config, stream) = (self.config, self.input_projection.stream());
        if input.x.shape().len() != if input.cu_seqlens.is_some() { 2 } else { 3 } {
            let expected = "[batch, length, input_size], or [tokens, input_size] with `cu_seqlens`";
            return Err(Error::invalid_argument(NAME, "x", format!("shape {:?}", input.x.shape()), expected));
        }
        let projected = crate::linear(stream, self.input_projection.op(input.x.view()))?;
        if config.rotary.is_some() && input.positions.is_none() {
            input.positions = Some(input.counting_positions()?);
        }
        let (scored, v) = cut!(config, input.tokens(), projected.view());
        let turned = self.rope(scored, &input).map(|op| crate::rope(stream, op)).transpose()?;
        let attended = crate::attention(stream, self.op(turned.as_ref().map_or(scored, Tensor::view), v, &input)?)?;
        let y = crate::linear(stream, self.output_projection.op(projected::joined(&attended.y)?))?;
        Ok((y, AttentionContext { config, input, projected, turned, attended }))
    }

    /// Returns the gradient of `x`.
    pub fn backward(&mut self, context: AttentionContext, dy: View<'_>) -> Result<Tensor> {
        let AttentionContext { config, input, projected, turned, attended: AttentionOutput { y, lse } } = context;
        if config != self.config {
            return Err(Error::invalid_argument(NAME, "context", "another layer's context", "this layer's"));
        }
        let (stream, tokens) = (&self.input_projection.stream().clone(), input.tokens());
        let dattended = self.output_projection.backward_at(projected::joined(&y)?, dy)?.reshape(y.shape())?;
        let like = |tensor: &Tensor| Tensor::empty(stream, tensor.dtype(), tensor.shape());
        let (mut dprojected, mut dturned) = (like(&projected)?, turned.as_ref().map(like).transpose()?);
        let (scored, v) = cut!(config, tokens, projected.view());
        let (mut dscored, dv) = cut!(config, tokens, dprojected.view_mut());

        let (dq, dk) =
            dturned.as_mut().map_or(dscored.reborrow(), Tensor::view_mut).split(tokens.len(), config.heads)?;
        let op = self.op(turned.as_ref().map_or(scored, Tensor::view), v, &input)?;
        op.backward(dattended.view(), y.view(), lse.view(), dq, dk, dv).run(stream)?;
        if let Some((rope, dturned)) = self.rope(scored, &input).zip(dturned.as_ref()) {
            rope.backward(dturned.view(), dscored).run(stream)?;
        }
        self.input_projection.backward_at(input.x.view(), dprojected.view())
    }

    fn rope<'a>(&self, scored: View<'a>, input: &'a AttentionInput) -> Option<ops::Rope<'a>> {
        Some(ops::Rope::new(scored, self.config.rotary?.at(input.positions.as_ref()?.view())))
    }

    fn op<'a>(&self, scored: View<'a>, v: View<'a>, input: &'a AttentionInput) -> Result<ops::Attention<'a>> {
        let AttentionConfig { heads, causal, window, softcap, .. } = self.config;
        let ((q, k), offsets) =
            (scored.split(input.tokens().len(), heads)?, input.cu_seqlens.as_ref().map(Tensor::view));
        let op = ops::Attention::new(q, k, v).cu_seqlens_q(offsets).cu_seqlens_k(offsets);
        Ok(op.causal(causal).window(window).softcap(softcap))
    }
}
