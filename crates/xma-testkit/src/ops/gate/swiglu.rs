use xma_core::ops::Activation;

use super::activation::{each_activation, function};
use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE, USUAL_SHAPE};

pub const OP: Op = Op { reference, run, cases };

/// `y`, `dgate` and `dup` of one element.
pub fn gated(case: &Case) -> impl Fn(f64, f64, f64) -> [f64; 3] + use<> {
    let function = function(case);
    move |gate, up, dy| {
        let (value, slope) = function(gate);
        [value * up, dy * up * slope, dy * value]
    }
}

fn reference(given: &Given<'_>) -> Arrays {
    let (gate, up, gated) = (given.get("gate"), given.get("up"), gated(given.case));
    let dy = given.or_zeros("dy", gate.len());
    let results: Vec<_> = (0..gate.len()).map(|place| gated(gate[place], up[place], dy[place])).collect();
    let column = |index: usize| results.iter().map(|result| result[index]).collect();
    arrays([("y", column(0)), ("dgate", column(1)), ("dup", column(2))])
}

fn empty(dtype: DType) -> Case {
    Case::new("swiglu", dtype, Accuracy::OfInputs)
}

fn case(dtype: DType, shape: &[usize]) -> Case {
    empty(dtype).variable("gate", shape).variable("up", shape).result("y", shape)
}

fn cases(cases: &mut Cases) {
    cases.golden(golden!["swiglu/silu", "swiglu/gelu", "swiglu/gelu_tanh", "swiglu/relu"], empty);
    cases.standard(|dtype| case(dtype, &USUAL_SHAPE));
    cases.row_shapes(case);
    each_activation(cases, case, "gate", "up dy");
    cases.small("f32 results", case(BF16, &USUAL_SHAPE).typed("y dgate dup", F32));
    cases.medium("three dtypes", case(F32, &USUAL_SHAPE).typed("up dgate", F16).typed("dy", BF16));
    cases.medium("dy times up is past f16", case(F16, &[2, 8]).holding("gate", &[-0.5]).holding("up dy", &[300.0]));
    cases.wrong_shapes(&case(BF16, &USUAL_SHAPE), "up y dy dgate dup");
    cases.properties(12, |random, dtype| {
        let width = random.width();
        case(dtype, &random.shape(width)).choose("activation", random.pick(Activation::ALL).name())
    });
    let tiled = Demand::Tiled(HUGE_REPEATS, &["gate", "up", "y", "dy", "dgate", "dup"]);
    cases.huge("past 2^31", case(BF16, &HUGE_TILE).demand(tiled));
}
