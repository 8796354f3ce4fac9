use crate::ops::prelude::*;

fn run(gpu: &Wgpu, op: &PNorm<'_>, [y, dy, dx]: [Option<View<'_>>; 3]) -> Result<()> {
    let kind = [1.0, 2.0, f32::INFINITY].iter().position(|&p| p == op.p).map_or(0, |place| place + 1);
    let launch =
        gpu.kernel("norm/p_norm", "norm").constant("KIND", kind).float("p", op.p).float("gain", op.multiplier.abs());
    let launch = launch.reads("x", op.x).reads("dy", dy).writes("y", y).writes("dx", dx);
    launch.in_packs(&["x", "dx"]).sweep_rows_of(op.x)
}

impl PNormKernels for Wgpu {
    fn forward(&self, _: &Stream, call: Checked<PNormForward<'_>>) -> Result<()> {
        run(self, &call.op, [Some(call.y.view()), None, None])
    }

    fn backward(&self, _: &Stream, call: Checked<PNormBackward<'_>>) -> Result<()> {
        run(self, &call.op, [None, Some(call.dy), Some(call.dx.view())])
    }
}
