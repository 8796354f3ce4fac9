use super::clip::{FEW_SHAPES, LARGE_SHAPES, MANY_SHAPES, clip_factor, clip_of, clipped};
use crate::case::Role;
use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE};

pub const OP: Op = Op { reference, run, cases };

fn reference(given: &Given<'_>) -> Arrays {
    let number = |option, default| given.case.number(option).unwrap_or(default);
    let (lr, eps, decay, step) =
        (number("lr", 0.0), number("eps", 1e-8), number("weight_decay", 0.01), number("step", 1.0));
    let (beta1, beta2, factor) = (number("beta1", 0.9), number("beta2", 0.999), clip_factor(given));
    let mut results = Arrays::new();
    for index in 0..given.case.entries("weight").len() {
        let [mut weight, gradient, mut mean, mut square] =
            ["weight", "gradient", "exp_avg", "exp_avg_sq"].map(|name| given.get(&format!("{name}.{index}")).to_vec());
        for (place, gradient) in gradient.into_iter().map(|gradient| gradient * factor).enumerate() {
            mean[place] = beta1 * mean[place] + (1.0 - beta1) * gradient;
            square[place] = beta2 * square[place] + (1.0 - beta2) * gradient * gradient;
            let denominator = (square[place] / (1.0 - beta2.powf(step))).sqrt() + eps;
            weight[place] =
                weight[place] * (1.0 - lr * decay) - lr * mean[place] / (1.0 - beta1.powf(step)) / denominator;
        }
        let named = [("working_copy", weight.clone()), ("weight", weight), ("exp_avg", mean), ("exp_avg_sq", square)];
        results.extend(named.map(|(name, values)| (format!("{name}.{index}"), values)));
    }
    results
}

fn run(call: &Call<'_>) -> Result<()> {
    let number = |option| call.case.number(option);
    let mut op = ops::AdamW::new(number("lr").unwrap_or(0.0)).clip(clip_of(call));
    op = number("beta1").zip(number("beta2")).map_or(op, |betas| op.betas(betas));
    op = number("eps").map_or(op, |eps| op.eps(eps));
    op = number("weight_decay").map_or(op, |decay| op.weight_decay(decay));
    let parameters = (0..call.case.entries("weight").len()).map(|index| {
        let [weight, mean, square] =
            ["weight", "exp_avg", "exp_avg_sq"].map(|name| call.output(&format!("{name}.{index}")));
        ops::AdamWParameter::new(weight, call.input(&format!("gradient.{index}")), mean, square)
            .working_copy(call.wanted(&format!("working_copy.{index}")))
    });
    let mut step = op.step(number("step").unwrap_or(1.0) as u64, parameters);
    if !call.case.enabled("rates") || !call.stream.has_graphs() {
        return step.run(call.stream);
    }
    // As in a graph, where the step's own rates are stale.
    let mut rates = xma_core::Tensor::empty(call.stream, F32, &[3])?;
    for (index, rate) in step.coefficients().rates().into_iter().enumerate() {
        ops::Fill::new(rates.view_mut().narrow(0, index, 1)?, rate.into()).run(call.stream)?;
    }
    (step.op.lr, step.step, step.rates) = (0.0, 1, Some(rates.view()));
    step.run(call.stream)
}

/// The learning rate is large, so that a wrong update cannot hide beside the weight.
fn case(dtype: DType, shapes: &[&[usize]]) -> Case {
    let empty = Case::new("adamw", dtype, Accuracy::OfResult).set("lr", 0.5).set("step", 300.0);
    shapes.iter().enumerate().fold(empty, |case, (index, shape)| {
        let state = format!("weight.{index} exp_avg.{index} exp_avg_sq.{index}");
        (case.with(Role::InPlace, &state, shape).typed(&state, F32))
            .drawn(&format!("exp_avg_sq.{index}"), Values::Uniform(0.01, 0.1))
            .input(&format!("gradient.{index}"), shape)
            .when(dtype != F32, |case| case.output(&format!("working_copy.{index}"), shape))
    })
}

fn first_step(dtype: DType, shape: &[usize]) -> Case {
    case(dtype, &[shape]).holding("exp_avg.0 exp_avg_sq.0", &[0.0]).set("step", 1.0)
}

fn cases(cases: &mut Cases) {
    let few = |dtype| case(dtype, FEW_SHAPES);
    cases.standard(|dtype| clipped(case(dtype, &FEW_SHAPES[..2]), 4.25));
    cases.in_each_dtype("unclipped", few);
    cases.small("the first step", first_step(F32, &[131]));
    cases.small("no gradient yet", first_step(F32, &[131]).holding("gradient.0", &[0.0]));
    cases.small("gradients as small as eps", first_step(F32, &[131]).drawn("gradient.0", Values::Bell(0.0, 1e-8)));
    // From torch.optim.AdamW(lr=0.5) in f64.
    let known = first_step(F32, &[2]).holding("weight.0", &[1.0, -2.0]).holding("gradient.0", &[0.25, 1e-8]);
    cases.small("as PyTorch", known.expecting("weight.0", &[0.49500002, -2.24]));
    let options = few(F32).set("beta1", 0.5).set("beta2", 0.75).set("eps", 0.25).set("weight_decay", 0.375);
    cases.small("every option", options.set("step", 3.0));
    cases.small("betas of zero", few(F32).set("beta1", 0.0).set("beta2", 0.0).set("weight_decay", 0.0));
    cases.small("rates on the device", clipped(few(BF16), 4.25).enable("rates"));
    cases.small("a late step", few(F32).set("step", 5e9));
    for norm in [1.25, f64::NAN] {
        cases.small(format!("a norm of {norm}"), clipped(few(BF16), norm));
    }
    let mixed = few(BF16).typed("gradient.0", F32).typed("working_copy.1", F16).without("working_copy.3");
    cases.small("mixed dtypes", mixed);
    cases.small("no parameters", case(F32, &[]));
    cases.small("many parameters", case(BF16, MANY_SHAPES));
    for dtype in FLOATS {
        cases.medium("large parameters", case(dtype, LARGE_SHAPES));
    }
    cases.wrong_shapes(&clipped(few(BF16), 1.0), "gradient.1 exp_avg.1 exp_avg_sq.1 working_copy.1 norm");
    cases.wrong_options(&few(F32), &[("lr", -1.0), ("eps", f64::NAN), ("weight_decay", -0.1), ("step", 0.0)]);
    cases.small("a beta of 1", few(F32).set("beta1", 0.9).set("beta2", 1.0).refused_for("betas"));
    let narrow = few(BF16).typed("weight.0 exp_avg.0 exp_avg_sq.0", BF16).typed("weight.1 exp_avg.1 exp_avg_sq.1", F16);
    cases.small("16-bit weights and moments", narrow);
    cases.small("moments of another dtype", few(BF16).typed("weight.0", BF16).refused_for("exp_avg"));
    cases.properties(9, |random, dtype| {
        let case = case(dtype, &[&random.shape(33), &[random.between(1, 9000)]]);
        case.set("step", random.between(1, 50) as f64).when(random.coin(), |case| clipped(case, 3.0))
    });
    let tiled = &["weight.0", "gradient.0", "exp_avg.0", "exp_avg_sq.0", "working_copy.0"];
    cases.huge("past 2^31", case(BF16, &[&HUGE_TILE]).demand(Demand::Tiled(HUGE_REPEATS, tiled)));
}
