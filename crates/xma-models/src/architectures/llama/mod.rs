//! Llama-architecture models, for inference.

mod config;
mod rope;
#[cfg(test)]
mod tests;
mod weights;

use std::path::Path;
use std::sync::Arc;

pub use config::LlamaConfig;
use weights::{EMBEDDING, HEAD, Weights};
use xma::layers::Random;
use xma::ops::{Embedding, KvCacheMut, PagedAttention, Project, Rotary};
use xma::{DType, Stream, Tensor, View, ViewMut};

use crate::hub::json::{JsonFile, TokenIds};
use crate::hub::weight_files::{Layout, WeightFiles, check_no_adapter};
use crate::hub::{CONFIG, generation_config};
use crate::{Error, Result};

/// A Llama-architecture model on a device, which a [`Decoder`](crate::Decoder) runs. Clones share the weights.
///
/// The residual stream and the logits are f32. Other activations are f32 on the CPU, and of the weights' dtype on a GPU.
#[derive(Clone)]
pub struct Llama {
    config: LlamaConfig,
    weights: Arc<Weights>,
}

/// The tokens of one step, of any number of sequences. All are indices on the device.
pub(crate) struct Tokens<'a> {
    pub ids: View<'a>,
    pub positions: View<'a>,
    pub slots: View<'a>,
    pub block_table: View<'a>,
    pub lengths: View<'a>,
    /// Unless each sequence has one token: where each one's start, and which tokens' logits are wanted.
    pub packing: Option<[View<'a>; 2]>,
}

fn check_dtype(dtype: DType) -> Result<DType> {
    Error::unless(dtype.is_float(), "dtype", dtype, "f32, f16 or bf16").map(|()| dtype)
}

impl Llama {
    /// Reads a Hugging Face checkpoint: `config.json` and safetensors, sharded or not. Without a `dtype`, the weights
    /// take the one that the config names, or else that of the stored embedding.
    ///
    /// The files are mapped until this returns, and must not be rewritten in place meanwhile.
    pub fn load(stream: &Stream, folder: &Path, dtype: Option<DType>) -> Result<Self> {
        let file = JsonFile::read(&folder.join(CONFIG))?;
        let mut config = LlamaConfig::new(&file)?;
        let end_tokens = generation_config(folder)?.field::<TokenIds>("eos_token_id")?;
        config.end_tokens = end_tokens.map(Vec::from).unwrap_or_default();
        check_no_adapter(folder)?;
        let layout = Layout::find(folder, &file)?;
        let mut files = WeightFiles::open(folder, &layout)?;
        config.is_tied = config.is_tied && files.tie(HEAD, EMBEDDING);
        let stored = files.dtype(EMBEDDING, &[config.vocabulary, config.width])?;
        let dtype = match dtype {
            Some(dtype) => check_dtype(dtype)?,
            None => layout.dtype(&file)?.unwrap_or(stored),
        };
        let weights = Weights::load(stream, &config, dtype, &mut files)?;
        files.check_all_taken(|name| name.ends_with("rotary_emb.inv_freq"))?;
        Ok(Self { config, weights: Arc::new(weights) })
    }

    /// A model with random weights, for timing.
    pub fn random(stream: &Stream, config: LlamaConfig, dtype: DType) -> Result<Self> {
        let weights = Weights::load(stream, &config, check_dtype(dtype)?, &mut Random::new(0))?;
        Ok(Self { config, weights: Arc::new(weights) })
    }

    /// Its sizes and options.
    pub fn config(&self) -> &LlamaConfig {
        &self.config
    }

    /// The bytes of weights that one step reads.
    pub fn bytes_per_token(&self) -> usize {
        self.weights.bytes_per_token
    }

    pub(crate) fn stream(&self) -> &Stream {
        self.weights.embedding.stream()
    }

    /// The CPU multiplies in f32 anyway, and gains nothing by rounding.
    pub(crate) fn activations(&self) -> DType {
        if self.stream().device().backend == "cpu" { DType::F32 } else { self.weights.embedding.dtype() }
    }

    /// One layer's keys and then its values. A head's tokens lie together, since a block of threads reads one head.
    pub(crate) fn cache_shape(&self, blocks: usize, block_size: usize) -> [usize; 5] {
        [2, blocks, self.config.kv_heads, block_size, self.config.head_size]
    }

    /// Appends the tokens to each layer's cache, and writes the logits of those that follow.
    pub(crate) fn forward(&self, tokens: &Tokens<'_>, caches: &mut [Tensor], logits: ViewMut<'_>) -> xma::Result<()> {
        let (stream, weights, count) = (self.stream(), &*self.weights, tokens.ids.len());
        let LlamaConfig { width, mlp_width, heads, head_size, eps, activation, .. } = self.config;
        let new = |shape: &[usize]| Tensor::empty(stream, self.activations(), shape);
        let (mut q, mut attended) = (new(&[count, heads, head_size])?, new(&[count, heads, head_size])?);
        let (mut hidden, mut x) = (new(&[count, mlp_width])?, Tensor::empty(stream, DType::F32, &[count, width])?);
        let rotary = Rotary::new(tokens.positions).frequencies(weights.frequencies.view());

        Embedding::new(weights.embedding.view(), tokens.ids).forward(x.view_mut()).run(stream)?;
        for (layer, cache) in weights.layers.iter().zip(caches) {
            let (keys, values) = cache.view_mut().transpose(2, 3)?.split(0, 1)?;
            let (mut keys, mut values) = (keys.select(0, 0)?, values.select(0, 0)?);
            (layer.qkv.of(x.view()).rmsnorm(layer.attention_norm.view(), eps))
                .heads(q.view_mut(), rotary, tokens.slots, KvCacheMut::new(keys.reborrow(), values.reborrow()))
                .run(stream)?;
            PagedAttention::new(q.view(), keys.view(), values.view(), tokens.block_table, tokens.lengths)
                .cu_seqlens_q(tokens.packing.map(|[offsets, _]| offsets))
                .forward(attended.view_mut())
                .run(stream)?;
            let attended = attended.view().reshape(&[count, heads * head_size])?;
            layer.output.of(attended).add_to(x.view_mut()).run(stream)?;
            (layer.gate_and_up.of(x.view()).rmsnorm(layer.mlp_norm.view(), eps))
                .gated(hidden.view_mut(), activation)
                .run(stream)?;
            layer.down.of(hidden.view()).add_to(x.view_mut()).run(stream)?;
        }
        if let Some([_, wanted]) = tokens.packing {
            x = xma::embedding(stream, Embedding::new(x.view(), wanted))?;
        }
        let head = Project::new(x.view(), weights.head.as_ref().unwrap_or(&weights.embedding).view());
        head.fixed_weight(true).rmsnorm(weights.norm.view(), eps).forward(logits).run(stream)
    }
}

impl std::fmt::Debug for Llama {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Llama({} layers of width {} on {})", self.config.layers, self.config.width, self.stream().device())
    }
}
