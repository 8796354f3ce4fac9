use crate::logits::{Logits, with_scaling};
use crate::ops::prelude::*;
use crate::rows::RowSweep;

impl SoftmaxKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<SoftmaxForward<'_>>) -> Result<()> {
        let launch = with_scaling(self.kernel("norm/softmax", "forward"), call.op.multiplier, None);
        Logits { x: call.op.x, result: Some(("y", call.y.view())), is_read_twice: true }.sweep(self, stream, launch)
    }

    fn backward(&self, _: &Stream, call: Checked<SoftmaxBackward<'_>>) -> Result<()> {
        let launch =
            self.kernel("norm/softmax", "backward").reads("y", call.y).reads("dy", call.dy).writes("dx", &call.dx);
        let launch = launch.float("multiplier", call.op.multiplier).in_packs(&["y", "dy", "dx"]);
        // A thread has three chunks of two tensors in registers.
        let size = call.y.dtype().size().max(call.dy.dtype().size());
        RowSweep::new(&launch, call.y, 8 / size, 512).run(launch, 1)
    }
}
