use crate::ops::prelude::*;
use crate::rows::RowPlan;

use_kernel!("norm/p_norm.cu": PNormArguments, ANY_P, P_ONE, P_TWO, P_INFINITE);

/// `norms` is y, or dy beside `dx`.
fn launch(gpu: &Gpu, op: &PNorm<'_>, norms: View<'_>, dx: Option<View<'_>>) -> Result<()> {
    let operands: [&dyn Operand; 2] = [&op.x, &dx];
    let kind = match op.p {
        1.0 => P_ONE,
        2.0 => P_TWO,
        f32::INFINITY => P_INFINITE,
        _ => ANY_P,
    };
    let many = RowPlan::holding_many(gpu, &op.x, &operands, Kernel::THREADS).filter(|_| dx.is_none() && kind != ANY_P);
    let plan = many.unwrap_or_else(|| RowPlan::holding(gpu, &op.x, &operands, 4));
    let kernel =
        plan.kernel(gpu, "norm/p_norm.cu", "p_norm", &[kind.into(), op.x.dtype().into(), dx.element().into()], 1024);
    let arguments = PNormArguments {
        extent: plan.extent,
        x: Rows::of(&op.x),
        dx: Rows::of(&dx),
        norms: AnyFloats::of(&norms),
        p: op.p,
        multiplier: op.multiplier,
    };
    gpu.launch(kernel, plan.groups(gpu), &arguments)
}

impl PNormKernels for Gpu {
    fn forward(&self, _: &Stream, call: Checked<PNormForward<'_>>) -> Result<()> {
        launch(self, &call.op, call.y.view(), None)
    }

    fn backward(&self, _: &Stream, call: Checked<PNormBackward<'_>>) -> Result<()> {
        launch(self, &call.op, call.dy, Some(call.dx.view()))
    }
}
