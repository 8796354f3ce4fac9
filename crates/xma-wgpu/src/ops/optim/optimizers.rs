//! `adamw` and `sgd`: a dispatch for each parameter, since a kernel can bind only a few buffers.

use super::clip::clipped;
use crate::ops::prelude::*;

impl AdamWKernels for Wgpu {
    fn step(&self, _: &Stream, call: Checked<AdamWStep<'_>>) -> Result<()> {
        let AdamWCoefficients { keep, take, decay, step_size, inverse_root_correction, eps, .. } = call.coefficients();
        let launch = clipped(self.kernel("optim/optimizers", "adamw"), call.op.clip)
            .reads("rates", call.rates)
            .float("keep_first", keep[0])
            .float("keep_second", keep[1])
            .float("take_first", take[0])
            .float("take_second", take[1])
            .float("decay", decay)
            .float("step_size", step_size)
            .float("inverse_root_correction", inverse_root_correction)
            .float("eps", eps);
        call.parameters.iter().try_for_each(|parameter| {
            let AdamWParameter { gradient, weight, exp_avg, exp_avg_sq, working_copy, .. } = parameter;
            let tensors = [*gradient, weight.view(), exp_avg.view(), exp_avg_sq.view()];
            self.in_runs(tensors, [view_of(working_copy)], |[gradient, weight, exp_avg, exp_avg_sq], [working_copy]| {
                (launch.clone().reads("gradient", gradient).writes("weight", weight))
                    .writes("exp_avg", exp_avg)
                    .writes("exp_avg_sq", exp_avg_sq)
                    .writes("working_copy", working_copy)
                    .in_packs(&["gradient", "weight", "exp_avg", "exp_avg_sq", "working_copy"])
                    .run_packs(1, weight.len())
            })
        })
    }
}

impl SgdKernels for Wgpu {
    fn step(&self, _: &Stream, call: Checked<SgdStep<'_>>) -> Result<()> {
        let op = &call.op;
        let launch = clipped(self.kernel("optim/optimizers", "sgd"), op.clip)
            .float("sign", if op.maximize { -1.0 } else { 1.0 })
            .float("lr", op.lr as f32)
            .float("momentum", op.momentum as f32)
            .float("take", (1.0 - op.dampening) as f32)
            .float("weight_decay", op.weight_decay as f32)
            .flag("is_first", call.step == 1)
            .flag("nesterov", op.nesterov);
        call.parameters.iter().try_for_each(|parameter| {
            let optional = [view_of(&parameter.velocity), view_of(&parameter.working_copy)];
            self.in_runs(
                [parameter.gradient, parameter.weight.view()],
                optional,
                |[gradient, weight], [velocity, working_copy]| {
                    (launch.clone().reads("gradient", gradient).writes("weight", weight))
                        .writes("velocity", velocity)
                        .writes("working_copy", working_copy)
                        .in_packs(&["gradient", "weight", "velocity", "working_copy"])
                        .run_packs(1, weight.len())
                },
            )
        })
    }
}
