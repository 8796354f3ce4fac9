use super::prelude::*;
use super::sum_rows::RUN_LENGTH;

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
        launch.writes("y", &call.y).writes("rstd", &call.rstd).writes("sum", &call.sum).run_rows_of(op.x)
    }

    fn backward(&self, stream: &Stream, call: Checked<RmsNormBackward<'_>>) -> Result<()> {
        let (op, (rows, width)) = (&call.op, rows_and_width(call.op.x));
        let multiplier = if call.x_is_sum { 1.0 } else { op.multiplier };
        let launch = |kernel| {
            with_sum(self.kernel("rmsnorm", kernel), op, multiplier).reads("dy", call.dy).reads("rstd", call.rstd)
        };
        (with_weight(launch("backward"), op).reads("dsum", call.dsum).float("dx_multiplier", op.multiplier))
            .writes("dx", &call.dx)
            .writes("dresidual", &call.dresidual)
            .run_rows(rows, width)?;
        let Some(dweight) = view_of(&call.dweight) else { return Ok(()) };
        let parts = Tensor::empty(stream, DType::F32, &[rows.div_ceil(RUN_LENGTH), width])?;
        let launch = launch("weight_parts").writes("parts", parts.view()).count("rows", rows);
        launch.count("run_length", RUN_LENGTH).run_pairs_of(parts.view())?;
        self.add_up(stream, parts.view(), dweight, call.dweight_write)
    }
}
