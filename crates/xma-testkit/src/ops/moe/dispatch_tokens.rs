use super::combine_tokens::{combined, dispatched, permutation_cases, with_permutation};
use crate::ops::prelude::*;

pub const OP: Op = Op { reference, run, cases };

fn reference(given: &Given<'_>) -> Arrays {
    let y = dispatched(given, given.get("x"));
    let dx = combined(given, &given.or_zeros("dy", y.len()));
    arrays([("y", y), ("dx", dx)])
}

fn run(call: &Call<'_>) -> Result<()> {
    let top_k = call.case.number("top_k").map_or(call.case.width("places"), |top_k| top_k as usize);
    let op = ops::DispatchTokens::new(call.input("x"), call.input("order"), top_k);
    if let Some(y) = call.wanted("y") {
        op.forward(y).run(call.stream)?;
        call.end_pass();
    }
    let Some(dy) = call.optional("dy") else { return Ok(()) };
    op.backward(dy, call.input("places"), call.output("dx")).run(call.stream)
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
