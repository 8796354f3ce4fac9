use crate::ops::prelude::*;

/// The activation's number in activations.cuh.
pub fn activation_code(stream: &Stream, activation: Activation) -> Result<usize> {
    use Activation::*;
    let known = [Identity, Silu, Gelu, GeluTanh, Relu, Sigmoid, Tanh];
    known.iter().position(|&code| code == activation).ok_or_else(|| stream.unsupported(activation.name()))
}

fn launch(gpu: &Gpu, stream: &Stream, op: &Activate<'_>, dy: Option<View<'_>>, out: View<'_>) -> Result<()> {
    let (plan, code) = (Elementwise::new(&op.x, [&op.x, &dy, &out]), activation_code(stream, op.activation)?);
    let kernel = kernel!("gate/activation.cu", "activation", plan.pack, code, op.x.dtype(), dy.element(), out.dtype());
    gpu.launch_packs(plan.fitted(kernel), plan.extent, plan.pack, &plan.arguments())
}

impl ActivationKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<ActivateForward<'_>>) -> Result<()> {
        launch(self, stream, &call.op, None, call.y.view())
    }

    fn backward(&self, stream: &Stream, call: Checked<ActivateBackward<'_>>) -> Result<()> {
        launch(self, stream, &call.op, Some(call.dy), call.dx.view())
    }
}
