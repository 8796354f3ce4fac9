use super::combine_tokens::{combined, dispatched, permutation_cases, with_permutation};
use crate::ops::prelude::*;

pub const OP: Op = Op { reference, run, cases };

fn reference(given: &Given<'_>) -> Arrays {
    let y = dispatched(given, given.get("x"));
    let dx = combined(given, &given.or_zeros("dy", y.len()));
    arrays([("y", y), ("dx", dx)])
}

fn run(call: &Call<'_>) -> Result<()> {
    Passes::of(call).or("top_k", call.case.width("places") as f64).run()
}

fn case(dtype: DType, tokens: usize, top_k: usize, width: usize) -> Case {
    let case = Case::new("dispatch_tokens", dtype, Accuracy::OfResult).variable("x", &[tokens, width]);
    with_permutation(case.result("y", &[tokens * top_k, width]), tokens, top_k)
}

fn cases(cases: &mut Cases) {
    permutation_cases(cases, case, ["order", "places"]);
    let usual = case(BF16, 7, 2, 128);
    cases.small("exact copies", usual.clone().forward_alone().accuracy(Accuracy::Exact));
    cases.wrong_shapes(&usual.clone().set("top_k", 2.0), "order places y dy dx");
    cases.wrong_options(&usual, &[("top_k", 0.0)]);
}
