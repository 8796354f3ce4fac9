use crate::ops::prelude::*;

/// Backward turns the other way.
fn rotate(gpu: &Wgpu, stream: &Stream, rotary: &Rotary<'_>, x: View<'_>, y: View<'_>, direction: f32) -> Result<()> {
    let (rows, dim) = rows_and_width(x);
    let (pairs, ratio) = (rotary.pairs(dim), (rotary.ratio(dim) * 2f64.powi(64)) as u64);
    let rates = Tensor::empty(stream, DType::I32, &[pairs, 2])?;
    let launch = gpu
        .kernel("attention/rope", "find_rates")
        .reads("frequencies", rotary.frequencies)
        .writes("rates", rates.view());
    launch.long(ratio).run_items(pairs)?;
    (gpu.kernel("attention/rope", "rotate")
        .reads("x", x)
        .reads("positions", rotary.positions)
        .reads("rates", rates.view()))
    .reads("frequencies", rotary.frequencies)
    .writes("y", y)
    .count("heads", rows / rotary.positions.len())
    .count("pairs", pairs)
    .flag("interleaved", rotary.interleaved)
    .float("direction", direction)
    .run_pairs(rows, dim)
}

impl RopeKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<RopeForward<'_>>) -> Result<()> {
        rotate(self, stream, &call.op.rotary, call.op.x, call.y.view(), 1.0)
    }

    fn backward(&self, stream: &Stream, call: Checked<RopeBackward<'_>>) -> Result<()> {
        rotate(self, stream, &call.op.rotary, call.dy, call.dx.view(), -1.0)
    }
}
