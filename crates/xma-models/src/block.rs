//! One block of a [`Model`](crate::Model): a recurrent mixer and then an MLP, each after a normalisation.

use xma::layers::*;
use xma::ops::Activation;
use xma::{Result, Tensor, View};

use crate::{MixerKind, ModelSize};

pub(crate) const NORM_EPS: f32 = 1e-5;
/// Linear attention cannot tell the order of its tokens without one.
const CONVOLUTION_WIDTH: usize = 4;

/// Each normalisation also adds the branch before it to the residual stream, so a block hands on both, unadded.
#[derive(Debug)]
pub(crate) struct Block {
    pub mixer_norm: RmsNorm,
    pub mixer: Box<dyn Mixer>,
    pub mlp_norm: RmsNorm,
    pub mlp: Mlp,
}

pub(crate) struct BlockContext {
    pub mixer_norm: RmsNormContext,
    pub mixer: MixerContext,
    pub mlp_norm: RmsNormContext,
    pub mlp: MlpContext,
}

#[derive(Debug)]
pub(crate) enum Mlp {
    Dense(Box<SwigluMlp>),
    Experts(Box<Moe>),
}

pub(crate) enum MlpContext {
    Dense(Box<SwigluMlpContext>),
    Experts(Box<MoeContext>),
}

impl Block {
    pub fn new(initializer: &mut Initializer, size: ModelSize) -> Result<Self> {
        Ok(Self {
            mixer_norm: RmsNorm::new(initializer, size.width, NORM_EPS)?,
            mixer: mixer(initializer, size)?,
            mlp_norm: RmsNorm::new(initializer, size.width, NORM_EPS)?,
            mlp: Mlp::new(initializer, size)?,
        })
    }
}

fn mixer(initializer: &mut Initializer, size: ModelSize) -> Result<Box<dyn Mixer>> {
    let ModelSize { width, heads, key_heads, key_size, value_size, .. } = size;
    Ok(match size.mixer {
        MixerKind::Rnn => {
            let mut config = RnnConfig::new(width, heads, value_size);
            config.bias = true;
            Box::new(Rnn::new(initializer, config)?)
        }
        MixerKind::Gru => {
            let mut config = GruConfig::new(width, heads, value_size);
            config.bias = true;
            Box::new(Gru::new(initializer, config)?)
        }
        MixerKind::M2Rnn => {
            let mut config = M2RnnConfig::new(width, heads, key_size, value_size);
            (config.query_heads, config.key_heads, config.bias, config.sigmoid_forget) =
                (key_heads, key_heads, true, true);
            Box::new(M2Rnn::new(initializer, config)?)
        }
        MixerKind::LinearAttention => {
            let mut config = LinearAttentionConfig::new(width, heads, key_size, value_size);
            (config.query_heads, config.key_heads, config.bias) = (key_heads, key_heads, true);
            config.convolution = Some(ConvolutionConfig::new(CONVOLUTION_WIDTH, Activation::Silu));
            Box::new(LinearAttention::new(initializer, config)?)
        }
    })
}

impl Mlp {
    fn new(initializer: &mut Initializer, size: ModelSize) -> Result<Self> {
        let ModelSize { width, mlp_width, experts, top_k, .. } = size;
        Ok(match experts {
            0 => Self::Dense(SwigluMlp::new(initializer, width, mlp_width)?.into()),
            _ => Self::Experts(Moe::new(initializer, MoeConfig::new(width, mlp_width, experts, top_k))?.into()),
        })
    }

    pub fn forward(&self, x: Tensor) -> Result<(Tensor, MlpContext)> {
        Ok(match self {
            Self::Dense(mlp) => mlp.forward(x).map(|(y, context)| (y, MlpContext::Dense(context.into())))?,
            Self::Experts(moe) => moe.forward(x).map(|(y, context)| (y, MlpContext::Experts(context.into())))?,
        })
    }

    pub fn backward(&mut self, context: MlpContext, dy: View<'_>, drouter_losses: View<'_>) -> Result<Tensor> {
        Ok(match (self, context) {
            (Self::Dense(mlp), MlpContext::Dense(context)) => mlp.backward(*context, dy)?,
            (Self::Experts(moe), MlpContext::Experts(context)) => moe.backward(*context, dy, Some(drouter_losses))?,
            _ => unreachable!("a model gives each MLP its own context"),
        })
    }
}

impl Module for Mlp {
    fn parameters(&self) -> Vec<(String, &Parameter)> {
        match self {
            Self::Dense(mlp) => mlp.parameters(),
            Self::Experts(moe) => moe.parameters(),
        }
    }

    fn parameters_mut(&mut self) -> Vec<(String, &mut Parameter)> {
        match self {
            Self::Dense(mlp) => mlp.parameters_mut(),
            Self::Experts(moe) => moe.parameters_mut(),
        }
    }
}
