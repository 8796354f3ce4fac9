use xma_core::DType::{I32, I64};

use super::continuous_count::{counts, index_for};
use crate::cases::PAST_GRID_LIMIT;
use crate::ops::prelude::*;

pub const OP: Op = Op { reference, run, cases };

/// The numbers of `keys` in the order of a stable sort, and where that puts each.
pub fn order_and_places(keys: &[f64]) -> [Vec<f64>; 2] {
    let (mut order, mut places): (Vec<_>, _) = ((0..keys.len()).collect(), vec![0.0; keys.len()]);
    order.sort_by(|&first, &second| keys[first].total_cmp(&keys[second]));
    order.iter().enumerate().for_each(|(place, &choice)| places[choice] = place as f64);
    [order.into_iter().map(|choice| choice as f64).collect(), places]
}

fn reference(given: &Given<'_>) -> Arrays {
    let (experts, count) = (given.get("experts"), given.case.width("offsets") - 1);
    let key = |expert: &f64| if (0.0..count as f64).contains(expert) { *expert } else { count as f64 };
    let ([order, places], mut offsets) = (order_and_places(&experts.iter().map(key).collect::<Vec<_>>()), vec![0.0]);
    counts(experts, count).into_iter().enumerate().for_each(|(expert, rows)| offsets.push(offsets[expert] + rows));
    arrays([("order", order), ("places", places), ("offsets", offsets)])
}

fn case(dtype: DType, shape: &[usize], experts: usize) -> Case {
    (Case::new("sort_by_expert", dtype, Accuracy::Exact).input("experts", shape))
        .drawn("experts", Values::Integers(0, experts as i64))
        .output("order", &[shape.iter().product()])
        .output("places", shape)
        .output("offsets", &[experts + 1])
        .typed("order places offsets", I32)
}

fn cases(cases: &mut Cases) {
    let usual = |dtype| case(dtype, &[3, 25, 2], 8);
    cases.standard(|dtype| Case { dtype, ..usual(index_for(dtype)) });
    let known =
        case(I32, &[3, 2], 4).holding("experts", &[3., 0., 0., 3., 1., 0.]).expecting("offsets", &[0., 3., 4., 4., 6.]);
    cases.small(
        "stable",
        known.expecting("order", &[1., 2., 5., 4., 0., 3.]).expecting("places", &[4., 0., 1., 5., 3., 2.]),
    );
    for (choices, experts) in [(1, 1), (70, 1), (5, 300), (1031, 65), (2500, 8)] {
        cases.small(format!("{choices} choices of {experts}"), case(I32, &[choices], experts));
    }
    for experts in [1, 8, 64, 256, 513, 5000, 70_000] {
        cases.medium(format!("many choices of {experts}"), case(I32, &[PAST_GRID_LIMIT, 2], experts));
    }
    let skewed = Values::Integers(0, 64).sprinkled(17.0, 0.9);
    cases.small("skewed", case(I32, &[300, 2], 64).drawn("experts", skewed.clone()));
    cases.medium("skewed, many choices", case(I64, &[150_001, 4], 64).drawn("experts", skewed));
    cases.medium("all to the last expert", case(I32, &[PAST_GRID_LIMIT], 64).holding("experts", &[63.0]));
    cases.small("no choices", case(I32, &[0, 2], 8));
    for (dtype, expert) in [(I32, 8.0), (I32, -1.0), (I32, 2e9), (I64, 2f64.powi(32))] {
        let bad = usual(dtype).drawn("experts", Values::Integers(0, 8).sprinkled(expert, 0.1).patched(-7.0, 70..71));
        cases.small(format!("an expert of {expert}"), bad.demand(Demand::Fault("experts")));
    }
    let bad = case(I32, &[PAST_GRID_LIMIT], 64).drawn("experts", Values::Integers(-3, 67));
    cases.medium("bad experts among many", bad.demand(Demand::Fault("experts")));
    cases.wrong_shapes(&usual(I32), "order places");
    cases.small("no offsets", usual(I32).edit("offsets", |offsets| offsets.shape[0] = 0).refused_for("offsets"));
    cases.small("an order of i64", usual(I32).typed("order", I64).refused_for("order"));
    cases.properties(12, |random, dtype| Case {
        dtype,
        ..case(index_for(dtype), &[random.between(1, 3000), random.between(1, 8)], random.between(1, 300))
    });
}
