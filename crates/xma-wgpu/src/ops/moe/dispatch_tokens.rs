//! `dispatch_tokens` and `combine_tokens`.

use crate::ops::prelude::*;

fn gather<'a>(gpu: &'a Wgpu, kernel: &'static str, x: View<'a>, indices: View<'a>, tokens: usize) -> Launch<'a> {
    let launch = gpu.kernel("moe/dispatch_tokens", kernel).reads("x", x).reads("indices", indices);
    launch.count("choices", indices.len()).count("top_k", indices.len() / tokens)
}

impl DispatchTokensKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<DispatchTokensForward<'_>>) -> Result<()> {
        let (op, y) = (&call.op, call.y.view());
        let launch = gather(self, "dispatch", op.x, op.order, op.x.shape()[0]).fault(DispatchTokens::fault(stream));
        launch.reads("weights", op.weights).writes("y", y).run_pairs_of(y)
    }
}

impl CombineTokensKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<CombineTokensForward<'_>>) -> Result<()> {
        let (op, y) = (&call.op, call.y.view());
        let launch = gather(self, "combine", op.x, op.places, y.shape()[0]).fault(CombineTokens::fault(stream));
        launch.reads("weights", op.weights).writes("y", y).run_pairs_of(y)
    }

    fn backward(&self, stream: &Stream, call: Checked<CombineTokensBackward<'_>>) -> Result<()> {
        let launch =
            gather(self, "weight_gradient", call.op.x, call.op.places, call.dy.shape()[0]).reads("dy", call.dy);
        launch.writes("dweights", &call.dweights).fault(CombineTokens::fault(stream)).run_rows_of(call.op.x)
    }
}
