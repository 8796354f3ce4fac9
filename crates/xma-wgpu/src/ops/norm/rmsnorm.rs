use crate::ops::prelude::*;
use crate::rows::{HELD, RowSweep};

/// Larger workgroups leave a thread too few registers.
const MOST_THREADS: usize = 512;

/// Workgroups that fill a large GPU. Past that, each takes more rows, which leaves fewer parts of dweight to add up.
const ENOUGH_GROUPS: usize = 512;
/// A long row's workgroup fills a processor, and its part is kept among few enough to stay cached.
const CACHED_GROUPS: usize = 128;
const LONGEST_RUN: usize = 32;
/// A thread has registers for this many chunks of dweight. With more, it adds to its part in memory at every row.
const MOST_KEPT_CHUNKS: usize = 4;

const IN_PACKS: &[&str] = &["x", "residual", "weight", "dy", "dsum", "dx", "dresidual", "parts"];

/// Backward holds several tensors.
fn backward_sweep(launch: &Launch<'_>, x: View<'_>) -> RowSweep {
    RowSweep::new(launch, x, HELD / 2, MOST_THREADS)
}

fn with_sum<'a>(launch: Launch<'a>, op: &RmsNorm<'a>, multiplier: f32) -> Launch<'a> {
    launch.reads("x", op.x).reads("residual", op.residual).float("multiplier", multiplier)
}

fn with_weight<'a>(launch: Launch<'a>, op: &RmsNorm<'a>) -> Launch<'a> {
    launch.reads("weight", op.weight).float("weight_offset", op.weight_offset)
}

impl RmsNormKernels for Wgpu {
    fn forward(&self, _: &Stream, call: Checked<RmsNormForward<'_>>) -> Result<()> {
        let op = &call.op;
        let launch =
            with_weight(with_sum(self.kernel("norm/rmsnorm", "forward"), op, op.multiplier), op).float("eps", op.eps);
        let launch = launch.writes("y", &call.y).writes("rstd", &call.rstd).writes("sum", &call.sum);
        let launch = launch.in_packs(&["x", "residual", "weight", "y", "sum"]);
        RowSweep::new(&launch, op.x, HELD, MOST_THREADS).run(launch, 1)
    }

    fn backward(&self, stream: &Stream, call: Checked<RmsNormBackward<'_>>) -> Result<()> {
        let (op, (rows, width)) = (&call.op, rows_and_width(call.op.x));
        let multiplier = if call.x_is_sum { 1.0 } else { op.multiplier };
        let launch = with_weight(with_sum(self.kernel("norm/rmsnorm", "backward"), op, multiplier), op)
            .reads("dy", call.dy)
            .reads("dsum", call.dsum)
            .writes("dx", &call.dx)
            .writes("dresidual", &call.dresidual)
            .float("dx_multiplier", op.multiplier);
        let run = |rstd: View<'_>, parts: Option<View<'_>>, run_length: usize| {
            let launch = launch.clone().reads("rstd", rstd).writes("parts", parts).in_packs(IN_PACKS);
            let sweep = backward_sweep(&launch, op.x);
            let kept = if parts.is_some() && sweep.chunks() <= MOST_KEPT_CHUNKS { sweep.chunks() } else { 1 };
            sweep.run(launch.constant("KEPT", kept).count("run_length", run_length), run_length)
        };
        let Some(dweight) = view_of(&call.dweight) else { return run(call.rstd, None, 1) };
        let shares = backward_sweep(&launch.clone().in_packs(IN_PACKS), op.x);
        let enough = if shares.chunks() == 1 { ENOUGH_GROUPS } else { CACHED_GROUPS };
        let run_length = (shares.groups(1) / enough).clamp(2, LONGEST_RUN);
        // With a copy of rstd, since a kernel has only eight bindings.
        let scratch = Scratch::new(stream, [&[rows.div_ceil(run_length), width], call.rstd.shape()])?;
        let [parts, rstd] = scratch.views()?;
        self.assign(call.rstd, rstd)?;
        run(rstd, Some(parts), run_length)?;
        self.add_up(stream, parts, dweight, call.dweight_write)
    }
}
