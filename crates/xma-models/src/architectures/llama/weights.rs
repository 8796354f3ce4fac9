//! A Llama's weights on the device. Projections that read the same input are packed into one matrix.

use xma::layers::Random;
use xma::ops::{CopyInto, Project};
use xma::{DType, Stream, Tensor, View};

use super::LlamaConfig;
use crate::Result;
use crate::hub::weight_files::WeightFiles;

pub(super) const EMBEDDING: &str = "model.embed_tokens.weight";
pub(super) const HEAD: &str = "lm_head.weight";

/// Where weights come from.
pub(super) trait Source {
    /// Called before room is made for a tensor, so that a wrong size in the config is named and not allocated.
    fn check(&self, name: &str, shape: &[usize]) -> Result<()>;
    fn get(&mut self, stream: &Stream, name: &str, shape: &[usize]) -> Result<Tensor>;
}

impl Source for WeightFiles {
    fn check(&self, name: &str, shape: &[usize]) -> Result<()> {
        self.dtype(name, shape).map(drop)
    }

    fn get(&mut self, stream: &Stream, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.take(stream, name, shape)
    }
}

/// A matrix's rows are overlapping runs of random numbers, since drawing a billion would take seconds.
impl Source for Random {
    fn check(&self, _: &str, _: &[usize]) -> Result<()> {
        Ok(())
    }

    fn get(&mut self, stream: &Stream, _: &str, shape: &[usize]) -> Result<Tensor> {
        let &[rows, columns] = shape else { return Ok(Tensor::full(stream, DType::F32, shape, 1.0)?) };
        let values: Vec<_> =
            (0..rows + columns).map(|_| (2.0 * self.uniform() - 1.0) / (columns as f32).sqrt()).collect();
        Ok(Tensor::from_slice(stream, &[rows + columns], &values)?.strided(0, shape, &[1, 1])?.to_tensor()?)
    }
}

pub(super) struct Projection {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Projection {
    pub fn of<'a>(&'a self, x: View<'a>) -> Project<'a> {
        Project::new(x, self.weight.view()).bias(self.bias.as_ref().map(Tensor::view)).fixed_weight(true)
    }
}

pub(super) struct Layer {
    pub attention_norm: Tensor,
    pub qkv: Projection,
    pub output: Projection,
    pub mlp_norm: Tensor,
    pub gate_and_up: Projection,
    pub down: Projection,
}

/// Nothing writes them once they are loaded.
pub(super) struct Weights {
    pub embedding: Tensor,
    pub layers: Vec<Layer>,
    pub norm: Tensor,
    /// Absent if it is the embedding.
    pub head: Option<Tensor>,
    pub frequencies: Tensor,
    /// Of all but an embedding that is only looked up.
    pub bytes_per_token: usize,
}

struct Loader<'a> {
    stream: &'a Stream,
    source: &'a mut dyn Source,
    dtype: DType,
    bytes: usize,
}

impl Loader<'_> {
    /// The named tensors, each `[rows, rest...]`, one below the other.
    fn packed(&mut self, parts: &[(String, usize)], rest: &[usize]) -> Result<Tensor> {
        let shape = |rows: usize| [&[rows], rest].concat();
        parts.iter().try_for_each(|(name, rows)| self.source.check(name, &shape(*rows)))?;
        let mut packed = Tensor::empty(self.stream, self.dtype, &shape(parts.iter().map(|part| part.1).sum()))?;
        let mut start = 0;
        for (name, rows) in parts {
            let part = self.source.get(self.stream, name, &shape(*rows))?;
            CopyInto::new(part.view(), packed.view_mut().narrow(0, start, *rows)?).run(self.stream)?;
            start += rows;
        }
        self.bytes += packed.view().len() * self.dtype.size();
        Ok(packed)
    }

    fn single(&mut self, name: impl Into<String>, shape: &[usize]) -> Result<Tensor> {
        self.packed(&[(name.into(), shape[0])], &shape[1..])
    }

    fn projection(&mut self, prefix: &str, parts: &[(&str, usize)], inputs: usize, bias: bool) -> Result<Projection> {
        let named =
            |kind| Vec::from_iter(parts.iter().map(|(part, rows)| (format!("{prefix}.{part}_proj.{kind}"), *rows)));
        let weight = self.packed(&named("weight"), &[inputs])?;
        Ok(Projection { weight, bias: bias.then(|| self.packed(&named("bias"), &[])).transpose()? })
    }

    fn layer(&mut self, config: &LlamaConfig, index: usize) -> Result<Layer> {
        let LlamaConfig { width, mlp_width, attention_bias, mlp_bias, .. } = *config;
        let [queries, keys] = [config.heads, config.kv_heads].map(|heads| heads * config.head_size);
        let name = |part| format!("model.layers.{index}.{part}");
        let (attention, mlp) = (&name("self_attn"), &name("mlp"));
        Ok(Layer {
            attention_norm: self.single(name("input_layernorm.weight"), &[width])?,
            qkv: self.projection(attention, &[("q", queries), ("k", keys), ("v", keys)], width, attention_bias)?,
            output: self.projection(attention, &[("o", width)], queries, attention_bias)?,
            mlp_norm: self.single(name("post_attention_layernorm.weight"), &[width])?,
            gate_and_up: self.projection(mlp, &[("gate", mlp_width), ("up", mlp_width)], width, mlp_bias)?,
            down: self.projection(mlp, &[("down", width)], mlp_width, mlp_bias)?,
        })
    }
}

impl Weights {
    pub fn load(stream: &Stream, config: &LlamaConfig, dtype: DType, source: &mut dyn Source) -> Result<Self> {
        let (mut loader, table) = (Loader { stream, source, dtype, bytes: 0 }, [config.vocabulary, config.width]);
        let embedding = loader.single(EMBEDDING, &table)?;
        if !config.is_tied {
            loader.bytes = 0;
        }
        let weights = Self {
            embedding,
            layers: (0..config.layers).map(|index| loader.layer(config, index)).collect::<Result<_>>()?,
            norm: loader.single("model.norm.weight", &[config.width])?,
            head: (!config.is_tied).then(|| loader.single(HEAD, &table)).transpose()?,
            frequencies: Tensor::from_slice(
                stream,
                &[config.head_size / 2],
                &config.rope.frequencies(config.head_size),
            )?,
            bytes_per_token: loader.bytes,
        };
        // From here on the weights are fixed, as each projection promises.
        stream.synchronize()?;
        Ok(weights)
    }
}
