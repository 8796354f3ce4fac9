use super::*;
use crate::ops::{self, Activation, GateLayout, MoeSaved, RouterLoss};
use crate::{DType, Error, Result, Tensor, View};

/// The sizes and options of a [`Moe`] layer.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct MoeConfig {
    /// The width of `x` and `y`.
    pub width: usize,
    /// The width of each expert's activations, after any gate.
    pub hidden: usize,
    /// The number of experts.
    pub experts: usize,
    /// Experts for each token.
    pub top_k: usize,
    /// The experts' activation.
    pub activation: Activation,
    /// See [`ops::Moe::glu`].
    pub glu: Option<GateLayout>,
    /// Whether the experts have biases.
    pub bias: bool,
}

impl MoeConfig {
    /// SwiGLU experts whose gate and up are interleaved, with no biases.
    pub fn new(width: usize, hidden: usize, experts: usize, top_k: usize) -> Self {
        let (activation, glu) = (Activation::Silu, Some(GateLayout::Interleaved));
        Self { width, hidden, experts, top_k, activation, glu, bias: false }
    }

    fn op<'a>(&self, x: &'a Tensor, [gate, up, down]: [View<'a>; 3]) -> ops::Moe<'a> {
        ops::Moe::new(x.view(), gate, up, down, self.top_k).activation(self.activation).glu(self.glu)
    }
}

/// [`ops::Moe`] with its parameters, which have upstream XMA's names.
#[derive(Debug)]
pub struct Moe {
    config: MoeConfig,
    gate: Weights,
    c_fc: Weights,
    c_proj: Weights,
}

#[derive(Debug)]
struct Weights {
    weight: Parameter,
    bias: Option<Parameter>,
}

/// What [`Moe::backward`] needs.
#[derive(Debug)]
pub struct MoeContext {
    x: Tensor,
    saved: MoeSaved,
}

module!(Weights { own: [weight], optional: [bias], inner: [] });
module!(Moe { own: [], optional: [], inner: [gate, c_fc, c_proj] }

    fn constants(&self) -> Vec<(String, Vec<i32>)> {
        let sizes = |name: &str, experts: &Weights| {
            let shape = experts.weight.master.shape();
            [("N", 1), ("K", 2)].map(|(letter, axis)| (format!("{name}.{letter}_array"), vec![shape[axis] as i32; shape[0]]))
        };
        [sizes("c_fc", &self.c_fc), sizes("c_proj", &self.c_proj)].concat()
    }
);

impl Weights {
    /// `shape` ends with the inputs.
    fn new(initializer: &mut Initializer, shape: &[usize], bias: bool) -> Result<Self> {
        let (outputs, inputs) = shape.split_at(shape.len() - 1);
        let mut weight = initializer.uniform(shape, (3.0 * inputs[0] as f32).sqrt().recip())?;
        let mut bias = bias.then(|| initializer.in_f32(outputs, |_, _| 0.0)).transpose()?;
        weight.set_decays(true);
        bias.iter_mut().for_each(|bias| bias.set_decays(false));
        Ok(Self { weight, bias })
    }
}

impl MoeContext {
    /// The router's f32 logits, `[..., experts]`.
    pub fn router_logits(&self) -> View<'_> {
        self.saved.router_logits()
    }

    /// The load-balancing loss and the z-loss, as f32 `[2]`; see [`RouterLoss`].
    pub fn router_losses(&self) -> Result<Tensor> {
        crate::router_loss(self.x.stream(), self.router_loss())
    }

    fn router_loss(&self) -> RouterLoss<'_> {
        RouterLoss::new(self.saved.router_logits(), self.saved.experts())
    }
}

impl Moe {
    /// A layer that is ready to train.
    pub fn new(initializer: &mut Initializer, config: MoeConfig) -> Result<Self> {
        let MoeConfig { width, hidden, experts, top_k, bias, .. } = config;
        check_sizes("moe", &named![width, hidden, experts])?;
        if !(1..=experts).contains(&top_k) {
            let expected = format!("a number from 1 to the number of experts, {experts}");
            return Err(Error::invalid_argument("moe", "top_k", format!("value {top_k}"), expected));
        }
        let projected = if config.glu.is_some() { 2 * hidden } else { hidden };
        Ok(Self {
            config,
            gate: Weights::new(initializer, &[experts, width], false)?,
            c_fc: Weights::new(initializer, &[experts, projected, width], bias)?,
            c_proj: Weights::new(initializer, &[experts, width, hidden], bias)?,
        })
    }

    /// Maps `[..., width]` to the same shape.
    pub fn forward(&self, x: Tensor) -> Result<(Tensor, MoeContext)> {
        let weights = [&self.gate, &self.c_fc, &self.c_proj].map(|part| part.weight.value());
        let [up_bias, down_bias] = [&self.c_fc, &self.c_proj].map(|part| part.bias.as_ref().map(Parameter::value));
        let op = self.config.op(&x, weights).up_bias(up_bias).down_bias(down_bias);
        let crate::MoeOutput { y, saved } = crate::moe(self.gate.weight.stream(), op)?;
        Ok((y, MoeContext { x, saved }))
    }

    /// Returns the gradient of `x`. `drouter_losses`, f32 `[2]`, has the coefficient of each of
    /// [`router_losses`](MoeContext::router_losses) in the loss.
    pub fn backward(&mut self, context: MoeContext, dy: View<'_>, drouter_losses: Option<View<'_>>) -> Result<Tensor> {
        let (Self { config, gate, c_fc, c_proj }, MoeContext { x, saved }) = (self, &context);
        let stream = &gate.weight.stream().clone();
        let dlogits = drouter_losses.map(|dlosses| {
            let mut dlogits = Tensor::empty(stream, DType::F32, context.router_logits().shape())?;
            context.router_loss().backward(dlosses, dlogits.view_mut()).run(stream).map(|()| dlogits)
        });
        let (dlogits, mut dx) = (dlogits.transpose()?, Tensor::empty(stream, x.dtype(), x.shape())?);
        gate.weight.accumulate(|gate, dgate, gate_write| {
            c_fc.weight.accumulate(|up, dup, up_write| {
                c_proj.weight.accumulate(|down, ddown, down_write| {
                    Parameter::accumulate_optional(&mut c_fc.bias, |_, dup_bias, up_bias_write| {
                        Parameter::accumulate_optional(&mut c_proj.bias, |_, ddown_bias, down_bias_write| {
                            (config.op(x, [gate, up, down]).backward(dy, saved, dx.view_mut()))
                                .drouter_logits(dlogits.as_ref().map(Tensor::view))
                                .dgate(dgate, gate_write)
                                .dup(dup, up_write)
                                .ddown(ddown, down_write)
                                .dup_bias(dup_bias, up_bias_write)
                                .ddown_bias(ddown_bias, down_bias_write)
                                .run(stream)
                        })
                    })
                })
            })
        })?;
        Ok(dx)
    }
}
