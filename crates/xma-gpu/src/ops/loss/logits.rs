//! Mirrors kernels/loss/logits.cuh.

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Logits {
    gain: f32,
    softcap: f32,
    scale: f32,
    multiplier: f32,
}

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
        if self.softcap != 0.0 { 2 } else { (self.gain != 1.0).into() }
    }
}
