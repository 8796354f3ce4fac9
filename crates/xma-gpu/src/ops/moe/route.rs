//! Routing, and the router's losses.

use crate::ops::prelude::*;

use_kernel!("moe/route.cu": RouteArguments, MarkRoutedArguments, RouterLossArguments);

/// The experts that a lane ranks in registers.
const MOST_KEPT: usize = 8;

/// `weights` is their gradient beside `dlogits`.
fn launch(
    gpu: &Gpu,
    stream: &Stream,
    op: &Route<'_>,
    experts: View<'_>,
    weights: View<'_>,
    dlogits: Option<View<'_>>,
) -> Result<()> {
    let (is_sigmoid, dtype) = (op.scoring == Scoring::Sigmoid, op.logits.dtype());
    let kept = Extent::of(&op.logits).width.div_ceil(gpu.warp()).next_power_of_two().min(MOST_KEPT);
    let kernel = match dlogits {
        None => kernel!("moe/route.cu", "route_forward", kept, is_sigmoid, op.renormalize, dtype).overlapping(),
        Some(dlogits) => kernel!("moe/route.cu", "route_backward", is_sigmoid, op.renormalize, dtype, dlogits.dtype()),
    };
    let arguments = RouteArguments {
        extent: Extent::of(&op.logits),
        logits: Rows::of(&op.logits),
        dlogits: Rows::of(&dlogits),
        experts: experts.address(),
        weights: AnyFloats::of(&weights),
        bias: AnyFloats::of(&op.bias),
        fault: gpu.fault_flag(Route::fault(stream)),
        top_k: op.top_k,
        scale: op.scale,
        sigmoid_eps: Route::SIGMOID_EPS,
    };
    gpu.launch_warps(kernel, arguments.extent.rows, &arguments)
}

impl RouteKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<RouteForward<'_>>) -> Result<()> {
        launch(self, stream, &call.op, call.experts.view(), call.weights.view(), None)
    }

    fn backward(&self, stream: &Stream, call: Checked<RouteBackward<'_>>) -> Result<()> {
        launch(self, stream, &call.op, call.experts, call.dweights, Some(call.dlogits.view()))
    }
}

impl RouterLossKernels for Gpu {
    fn mark(&self, _: &Stream, call: Checked<RouterLossMarks<'_>>) -> Result<()> {
        let arguments = MarkRoutedArguments {
            extent: Extent::of(&call.choices),
            choices: Indices::of(&call.choices),
            is_routed: call.is_routed.address(),
            experts: call.experts,
        };
        let kernel = kernel!("moe/route.cu", "mark_routed");
        let blocks = arguments.extent.rows.div_ceil(kernel.threads());
        self.launch(kernel, blocks, &arguments)
    }

    fn rows(&self, _: &Stream, call: Checked<RouterLossRows<'_>>) -> Result<()> {
        let extent = Extent::of(&call.logits);
        let arguments = RouterLossArguments {
            extent,
            logits: Rows::of(&call.logits),
            out: Rows::of(&call.out),
            counts: call.counts.address(),
            is_routed: call.is_routed.address(),
            routed: call.routed.address(),
            dlosses: call.dlosses.pointer(),
        };
        self.launch_warps(
            kernel!("moe/route.cu", "router_loss", call.logits.dtype(), call.out.dtype()),
            extent.rows,
            &arguments,
        )
    }
}
