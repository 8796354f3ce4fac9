//! `config.json`. What would change the results and is not implemented is refused by name.

use std::path::Path;

use serde_json::{Value, json};
use xma::ops::Activation;

use super::rope::RopeSettings;
use crate::Result;
use crate::hub::json::Object;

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

/// Options of Llama's relatives. Each is harmless only if it is `null` or `false`.
const NOT_IMPLEMENTED: &[&str] = &[
    "add_cross_attention",
    "alibi",
    "attention_chunk_size",
    "attention_multiplier",
    "attn_logit_softcapping",
    "auto_map",
    "clip_qkv",
    "compression_config",
    "embedding_multiplier",
    "final_logit_softcapping",
    "is_encoder_decoder",
    "logit_scale",
    "logits_scaling",
    "no_rope_layers",
    "num_experts",
    "num_local_experts",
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

fn check_architecture(config: &Object) -> Result<()> {
    if config.text("model_type")? != Some("llama") {
        return Err(config.refuse("model_type", "only \"llama\" is implemented"));
    }
    if config
        .get("architectures")
        .is_some_and(|names| ![json!(["LlamaForCausalLM"]), json!(["LLaMAForCausalLM"])].contains(names))
    {
        return Err(config.refuse("architectures", "only LlamaForCausalLM is implemented"));
    }
    let is_set = |key: &&&str| config.get(key).is_some_and(|value| *value != false);
    if let Some(key) = NOT_IMPLEMENTED.iter().find(is_set) {
        return Err(config.refuse(key, "that option is not implemented"));
    }
    let are_full =
        |types: &Value| types.as_array().is_some_and(|types| types.iter().all(|kind| kind == "full_attention"));
    if !config.get("layer_types").is_none_or(are_full) {
        return Err(config.refuse("layer_types", "only \"full_attention\" is implemented"));
    }
    if config.get("is_causal").is_some_and(|value| *value != true) {
        return Err(config.refuse("is_causal", "only causal attention is implemented"));
    }
    Ok(())
}

fn activation(config: &Object) -> Result<Activation> {
    match config.text("hidden_act")?.unwrap_or("silu") {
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
        Self::new(&Object::read(path)?)
    }

    /// Reads the text of one.
    pub fn parse(text: &str) -> Result<Self> {
        Self::new(&Object::parse(Path::new("the config"), text.trim_start_matches('\u{feff}'))?)
    }

    /// Options that are absent take the defaults of transformers. Sizes have none.
    fn new(config: &Object) -> Result<Self> {
        check_architecture(config)?;
        let (width, heads) = (config.size("hidden_size", None)?, config.size("num_attention_heads", None)?);
        let kv_heads = config.size("num_key_value_heads", Some(heads))?;
        if !heads.is_multiple_of(kv_heads) {
            return Err(
                config.refuse("num_key_value_heads", format!("expected a divisor of the {heads} attention heads"))
            );
        }
        let head_size = config.size("head_dim", width.is_multiple_of(heads).then_some(width / heads))?;
        if head_size % 2 == 1 {
            return Err(config.refuse("head_dim", format!("RoPE needs an even size of head, not {head_size}")));
        }
        Ok(Self {
            vocabulary: config.size("vocab_size", None)?,
            width,
            mlp_width: config.size("intermediate_size", None)?,
            layers: config.size("num_hidden_layers", None)?,
            heads,
            kv_heads,
            head_size,
            context: config.size("max_position_embeddings", Some(2048))?,
            eps: config.positive("rms_norm_eps", Some(1e-6))? as f32,
            activation: activation(config)?,
            rope: RopeSettings::new(config)?,
            is_tied: config.flag("tie_word_embeddings")?,
            attention_bias: config.flag("attention_bias")?,
            mlp_bias: config.flag("mlp_bias")?,
            end_tokens: config.tokens("eos_token_id")?.unwrap_or_default(),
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
