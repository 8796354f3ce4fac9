use xma_core::DType::{I32, I64};

use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE, USUAL_SHAPE};

pub const OP: Op = Op { reference, run, cases };

/// How often each of `0..bins` is among `values`.
pub fn counts(values: &[f64], bins: usize) -> Vec<f64> {
    let mut counts = vec![0.0; bins];
    values.iter().filter(|value| (0.0..bins as f64).contains(*value)).for_each(|&bin| counts[bin as usize] += 1.0);
    counts
}

fn reference(given: &Given<'_>) -> Arrays {
    arrays([("counts", counts(given.get("x"), given.case.width("counts")))])
}

fn empty(dtype: DType) -> Case {
    Case::new("continuous_count", dtype, Accuracy::Exact)
}

fn case(dtype: DType, shape: &[usize], bins: usize) -> Case {
    empty(dtype).input("x", shape).drawn("x", Values::Integers(-1, bins as i64 + 1)).output("counts", &[bins])
}

/// The standard cases are made for each float dtype, which here picks a dtype of indices.
pub fn index_for(dtype: DType) -> DType {
    if dtype == F32 { I64 } else { I32 }
}

fn cases(cases: &mut Cases) {
    cases.golden(golden!["continuous_count/out_of_range"], empty);
    cases.standard(|dtype| Case { dtype, ..case(index_for(dtype), &USUAL_SHAPE, 19) });
    for dtype in [I32, I64] {
        cases.small(
            "counts of the other dtype",
            case(dtype, &[300], 19).typed("counts", if dtype == I32 { I64 } else { I32 }),
        );
        for bins in [1, 8, 300, 70_000] {
            cases.small(format!("{bins} bins"), case(dtype, &[1031], bins));
        }
        for bins in [1, 2, 8, 64, 256, 1000, 4096, 12_288, 50_257, 65_537, 3_000_000] {
            cases.medium(format!("many values in {bins} bins"), case(dtype, &[300_007], bins));
        }
        for bins in [1, 8, 4096, 200_000] {
            let same = case(dtype, &[1_100_003], bins).holding("x", &[bins as f64 - 1.0]);
            cases.medium(format!("all values in the last of {bins} bins"), same);
        }
        cases.medium("many unaligned values", case(dtype, &[100_003], 64).laid_out("x", Layout::Unaligned));
    }
    let wraps = 2f64.powi(32);
    let far = case(I64, &[60], 4).holding("x", &[wraps, wraps + 1.0, -wraps + 2.0, 3.0, -1.0, 4.0]);
    cases.small("values that wrap into the bins", far.expecting("counts", &[0.0, 0.0, 0.0, 10.0]));
    cases.small("extreme values", case(I32, &[60], 4).holding("x", &[i32::MIN.into(), i32::MAX.into(), 2.0]));
    cases.small("a scalar", case(I32, &[], 3).holding("x", &[1.0]));
    cases.small("no values", case(I32, &[2, 0], 5));
    cases.small("no bins", case(I32, &[7], 0));
    cases.small("float values", case(I32, &[7], 3).typed("x", F32).refused_for("x"));
    cases.small(
        "counts of two axes",
        case(I32, &[7], 3).edit("counts", |counts| counts.shape.push(1)).refused_for("counts"),
    );
    cases.properties(12, |random, dtype| {
        let width = random.width();
        Case { dtype, ..case(index_for(dtype), &random.shape(width), random.between(1, 9000)) }
    });
    let huge = |bins| case(I32, &HUGE_TILE, bins).typed("counts", I64).demand(Demand::Tiled(HUGE_REPEATS, &["x"]));
    cases.huge("past 2^31", huge(300));
    cases.huge("one count past 2^31", huge(3).holding("x", &[2.0]));
}
