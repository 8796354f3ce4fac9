//! RoPE's settings: `rope_theta` beside `rope_scaling`, or both within `rope_parameters`.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use serde::Deserialize;
use serde_json::Value;

use crate::Result;
use crate::hub::json::{JsonFile, Positive};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RopeSettings {
    theta: f64,
    scaling: Scaling,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Scaling {
    None,
    Linear {
        factor: f64,
    },
    /// Pairs that turn fewer than `low` times in the original context slow by `factor`, and those past `high` do not.
    Llama3 {
        factor: f64,
        low: f64,
        high: f64,
        original_context: f64,
    },
}

const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";

/// The object under `rope_scaling` or `rope_parameters`.
#[derive(Default, Deserialize)]
struct Parameters {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<Positive>,
    partial_rotary_factor: Option<Positive>,
    factor: Option<Positive>,
    low_freq_factor: Option<Positive>,
    high_freq_factor: Option<Positive>,
    original_max_position_embeddings: Option<Positive>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

impl Parameters {
    /// `key` is where they are in the config.
    fn settings(&self, config: &JsonFile, key: &str, context: usize) -> Result<RopeSettings> {
        let refuse = |inner: &str, why: &str| config.refuse(&format!("{key}.{inner}"), why);
        let number = |given: Option<Positive>, inner| given.map(|n| n.0).ok_or_else(|| refuse(inner, "it is needed"));
        if self.partial_rotary_factor.is_some_and(|share| share.0 != 1.0) {
            return Err(refuse("partial_rotary_factor", "that option is not implemented"));
        }
        let kind = self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default");
        if self.r#type.as_ref().is_some_and(|other| other != kind) {
            return Err(refuse("type", "`rope_type` says otherwise"));
        }
        let scaling = match kind {
            "default" => Scaling::None,
            "linear" => Scaling::Linear { factor: number(self.factor, "factor")? },
            "llama3" => {
                // In transformers the config's own key overrides this object's.
                let original = config.field(ORIGINAL_CONTEXT)?.or(self.original_max_position_embeddings);
                Scaling::Llama3 {
                    factor: number(self.factor, "factor")?,
                    low: number(self.low_freq_factor, "low_freq_factor")?,
                    high: number(self.high_freq_factor, "high_freq_factor")?,
                    original_context: original.map_or(context as f64, |original| original.0),
                }
            }
            _ => {
                let inner = if self.rope_type.is_some() { "rope_type" } else { "type" };
                return Err(refuse(inner, "only default, linear and llama3 are implemented"));
            }
        };
        if let Some((inner, _)) = self.others.iter().find(|(_, value)| !value.is_null()) {
            return Err(refuse(inner, &format!("RoPE of type {kind} has no such option")));
        }
        if matches!(scaling, Scaling::Llama3 { low, high, .. } if high < low) {
            return Err(refuse("high_freq_factor", "expected at least `low_freq_factor`"));
        }
        match (self.rope_theta, config.field::<Positive>("rope_theta")?) {
            (Some(inner), Some(outer)) if inner.0 != outer.0 => {
                Err(refuse("rope_theta", "another `rope_theta` in the file says otherwise"))
            }
            (inner, outer) => Ok(RopeSettings { theta: inner.or(outer).map_or(10000.0, |theta| theta.0), scaling }),
        }
    }
}

impl RopeSettings {
    /// Where a file has both spellings, they must agree.
    pub fn new(config: &JsonFile, context: usize) -> Result<Self> {
        if config.field::<Positive>("partial_rotary_factor")?.is_some_and(|share| share.0 != 1.0) {
            return Err(config.refuse("partial_rotary_factor", "that option is not implemented"));
        }
        let spelled = |key| {
            let parameters = config.field::<Parameters>(key)?.filter(|_| config.is_set(key));
            parameters.map(|parameters| parameters.settings(config, key, context)).transpose()
        };
        match (spelled("rope_parameters")?, spelled("rope_scaling")?) {
            (Some(new), Some(old)) if new != old => {
                Err(config.refuse("rope_scaling", "`rope_parameters` says otherwise"))
            }
            (Some(settings), _) | (_, Some(settings)) => Ok(settings),
            (None, None) => Parameters::default().settings(config, "rope_parameters", context),
        }
    }

    /// Radians for each position, for each pair of a head.
    pub fn frequencies(&self, head_size: usize) -> Vec<f32> {
        let scaled = |frequency: f64| match self.scaling {
            Scaling::None => frequency,
            Scaling::Linear { factor } => frequency / factor,
            Scaling::Llama3 { factor, low, high, original_context } => {
                let turns = original_context * frequency / TAU;
                let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
                frequency * (kept + (1.0 - kept) / factor)
            }
        };
        (0..head_size / 2).map(|pair| scaled(self.theta.powf(-2.0 * pair as f64 / head_size as f64)) as f32).collect()
    }
}
