use crate::ops::prelude::*;
use crate::rows::RowPlan;

#[repr(C)]
struct Arguments {
    extent: Extent,
    rows: [Rows; 2],
    norms: AnyFloats,
    p: f32,
    multiplier: f32,
}

/// `norms` is y, or dy beside `dx`.
fn launch(gpu: &Gpu, op: &PNorm<'_>, norms: View<'_>, dx: Option<View<'_>>) -> Result<()> {
    let operands: [&dyn Operand; 2] = [&op.x, &dx];
    let kind = [1.0, 2.0, f32::INFINITY].iter().position(|&p| p == op.p).map_or(0, |place| place + 1);
    let many = RowPlan::holding_many(gpu, &op.x, &operands, Kernel::THREADS).filter(|_| dx.is_none() && kind > 0);
    let plan = many.unwrap_or_else(|| RowPlan::holding(gpu, &op.x, &operands, 4));
    let kernel =
        plan.kernel(gpu, "norm/p_norm.cu", "p_norm", &[kind.into(), op.x.dtype().into(), dx.element().into()], 1024);
    let arguments = Arguments {
        extent: plan.extent,
        rows: operands.map(Rows::of),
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
