use xma_core::ops::Activation;

use super::activation::each_activation;
use super::swiglu::gated;
use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE, USUAL_SHAPE, with_width};

pub const OP: Op = Op { reference, run, cases };

fn reference(given: &Given<'_>) -> Arrays {
    let (x, width, gated) = (given.get("x"), given.case.width("y"), gated(given.case));
    let (mut y, mut dx) = (vec![0.0; x.len() / 2], vec![0.0; x.len()]);
    let in_halves = given.case.choice("layout") == Some("halves");
    for (place, dy) in given.or_zeros("dy", y.len()).into_iter().enumerate() {
        let gate = if in_halves { place + place / width * width } else { 2 * place };
        let up = gate + if in_halves { width } else { 1 };
        [y[place], dx[gate], dx[up]] = gated(x[gate], x[up], dy);
    }
    arrays([("y", y), ("dx", dx)])
}

fn empty(dtype: DType) -> Case {
    Case::new("swiglu_packed", dtype, Accuracy::OfInputs)
}

fn case(dtype: DType, shape: &[usize]) -> Case {
    empty(dtype).variable("x", &with_width(shape, 2 * shape[shape.len() - 1])).result("y", shape)
}

fn cases(cases: &mut Cases) {
    cases.golden(golden!["swiglu_packed/interleaved", "swiglu_packed/halves"], empty);
    cases.standard(|dtype| case(dtype, &USUAL_SHAPE));
    cases.row_shapes(case);
    each_activation(cases, case, "x", "dy");
    for width in [1, 3, 12, 128] {
        cases.in_each_dtype(format!("halves of {width}"), |dtype| case(dtype, &[9, width]).choose("layout", "halves"));
    }
    cases.medium("halves of 3420", case(BF16, &[5, 3420]).choose("layout", "halves").choose("activation", "gelu"));
    cases.medium("f32 results", case(BF16, &USUAL_SHAPE).typed("y dx", F32));
    cases.wrong_shapes(&case(BF16, &USUAL_SHAPE), "x y dy dx");
    cases.properties(12, |random, dtype| {
        let width = random.width();
        (case(dtype, &random.shape(width)).choose("activation", random.pick(Activation::ALL).name()))
            .choose("layout", random.pick(&["interleaved", "halves"]))
    });
    cases.huge("past 2^32", case(BF16, &HUGE_TILE).demand(Demand::Tiled(HUGE_REPEATS, &["x", "y", "dy", "dx"])));
}
