use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE, USUAL_SHAPE};

pub const OP: Op = Op { reference, run, cases };

fn reference(given: &Given<'_>) -> Arrays {
    arrays([("y", given.get("a").iter().zip(given.get("b")).map(|(a, b)| a + b).collect())])
}

fn case(dtype: DType, shape: &[usize]) -> Case {
    Case::new("add", dtype, Accuracy::Exact).input("a b", shape).output("y", shape)
}

fn cases(cases: &mut Cases) {
    cases.standard(|dtype| case(dtype, &USUAL_SHAPE));
    cases.row_shapes(case);
    cases.small("a scalar", case(F32, &[]));
    cases.small("onto f32", case(BF16, &USUAL_SHAPE).typed("a y", F32));
    cases.medium("three dtypes", case(BF16, &USUAL_SHAPE).typed("a", F32).typed("b", F16));
    cases.wrong_shapes(&case(BF16, &USUAL_SHAPE), "b y");
    cases.properties(9, |random, dtype| {
        let width = random.width();
        case(dtype, &random.shape(width))
    });
    cases.huge("past 2^31", case(BF16, &HUGE_TILE).demand(Demand::Tiled(HUGE_REPEATS, &["a", "b", "y"])));
}
