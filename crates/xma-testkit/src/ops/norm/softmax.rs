use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE, REDUCTION_WIDTHS, USUAL_SHAPE, dot};

pub const OP: Op = Op { reference, run, cases };

pub const MASKED: f64 = f64::NEG_INFINITY;

/// The probabilities of a row, and the logarithm of its sum of exponentials.
pub fn softmax(x: &[f64], multiplier: f64) -> (Vec<f64>, f64) {
    let logits: Vec<_> = x.iter().map(|&x| if x == MASKED { MASKED } else { x * multiplier }).collect();
    if logits.iter().all(|&logit| logit == MASKED) {
        return (vec![0.0; x.len()], MASKED);
    }
    let largest = logits.iter().copied().fold(MASKED, f64::max);
    let sum: f64 = logits.iter().map(|logit| (logit - largest).exp()).sum();
    (logits.iter().map(|logit| (logit - largest).exp() / sum).collect(), largest + sum.ln())
}

/// The gradient of the logits whose softmax is `y`.
pub fn softmax_gradient(y: &[f64], dy: &[f64]) -> Vec<f64> {
    let mean = dot(y, dy);
    y.iter().zip(dy).map(|(y, dy)| y * (dy - mean)).collect()
}

fn reference(given: &Given<'_>) -> Arrays {
    let (width, multiplier) = (given.case.width("x"), given.case.number("multiplier").unwrap_or(1.0));
    let y: Vec<_> = given.get("x").chunks(width).flat_map(|x| softmax(x, multiplier).0).collect();
    let dy = given.or_zeros("dy", y.len());
    let dx = y.chunks(width).zip(dy.chunks(width)).flat_map(|(y, dy)| softmax_gradient(y, dy));
    let dx = dx.map(|dx| dx * multiplier).collect();
    arrays([("y", y), ("dx", dx)])
}

fn empty(dtype: DType) -> Case {
    Case::new("softmax", dtype, Accuracy::OfInputs)
}

fn case(dtype: DType, shape: &[usize]) -> Case {
    let case = empty(dtype).variable("x", shape).result("y", shape).drawn("x", Values::Bell(0.0, 2.0));
    // With so few terms, one probability is often near 1 and its gradient cancels.
    case.when(shape[shape.len() - 1] <= 3, |case| case.cancelling("dx", 0.25))
}

fn cases(cases: &mut Cases) {
    let usual = |dtype| case(dtype, &USUAL_SHAPE);
    cases.golden(golden!["softmax/plain"], empty);
    cases.standard(usual);
    cases.amend("dy Constant", |case| case.cancelling("dx", 0.05));
    cases.row_shapes(case);
    for multiplier in [0.25, -1.5, 0.0] {
        cases.in_each_dtype(format!("multiplier {multiplier}"), |dtype| usual(dtype).set("multiplier", multiplier));
    }
    cases.small("f32 results", usual(BF16).typed("y dx", F32));
    cases.medium("three dtypes", usual(F32).typed("y", F16).typed("dy", BF16));
    for width in REDUCTION_WIDTHS {
        for dtype in [F32, BF16] {
            cases.medium(format!("width {width}"), case(dtype, &[3, width]).set("multiplier", 0.75));
        }
        cases.medium(format!("width {width} unaligned"), case(BF16, &[2, width]).laid_out("x dx", Layout::Unaligned));
        let late = Values::Bell(0.0, 1.0).patched(100.0, width - 2..width).patched(100.0, width..width + 2);
        cases.medium(format!("width {width} with peaks at its ends"), case(F32, &[2, width]).drawn("x", late));
    }
    for (dtype, logit) in [(F16, 100.0), (F16, -200.0), (F16, 6e4), (F32, 1e6), (F32, -3e38), (BF16, 3e38)] {
        let equal = case(dtype, &[1, 2]).holding("x", &[logit]).expecting("y", &[0.5]);
        cases.small(format!("two logits of {logit:e}"), equal.clone());
        cases.medium(format!("two logits of {logit:e}, scaled"), equal.set("multiplier", 0.75));
    }
    cases.small("logits far from zero", case(F32, &[5, 128]).drawn("x", Values::Bell(3e4, 2.0)));
    cases
        .small("the first masked", case(BF16, &[1, 3]).holding("x", &[MASKED, 0., 0.]).expecting("y", &[0., 0.5, 0.5]));
    for width in [3, 128, 5000, 50257, 131_072, 300_000] {
        // Row 0 keeps only its last two entries, row 1 none, and row 2 its first two.
        let logits = Values::Bell(0.0, 0.5).patched(MASKED, 0..width - 2).patched(MASKED, width..2 * width);
        let logits = logits.patched(MASKED, 2 * width + 2..3 * width);
        for (dtype, multiplier) in [(BF16, 1.0), (BF16, 0.0), (F32, -2.0)] {
            let masked = case(dtype, &[3, width]).drawn("x", logits.clone()).set("multiplier", multiplier);
            let add = if width <= 128 { Cases::small } else { Cases::medium };
            add(
                cases,
                format!("masked of {width}, multiplier {multiplier}"),
                masked.holding("dy", &[1., -1., 3., 0.5, -2.]),
            );
        }
    }
    cases.in_each_dtype("masked at random", |dtype| {
        usual(dtype).drawn("x", Values::Bell(0.0, 2.0).sprinkled(MASKED, 0.5))
    });
    // They start at each of the eight places in a unit of 16 bytes.
    cases.small("ragged rows", case(BF16, &[9, 515]));
    cases.medium("ragged rows, out of step", case(F32, &[9, 515]).laid_out("y", Layout::Padded));
    cases.small("NaN in one row", usual(BF16).drawn("x", Values::Bell(0.0, 2.0).patched(f64::NAN, 135..136)));
    let lone_nan = Values::Bell(0.0, 2.0).patched(MASKED, 0..128).patched(f64::NAN, 7..8);
    cases.small("NaN in a masked row", usual(BF16).drawn("x", lone_nan));
    cases.wrong_shapes(&usual(BF16), "y dy dx");
    cases.wrong_options(&usual(BF16), &[("multiplier", f64::NAN), ("multiplier", f64::INFINITY)]);
    cases.small("rows without entries", case(BF16, &[3, 0]).refused_for("x"));
    cases.properties(12, |random, dtype| {
        let width = random.width();
        case(dtype, &random.shape(width)).when(random.coin(), |case| case.set("multiplier", -0.75))
    });
    cases.huge("past 2^31", case(BF16, &HUGE_TILE).demand(Demand::Tiled(HUGE_REPEATS, &["x", "y", "dy", "dx"])));
    cases.huge("wide past 2^31", case(BF16, &[3, 131_072]).demand(Demand::Tiled(5462, &["x", "y", "dy", "dx"])));
}
