use super::clip::{FEW_SHAPES, LARGE_SHAPES, MANY_SHAPES, clip_factor, clip_of, clipped};
use crate::case::Role;
use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE};

pub const OP: Op = Op { reference, run, cases };

fn reference(given: &Given<'_>) -> Arrays {
    let (case, mut results) = (given.case, Arrays::new());
    let [lr, momentum, dampening, decay, step] =
        ["lr", "momentum", "dampening", "weight_decay", "step"].map(|option| case.number(option).unwrap_or(0.0));
    let factor = if case.enabled("maximize") { -clip_factor(given) } else { clip_factor(given) };
    for index in 0..case.entries("weight").len() {
        let mut weight = given.get(&format!("weight.{index}")).to_vec();
        let mut velocity = given.or_zeros(&format!("velocity.{index}"), weight.len());
        for ((weight, velocity), gradient) in
            weight.iter_mut().zip(&mut velocity).zip(given.get(&format!("gradient.{index}")))
        {
            let gradient = factor * gradient + decay * *weight;
            *velocity = if step == 1.0 || momentum == 0.0 {
                gradient
            } else {
                momentum * *velocity + (1.0 - dampening) * gradient
            };
            *weight -= lr * if case.enabled("nesterov") { gradient + momentum * *velocity } else { *velocity };
        }
        let named = [("working_copy", weight.clone()), ("weight", weight), ("velocity", velocity)];
        results.extend(named.map(|(name, values)| (format!("{name}.{index}"), values)));
    }
    results
}

fn run(call: &Call<'_>) -> Result<()> {
    let (case, number) = (call.case, |option| call.case.number(option));
    let mut op = ops::Sgd::new(number("lr").unwrap_or(0.0)).clip(clip_of(call));
    op = number("momentum").map_or(op, |momentum| op.momentum(momentum));
    op = number("dampening").map_or(op, |dampening| op.dampening(dampening));
    op = number("weight_decay").map_or(op, |decay| op.weight_decay(decay));
    op = if case.enabled("nesterov") { op.nesterov(true) } else { op };
    op = if case.enabled("maximize") { op.maximize(true) } else { op };
    let parameters = (0..case.entries("weight").len()).map(|index| {
        ops::SgdParameter::new(call.output(&format!("weight.{index}")), call.input(&format!("gradient.{index}")))
            .velocity(call.wanted(&format!("velocity.{index}")))
            .working_copy(call.wanted(&format!("working_copy.{index}")))
    });
    op.step(number("step").unwrap_or(1.0) as u64, parameters).run(call.stream)
}

/// The learning rate is large, so that a wrong update cannot hide beside the weight.
fn plain(dtype: DType, shapes: &[&[usize]]) -> Case {
    let empty = Case::new("sgd", dtype, Accuracy::OfResult).set("lr", 0.5).set("step", 3.0);
    shapes.iter().enumerate().fold(empty, |case, (index, shape)| {
        (case.with(Role::InPlace, &format!("weight.{index}"), shape).typed(&format!("weight.{index}"), F32))
            .input(&format!("gradient.{index}"), shape)
            .when(dtype != F32, |case| case.output(&format!("working_copy.{index}"), shape))
    })
}

fn with_momentum(dtype: DType, shapes: &[&[usize]]) -> Case {
    shapes.iter().enumerate().fold(plain(dtype, shapes).set("momentum", 0.75), |case, (index, shape)| {
        case.with(Role::InPlace, &format!("velocity.{index}"), shape).typed(&format!("velocity.{index}"), F32)
    })
}

fn cases(cases: &mut Cases) {
    let few = |dtype| with_momentum(dtype, FEW_SHAPES);
    cases.standard(|dtype| clipped(with_momentum(dtype, &FEW_SHAPES[..2]), 4.25));
    cases.in_each_dtype("plain", |dtype| plain(dtype, FEW_SHAPES));
    cases.small("dampening without momentum", plain(BF16, FEW_SHAPES).set("dampening", 0.5).set("weight_decay", 0.25));
    for step in [1.0, 2.0, 5e9] {
        let at_step = few(BF16).set("step", step).set("weight_decay", 0.375);
        let at_step = at_step.when(step == 1.0, |case| case.holding("velocity.0 velocity.1 velocity.3", &[f64::NAN]));
        cases.small(format!("dampened at step {step}"), at_step.clone().set("dampening", 0.25));
        cases.small(format!("Nesterov at step {step}"), at_step.enable("nesterov"));
    }
    cases.small("climbing", clipped(few(BF16), 4.25).enable("maximize").set("weight_decay", 0.375));
    // g = 0.25 + 0.5 · 1, velocity = 0.75 · 2 + g, weight = 1 − 0.5 · (g + 0.75 · velocity).
    let known = with_momentum(F32, &[&[2]]).holding("weight.0", &[1.0]).holding("gradient.0", &[0.25]);
    let known = known.holding("velocity.0", &[2.0]).set("weight_decay", 0.5).enable("nesterov");
    cases.small("by hand", known.expecting("velocity.0", &[2.25]).expecting("weight.0", &[-0.21875]));
    for norm in [1.25, f64::NAN] {
        cases.small(format!("a norm of {norm}"), clipped(few(BF16), norm));
    }
    cases.in_each_dtype("no master weights", |dtype| {
        with_momentum(dtype, &FEW_SHAPES[..2])
            .typed("weight.0 weight.1 velocity.0 velocity.1", dtype)
            .without("working_copy.0 working_copy.1")
    });
    cases.small(
        "mixed dtypes",
        few(BF16).typed("gradient.0", F32).typed("working_copy.1 velocity.0", F16).without("working_copy.3"),
    );
    cases.small("no parameters", plain(F32, &[]));
    cases.small("many parameters", with_momentum(BF16, MANY_SHAPES));
    for dtype in FLOATS {
        cases.medium("large parameters", with_momentum(dtype, LARGE_SHAPES));
    }
    cases.wrong_shapes(&clipped(few(BF16), 1.0), "gradient.1 velocity.1 working_copy.1 norm");
    let wrong = [("lr", -1.0), ("momentum", -0.5), ("dampening", f64::NAN), ("weight_decay", -0.1), ("step", 0.0)];
    cases.wrong_options(&few(F32), &wrong);
    cases.small("Nesterov with dampening", few(F32).set("dampening", 0.5).enable("nesterov").refused_for("nesterov"));
    cases.small("momentum without a velocity", few(F32).without("velocity.1").refused_for("velocity"));
    cases.small("a velocity without momentum", few(F32).set("momentum", 0.0).refused_for("velocity"));
    cases.properties(9, |random, dtype| {
        let case = with_momentum(dtype, &[&random.shape(33), &[random.between(1, 9000)]]);
        case.set("step", random.between(1, 3) as f64).when(random.coin(), |case| case.enable("nesterov"))
    });
    let tiled = Demand::Tiled(HUGE_REPEATS, &["weight.0", "gradient.0", "velocity.0", "working_copy.0"]);
    cases.huge("past 2^31", with_momentum(BF16, &[&HUGE_TILE]).demand(tiled));
}
