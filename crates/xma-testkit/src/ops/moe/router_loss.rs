use super::continuous_count::counts;
use crate::cases::PAST_GRID_LIMIT;
use crate::ops::norm::softmax::{MASKED, softmax, softmax_gradient};
use crate::ops::prelude::*;
use crate::ops::{dot, with_width};

pub const OP: Op = Op { reference, run, cases };

fn reference(given: &Given<'_>) -> Arrays {
    let (logits, choices, experts) = (given.get("logits"), given.get("experts"), given.case.width("logits"));
    let (dlosses, counts) = (given.or_zeros("dlosses", 2), counts(choices, experts));
    let exists = |expert: &f64| (0.0..experts as f64).contains(expert);
    let is_routed: Vec<_> = choices.chunks(given.case.width("experts")).map(|own| own.iter().any(exists)).collect();
    let tokens = is_routed.iter().filter(|&&is_routed| is_routed).count() as f64;
    let counted: f64 = counts.iter().sum();
    let loads: Vec<_> = counts.iter().map(|count| experts as f64 * count / counted).collect();
    let (mut losses, mut dlogits) = (vec![0.0; 2], Vec::new());
    for (logits, is_routed) in logits.chunks(experts).zip(is_routed) {
        if !is_routed {
            dlogits.extend(vec![0.0; experts]);
            continue;
        }
        let (probabilities, log_sum) = softmax(logits, 1.0);
        losses[0] += dot(&loads, &probabilities) / tokens;
        losses[1] += log_sum * log_sum / tokens;
        let slopes = softmax_gradient(&probabilities, &loads).into_iter().zip(&probabilities);
        dlogits.extend(
            slopes.map(|(balance, share)| (dlosses[0] * balance + dlosses[1] * 2.0 * log_sum * share) / tokens),
        );
    }
    arrays([("losses", losses), ("dlogits", dlogits)])
}

fn case(dtype: DType, shape: &[usize]) -> Case {
    (Case::new("router_loss", dtype, Accuracy::OfResult).variable("logits", shape))
        .indices("experts", &with_width(shape, 2), Values::Integers(0, shape[shape.len() - 1] as i64))
        .result("losses", &[2])
        .typed("losses dlosses", F32)
        .drawn("dlosses", Values::Uniform(0.5, 2.0))
}

fn cases(cases: &mut Cases) {
    let usual = |dtype| case(dtype, &[3, 5, 16]);
    cases.standard(usual);
    // The z-loss is the larger by far, and would hide the other.
    let balance = |case: Case| case.holding("dlosses", &[1.0, 0.0]);
    cases.in_each_dtype("balance alone", |dtype| balance(usual(dtype)));
    cases.small("all to one expert", balance(usual(BF16)).holding("experts", &[5.0]));
    let even = case(BF16, &[2, 4]).holding("logits", &[0.0]).holding("experts", &[0., 1., 2., 3.]);
    cases.small("an even load", even.expecting("losses", &[1.0, 4f64.ln().powi(2)]));
    cases.small("i64 experts", usual(BF16).typed("experts", DType::I64));
    cases.small("an f32 gradient", usual(BF16).typed("dlogits", F32));
    cases.small("experts that do not exist", usual(BF16).drawn("experts", Values::Integers(-4, 20)));
    for (name, choices) in [("padding", [0., 1., -1., -1., 2., 3.]), ("dropped choices", [0., -1., -1., 4., 2., 3.])] {
        let logits = Values::given(&[0.0]).patched(f64::NAN, 4..8);
        let padded = case(BF16, &[3, 4]).drawn("logits", logits).holding("experts", &choices);
        cases.small(format!("an even softmax with {name}"), padded.expecting("losses", &[1.0, 4f64.ln().powi(2)]));
    }
    let half_dropped = |case: Case| case.drawn("experts", Values::Integers(0, 16).sprinkled(-1.0, 0.5));
    cases.in_each_dtype("half of the choices dropped", |dtype| half_dropped(usual(dtype)));
    cases.small("half of the i64 choices dropped", balance(half_dropped(usual(F32))).typed("experts", DType::I64));
    cases.medium("half of many choices dropped", half_dropped(case(F32, &[PAST_GRID_LIMIT, 16])));
    cases.small("only padding", usual(BF16).holding("experts", &[-1.0]).expecting("losses", &[0.0]));
    cases.small("masked experts", usual(BF16).drawn("logits", Values::Bell(0.0, 1.0).sprinkled(MASKED, 0.3)));
    cases.small("a NaN logit", usual(BF16).drawn("logits", Values::Bell(0.0, 1.0).patched(f64::NAN, 21..22)));
    for mean in [100.0, -200.0] {
        cases.small(format!("logits near {mean}"), usual(F32).drawn("logits", Values::Bell(mean, 1.0)));
    }
    for experts in [1, 3, 65] {
        cases.in_each_dtype(format!("{experts} experts"), |dtype| case(dtype, &[9, experts]));
    }
    for experts in [8, 33, 128, 256, 513, 5000] {
        cases.medium(format!("{experts} experts"), case(BF16, &[67, experts]));
        cases.medium(format!("{experts} experts"), balance(case(F32, &[67, experts])));
    }
    cases.small("one token without an axis", case(BF16, &[16]));
    cases.small("no tokens", case(BF16, &[2, 0, 16]).expecting("losses", &[0.0]));
    cases.medium("many tokens", case(F32, &[PAST_GRID_LIMIT, 8]));
    cases.wrong_shapes(&usual(BF16), "losses dlosses dlogits");
    cases.small(
        "choices of other tokens",
        usual(BF16).edit("experts", |experts| experts.shape[0] += 1).refused_for("experts"),
    );
    cases.properties(9, |random, dtype| {
        let experts = random.width();
        case(dtype, &random.shape(experts)).typed("dlogits", F32)
    });
}
