//! How logits are scaled and capped.

use crate::use_kernel;

use_kernel!("loss/logits.cuh": Logits, AS_GIVEN, GAINED, CAPPED);

impl Logits {
    pub fn new(multiplier: f32, softcap: Option<f32>) -> Self {
        // The scale must be positive, so the multiplier's sign, or its being 0, goes into the gain.
        let (gain, scale) = match softcap {
            Some(softcap) => (multiplier / softcap, 1.0),
            None if multiplier == 0.0 => (0.0, 1.0),
            None => (multiplier.signum(), multiplier.abs()),
        };
        Self { gain, softcap: softcap.unwrap_or(0.0), scale, multiplier }
    }

    /// The kernels' `KIND`.
    pub fn kind(&self) -> usize {
        if self.softcap != 0.0 {
            CAPPED
        } else if self.gain != 1.0 {
            GAINED
        } else {
            AS_GIVEN
        }
    }
}
