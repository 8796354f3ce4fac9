//! RoPE's settings: `rope_theta` beside `rope_scaling`, or both within `rope_parameters`.

use std::f64::consts::TAU;

use crate::Result;
use crate::hub::json::Object;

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

const PARTIAL: &str = "partial_rotary_factor";

fn check_whole_heads(settings: &Object) -> Result<()> {
    match settings.positive(PARTIAL, Some(1.0))? {
        1.0 => Ok(()),
        _ => Err(settings.refuse(PARTIAL, "that option is not implemented")),
    }
}

impl Scaling {
    fn new(settings: &Object) -> Result<Self> {
        check_whole_heads(settings)?;
        let key =
            if settings.get("rope_type").is_none() && settings.get("type").is_some() { "type" } else { "rope_type" };
        let kind = settings.text(key)?.unwrap_or("default");
        if settings.text("type")?.is_some_and(|other| other != kind) {
            return Err(settings.refuse("type", "`rope_type` says otherwise"));
        }
        let mut used = vec!["rope_type", "type", "rope_theta", PARTIAL];
        let mut number = |key| {
            used.push(key);
            settings.positive(key, None)
        };
        let scaling = match kind {
            "default" => Self::None,
            "linear" => Self::Linear { factor: number("factor")? },
            "llama3" => Self::Llama3 {
                factor: number("factor")?,
                low: number("low_freq_factor")?,
                high: number("high_freq_factor")?,
                original_context: number("original_max_position_embeddings")?,
            },
            _ => return Err(settings.refuse(key, "only default, linear and llama3 are implemented")),
        };
        match (scaling, settings.keys().find(|key| !used.contains(key))) {
            (_, Some(key)) => Err(settings.refuse(key, format!("RoPE of type {kind} has no such option"))),
            (Self::Llama3 { low, high, .. }, _) if high < low => {
                Err(settings.refuse("high_freq_factor", "expected at least `low_freq_factor`"))
            }
            _ => Ok(scaling),
        }
    }
}

impl RopeSettings {
    /// Where a file has both spellings, they must agree.
    pub fn new(config: &Object) -> Result<Self> {
        check_whole_heads(config)?;
        let (mut theta, mut scaling) = (None, None);
        let inner = [config.object("rope_parameters")?, config.object("rope_scaling")?];
        for settings in inner.iter().flatten().chain([config]).filter(|settings| settings.get("rope_theta").is_some()) {
            let given = settings.positive("rope_theta", None)?;
            if *theta.get_or_insert(given) != given {
                return Err(settings.refuse("rope_theta", "another `rope_theta` in the file says otherwise"));
            }
        }
        for settings in inner.iter().flatten() {
            let given = Scaling::new(settings)?;
            if *scaling.get_or_insert(given) != given {
                return Err(config.refuse("rope_scaling", "`rope_parameters` says otherwise"));
            }
        }
        Ok(Self { theta: theta.unwrap_or(10000.0), scaling: scaling.unwrap_or(Scaling::None) })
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
