use crate::ops::loss::logits::Logits;
use crate::ops::prelude::*;
use crate::rows::RowPlan;

use_kernel!("norm/softmax.cu": SoftmaxArguments);

/// Backward passes y as `x`, and dx as `out`.
fn launch(gpu: &Gpu, x: View<'_>, dy: Option<View<'_>>, out: View<'_>, multiplier: f32) -> Result<()> {
    let operands: [&dyn Operand; 3] = [&x, &dy, &out];
    let many = RowPlan::holding_many(gpu, &x, &operands, Kernel::THREADS).filter(|_| dy.is_none());
    let plan = many.unwrap_or_else(|| RowPlan::holding(gpu, &x, &operands, RowPlan::usual_held(&x)));
    let (resident, [x, dy, out]) = (many.map_or(1536, |_| 1024), operands.map(|operand| operand.element().into()));
    let logits = Logits::new(multiplier, None);
    let kernel = match operands[1].get() {
        None => plan.kernel(gpu, "norm/softmax.cu", "softmax_forward", &[logits.kind().into(), x, out], resident),
        Some(_) => plan.kernel(gpu, "norm/softmax.cu", "softmax_backward", &[x, dy, out], 1024),
    };
    let [x, dy, out] = operands.map(Rows::of);
    gpu.launch(kernel, plan.groups(gpu), &SoftmaxArguments { extent: plan.extent, x, dy, out, logits })
}

impl SoftmaxKernels for Gpu {
    fn forward(&self, _: &Stream, call: Checked<SoftmaxForward<'_>>) -> Result<()> {
        launch(self, call.op.x, None, call.y.view(), call.op.multiplier)
    }

    fn backward(&self, _: &Stream, call: Checked<SoftmaxBackward<'_>>) -> Result<()> {
        launch(self, call.y, Some(call.dy), call.dx.view(), call.op.multiplier)
    }
}
