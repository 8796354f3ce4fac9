use crate::link::Access;
use crate::ops::prelude::*;

/// The elements that one workgroup counts. Each ends by adding to every bin, so a long input is cut into few pieces.
const SHORTEST_PIECE: usize = 64 * THREADS;
const LONGEST_PIECE: usize = 512 * THREADS;
const ENOUGH_GROUPS: usize = 512;

impl ContinuousCountKernels for Wgpu {
    fn forward(&self, _: &Stream, call: Checked<ContinuousCountForward<'_>>) -> Result<()> {
        let (x, counts) = (call.op.x, call.counts.view());
        self.zero(counts)?;
        // A few odd values at the end would keep the rest from being read 16 bytes at a time.
        let (whole, rest) =
            x.reshape(&[x.len()])?.split(0, if x.len() > SHORTEST_PIECE { x.len() / 8 * 8 } else { 0 })?;
        [whole, rest].into_iter().try_for_each(|x| {
            let launch = self.kernel("moe/continuous_count", "count").reads("x", x);
            let launch = launch.tensor("counts", counts.into(), Access::Atomic).in_packs(&["x"]);
            let step = if launch.is_wide() { 16 / x.dtype().size() } else { 1 };
            let piece = (x.len() / ENOUGH_GROUPS).next_power_of_two().clamp(SHORTEST_PIECE, LONGEST_PIECE);
            let launch = launch.constant("STEP", step).count("bins", counts.len()).count("length", x.len());
            launch.count("piece", piece).run(x.len().div_ceil(piece))
        })
    }
}
