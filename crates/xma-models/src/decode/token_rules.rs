//! The settings with which a checkpoint changes even transformers' greedy tokens. None is implemented.

use std::path::Path;

use serde_json::Value;

use crate::Result;
use crate::hub::json::Object;

/// Each with the number that turns it off, if it takes one.
const RULES: &[(&str, Option<f64>)] = &[
    ("bad_words_ids", None),
    ("begin_suppress_tokens", None),
    ("dola_layers", None),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("exponential_decay_length_penalty", None),
    ("force_words_ids", None),
    ("forced_bos_token_id", None),
    ("forced_eos_token_id", None),
    ("guidance_scale", Some(1.0)),
    ("min_length", Some(0.0)),
    ("min_new_tokens", Some(0.0)),
    ("no_repeat_ngram_size", Some(0.0)),
    ("num_beams", Some(1.0)),
    ("penalty_alpha", Some(0.0)),
    ("repetition_penalty", Some(1.0)),
    ("sequence_bias", None),
    ("stop_strings", None),
    ("suppress_tokens", None),
    ("watermarking_config", None),
];

#[derive(Default)]
pub(super) struct TokenRules(Option<Object>);

impl TokenRules {
    /// Older checkpoints keep them in `config.json`.
    pub fn read(folder: &Path) -> Result<Self> {
        let own = folder.join("generation_config.json");
        Ok(Self(Some(Object::read(&if own.exists() { own } else { folder.join("config.json") })?)))
    }

    pub fn refuse_any(&self) -> Result<()> {
        let Some(settings) = &self.0 else { return Ok(()) };
        let is_on = |value: &Value, off: Option<f64>| {
            !value.as_array().is_some_and(Vec::is_empty) && (off.is_none() || value.as_f64() != off)
        };
        let found = RULES.iter().find(|(key, off)| settings.get(key).is_some_and(|value| is_on(value, *off)));
        let why = "that is not implemented; `--ignore-token-rules`, or that option in Rust, generates without it";
        found.map_or(Ok(()), |(key, _)| Err(settings.refuse(key, why)))
    }
}
