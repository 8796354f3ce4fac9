use xma_core::quantized::Quantization;

use super::weights::{INT4, Q4K, Q6K, on_floats, quantized, weight};
use crate::ops::moe::moe_step;
use crate::ops::prelude::*;

pub const OP: Op = Op { reference, run, cases };

const NAMES: [[&str; 2]; 2] = [["up", "up"], ["down", "down"]];

fn reference(given: &Given<'_>) -> Arrays {
    on_floats(given, &NAMES, true, moe_step::OP.reference)
}

fn run(call: &Call<'_>) -> Result<()> {
    let (case, [up, down]) = (call.case, NAMES.map(|names| weight(call, names)));
    let top_k = case.number("top_k").expect("every case has it") as usize;
    let step = ops::QuantizedMoeStep::new(call.input("x"), call.input("gate"), up, down, top_k);
    let step = step.renormalize(case.number("renormalize") != Some(0.0)).quantize_x(case.enabled("quantize_x"));
    step.glu(case.choice("glu").expect("every case has it").parse()?).forward(call.output("y")).run(call.stream)
}

fn case(dtype: DType, rows: usize, [width, inner]: [usize; 2], formats: [Option<Quantization>; 2]) -> Case {
    let case = Case { op: "quantized_moe_step", ..moe_step::case(dtype, &[rows, width], 5, [inner, width]) };
    NAMES.into_iter().zip(formats).fold(case, |case, (names, format)| match format {
        Some(format) => quantized(case, names, format),
        None => case,
    })
}

fn cases(cases: &mut Cases) {
    let of = |dtype, rows| case(dtype, rows, [64, 96], [Some(Q4K), Some(Q6K)]);
    cases.in_each_dtype("a few tokens", |dtype| of(dtype, 3));
    cases.small("one token", of(BF16, 1).typed("y", F32));
    cases.small("long rows", case(BF16, 1, [4160, 32], [Some(INT4), Some(Q6K)]));
    cases.medium("wide experts", case(F16, 2, [64, 2112], [Some(Q4K), Some(INT4)]));
    cases.small("NaN spoils one token", of(BF16, 3).drawn("x", Values::Bell(0.0, 1.0).patched(f64::NAN, 70..71)));
    cases.small("no tokens", of(BF16, 0));
    cases.small("in a graph", of(BF16, 3).demand(Demand::Replayed));
    cases.small("out of memory", of(BF16, 3).demand(Demand::SurvivesOutOfMemory));
    cases.small("interleaved", of(BF16, 3).choose("glu", "interleaved").set("renormalize", 0.0));
    cases.small("x is rounded", of(BF16, 7).enable("quantize_x"));
    cases.small("down in floats", case(BF16, 3, [64, 40], [Some(INT4), None]));
    cases.small("up in floats", case(BF16, 3, [40, 64], [None, Some(INT4)]));
    cases.medium("many tokens", of(BF16, 150).enable("quantize_x"));
    cases.medium("many tokens", of(F32, 150));
    cases.wrong_shapes(&of(BF16, 3), "gate");
    cases.wrong_options(&of(BF16, 3), &[("top_k", 6.0)]);
}
