use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE, USUAL_SHAPE, add_scaled};

pub const OP: Op = Op { reference, run, cases };

pub fn sum_rows(x: &[f64], width: usize) -> Vec<f64> {
    let mut sum = vec![0.0; width];
    x.chunks(width.max(1)).for_each(|row| add_scaled(&mut sum, 1.0, row));
    sum
}

fn reference(given: &Given<'_>) -> Arrays {
    arrays([("y", sum_rows(given.get("x"), given.case.width("x")))])
}

fn case(dtype: DType, shape: &[usize]) -> Case {
    Case::new("sum_rows", dtype, Accuracy::OfResult).input("x", shape).output("y", &shape[shape.len() - 1..])
}

fn cases(cases: &mut Cases) {
    cases.standard(|dtype| case(dtype, &USUAL_SHAPE));
    cases.row_shapes(case);
    cases.in_each_dtype("adding", |dtype| case(dtype, &USUAL_SHAPE).adding_to("y"));
    cases.in_each_dtype("adding to f32", |dtype| case(dtype, &[300, 33]).typed("y", F32).adding_to("y"));
    cases.small("adding no rows", case(BF16, &[0, 12]).adding_to("y"));
    cases.in_each_dtype("thousands of equal terms", |dtype| {
        case(dtype, &[4096, 3]).holding("x", &[1.0]).expecting("y", &[4096.0]).accuracy(Accuracy::Exact)
    });
    cases.wrong_shapes(&case(BF16, &USUAL_SHAPE), "y");
    cases.properties(9, |random, dtype| {
        let width = random.width();
        case(dtype, &random.shape(width)).when(random.coin(), |case| case.adding_to("y"))
    });
    cases.huge("past 2^31", case(BF16, &HUGE_TILE).demand(Demand::Tiled(HUGE_REPEATS, &["x"])));
}
