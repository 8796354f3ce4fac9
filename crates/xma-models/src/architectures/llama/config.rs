//! `config.json`. What would change the results and is not implemented is refused by name.

use std::path::Path;

use serde::Deserialize;
use xma::ops::Activation;

use super::rope::RopeSettings;
use crate::Result;
use crate::hub::json::{JsonFile, Positive, Size, TokenIds};

/// The sizes and options of a [`Llama`](crate::Llama).
#[derive(Clone, Debug, PartialEq)]
pub struct LlamaConfig {
    pub(crate) vocabulary: usize,
    pub(crate) width: usize,
    pub(crate) mlp_width: usize,
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_size: usize,
    pub(crate) context: usize,
    pub(crate) eps: f32,
    pub(crate) activation: Activation,
    pub(crate) rope: RopeSettings,
    pub(crate) is_tied: bool,
    pub(crate) attention_bias: bool,
    pub(crate) mlp_bias: bool,
    pub(crate) end_tokens: Vec<u32>,
}

/// Options of Llama's relatives, and of transformers' loader. Each is harmless only if it is empty or off.
const NOT_IMPLEMENTED: &[&str] = &[
    "add_cross_attention",
    "alibi",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "auto_map",
    "clip_qkv",
    "compression_config",
    "configuration_files",
    "embedding_multiplier",
    "final_logit_softcapping",
    "is_encoder_decoder",
    "kv_sharing_modes",
    "logit_scale",
    "logits_scaling",
    "no_rope_layers",
    "num_experts",
    "num_kv_shared_layers",
    "num_local_experts",
    "per_layer_config",
    "qk_layernorm",
    "quantization",
    "quantization_config",
    "query_pre_attn_scalar",
    "residual_multiplier",
    "rope_interleaved",
    "rope_traditional",
    "sliding_window",
    "use_qk_norm",
    "use_sliding_window",
];

/// Options that are absent take the defaults of transformers. Sizes have none.
#[derive(Deserialize)]
struct Fields {
    vocab_size: Size,
    hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: Size,
    num_attention_heads: Size,
    num_key_value_heads: Option<Size>,
    head_dim: Option<Size>,
    max_position_embeddings: Option<Size>,
    rms_norm_eps: Option<Positive>,
    tie_word_embeddings: Option<bool>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    eos_token_id: Option<TokenIds>,
}

fn check_architecture(config: &JsonFile) -> Result<()> {
    if config.field("model_type")? != Some("llama") {
        return Err(config.refuse("model_type", "only \"llama\" is implemented"));
    }
    let list = |key| config.field::<Vec<&str>>(key).map(Option::unwrap_or_default);
    if !matches!(list("architectures")?[..], [] | ["LlamaForCausalLM" | "LLaMAForCausalLM"]) {
        return Err(config.refuse("architectures", "only LlamaForCausalLM is implemented"));
    }
    config.refuse_any(NOT_IMPLEMENTED, "that option is not implemented")?;
    if list("layer_types")?.iter().any(|&kind| kind != "full_attention") {
        return Err(config.refuse("layer_types", "only \"full_attention\" is implemented"));
    }
    if config.field("is_causal")? == Some(false) {
        return Err(config.refuse("is_causal", "only causal attention is implemented"));
    }
    Ok(())
}

fn activation(config: &JsonFile) -> Result<Activation> {
    match config.field("hidden_act")?.unwrap_or("silu") {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        "relu" => Ok(Activation::Relu),
        _ => Err(config.refuse("hidden_act", "only silu, gelu, gelu_pytorch_tanh and relu are implemented")),
    }
}

impl LlamaConfig {
    /// Reads a `config.json`.
    pub fn read(path: &Path) -> Result<Self> {
        Self::new(&JsonFile::read(path)?)
    }

    /// Reads the text of one.
    pub fn parse(text: &str) -> Result<Self> {
        Self::new(&JsonFile::parse(Path::new("the config"), text.trim_start_matches('\u{feff}'))?)
    }

    pub(crate) fn new(config: &JsonFile) -> Result<Self> {
        check_architecture(config)?;
        let fields: Fields = config.fields()?;
        let (Size(width), Size(heads)) = (fields.hidden_size, fields.num_attention_heads);
        let Size(kv_heads) = fields.num_key_value_heads.unwrap_or(Size(heads));
        if !heads.is_multiple_of(kv_heads) {
            let why = format!("expected a divisor of the {heads} attention heads");
            return Err(config.refuse("num_key_value_heads", why));
        }
        let Some(Size(head_size)) = fields.head_dim.or(width.is_multiple_of(heads).then_some(Size(width / heads)))
        else {
            return Err(config.refuse("head_dim", format!("{heads} heads do not divide a `hidden_size` of {width}")));
        };
        if head_size % 2 == 1 {
            return Err(config.refuse("head_dim", format!("RoPE needs an even size of head, not {head_size}")));
        }
        let Size(context) = fields.max_position_embeddings.unwrap_or(Size(2048));
        Ok(Self {
            vocabulary: fields.vocab_size.0,
            width,
            mlp_width: fields.intermediate_size.0,
            layers: fields.num_hidden_layers.0,
            heads,
            kv_heads,
            head_size,
            context,
            eps: fields.rms_norm_eps.map_or(1e-6, |Positive(eps)| eps as f32),
            activation: activation(config)?,
            rope: RopeSettings::new(config, context)?,
            is_tied: fields.tie_word_embeddings.unwrap_or(false),
            attention_bias: fields.attention_bias.unwrap_or(false),
            mlp_bias: fields.mlp_bias.unwrap_or(false),
            end_tokens: fields.eos_token_id.map(Vec::from).unwrap_or_default(),
        })
    }

    /// How many tokens there are.
    pub fn vocabulary(&self) -> usize {
        self.vocabulary
    }

    /// The most tokens that the model reads.
    pub fn context(&self) -> usize {
        self.context
    }

    /// The tokens that end a text.
    pub fn end_tokens(&self) -> &[u32] {
        &self.end_tokens
    }
}
