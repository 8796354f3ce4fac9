use crate::ops::prelude::*;

struct Parameter<Input, Output> {
    gradient: Input,
    /// The weight, `exp_avg` and `exp_avg_sq`.
    state: [Output; 3],
    working_copy: Option<Output>,
}

impl AdamWKernels for Cpu {
    fn step(&self, _: &Stream, call: Checked<AdamWStep<'_>>) -> Result<()> {
        let (coefficients, clip) = (call.coefficients(), call.op.clip.map_or(1.0, super::clip::factor));
        let parameters: Vec<_> = (call.into_inner().parameters.into_iter())
            .map(|parameter| Parameter {
                gradient: Row::of(parameter.gradient),
                state: [parameter.weight, parameter.exp_avg, parameter.exp_avg_sq].map(RowsMut::flat),
                working_copy: parameter.working_copy.map(RowsMut::flat),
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
                        state: parameter.state.each_ref().map(|tensor| tensor.part(range.clone())),
                        working_copy: parameter.working_copy.as_ref().map(|tensor| tensor.part(range.clone())),
                    }
                };
                vectorized!(update(piece, coefficients, clip));
            },
        );
        Ok(())
    }
}

#[inline(always)]
fn update<R: Register>(parameter: Parameter<Row<'_>, RowMut<'_>>, step: AdamWCoefficients, clip: f32) {
    let Parameter { gradient, state: [mut weight, mut exp_avg, mut exp_avg_sq], mut working_copy } = parameter;
    for at in steps(0..gradient.len()) {
        let gradient = gradient.load::<R>(at) * clip;
        let mean = exp_avg.as_row().load(at).mul_add(step.keep[0], gradient * step.take[0]);
        let square = exp_avg_sq.as_row().load(at).mul_add(step.keep[1], gradient * step.take[1] * gradient);
        let direction = mean / square.sqrt().mul_add(step.inverse_root_correction, step.eps);
        let updated = direction.mul_add(-step.step_size, weight.as_row().load(at) * step.decay);
        exp_avg.store(at, mean);
        exp_avg_sq.store(at, square);
        weight.store(at, updated);
        if let Some(copy) = &mut working_copy {
            copy.store(at, updated);
        }
    }
}
