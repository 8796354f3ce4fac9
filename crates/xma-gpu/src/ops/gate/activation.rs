use crate::ops::prelude::*;

use_kernel!("gate/activation.cu": ActivationArguments);
use_kernel!("gate/activations.cuh": IDENTITY, SILU, GELU, GELU_TANH, RELU, SIGMOID, TANH);

/// The activation's number in activations.cuh.
pub fn activation_code(stream: &Stream, activation: Activation) -> Result<usize> {
    Ok(match activation {
        Activation::Identity => IDENTITY,
        Activation::Silu => SILU,
        Activation::Gelu => GELU,
        Activation::GeluTanh => GELU_TANH,
        Activation::Relu => RELU,
        Activation::Sigmoid => SIGMOID,
        Activation::Tanh => TANH,
        other => return Err(stream.unsupported(other.name())),
    })
}

fn launch(gpu: &Gpu, stream: &Stream, op: &Activate<'_>, dy: Option<View<'_>>, out: View<'_>) -> Result<()> {
    let (plan, code) = (Elementwise::new(&op.x, [&op.x, &dy, &out]), activation_code(stream, op.activation)?);
    let kernel = kernel!("gate/activation.cu", "activation", plan.pack, code, op.x.dtype(), dy.element(), out.dtype());
    let [x, dy, out] = plan.rows;
    gpu.launch_packs(
        plan.fitted(kernel),
        plan.extent,
        plan.pack,
        &ActivationArguments { extent: plan.extent, x, dy, out },
    )
}

impl ActivationKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<ActivateForward<'_>>) -> Result<()> {
        launch(self, stream, &call.op, None, call.y.view())
    }

    fn backward(&self, stream: &Stream, call: Checked<ActivateBackward<'_>>) -> Result<()> {
        launch(self, stream, &call.op, Some(call.dy), call.dx.view())
    }
}
