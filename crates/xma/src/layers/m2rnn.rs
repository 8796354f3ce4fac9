use super::{Initializer, Linear, LinearContext, Module, Parameter};
use crate::ops::{self, Activate, Activation};
use crate::{DType, Error, Result, Tensor, View, ViewMut};

/// The sizes and options of an [`M2Rnn`] layer. Each number of heads must divide the largest.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct M2RnnConfig {
    /// The width of `x`.
    pub input_size: usize,
    /// The width of `y`.
    pub output_size: usize,
    /// Rows of a head's state.
    pub key_size: usize,
    /// Columns of a head's state.
    pub value_size: usize,
    /// Heads of `q`.
    pub query_heads: usize,
    /// Heads of `k`.
    pub key_heads: usize,
    /// Heads of `v`.
    pub value_heads: usize,
    /// Heads of the forget gate.
    pub forget_heads: usize,
    /// Heads of the state weight.
    pub weight_heads: usize,
    /// Whether both projections have a bias.
    pub bias: bool,
    /// Whether the forget gate goes through a sigmoid. Upstream XMA's does not.
    pub sigmoid_forget: bool,
    /// See [`ops::M2Rnn::gradient_clipping`].
    pub gradient_clipping: Option<f32>,
}

impl M2RnnConfig {
    /// From `width` to `width` through `heads` heads that share nothing, with no bias, sigmoid or clipping.
    pub fn new(width: usize, heads: usize, key_size: usize, value_size: usize) -> Self {
        Self {
            input_size: width,
            output_size: width,
            key_size,
            value_size,
            query_heads: heads,
            key_heads: heads,
            value_heads: heads,
            forget_heads: heads,
            weight_heads: heads,
            bias: false,
            sigmoid_forget: false,
            gradient_clipping: None,
        }
    }

    /// The heads and the size of `q`, `k` and `v`.
    fn parts(&self) -> [[usize; 2]; 3] {
        [[self.query_heads, self.key_size], [self.key_heads, self.key_size], [self.value_heads, self.value_size]]
    }

    /// The largest number of heads, if the sizes are valid.
    fn heads(&self) -> Result<usize> {
        const LARGEST: usize = 1 << (usize::BITS / 2 - 2);
        let sizes = [("key_size", self.key_size), ("value_size", self.value_size)];
        let counts = [
            ("query_heads", self.query_heads),
            ("key_heads", self.key_heads),
            ("value_heads", self.value_heads),
            ("forget_heads", self.forget_heads),
            ("weight_heads", self.weight_heads),
        ];
        let refuse =
            |&(name, value), expected| Err(Error::invalid_argument("m2rnn", name, format!("value {value}"), expected));
        if let Some(bad) = sizes.iter().chain(&counts).find(|(_, value)| !(1..=LARGEST).contains(value)) {
            return refuse(bad, format!("a number from 1 to {LARGEST}"));
        }
        let heads = counts.iter().fold(1, |most, &(_, count)| most.max(count));
        match counts.iter().find(|(_, count)| heads % count != 0) {
            Some(bad) => refuse(bad, format!("a number of heads that divides the largest, {heads}")),
            None => Ok(heads),
        }
    }
}

/// [`ops::M2Rnn`] between two projections. The first is split into `q`, `k`, `v` and the forget gate, in that order,
/// and the parameters have upstream XMA's names.
#[derive(Debug)]
pub struct M2Rnn {
    config: M2RnnConfig,
    input_projection: Linear,
    state_weight: Parameter,
    output_projection: Linear,
}

/// The arguments of [`M2Rnn::forward`].
#[derive(Debug)]
#[non_exhaustive]
pub struct M2RnnInput {
    /// `[batch, length, input_size]`, or `[tokens, input_size]` with `cu_seqlens`.
    pub x: Tensor,
    /// `[sequences, heads, key_size, value_size]`. Zero if absent.
    pub state: Option<Tensor>,
    /// See [`ops::M2Rnn::cu_seqlens`].
    pub cu_seqlens: Option<Tensor>,
}

/// The results of [`M2Rnn::forward`].
#[derive(Debug)]
#[non_exhaustive]
pub struct M2RnnOutput {
    /// `[..., output_size]`.
    pub y: Tensor,
    /// The f32 state after each sequence.
    pub final_state: Tensor,
}

/// The results of [`M2Rnn::backward`].
#[derive(Debug)]
#[non_exhaustive]
pub struct M2RnnGradients {
    /// The gradient of `x`.
    pub dx: Tensor,
    /// The f32 gradient of the initial state, if there was one.
    pub dstate: Option<Tensor>,
}

/// What [`M2Rnn::backward`] needs.
#[derive(Debug)]
pub struct M2RnnContext {
    input: LinearContext,
    operands: Operands,
    checkpoints: Tensor,
    output: LinearContext,
}

/// What the op reads, apart from the weight.
#[derive(Debug)]
struct Operands {
    projected: Tensor,
    /// After the sigmoid, in f32: 16 bits cannot tell long memories apart.
    forget: Option<Tensor>,
    state: Option<Tensor>,
    cu_seqlens: Option<Tensor>,
}

module!(M2Rnn { own: [state_weight], optional: [], inner: [input_projection, output_projection] });

impl M2RnnInput {
    /// A batch that starts from a zero state.
    pub fn new(x: Tensor) -> Self {
        Self { x, state: None, cu_seqlens: None }
    }

    /// Starts from this state.
    pub fn state(self, state: impl Into<Option<Tensor>>) -> Self {
        Self { state: state.into(), ..self }
    }

    /// Packs sequences end to end.
    pub fn cu_seqlens(self, cu_seqlens: impl Into<Option<Tensor>>) -> Self {
        Self { cu_seqlens: cu_seqlens.into(), ..self }
    }
}

/// Splits a projection, or its gradient, into `[q, k, v, forget]` without a copy.
macro_rules! split {
    ($config:expr, $view:expr) => {{
        let (view, [q, k, v]) = ($view, $config.parts());
        let tokens = view.shape()[..view.shape().len() - 1].to_vec();
        let shape = |part: [usize; 2]| [&tokens[..], &part].concat();
        let (queries, rest) = view.split(tokens.len(), q[0] * q[1])?;
        let (keys, rest) = rest.split(tokens.len(), k[0] * k[1])?;
        let (values, forget) = rest.split(tokens.len(), v[0] * v[1])?;
        [queries.reshape(&shape(q))?, keys.reshape(&shape(k))?, values.reshape(&shape(v))?, forget]
    }};
}

impl Operands {
    fn gate_input(&self, config: &M2RnnConfig) -> Result<View<'_>> {
        Ok(split!(config, self.projected.view())[3])
    }

    fn op<'a>(&'a self, config: &M2RnnConfig, weight: View<'a>) -> Result<ops::M2Rnn<'a>> {
        let [q, k, v, forget] = split!(config, self.projected.view());
        Ok(ops::M2Rnn::new(q, k, v, weight, self.forget.as_ref().map_or(forget, Tensor::view))
            .state(self.state.as_ref().map(Tensor::view))
            .cu_seqlens(self.cu_seqlens.as_ref().map(Tensor::view))
            .gradient_clipping(config.gradient_clipping))
    }
}

impl M2Rnn {
    /// A layer that is ready to train. With a bias and the sigmoid, its heads start with memories of different lengths.
    pub fn new(initializer: &mut Initializer, config: M2RnnConfig) -> Result<Self> {
        let (heads, value) = (config.heads()?, config.value_size);
        let gates = config.parts().iter().map(|[heads, size]| heads * size).sum();
        let input_bias = |index: usize, _: &mut _| match index.checked_sub(gates) {
            Some(gate) if config.sigmoid_forget => 4.0 * (gate as f32 + 0.5) / config.forget_heads as f32 - 2.5,
            Some(_) => 0.5,
            None => 0.0,
        };
        let (projected, hidden) = (gates + config.forget_heads, heads * value);
        let input_projection = Linear::from_parameters(
            initializer.uniform(&[projected, config.input_size], 0.5 / (config.input_size as f32).sqrt())?,
            config.bias.then(|| initializer.in_f32(&[projected], input_bias)).transpose()?,
        );
        let state_weight = initializer.in_f32(&[config.weight_heads, value, value], |_, random| {
            (2.0 * random.uniform() - 1.0) * (3.0 / value as f32).sqrt() * 0.7
        })?;
        let output_projection = Linear::from_parameters(
            initializer
                .uniform(&[config.output_size, hidden], 0.5 / (hidden as f32 * config.key_size as f32).sqrt())?,
            config.bias.then(|| initializer.in_f32(&[config.output_size], |_, _| 0.0)).transpose()?,
        );
        Ok(Self { config, input_projection, state_weight, output_projection })
    }

    /// Runs the recurrence over each sequence.
    pub fn forward(&self, input: M2RnnInput) -> Result<(M2RnnOutput, M2RnnContext)> {
        let (stream, config) = (self.state_weight.stream(), &self.config);
        let M2RnnInput { x, state, cu_seqlens } = input;
        let (projected, input) = self.input_projection.forward(x)?;
        let mut operands = Operands { projected, forget: None, state, cu_seqlens };
        if config.sigmoid_forget {
            let gate_input = operands.gate_input(config)?;
            let mut forget = Tensor::empty(stream, DType::F32, gate_input.shape())?;
            Activate::new(gate_input, Activation::Sigmoid).forward(forget.view_mut()).run(stream)?;
            operands.forget = Some(forget);
        }
        let crate::M2RnnOutput { y, final_state, checkpoints } =
            crate::m2rnn(stream, operands.op(config, self.state_weight.value())?)?;
        let (tokens, heads) = y.shape().split_at(y.shape().len() - 2);
        let shape = [tokens, &[heads[0] * heads[1]]].concat();
        let (y, output) = self.output_projection.forward(y.reshape(&shape)?)?;
        Ok((M2RnnOutput { y, final_state }, M2RnnContext { input, operands, checkpoints, output }))
    }

    /// `dfinal_state` is the gradient that later calls send to the final state.
    pub fn backward(
        &mut self,
        context: M2RnnContext,
        dy: View<'_>,
        dfinal_state: Option<View<'_>>,
    ) -> Result<M2RnnGradients> {
        let (stream, config) = (&self.state_weight.stream().clone(), &self.config);
        let M2RnnContext { input, operands, checkpoints, output } = context;
        let dhidden = self.output_projection.backward(output, dy)?;
        let f32_like = |tensor: &Option<Tensor>| {
            tensor.as_ref().map(|tensor| Tensor::empty(stream, DType::F32, tensor.shape())).transpose()
        };
        let (mut dstate, mut dforget) = (f32_like(&operands.state)?, f32_like(&operands.forget)?);
        let mut dprojected = Tensor::empty(stream, operands.projected.dtype(), operands.projected.shape())?;
        let [dq, dk, dv, mut dgate_input]: [ViewMut<'_>; 4] = split!(config, dprojected.view_mut());
        self.state_weight.accumulate(|weight, dweight, write| {
            let op = operands.op(config, weight)?;
            let dforget = dforget.as_mut().map_or(dgate_input.reborrow(), Tensor::view_mut);
            (op.backward(dhidden.view().reshape(&op.output_shape()?)?, dq, dk, dv, dforget))
                .checkpoints(checkpoints.view())
                .dfinal_state(dfinal_state)
                .dstate(dstate.as_mut().map(Tensor::view_mut))
                .dweight(dweight, write)
                .run(stream)
        })?;
        if let Some(dforget) = dforget {
            let sigmoid = Activate::new(operands.gate_input(config)?, Activation::Sigmoid);
            sigmoid.backward(dforget.view(), dgate_input).run(stream)?;
        }
        Ok(M2RnnGradients { dx: self.input_projection.backward(input, dprojected.view())?, dstate })
    }
}
