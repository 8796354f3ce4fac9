use xma_core::{Stream, Tensor};

use super::sort_by_expert::order_and_places;
use crate::Failure;
use crate::ops::prelude::*;
use crate::ops::{add_scaled, dot, ending_in, expect_rows, leading};
use crate::random::Random;

pub const OP: Op = Op { reference, run, cases };

/// A row of `matrix`, or NaN if it has no such row.
fn row(matrix: &[f64], width: usize, index: f64) -> Vec<f64> {
    let found = matrix.chunks(width).nth(index as usize).filter(|_| index >= 0.0);
    found.map_or_else(|| vec![f64::NAN; width], <[f64]>::to_vec)
}

fn weight(given: &Given<'_>, choice: usize) -> f64 {
    given.optional("weights").and_then(|weights| weights.get(choice).copied()).unwrap_or(1.0)
}

/// The weighted row of `tokens` for each entry of the case's `order`.
pub fn dispatched(given: &Given<'_>, tokens: &[f64]) -> Vec<f64> {
    let (width, top_k) = (given.case.width("x"), given.case.width("places") as f64);
    let rows = given.get("order").iter().flat_map(|&choice| {
        row(tokens, width, (choice / top_k).floor()).into_iter().map(move |x| x * weight(given, choice as usize))
    });
    rows.collect()
}

/// Each token's weighted sum of the rows of `sorted` at the case's `places`.
pub fn combined(given: &Given<'_>, sorted: &[f64]) -> Vec<f64> {
    let (width, top_k) = (given.case.width("x"), given.case.width("places"));
    let mut sums = vec![0.0; sorted.len() / top_k];
    for (choice, &place) in given.get("places").iter().enumerate() {
        add_scaled(&mut sums[choice / top_k * width..], weight(given, choice), &row(sorted, width, place));
    }
    sums
}

fn reference(given: &Given<'_>) -> Arrays {
    let (x, width, top_k) = (given.get("x"), given.case.width("x"), given.case.width("places"));
    let (dy, places) = (given.or_zeros("dy", x.len() / top_k), given.get("places").iter().enumerate());
    let dweights = places.map(|(choice, &place)| dot(&row(x, width, place), &dy[choice / top_k * width..])).collect();
    arrays([("y", combined(given, x)), ("dx", dispatched(given, &dy)), ("dweights", dweights)])
}

/// Adds an `order` drawn at random, and its inverse.
pub fn with_permutation(case: Case, tokens: usize, top_k: usize) -> Case {
    let random = &mut Random::new(0, "order");
    let [order, places] = order_and_places(&(0..tokens * top_k).map(|_| random.unit()).collect::<Vec<_>>());
    case.indices("order", &[order.len()], Values::Given(order)).indices(
        "places",
        &[tokens, top_k],
        Values::Given(places),
    )
}

/// The cases of dispatching and of combining. `case` takes the tokens, their choices, and the width. `indices` names
/// what forward reads and what only backward reads.
pub fn permutation_cases(cases: &mut Cases, case: fn(DType, usize, usize, usize) -> Case, indices: [&'static str; 2]) {
    let usual = |dtype| case(dtype, 7, 2, 128);
    cases.standard(usual);
    cases.row_shapes(|dtype, shape| case(dtype, leading(shape).iter().product(), 2, shape[shape.len() - 1]));
    for top_k in [1, 3, 8, 40] {
        cases.in_each_dtype(format!("{top_k} choices"), |dtype| case(dtype, 5, top_k, 128));
    }
    cases.small("i64 indices", usual(BF16).typed("order places", DType::I64));
    cases.small("f32 results", usual(BF16).typed("y dx", F32));
    cases.medium("three dtypes", usual(F32).typed("y", F16).typed("dy", BF16));
    cases.medium("hundreds of equal terms", case(BF16, 3, 600, 8).holding("x dy", &[1.0]));
    for (dtype, index) in [(DType::I32, 14.0), (DType::I32, -1.0), (DType::I64, 2f64.powi(32))] {
        for name in indices {
            let bad = usual(BF16).edit(name, |operand| operand.values = operand.values.clone().patched(index, 4..5));
            let bad = bad.typed(name, dtype).when(name == indices[1], |case| case.without("y"));
            cases.small(format!("{index} in {name}"), bad.demand(Demand::Fault(name)));
        }
    }
    cases.properties(12, |random, dtype| case(dtype, random.between(4, 90), random.between(1, 6), random.width()));
}

fn case(dtype: DType, tokens: usize, top_k: usize, width: usize) -> Case {
    let case = Case::new("combine_tokens", dtype, Accuracy::OfResult).variable("x", &[tokens * top_k, width]);
    with_permutation(case.result("y", &[tokens, width]), tokens, top_k)
        .variable("weights", &[tokens, top_k])
        .drawn("weights", Values::Uniform(0.1, 1.0))
}

fn cases(cases: &mut Cases) {
    permutation_cases(cases, case, ["places", "order"]);
    let usual = |dtype| case(dtype, 7, 2, 128);
    cases.in_each_dtype("no weights", |dtype| usual(dtype).without("weights dweights"));
    cases.in_each_dtype("f32 weights", |dtype| usual(dtype).typed("weights dweights", F32));
    cases.small("fixed weights", usual(BF16).without("dweights"));
    cases.wrong_shapes(&usual(BF16), "order weights y dy dx dweights");
    cases.small("too many rows", usual(BF16).edit("x", |x| x.shape[0] += 1).refused_for("x"));
    cases.huge("there and back past 2^31", Case::custom("combine_tokens", huge_rows));
}

/// Backward dispatches, so this covers both ops.
fn huge_rows(stream: &Stream) -> Result<(), Failure> {
    let (tokens, width) = (262_145, 4096);
    let (x, rows) = (ending_in(stream, &[2 * tokens, width], 3.0)?, 2 * tokens);
    let order = Tensor::from_slice(stream, &[rows], &(0..rows as i32).collect::<Vec<_>>())?;
    let spoilt = |dtype, shape: [usize; 2]| Tensor::full(stream, dtype, &shape, f64::NAN);
    let (mut y, mut dx, mut dweights) =
        (spoilt(BF16, [tokens, width])?, spoilt(BF16, [rows, width])?, spoilt(F32, [tokens, 2])?);
    let op = ops::CombineTokens::new(x.view(), order.view().reshape(&[tokens, 2])?);
    op.forward(y.view_mut()).run(stream)?;
    op.backward(y.view(), order.view(), dx.view_mut()).dweights(dweights.view_mut()).run(stream)?;
    expect_rows("y", y.view(), &[(0, 0.0), (tokens - 2, 0.0), (tokens - 1, 3.0)])?;
    expect_rows("dx", dx.view(), &[(0, 0.0), (rows - 3, 0.0), (rows - 1, 3.0)])?;
    expect_rows("dweights", dweights.view().reshape(&[rows, 1])?, &[(rows - 2, 0.0), (rows - 1, 9.0 * width as f32)])
}
