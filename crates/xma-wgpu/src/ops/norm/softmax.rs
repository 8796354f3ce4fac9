use crate::ops::prelude::*;
use crate::rows::RowSweep;

/// What a thread fetches of a tensor in one chunk.
const CHUNK_BYTES: usize = 64;

/// Declares what `unscaled_logit` and `logit_term` read.
pub(crate) fn with_logits<'a>(launch: Launch<'a>, x: View<'a>, multiplier: f32, softcap: Option<f32>) -> Launch<'a> {
    // Only a positive scale can wait until the largest logit has been subtracted.
    let scale = if softcap.is_some() || multiplier == 0.0 { 1.0 } else { multiplier.abs() };
    let gain = multiplier / softcap.unwrap_or(scale);
    let launch =
        launch.reads("x", x).float("scale", scale).float("gain", gain).float("softcap", softcap.unwrap_or(0.0));
    launch.constant("CAPPED", softcap.is_some().into()).constant("GAINED", (softcap.is_some() || gain != 1.0).into())
}

fn run_sweep(launch: Launch<'_>, x: View<'_>, most_threads: usize) -> Result<()> {
    RowSweep::new(&launch, x, CHUNK_BYTES / (launch.pack() * x.dtype().size()), most_threads).run(launch, 1)
}

/// Small workgroups share a processor, so that one loads while another sums.
pub(crate) fn read_once(launch: Launch<'_>, x: View<'_>) -> Result<()> {
    run_sweep(launch, x, THREADS)
}

/// Large workgroups keep the rows that are under way few enough to stay cached. Narrow packs need more registers than
/// their threads have.
pub(crate) fn read_twice(launch: Launch<'_>, x: View<'_>) -> Result<()> {
    let most_threads = if launch.is_wide() { 1024 } else { THREADS };
    run_sweep(launch, x, most_threads)
}

impl SoftmaxKernels for Wgpu {
    fn forward(&self, _: &Stream, call: Checked<SoftmaxForward<'_>>) -> Result<()> {
        let launch = with_logits(self.kernel("norm/softmax", "forward"), call.op.x, call.op.multiplier, None);
        read_twice(launch.writes("y", &call.y).in_packs(&["x", "y"]), call.op.x)
    }

    fn backward(&self, _: &Stream, call: Checked<SoftmaxBackward<'_>>) -> Result<()> {
        let launch =
            self.kernel("norm/softmax", "backward").reads("y", call.y).reads("dy", call.dy).writes("dx", &call.dx);
        let launch = launch.float("multiplier", call.op.multiplier).in_packs(&["y", "dy", "dx"]);
        // A thread has three chunks of two tensors in registers.
        let size = call.y.dtype().size().max(call.dy.dtype().size());
        RowSweep::new(&launch, call.y, 8 / size, 512).run(launch, 1)
    }
}
