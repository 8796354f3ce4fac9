use crate::ops::optim::many_tensors::{ClipFactor, ManyTensors};
use crate::ops::prelude::*;

use_kernel!("optim/sgd.cu": SgdTensors, SgdArguments);

fn describe(parameter: &SgdParameter<'_>) -> (SgdTensors, usize) {
    let tensors = SgdTensors {
        weight: AnyFloats::of(&parameter.weight),
        gradient: AnyFloats::of(&parameter.gradient),
        velocity: AnyFloats::of(&parameter.velocity),
        working_copy: AnyFloats::of(&parameter.working_copy),
    };
    (tensors, parameter.weight.len())
}

impl SgdKernels for Gpu {
    fn step(&self, _: &Stream, call: Checked<SgdStep<'_>>) -> Result<()> {
        let Sgd { lr, momentum, dampening, nesterov, weight_decay, maximize, clip, .. } = call.op;
        let sign = if maximize { -1.0 } else { 1.0 };
        let [lr, momentum, take, weight_decay] =
            [lr, momentum, 1.0 - dampening, weight_decay].map(|number| number as f32);
        let (clip, is_first) = (clip.map(ClipFactor::from).unwrap_or_default(), (call.step == 1).into());
        let nesterov = nesterov.into();
        ManyTensors::batches(&call.parameters, describe).try_for_each(|parameters| {
            let arguments =
                SgdArguments { parameters, clip, sign, lr, momentum, take, weight_decay, is_first, nesterov };
            self.launch(kernel!("optim/sgd.cu", "sgd"), arguments.parameters.pieces(), &arguments)
        })
    }
}
