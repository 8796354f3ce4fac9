//! The settings with which a checkpoint changes even transformers' greedy tokens. None is implemented.

use std::path::Path;

use crate::Result;
use crate::hub::generation_config;
use crate::hub::json::JsonFile;

/// Each with the number that turns it off, if it takes one.
const RULES: &[(&str, Option<f64>)] = &[
    ("bad_words_ids", None),
    ("begin_suppress_tokens", None),
    ("constraints", None),
    ("dola_layers", None),
    ("encoder_no_repeat_ngram_size", Some(0.0)),
    ("encoder_repetition_penalty", Some(1.0)),
    ("exponential_decay_length_penalty", None),
    ("force_bos_token_to_be_generated", None),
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
    ("token_healing", None),
    ("watermarking_config", None),
];

#[derive(Default)]
pub(super) struct TokenRules(Option<JsonFile>);

impl TokenRules {
    pub fn read(folder: &Path) -> Result<Self> {
        Ok(Self(Some(generation_config(folder)?)))
    }

    pub fn refuse_any(&self) -> Result<()> {
        let Some(settings) = &self.0 else { return Ok(()) };
        let is_on = |key: &str, off: Option<f64>| match settings.get(key) {
            Some(value) if value.is_number() => value.as_f64() != off,
            Some(value) => value.is_object() || settings.is_set(key),
            None => false,
        };
        let rule = RULES.iter().find(|(key, off)| is_on(key, *off)).map(|(key, _)| *key);
        let lossy_cache =
            Some("cache_implementation").filter(|key| settings.get(key).is_some_and(|it| it == "quantized"));
        let why = "that is not implemented; `--ignore-token-rules`, or that option in Rust, generates without it";
        rule.or(lossy_cache).map_or(Ok(()), |key| Err(settings.refuse(key, why)))
    }
}
