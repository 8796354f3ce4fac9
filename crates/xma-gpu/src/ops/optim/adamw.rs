use crate::ops::optim::many_tensors::{ClipArgument, ManyTensors};
use crate::ops::prelude::*;

#[derive(Clone, Copy, Default)]
#[repr(C)]
struct Parameter {
    weight: u64,
    exp_avg: u64,
    exp_avg_sq: u64,
    gradient: AnyFloats,
    working_copy: AnyFloats,
}

#[repr(C)]
struct Arguments {
    parameters: ManyTensors<Parameter>,
    clip: ClipArgument,
    keep: [f32; 2],
    take: [f32; 2],
    rates: [f32; 3],
    eps: f32,
    device_rates: u64,
}

fn describe(parameter: &AdamWParameter<'_>) -> (Parameter, usize) {
    let entry = Parameter {
        weight: parameter.weight.address(),
        exp_avg: parameter.exp_avg.address(),
        exp_avg_sq: parameter.exp_avg_sq.address(),
        gradient: AnyFloats::of(&parameter.gradient),
        working_copy: AnyFloats::of(&parameter.working_copy),
    };
    (entry, parameter.weight.len())
}

impl AdamWKernels for Gpu {
    fn step(&self, _: &Stream, call: Checked<AdamWStep<'_>>) -> Result<()> {
        let coefficients @ AdamWCoefficients { keep, take, eps, .. } = call.coefficients();
        let (rates, device_rates) = (coefficients.rates(), call.rates.map_or(0, |rates| rates.address()));
        let clip = call.op.clip.map(ClipArgument::from).unwrap_or_default();
        ManyTensors::batches(&call.parameters, describe).try_for_each(|parameters| {
            let arguments = Arguments { parameters, clip, keep, take, rates, eps, device_rates };
            self.launch(kernel!("optim/adamw.cu", "adamw"), arguments.parameters.pieces(), &arguments)
        })
    }
}
