use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE, REDUCTION_WIDTHS, USUAL_SHAPE, leading};

pub const OP: Op = Op { reference, run, cases };

const INFINITY: f64 = f64::INFINITY;

fn p_of(case: &Case) -> f64 {
    if case.choice("p") == Some("inf") { INFINITY } else { case.number("p").unwrap_or(2.0) }
}

fn reference(given: &Given<'_>) -> Arrays {
    let (x, width, p) = (given.get("x"), given.case.width("x"), p_of(given.case));
    let scale = given.case.number("multiplier").map_or(1.0, f64::abs);
    let (mut y, mut dx) = (Vec::new(), Vec::new());
    for (x, dy) in x.chunks(width).zip(given.or_zeros("dy", x.len() / width)) {
        let largest = x.iter().map(|x| x.abs()).max_by(f64::total_cmp).unwrap_or(0.0);
        // With an infinite `p` this counts the ties.
        let sum: f64 = x.iter().map(|x| (x.abs() / largest).powf(p)).sum();
        y.push(scale * if largest == 0.0 || largest == INFINITY { largest } else { largest * sum.powf(p.recip()) });
        let slope = |x: f64| x.signum() * (x.abs() / largest).powf(p - 1.0) * sum.powf(p.recip() - 1.0);
        dx.extend(x.iter().map(|&x| if x == 0.0 { 0.0 } else { dy * scale * slope(x) }));
    }
    arrays([("y", y), ("dx", dx)])
}

fn run(call: &Call<'_>) -> Result<()> {
    Passes::of(call).or("p", p_of(call.case)).run()
}

fn empty(dtype: DType) -> Case {
    Case::new("p_norm", dtype, Accuracy::OfInputs)
}

fn case(dtype: DType, shape: &[usize]) -> Case {
    empty(dtype).variable("x", shape).result("y", leading(shape))
}

/// Not centred, which keeps it out of the test by differences: some norms have kinks at zeros and at ties.
fn of_order(dtype: DType, shape: &[usize], p: f64) -> Case {
    case(dtype, shape).set("p", p).drawn("x", Values::Bell(0.125, 1.0).sprinkled(0.0, 0.05))
}

fn cases(cases: &mut Cases) {
    let usual = |dtype| case(dtype, &USUAL_SHAPE);
    cases.golden(golden!["p_norm/p1", "p_norm/p2", "p_norm/p3", "p_norm/pinf"], empty);
    cases.standard(usual);
    cases.row_shapes(case);
    cases.small("f32 results", usual(BF16).typed("y dx", F32));
    cases.medium("three dtypes", usual(F32).typed("y", F16).typed("dy", BF16));
    cases.medium("a smooth norm of order 3", usual(F32).set("p", 3.0).set("multiplier", -0.75));
    cases.small("multiplier 0", usual(BF16).set("multiplier", 0.0));
    for p in [0.5, 1.0, 1.5, 2.0, 3.0, 20.0, INFINITY] {
        let (usual, named) = (|dtype| of_order(dtype, &USUAL_SHAPE, p), |name: &str| format!("p {p}, {name}"));
        let add = if [1.0, 2.0, 3.0, INFINITY].contains(&p) { Cases::small } else { Cases::medium };
        cases.in_each_dtype(named("scaled"), |dtype| usual(dtype).set("multiplier", -0.75));
        add(cases, named("a row of zeros"), usual(BF16).drawn("x", Values::Bell(0.0, 1.0).patched(0.0, 128..256)));
        for (value, add) in [(f64::NAN, add), (-INFINITY, Cases::medium)] {
            let spoilt = usual(BF16).drawn("x", Values::Bell(0.0, 1.0).patched(value, 135..136));
            add(cases, named(&format!("{value} in one row")), spoilt.forward_alone());
        }
        for (dtype, size) in [(BF16, 1e30), (BF16, 1e-30), (F32, 1e30), (F32, 1e-30), (F16, 1e4)] {
            let far = usual(dtype).drawn("x", Values::Bell(0.0, size)).typed("y", F32);
            (if dtype == BF16 { add } else { Cases::medium })(cases, named(&format!("values near {size:e}")), far);
        }
        let shrunk = usual(F32).holding("x", &[3e38, -2e38, 1e38]).set("multiplier", 2f64.powi(-20));
        cases.medium(named("a norm that only its multiplier keeps finite"), shrunk);
        cases.medium(named("width 3"), of_order(F32, &[70, 3], p));
    }
    let ties = of_order(BF16, &[1, 4], INFINITY).holding("x", &[2.0, -2.0, 1.0, 0.0]).holding("dy", &[1.0]);
    cases.small("ties share the gradient", ties.expecting("y", &[2.0]).expecting("dx", &[0.5, -0.5, 0.0, 0.0]));
    for width in REDUCTION_WIDTHS {
        for (dtype, p) in [(BF16, 2.0), (F32, 2.0), (F32, 1.0), (F32, 3.0), (BF16, INFINITY)] {
            cases.medium(format!("p {p}, width {width}"), of_order(dtype, &[2, width], p));
        }
        cases.medium(format!("width {width} unaligned"), case(BF16, &[2, width]).laid_out("x dx", Layout::Unaligned));
        let late = Values::Bell(0.0, 1.0).patched(1e30, width - 1..width + 1);
        cases.medium(format!("width {width} with peaks at its ends"), case(F32, &[2, width]).drawn("x", late));
    }
    cases.medium("a long sum of equal terms", case(F32, &[2, 300_000]).holding("x", &[1.1]));
    cases.wrong_shapes(&usual(BF16), "y dy dx");
    cases.wrong_options(&usual(BF16), &[("p", 0.0), ("p", -1.0), ("p", f64::NAN), ("multiplier", INFINITY)]);
    cases.small("rows without entries", case(BF16, &[3, 0]).refused_for("x"));
    cases.properties(12, |random, dtype| {
        let width = random.width();
        of_order(dtype, &random.shape(width), random.pick(&[1.0, 2.0, 2.5, INFINITY]))
    });
    cases.huge("past 2^31", case(BF16, &HUGE_TILE).demand(Demand::Tiled(HUGE_REPEATS, &["x", "y", "dy", "dx"])));
}
