use super::prelude::*;
use crate::packs::{HELD, Teams};

const MOST_THREADS: usize = 1024;

/// Declares what `unscaled_logit` and `logit_term` read.
pub(super) fn with_logits<'a>(launch: Launch<'a>, x: View<'a>, multiplier: f32, softcap: Option<f32>) -> Launch<'a> {
    // Only a positive scale can wait until the largest logit has been subtracted.
    let scale = if softcap.is_some() || multiplier == 0.0 { 1.0 } else { multiplier.abs() };
    let launch = launch.reads("x", x).float("scale", scale).float("gain", multiplier / softcap.unwrap_or(scale));
    launch.float("softcap", softcap.unwrap_or(0.0)).constant("CAPPED", softcap.is_some().into())
}

impl SoftmaxKernels for Wgpu {
    fn forward(&self, _: &Stream, call: Checked<SoftmaxForward<'_>>) -> Result<()> {
        let launch = with_logits(self.kernel("softmax", "forward"), call.op.x, call.op.multiplier, None);
        let launch = launch.writes("y", &call.y).in_packs(&["x", "y"]);
        Teams::new(&launch, call.op.x, HELD, MOST_THREADS).run(launch, 1)
    }

    fn backward(&self, _: &Stream, call: Checked<SoftmaxBackward<'_>>) -> Result<()> {
        let launch = self.kernel("softmax", "backward").reads("y", call.y).reads("dy", call.dy).writes("dx", &call.dx);
        let launch = launch.float("multiplier", call.op.multiplier).in_packs(&["y", "dy", "dx"]);
        Teams::new(&launch, call.y, HELD / 2, MOST_THREADS).run(launch, 1)
    }
}
