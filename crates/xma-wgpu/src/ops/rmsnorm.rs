use super::prelude::*;
use crate::packs::Teams;

/// Workgroups that fill a large GPU. Past that, each takes more rows, which leaves fewer parts of dweight to add up.
const ENOUGH_GROUPS: usize = 512;
/// A team that cannot hold a row adds to its part at every row, so the parts are kept few enough to stay cached.
const CACHED_GROUPS: usize = 128;
const LONGEST_RUN: usize = 32;

const IN_PACKS: &[&str] = &["x", "residual", "weight", "dy", "dsum", "dx", "dresidual", "parts"];

/// Backward holds three tensors, so its threads need more registers than those of the largest workgroups have.
fn teams(launch: &Launch<'_>, x: View<'_>) -> Teams {
    Teams::new(launch, x, 2, 512)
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
            with_weight(with_sum(self.kernel("rmsnorm", "forward"), op, op.multiplier), op).float("eps", op.eps);
        let launch = launch.writes("y", &call.y).writes("rstd", &call.rstd).writes("sum", &call.sum);
        launch.in_packs(&["x", "residual", "weight", "y", "sum"]).run_teams_of(op.x)
    }

    fn backward(&self, stream: &Stream, call: Checked<RmsNormBackward<'_>>) -> Result<()> {
        let (op, (rows, width)) = (&call.op, rows_and_width(call.op.x));
        let multiplier = if call.x_is_sum { 1.0 } else { op.multiplier };
        let launch = with_weight(with_sum(self.kernel("rmsnorm", "backward"), op, multiplier), op)
            .reads("dy", call.dy)
            .reads("dsum", call.dsum)
            .writes("dx", &call.dx)
            .writes("dresidual", &call.dresidual)
            .float("dx_multiplier", op.multiplier);
        let run = |rstd: View<'_>, parts: Option<View<'_>>, run_length: usize| {
            let launch = launch.clone().reads("rstd", rstd).writes("parts", parts).in_packs(IN_PACKS);
            teams(&launch, op.x).run(launch.count("run_length", run_length), run_length)
        };
        let Some(dweight) = view_of(&call.dweight) else { return run(call.rstd, None, 1) };
        let shares = teams(&launch.clone().in_packs(IN_PACKS), op.x);
        let enough = if shares.hold_whole_rows() { ENOUGH_GROUPS } else { CACHED_GROUPS };
        let run_length = (shares.groups(1) / enough).clamp(2, LONGEST_RUN);
        // With a copy of rstd, since a kernel has only eight bindings.
        let scratch = Scratch::new(stream, [&[rows.div_ceil(run_length), width], call.rstd.shape()])?;
        let [parts, rstd] = scratch.views()?;
        self.assign(call.rstd, rstd)?;
        run(rstd, Some(parts), run_length)?;
        self.add_up(stream, parts, dweight, call.dweight_write)
    }
}
