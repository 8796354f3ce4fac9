use super::*;
use crate::ops::{Activation, CausalConv1d};
use crate::{RecurrentOutput, Result, Tensor, View, ViewMut};

/// A mixer's convolution. Its weight is `[channels, 1, width]`, as that of PyTorch's `Conv1d`.
#[derive(Debug)]
pub(super) struct Convolution {
    weight: Parameter,
    bias: Option<Parameter>,
    activation: Activation,
}

module!(Convolution { own: [weight], optional: [bias], inner: [] });

fn op<'a>(x: View<'a>, weight: View<'a>, input: &'a MixerInput) -> Result<CausalConv1d<'a>> {
    Ok(CausalConv1d::new(x, weight.select(1, 0)?)
        .state(input.conv_state.as_ref().map(Tensor::view))
        .cu_seqlens(input.cu_seqlens.as_ref().map(Tensor::view)))
}

impl Convolution {
    /// Its outputs start with the variance of its inputs.
    pub fn new(initializer: &mut Initializer, channels: usize, config: ConvolutionConfig, bias: bool) -> Result<Self> {
        check_sizes("causal_conv1d", &[("width", config.width)])?;
        let bound = (3.0 / config.width as f32).sqrt();
        let draw = |_, random: &mut Random| (2.0 * random.uniform() - 1.0) * bound;
        Ok(Self {
            weight: initializer.in_f32(&[channels, 1, config.width], draw)?,
            bias: bias.then(|| initializer.in_f32(&[channels], |_, _| 0.0)).transpose()?,
            activation: config.activation,
        })
    }

    pub fn forward(&self, x: View<'_>, input: &MixerInput) -> Result<RecurrentOutput> {
        let op = op(x, self.weight.value(), input)?.bias(self.bias.as_ref().map(Parameter::value));
        crate::causal_conv1d(self.weight.stream(), op.activation(self.activation))
    }

    pub fn backward(
        &mut self,
        x: View<'_>,
        input: &MixerInput,
        (dy, dfinal_state): (View<'_>, Option<View<'_>>),
        (dx, dstate): (ViewMut<'_>, Option<ViewMut<'_>>),
    ) -> Result<()> {
        let stream = &self.weight.stream().clone();
        self.weight.accumulate(|weight, dweight, write| {
            Parameter::accumulate_optional(&mut self.bias, |bias, dbias, dbias_write| {
                (op(x, weight, input)?.bias(bias).activation(self.activation).backward(dy, dx))
                    .dfinal_state(dfinal_state)
                    .dweight(dweight.select(1, 0)?, write)
                    .dbias(dbias, dbias_write)
                    .dstate(dstate)
                    .run(stream)
            })
        })
    }
}
