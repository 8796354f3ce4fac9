use std::f64::consts::{FRAC_2_PI, PI, SQRT_2};

use xma_core::ops::Activation;

use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE, USUAL_SHAPE};

pub const OP: Op = Op { reference, run, cases };

/// The value and the slope of the case's activation, which is SiLU unless it names one.
pub fn function(case: &Case) -> fn(f64) -> (f64, f64) {
    fn sigmoid(x: f64) -> f64 {
        1.0 / (1.0 + (-x).exp())
    }
    match case.choice("activation").unwrap_or("silu") {
        "identity" => |x| (x, 1.0),
        "silu" => |x| (x * sigmoid(x), sigmoid(x) * (1.0 + x * sigmoid(-x))),
        "gelu" => |x| {
            let below = libm::erfc(-x / SQRT_2) / 2.0;
            (x * below, below + x * (-x * x / 2.0).exp() / (2.0 * PI).sqrt())
        },
        "gelu_tanh" => |x| {
            let inner = 2.0 * FRAC_2_PI.sqrt() * (x + 0.044715 * x.powi(3));
            let inner_slope = 2.0 * FRAC_2_PI.sqrt() * (1.0 + 3.0 * 0.044715 * x * x);
            (x * sigmoid(inner), sigmoid(inner) * (1.0 + x * sigmoid(-inner) * inner_slope))
        },
        "relu" => |x| if x <= 0.0 { (0.0, 0.0) } else { (x, 1.0) },
        "sigmoid" => |x| (sigmoid(x), sigmoid(x) * sigmoid(-x)),
        "tanh" => |x| (x.tanh(), x.cosh().powi(-2)),
        other => panic!("no reference for the activation {other}"),
    }
}

fn reference(given: &Given<'_>) -> Arrays {
    let (x, function) = (given.get("x"), function(given.case));
    let (y, dx) =
        x.iter().zip(given.or_zeros("dy", x.len())).map(|(&x, dy)| (function(x).0, function(x).1 * dy)).unzip();
    arrays([("y", y), ("dx", dx)])
}

fn run(call: &Call<'_>) -> Result<()> {
    Passes::of(call).or("activation", ops::Activation::Silu as usize as f64).run()
}

/// Every activation on ordinary, saturating and overflowing values of `input`. `others` are the other inputs.
pub fn each_activation(cases: &mut Cases, case: impl Fn(DType, &[usize]) -> Case, input: &str, others: &str) {
    for name in Activation::ALL.iter().map(|activation| activation.name()) {
        let case = |dtype| case(dtype, &USUAL_SHAPE).choose("activation", name);
        let far_out = |dtype, values: &[f64]| {
            let mut case = case(dtype).holding(input, values).holding(others, &[0.5]);
            case.operands.iter_mut().for_each(|operand| operand.term_size = 0.5);
            case
        };
        cases.in_each_dtype(name, |dtype| case(dtype).drawn(input, Values::Bell(0.0, 2.0).sprinkled(0.0, 0.05)));
        for dtype in FLOATS {
            let largest = if dtype == F16 { 6e4 } else { 3e38 };
            // A product of two values as small as the others' would be subnormal in f16.
            let tiny = if dtype == F16 { 5e-2 } else { 2e-3 };
            cases.medium(format!("{name} near zero"), case(dtype).drawn(input, Values::Bell(0.0, tiny)));
            cases.medium(
                format!("{name} saturated"),
                far_out(dtype, &[-100., 1., -45., 1., -9., 1., 9., 1., 45., 1., 100., 1.]),
            );
            cases.medium(
                format!("{name} extreme"),
                far_out(dtype, &[-largest, 1., largest, 1., -largest.sqrt() * 4.0, 1.]),
            );
            let with_nan = case(dtype).drawn(input, Values::Bell(0.0, 1.0).sprinkled(f64::NAN, 0.1));
            cases.medium(format!("{name} of NaN"), with_nan.without("dy dx dgate dup"));
        }
    }
}

fn case(dtype: DType, shape: &[usize]) -> Case {
    Case::new("activation", dtype, Accuracy::OfInputs).variable("x", shape).result("y", shape)
}

fn cases(cases: &mut Cases) {
    cases.standard(|dtype| case(dtype, &USUAL_SHAPE));
    cases.row_shapes(case);
    each_activation(cases, case, "x", "dy");
    cases.small("a scalar", case(F32, &[]));
    cases.small("f32 results", case(BF16, &USUAL_SHAPE).typed("y dx", F32));
    cases.medium("three dtypes", case(F32, &USUAL_SHAPE).typed("y", F16).typed("dy", BF16));
    cases.wrong_shapes(&case(BF16, &USUAL_SHAPE), "y dy dx");
    cases.properties(12, |random, dtype| {
        let width = random.width();
        case(dtype, &random.shape(width)).choose("activation", random.pick(Activation::ALL).name())
    });
    cases.huge("past 2^31", case(BF16, &HUGE_TILE).demand(Demand::Tiled(HUGE_REPEATS, &["x", "y", "dy", "dx"])));
}
