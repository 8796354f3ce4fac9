//! What a model computes, as data. Every architecture is read into this, and one forward pass runs it.
//!
//! A model is an embedding, branches that each add to the residual stream, a norm and a head. A transformer's layer is
//! two branches: its mixer, and then its MLP.

use std::ops::Range;

use xma::DType;
use xma::ops::Activation;
use xma::quantized::Quantize;

use super::weights::{Role, Weight, WeightId, WeightTable, bytes_of};

/// The context of a model that names none.
pub(crate) const LONGEST_CONTEXT: usize = 1 << 28;

/// The layers and sizes of a [`LanguageModel`](crate::LanguageModel), and where a checkpoint keeps its weights.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelConfig {
    pub(crate) vocabulary: usize,
    pub(crate) width: usize,
    pub(crate) context: usize,
    /// The most tokens that the model has learnt to read from an empty cache. Past that it starts again from the latter
    /// half of them.
    pub(crate) reach: Option<usize>,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) embedding: WeightId,
    pub(crate) embedding_scale: f32,
    pub(crate) branches: Vec<Branch>,
    pub(crate) norm: Norm,
    /// The table's last weight, which is not loaded if it is tied to the embedding.
    pub(crate) head: WeightId,
    pub(crate) is_tied: bool,
    pub(crate) weights: WeightTable,
    /// What float matrices are rounded to as they load.
    pub(crate) quantize: Option<Quantize>,
    /// If its config says that a checkpoint is quantised, the fewest bits that any weight has.
    pub(crate) stored_bits: Option<usize>,
}

/// `x += post_norm(body(norm(x)))`.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Branch {
    pub norm: Norm,
    pub body: Body,
    pub post_norm: Option<Norm>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Body {
    Attention(Attention),
    Recurrent(Box<Recurrent>),
    Mlp(Mlp),
    Experts(Experts),
}

/// An RMS norm.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Norm {
    pub weight: WeightId,
    pub eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Linear {
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    pub outputs: usize,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Attention {
    /// Makes the heads of the queries, then of the keys, then of the values.
    pub input: Linear,
    pub heads: usize,
    pub kv_heads: usize,
    pub key_size: usize,
    pub value_size: usize,
    /// Whether each query is followed by as many gates, whose sigmoids multiply its result.
    pub is_gated: bool,
    /// Of each query and each key, before RoPE.
    pub head_norms: Option<[Norm; 2]>,
    /// RoPE's, for as many pairs as it turns.
    pub frequencies: Option<WeightId>,
    /// Of the scores.
    pub scale: f32,
    pub window: Option<usize>,
    pub output: Linear,
}

/// A projection, a convolution of some of its columns, a recurrence, a gated norm, and a projection.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Recurrent {
    pub input: Linear,
    pub convolution: Option<Convolution>,
    pub cell: Cell,
    pub gated_norm: Option<GatedNorm>,
    pub output: Linear,
}

/// Columns of a recurrent mixer's projection, after any convolution of them.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Heads {
    pub start: usize,
    pub count: usize,
    pub size: usize,
    /// A projection that they go through first, as KDA's decay and gate do, and the number of heads that it makes.
    pub widening: Option<(Linear, usize)>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Convolution {
    pub columns: Range<usize>,
    pub taps: usize,
    pub weight: WeightId,
    pub bias: Option<WeightId>,
    pub activation: Activation,
}

/// `g = −exp(a_log) · softplus(input + bias)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Decay {
    pub input: Heads,
    pub a_log: WeightId,
    pub bias: WeightId,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cell {
    Rnn {
        x: Heads,
        weight: WeightId,
    },
    /// The candidate, the forget gate and the reset gate.
    Gru {
        inputs: [Heads; 3],
        weights: [WeightId; 3],
    },
    /// The forget gate goes through a sigmoid.
    M2Rnn {
        qkv: [Heads; 3],
        forget: Heads,
        weight: WeightId,
    },
    LinearAttention {
        qkv: [Heads; 3],
    },
    /// The gated delta rule, or KDA if the decay is widened.
    Delta {
        qkv: [Heads; 3],
        decay: Decay,
        beta: Heads,
    },
    Mamba2 {
        xbc: [Heads; 3],
        decay: Decay,
        skip: WeightId,
        step_limits: [f32; 2],
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct GatedNorm {
    pub norm: Norm,
    pub gate: Heads,
    pub activation: Activation,
    /// Mamba-2 gates first, and normalises this many groups of heads. Otherwise each head is normalised and then gated.
    pub groups: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Mlp {
    pub gate_and_up: Linear,
    pub activation: Activation,
    pub down: Linear,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Experts {
    pub router: WeightId,
    pub top_k: usize,
    /// Whether a token's weights are a softmax over its chosen experts, and not over all.
    pub renormalizes: bool,
    pub gate_and_up: WeightId,
    pub layout: xma::ops::GateLayout,
    pub activation: Activation,
    pub down: WeightId,
    /// An MLP that every token goes through as well.
    pub shared: Option<Mlp>,
    /// One output, whose sigmoid multiplies that MLP's.
    pub shared_gate: Option<Linear>,
}

/// What a branch keeps of the tokens so far.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Cache {
    /// Keys and values, in blocks.
    Paged { window: Option<usize>, kv_heads: usize, dim: usize },
    /// An f32 tensor of this shape for each sequence.
    State(Vec<usize>),
}

impl Heads {
    /// Lays `[count, size]` heads side by side, from the first column.
    pub fn side_by_side<const N: usize>(shapes: [[usize; 2]; N]) -> [Self; N] {
        let mut end = 0;
        shapes.map(|[count, size]| {
            let heads = Self { start: end, count, size, widening: None };
            end = heads.end();
            heads
        })
    }

    pub fn end(&self) -> usize {
        self.start + self.count * self.size
    }
}

impl Attention {
    /// That of a head in the cache. The smaller of a key and a value is padded with zeros.
    pub fn dim(&self) -> usize {
        self.key_size.max(self.value_size)
    }
}

impl Cell {
    /// Those that the results are shaped as.
    pub fn values(&self) -> Heads {
        match self {
            Self::Rnn { x, .. } | Self::Gru { inputs: [x, ..], .. } | Self::Mamba2 { xbc: [x, ..], .. } => *x,
            Self::M2Rnn { qkv, .. } | Self::LinearAttention { qkv } | Self::Delta { qkv, .. } => qkv[2],
        }
    }

    fn state_shape(&self) -> Vec<usize> {
        let Heads { count, size, .. } = self.values();
        match self {
            Self::Rnn { .. } | Self::Gru { .. } => vec![count, size],
            Self::M2Rnn { qkv, .. } | Self::LinearAttention { qkv } | Self::Delta { qkv, .. } => {
                vec![count, qkv[1].size, size]
            }
            Self::Mamba2 { xbc, .. } => vec![count, size, xbc[1].size],
        }
    }
}

impl Branch {
    pub fn caches(&self) -> Vec<Cache> {
        match &self.body {
            Body::Attention(attention) => {
                vec![Cache::Paged { window: attention.window, kv_heads: attention.kv_heads, dim: attention.dim() }]
            }
            Body::Recurrent(mixer) => {
                let inputs = mixer.convolution.iter().map(|it| vec![it.columns.len(), it.taps - 1]);
                std::iter::once(mixer.cell.state_shape()).chain(inputs).map(Cache::State).collect()
            }
            Body::Mlp(_) | Body::Experts(_) => Vec::new(),
        }
    }
}

impl ModelConfig {
    /// How many tokens there are.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The most tokens that the model reads. It is 2^28 for a model that has no such limit.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The tokens that end a text.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }

    /// The same model, with its matrices quantised as they load. With int4, the embedding and the head take int8. Routers,
    /// and matrices whose columns are no multiple of 32, stay in floats.
    #[must_use]
    pub fn quantize(self, mode: impl Into<Option<Quantize>>) -> Self {
        Self { quantize: mode.into(), ..self }
    }

    /// The bytes that the weights take on a device, with those that are not quantised in `dtype`.
    pub fn weight_bytes(&self, dtype: DType) -> usize {
        let bytes = |weight: &Weight| {
            let mode = self.quantize.and_then(|mode| weight.rounded_to(mode));
            bytes_of(&weight.shape, mode.map(|mode| mode.quantization(weight.inputs())), weight.dtype(dtype))
        };
        self.loaded_weights().iter().map(bytes).fold(0, usize::saturating_add)
    }

    /// As [`weight_bytes`](Self::weight_bytes), but the least that the checkpoint's own quantisation allows. Only its
    /// files say which matrices are left in floats.
    pub(crate) fn least_weight_bytes(&self, dtype: DType) -> crate::Result<usize> {
        let Some(bits) = self.stored_bits else { return Ok(self.weight_bytes(dtype)) };
        let expected = "none, since the checkpoint is quantised already";
        crate::Error::unless(self.quantize.is_none(), "quantize", "given", expected)?;
        let bytes = |weight: &Weight| match weight.may_be_quantized() {
            true => weight.shape.iter().copied().fold(bits, usize::saturating_mul) / 8,
            false => bytes_of(&weight.shape, None, weight.dtype(dtype)),
        };
        Ok(self.loaded_weights().iter().map(bytes).fold(0, usize::saturating_add))
    }

    /// The bytes of one sequence's recurrent states, which each step reads and writes.
    pub fn state_bytes(&self) -> usize {
        let bytes = |cache| match cache {
            Cache::State(shape) => shape.into_iter().fold(size_of::<f32>(), usize::saturating_mul),
            Cache::Paged { .. } => 0,
        };
        self.branches.iter().flat_map(Branch::caches).map(bytes).fold(0, usize::saturating_add)
    }

    /// The operations that a prompt of `tokens` takes in the branches' matrix products and in attention, where a
    /// multiply-add counts as two. Recurrences are left out, as are the head and a last MLP, which take one row.
    pub fn prompt_flops(&self, tokens: usize) -> f64 {
        let tokens = tokens as f64;
        let in_branches =
            self.weights.all().iter().filter(|weight| matches!(weight.role, Role::Product { .. } | Role::Router));
        let of_mlp = |mlp: &Mlp| [mlp.gate_and_up.weight, mlp.down.weight];
        let last = match self.branches.last().map(|branch| &branch.body) {
            Some(Body::Mlp(mlp)) => of_mlp(mlp).to_vec(),
            Some(Body::Experts(it)) => {
                [it.router, it.gate_and_up, it.down].into_iter().chain(it.shared.iter().flat_map(of_mlp)).collect()
            }
            _ => Vec::new(),
        };
        let skipped: f64 = last.iter().map(|&id| self.weights.get(id).elements_read() as f64).sum();
        let products = in_branches.map(|weight| weight.elements_read() as f64).sum::<f64>() - skipped;
        let attention = self.branches.iter().map(|branch| match &branch.body {
            Body::Attention(attention) => {
                let seen = attention.window.map_or(tokens, |window| tokens.min(window as f64));
                let pairs = seen * (seen + 1.0) / 2.0 + (tokens - seen) * seen;
                pairs * attention.heads as f64 * (attention.key_size + attention.value_size) as f64
            }
            _ => 0.0,
        });
        2.0 * (tokens * products + attention.sum::<f64>())
    }

    pub(crate) fn loaded_weights(&self) -> &[Weight] {
        let all = self.weights.all();
        &all[..all.len() - usize::from(self.is_tied)]
    }

    /// The windows of the paged caches, each once. Layers with the same window share their blocks' numbers. `None`,
    /// for layers that keep every token, comes first.
    pub(crate) fn windows(&self) -> Vec<Option<usize>> {
        let windows = self.branches.iter().flat_map(Branch::caches).filter_map(|cache| match cache {
            Cache::Paged { window, .. } => Some(window),
            Cache::State(_) => None,
        });
        std::collections::BTreeSet::from_iter(windows).into_iter().collect()
    }

    /// How many of a sequence's `tokens` the caches must hold at once.
    pub(crate) fn held(&self, tokens: usize) -> usize {
        tokens.min(self.reach.unwrap_or(self.context))
    }
}
