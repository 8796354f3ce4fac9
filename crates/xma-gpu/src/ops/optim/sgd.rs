use crate::ops::optim::many_tensors::{ClipArgument, ManyTensors};
use crate::ops::prelude::*;

#[repr(C)]
struct Arguments {
    parameters: ManyTensors<[AnyFloats; 4]>,
    clip: ClipArgument,
    numbers: [f32; 5],
    is_first: u32,
    nesterov: u32,
}

fn describe(parameter: &SgdParameter<'_>) -> ([AnyFloats; 4], usize) {
    let tensors: [&dyn Operand; 4] =
        [&parameter.weight, &parameter.gradient, &parameter.velocity, &parameter.working_copy];
    (tensors.map(AnyFloats::of), parameter.weight.len())
}

impl SgdKernels for Gpu {
    fn step(&self, _: &Stream, call: Checked<SgdStep<'_>>) -> Result<()> {
        let Sgd { lr, momentum, dampening, nesterov, weight_decay, maximize, clip, .. } = call.op;
        let numbers = [if maximize { -1.0 } else { 1.0 }, lr, momentum, 1.0 - dampening, weight_decay]
            .map(|number| number as f32);
        let (clip, is_first) = (clip.map(ClipArgument::from).unwrap_or_default(), (call.step == 1).into());
        ManyTensors::batches(&call.parameters, describe).try_for_each(|parameters| {
            let arguments = Arguments { parameters, clip, numbers, is_first, nesterov: nesterov.into() };
            self.launch(kernel!("optim/sgd.cu", "sgd"), arguments.parameters.pieces(), &arguments)
        })
    }
}
