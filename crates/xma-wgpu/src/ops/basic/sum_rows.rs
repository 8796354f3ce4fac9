use crate::ops::prelude::*;

/// Rows that one thread adds up, each after waiting for the last.
const RUN_LENGTH: usize = 16;

impl Wgpu {
    /// Each row of the contiguous `y`, as wide as those of `x`, gets the sum of an equal share of them.
    pub(crate) fn add_up(&self, stream: &Stream, x: View<'_>, y: View<'_>, write: Write) -> Result<()> {
        let (rows, width) = rows_and_width(x);
        let sums = y.len() / width;
        let runs = (rows / sums).div_ceil(RUN_LENGTH);
        let launch = self.kernel("basic/sum_rows", "sum_runs").reads("x", x);
        let launch = launch.count("count", rows / sums).count("runs", runs).count("run_length", RUN_LENGTH);
        if runs == 1 {
            return launch.writes("y", y).adds(write).run_pairs(sums, width);
        }
        let parts = Tensor::empty(stream, DType::F32, &[sums * runs, width])?;
        launch.writes("y", parts.view()).adds(Write::Set).run_pairs_of(parts.view())?;
        self.add_up(stream, parts.view(), y, write)
    }
}

impl SumRowsKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<SumRowsForward<'_>>) -> Result<()> {
        self.add_up(stream, call.op.x, call.y.view(), call.write)
    }
}
