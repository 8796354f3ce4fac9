use super::prelude::*;
use crate::link::Access;

/// Elements that one workgroup counts.
const PIECE: usize = 64 * THREADS;

impl ContinuousCountKernels for Wgpu {
    fn forward(&self, _: &Stream, call: Checked<ContinuousCountForward<'_>>) -> Result<()> {
        let (x, counts) = (call.op.x, call.counts.view());
        self.zero(counts)?;
        let launch =
            self.kernel("continuous_count", "count").reads("x", x).tensor("counts", counts.into(), Access::Atomic);
        let launch = launch.tuned(&["x"]).count("bins", counts.len()).count("length", x.len());
        launch.count("piece", PIECE).run(x.len().div_ceil(PIECE))
    }
}
