use crate::ops::prelude::*;

/// What `rate_of` in prelude/rotary.wgsl reads.
pub(crate) fn with_frequencies<'a>(launch: Launch<'a>, rotary: &Rotary<'a>, dim: usize) -> Launch<'a> {
    launch.reads("frequencies", rotary.frequencies).long((rotary.ratio(dim) * 2f64.powi(64)) as u64)
}

/// Backward turns the other way.
fn rotate(gpu: &Wgpu, stream: &Stream, rotary: &Rotary<'_>, x: View<'_>, y: View<'_>, direction: f32) -> Result<()> {
    let (rows, dim) = rows_and_width(x);
    let pairs = rotary.pairs(dim);
    let rates = Tensor::empty(stream, DType::I32, &[pairs, 2])?;
    with_frequencies(gpu.kernel("attention/rope", "find_rates"), rotary, dim)
        .writes("rates", rates.view())
        .run_items(pairs)?;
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

/// A dispatch for the queries and one for the keys, since a kernel can bind only a few buffers.
fn rotate_by_tables(gpu: &Wgpu, op: RopeQk<'_>, direction: f32, tensors: [[View<'_>; 2]; 2]) -> Result<()> {
    tensors.into_iter().try_for_each(|[x, y]| {
        let (rows, dim) = rows_and_width(x);
        (gpu.kernel("attention/rope", "rotate_by_tables").reads("x", x).writes("y", y))
            .reads("cosines", op.cos)
            .reads("sines", op.sin)
            .count("heads", x.shape()[x.shape().len() - 2])
            .count("pairs", op.pairs())
            .flag("interleaved", op.interleaved)
            .float("direction", direction)
            .run_pairs(rows, dim)
    })
}

impl RopeQkKernels for Wgpu {
    fn forward(&self, _: &Stream, call: Checked<RopeQkForward<'_>>) -> Result<()> {
        rotate_by_tables(self, call.op, 1.0, [[call.op.q, call.yq.view()], [call.op.k, call.yk.view()]])
    }

    fn backward(&self, _: &Stream, call: Checked<RopeQkBackward<'_>>) -> Result<()> {
        rotate_by_tables(self, call.op, -1.0, [[call.dyq, call.dq.view()], [call.dyk, call.dk.view()]])
    }
}
