use crate::ops::basic::sum_rows::sum_rows;
use crate::ops::prelude::*;
use crate::rows::RowPlan;

use_kernel!("norm/rmsnorm.cu": RmsNormInputs, RmsNormForwardArguments, RmsNormBackwardArguments);

impl RmsNormInputs {
    fn new(op: &RmsNorm<'_>, rstd: &dyn Operand, x_is_sum: bool) -> Self {
        Self {
            extent: Extent::of(&op.x),
            x: Rows::of(&op.x),
            residual: Rows::of(&op.residual),
            weight: op.weight.pointer(),
            rstd: rstd.pointer(),
            eps: op.eps,
            multiplier: op.multiplier,
            weight_offset: op.weight_offset,
            x_multiplier: if x_is_sum { 1.0 } else { op.multiplier },
        }
    }
}

impl RmsNormKernels for Gpu {
    fn forward(&self, _: &Stream, call: Checked<RmsNormForward<'_>>) -> Result<()> {
        let (op, inputs) = (&call.op, RmsNormInputs::new(&call.op, &call.rstd, false));
        let operands: [&dyn Operand; 5] = [&op.x, &op.residual, &op.weight, &call.y, &call.sum];
        // Only where that saves a cluster, or halves it: shorter rows gain nothing.
        let many = RowPlan::holding_many(self, &op.x, &operands, 8 * Kernel::THREADS).filter(|_| op.residual.is_none());
        let held = if op.residual.is_some() { 2 } else { RowPlan::usual_held(&op.x) };
        let plan = many.unwrap_or_else(|| RowPlan::holding(self, &op.x, &operands, held));
        let elements = operands.map(|operand| operand.element().into());
        let kernel = plan.kernel(self, "norm/rmsnorm.cu", "rmsnorm_forward", &elements, many.map_or(1280, |_| 1024));
        self.launch(
            kernel,
            plan.groups(self),
            &RmsNormForwardArguments { inputs, y: Rows::of(&call.y), sum: Rows::of(&call.sum) },
        )
    }

    fn backward(&self, stream: &Stream, call: Checked<RmsNormBackward<'_>>) -> Result<()> {
        const MOST_ROWS_EACH: usize = 512;
        let (op, inputs) = (&call.op, RmsNormInputs::new(&call.op, &call.rstd, call.x_is_sum));
        let operands: [&dyn Operand; 7] =
            [&op.x, &op.residual, &op.weight, &call.dy, &call.dsum, &call.dx, &call.dresidual];
        let plan = RowPlan::holding(self, &op.x, &operands, 2);
        // More threads than these only scatter the accesses to memory.
        let resident_threads = match (plan.rows_at_once(self), plan.cluster) {
            (2.., _) => 512,
            (_, 2..) if op.residual.is_none() && call.dsum.is_none() => 1024,
            _ => 768,
        };
        let kernel = plan.kernel(
            self,
            "norm/rmsnorm.cu",
            "rmsnorm_backward",
            &operands.map(|operand| operand.element().into()),
            resident_threads,
        );

        // Each block sums dweight over its rows, so the grid is only what fills the device, unless that makes a long sum.
        // A cluster must lie within one group of multiprocessors, which leaves some places empty.
        let places = self.limits.processors * (resident_threads / plan.threads(self)).max(1);
        let filling = if plan.cluster > 1 { places * 7 / 8 / plan.cluster } else { places }.max(1);
        let mut groups = plan.groups(self).min(self.limits.blocks / plan.cluster);
        let mut seats = 0;
        if call.dweight.is_some() {
            groups = groups.min(filling * groups.div_ceil(filling * MOST_ROWS_EACH));
            seats = groups;
        }
        let parts = Tensor::empty(stream, DType::F32, &[seats, plan.extent.width])?;
        let (dy, dsum) = (Rows::of(&call.dy), Rows::of(&call.dsum));
        let (dx, dresidual) = (Rows::of(&call.dx), Rows::of(&call.dresidual));
        let dweight_parts = parts.view().address();
        self.launch(kernel, groups, &RmsNormBackwardArguments { inputs, dy, dsum, dx, dresidual, dweight_parts })?;
        call.dweight.get().map_or(Ok(()), |dweight| sum_rows(self, stream, parts.view(), dweight, call.dweight_write))
    }
}
