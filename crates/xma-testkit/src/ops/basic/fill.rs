use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE, USUAL_SHAPE};

pub const OP: Op = Op { reference, run, cases };

fn value(case: &Case) -> f64 {
    case.number("value").unwrap_or(7.0)
}

fn reference(given: &Given<'_>) -> Arrays {
    arrays([("y", vec![value(given.case); given.case.shape("y").iter().product()])])
}

fn run(call: &Call<'_>) -> Result<()> {
    Passes::of(call).or("value", value(call.case)).run()
}

fn case(dtype: DType, shape: &[usize]) -> Case {
    Case::new("fill", dtype, Accuracy::Exact).output("y", shape)
}

fn cases(cases: &mut Cases) {
    cases.standard(|dtype| case(dtype, &USUAL_SHAPE));
    cases.row_shapes(case);
    for value in [0.0, -0.3, f64::NEG_INFINITY] {
        cases.in_each_dtype(format!("with {value}"), |dtype| case(dtype, &[3, 33]).set("value", value));
    }
    for (dtype, value) in [(DType::I32, -100.0), (DType::I64, -5e12), (DType::U8, 200.0)] {
        for layout in [Layout::Dense, Layout::Unaligned, Layout::Padded] {
            cases.small(format!("{layout:?}"), case(dtype, &[3, 33]).set("value", value).laid_out("y", layout));
        }
    }
    cases.small("a scalar", case(F32, &[]));
    cases.small("eight axes", case(F32, &[2; 8]).laid_out("y", Layout::Padded));
    cases.wrong_options(&case(DType::U8, &[3]), &[("value", 256.0), ("value", 0.5)]);
    cases.properties(6, |random, dtype| {
        let width = random.width();
        case(dtype, &random.shape(width))
    });
    cases.huge("past 2^31", case(BF16, &HUGE_TILE).demand(Demand::Tiled(HUGE_REPEATS, &["y"])));
}
