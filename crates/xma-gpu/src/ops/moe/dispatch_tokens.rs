//! Moving rows from the order of the tokens to that of the experts, and back.

use crate::ops::prelude::*;

use_kernel!("moe/dispatch_tokens.cu": DispatchArguments);

/// The rows of both orders, and what leads from one to the other.
struct Link<'a> {
    tokens: View<'a>,
    sorted: View<'a>,
    indices: View<'a>,
    weights: Option<View<'a>>,
    fault: Fault,
}

impl Link<'_> {
    /// The kernel `name<N, X, Y>`, its pack, and its arguments for results shaped like `shaped`.
    fn plan(
        &self,
        gpu: &Gpu,
        name: &'static str,
        types: [DType; 2],
        shaped: View<'_>,
    ) -> (Kernel, usize, DispatchArguments) {
        let operands: [&dyn Operand; 2] = [&self.tokens, &self.sorted];
        let (pack, choices) = (pack_of(&operands), self.indices.len());
        let arguments = DispatchArguments {
            extent: Extent::of(&shaped),
            tokens: Rows::of(&self.tokens),
            sorted: Rows::of(&self.sorted),
            indices: Indices::of(&self.indices),
            weights: AnyFloats::of(&self.weights),
            fault: gpu.fault_flag(self.fault),
            choices,
            top_k: choices / self.tokens.shape()[0],
        };
        (
            kernel!("moe/dispatch_tokens.cu", name, pack, types[0], types[1]).with_regular(is_regular(&operands, pack)),
            pack,
            arguments,
        )
    }

    fn gather(&self, gpu: &Gpu, name: &'static str, x: View<'_>, y: View<'_>) -> Result<()> {
        let (kernel, pack, arguments) = self.plan(gpu, name, [x.dtype(), y.dtype()], y);
        gpu.launch_packs(kernel, arguments.extent, pack, &arguments)
    }
}

impl DispatchTokensKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<DispatchTokensForward<'_>>) -> Result<()> {
        let (DispatchTokens { x, order, weights, .. }, y) = (call.op, call.y.view());
        Link { tokens: x, sorted: y, indices: order, weights, fault: DispatchTokens::fault(stream) }.gather(
            self,
            "dispatch_tokens",
            x,
            y,
        )
    }
}

impl CombineTokensKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<CombineTokensForward<'_>>) -> Result<()> {
        let (CombineTokens { x, places, weights, .. }, y) = (call.op, call.y.view());
        Link { tokens: y, sorted: x, indices: places, weights, fault: CombineTokens::fault(stream) }.gather(
            self,
            "combine_tokens",
            x,
            y,
        )
    }

    fn backward(&self, stream: &Stream, call: Checked<CombineTokensBackward<'_>>) -> Result<()> {
        let (CombineTokens { x, places, .. }, weights) = (call.op, call.dweights.get());
        let link = Link { tokens: call.dy, sorted: x, indices: places, weights, fault: CombineTokens::fault(stream) };
        let (kernel, _, arguments) = link.plan(self, "combine_weights", [x.dtype(), call.dy.dtype()], x);
        self.launch_warps(kernel, places.len(), &arguments)
    }
}
