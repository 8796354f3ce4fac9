use crate::ops::prelude::*;

struct Parameter<Input, Output> {
    gradient: Input,
    weight: Output,
    /// The velocity and the working copy.
    optional: [Option<Output>; 2],
}

impl SgdKernels for Cpu {
    fn step(&self, _: &Stream, call: Checked<SgdStep<'_>>) -> Result<()> {
        let SgdStep { op, step, parameters, .. } = call.into_inner();
        let factor = op.clip.map_or(1.0, super::clip::factor) * if op.maximize { -1.0 } else { 1.0 };
        let parameters: Vec<_> = (parameters.into_iter())
            .map(|parameter| Parameter {
                gradient: Row::of(parameter.gradient),
                weight: RowsMut::flat(parameter.weight),
                optional: [parameter.velocity, parameter.working_copy].map(|view| view.map(RowsMut::flat)),
            })
            .collect();
        parallel::pieces(
            &parameters,
            |parameter| parameter.gradient.len(),
            |parameter, range| {
                // SAFETY: each task has its own piece of each tensor.
                let piece = unsafe {
                    Parameter {
                        gradient: parameter.gradient.slice(range.clone()),
                        weight: parameter.weight.part(range.clone()),
                        optional: parameter
                            .optional
                            .each_ref()
                            .map(|tensor| Some(tensor.as_ref()?.part(range.clone()))),
                    }
                };
                vectorized!(update(piece, op, step == 1, factor));
            },
        );
        Ok(())
    }
}

#[inline(always)]
fn update<R: Register>(parameter: Parameter<Row<'_>, RowMut<'_>>, op: Sgd<'_>, is_first: bool, factor: f32) {
    let Parameter { gradient, mut weight, optional: [mut velocity, mut working_copy] } = parameter;
    let [lr, momentum, take, decay] =
        [op.lr, op.momentum, 1.0 - op.dampening, op.weight_decay].map(|value| value as f32);
    for at in steps(0..gradient.len()) {
        let (old, mut direction) = (weight.as_row().load::<R>(at), gradient.load::<R>(at) * factor);
        // An infinite weight times a decay of 0 would be NaN.
        if decay != 0.0 {
            direction = old.mul_add(decay, direction);
        }
        if let Some(velocity) = &mut velocity {
            let moving =
                if is_first { direction } else { velocity.as_row().load(at).mul_add(momentum, direction * take) };
            velocity.store(at, moving);
            direction = if op.nesterov { moving.mul_add(momentum, direction) } else { moving };
        }
        let updated = direction.mul_add(-lr, old);
        weight.store(at, updated);
        if let Some(copy) = &mut working_copy {
            copy.store(at, updated);
        }
    }
}
