//! The held-out losses of `--eval-every`. They are kept beside the checkpoint, whose bytes do not depend on that flag.

use std::num::NonZeroUsize;
use std::path::Path;

use serde::{Deserialize, Serialize};
use xma_models::internal::replace_file;

use crate::Result;

#[derive(Default, Serialize, Deserialize)]
pub struct HeldOut {
    pub every: Option<NonZeroUsize>,
    /// Each with its step.
    pub losses: Vec<(usize, f64)>,
}

impl HeldOut {
    /// What a run had measured by `step`. Later steps will be taken, and measured, again.
    pub fn read(path: &Path, step: usize) -> Result<Self> {
        if !path.exists() {
            return Ok(Self::default());
        }
        let read = || -> Result<Self> { Ok(serde_json::from_slice(&std::fs::read(path)?)?) };
        let advice = "delete it to go on without the curve's held-out points";
        let mut kept = read().map_err(|cause| format!("cannot read {}: {cause}; {advice}", path.display()))?;
        kept.losses.retain(|&(at, loss)| at <= step && (0.0..1e30).contains(&loss));
        Ok(kept)
    }

    pub fn write(&self, path: &Path) -> Result<()> {
        Ok(replace_file(path, &[&serde_json::to_vec(self)?])?)
    }

    pub fn is_due(&self, step: usize) -> bool {
        self.every.is_some_and(|every| step % every == 0) && self.losses.last().is_none_or(|&(last, _)| last < step)
    }
}
