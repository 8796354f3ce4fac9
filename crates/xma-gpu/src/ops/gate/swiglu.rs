use super::activation::activation_code;
use crate::ops::prelude::*;

use_kernel!("gate/swiglu.cu": SwigluArguments);

/// `operands` are gate, up, y or dy, dgate and dup. Interleaved tensors take the gate's places and leave up's absent.
fn launch(
    gpu: &Gpu,
    stream: &Stream,
    activation: Activation,
    shaped: View<'_>,
    operands: [&dyn Operand; 5],
) -> Result<()> {
    let (plan, code) = (Elementwise::new(&shaped, operands), activation_code(stream, activation)?);
    let [gate, up, y, dgate, dup] = operands.map(Operand::element);
    let kernel = match dgate {
        None => kernel!("gate/swiglu.cu", "swiglu_forward", plan.pack, code, gate, up, y),
        Some(_) => kernel!("gate/swiglu.cu", "swiglu_backward", plan.pack, code, gate, up, y, dgate, dup),
    };
    let kernel = kernel.overlapping().with_own_carveout(true);
    let [gate, up, y, dgate, dup] = plan.rows;
    let arguments = SwigluArguments { extent: plan.extent, gate, up, y, dgate, dup };
    gpu.launch_packs(plan.fitted(kernel), plan.extent, plan.pack, &arguments)
}

impl SwigluKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<SwigluForward<'_>>) -> Result<()> {
        launch(self, stream, call.op.activation, call.y.view(), [&call.op.gate, &call.op.up, &call.y, &ABSENT, &ABSENT])
    }

    fn backward(&self, stream: &Stream, call: Checked<SwigluBackward<'_>>) -> Result<()> {
        launch(
            self,
            stream,
            call.op.activation,
            call.dy,
            [&call.op.gate, &call.op.up, &call.dy, &call.dgate, &call.dup],
        )
    }

    fn interleaved_forward(&self, stream: &Stream, call: Checked<SwigluPackedForward<'_>>) -> Result<()> {
        launch(self, stream, call.op.activation, call.y.view(), [&call.op.x, &ABSENT, &call.y, &ABSENT, &ABSENT])
    }

    fn interleaved_backward(&self, stream: &Stream, call: Checked<SwigluPackedBackward<'_>>) -> Result<()> {
        launch(self, stream, call.op.activation, call.dy, [&call.op.x, &ABSENT, &call.dy, &call.dx, &ABSENT])
    }
}
