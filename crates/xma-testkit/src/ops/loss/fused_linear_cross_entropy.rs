use std::sync::Arc;

use xma_core::{Stream, Tensor};

use super::cross_entropy::{every_option, loss_cases, loss_of, with_loss};
use crate::Failure;
use crate::ops::basic::linear::{projected, projection_gradients};
use crate::ops::basic::matmul::add_bias;
use crate::ops::basic::sum_rows::sum_rows;
use crate::ops::prelude::*;
use crate::ops::{leading, with_width};
use crate::scratch::Scratch;

pub const OP: Op = Op { reference, run, cases };

/// Hopper's kernel takes only the second.
const NARROW_WIDTHS: [usize; 2] = [1, 8];

pub fn logits_of(given: &Given<'_>) -> Vec<f64> {
    let mut logits = projected(given);
    add_bias(&mut logits, given);
    logits
}

/// Adds `dx`, `dweight` and `dbias`. Ignored rows of `x` take no part, whatever they hold.
pub fn with_gradients_of(given: &Given<'_>, dlogits: &[f64], mut results: Arrays) -> Arrays {
    let (width, ignored) = (given.case.width("x"), given.case.number("ignore_index").unwrap_or(-100.0));
    let counts = |place: usize| given.get("labels")[place / width] != ignored;
    let x: Vec<_> = given.get("x").iter().enumerate().map(|(place, &x)| if counts(place) { x } else { 0.0 }).collect();
    results.extend(projection_gradients(given, &x, dlogits));
    results.insert("dbias".into(), sum_rows(dlogits, given.case.shape("weight")[0]));
    results
}

fn reference(given: &Given<'_>) -> Arrays {
    let (loss, dlogits) = loss_of(given, &logits_of(given), given.case.shape("weight")[0]);
    with_gradients_of(given, &dlogits, arrays([("loss", loss)]))
}

fn empty(dtype: DType) -> Case {
    Case::new("fused_linear_cross_entropy", dtype, Accuracy::OfInputs)
}

fn of_width(dtype: DType, logits: &[usize], width: usize, reduction: &str) -> Case {
    let classes = logits[logits.len() - 1];
    let case = empty(dtype).variable("x", &with_width(logits, width)).variable("weight", &[classes, width]);
    with_loss(case, leading(logits), classes, reduction).drawn("weight", Values::Bell(0.0, 1.0 / (width as f64).sqrt()))
}

fn case(dtype: DType, logits: &[usize], reduction: &str) -> Case {
    of_width(dtype, logits, 24, reduction)
}

fn cases(cases: &mut Cases) {
    let files: &[(&str, &[u8])] = golden![
        "fused_linear_cross_entropy/mean",
        "fused_linear_cross_entropy/none",
        "fused_linear_cross_entropy/options"
    ];
    cases.golden(files, empty);
    loss_cases(cases, case);
    // When all classes share one weight, only a z-loss keeps `dx` from cancelling to nothing.
    for case in &mut cases.list {
        if case.operand("weight").is_some_and(|weight| weight.layout == Layout::Broadcast) {
            *case = case.clone().set("z_loss", 0.125);
        }
    }
    for reduction in ["mean", "none"] {
        let (usual, named) =
            (|dtype| case(dtype, &[3, 5, 128], reduction), |name: &str| format!("{name}, {reduction}"));
        cases.in_each_dtype(named("in chunks"), |dtype| every_option(usual(dtype)).set("scratch_budget", 4096.0));
        cases.small(named("a row at a time"), usual(BF16).set("scratch_budget", 0.0));
        cases.small(named("nothing saved"), usual(BF16).enable("nothing_saved"));
        cases.small(named("only dx"), usual(BF16).without("dweight"));
        cases.small(named("only dweight"), usual(BF16).without("dx"));
        for (frozen, gradient) in [("frozen_x", "dx"), ("frozen_weight", "dweight")] {
            cases.small(named(frozen), usual(BF16).without(gradient).enable(frozen));
            cases.small(named(&format!("{frozen} with {gradient}")), usual(BF16).enable(frozen).refused_for(frozen));
            cases.small(
                named(&format!("nothing saved, no {gradient}")),
                usual(BF16).without(gradient).enable("nothing_saved"),
            );
        }
        cases.in_each_dtype(named("adding"), |dtype| {
            usual(dtype).typed("dweight", F32).adding_to("dx dweight").drawn("dx dweight", Values::Bell(0.0, 0.01))
        });
        let biased = |dtype| usual(dtype).variable("bias", &[128]).set("scratch_budget", 4096.0);
        cases.in_each_dtype(named("a bias"), biased);
        cases.small(named("an f32 bias and every option"), every_option(biased(BF16)).typed("bias dbias", F32));
        cases.small(named("a frozen bias"), biased(BF16).without("dbias").enable("frozen_bias"));
        cases.small(named("frozen_bias with dbias"), biased(BF16).enable("frozen_bias").refused_for("frozen_bias"));
        cases.small(named("nothing saved, only dbias"), biased(BF16).without("dx dweight").enable("nothing_saved"));
        for (name, labels) in [("an ignored row", &[5.0, -100.0, 7.0][..]), ("rows that are all ignored", &[-100.0])] {
            let nan = Values::Bell(0.0, 1.0).patched(f64::NAN, 0..24 * (3 - labels.len())).patched(f64::NAN, 24..48);
            let case = |dtype| usual(dtype).holding("labels", labels).drawn("x", nan.clone());
            cases.in_each_dtype(named(&format!("NaN in {name}")), case);
        }
        for share in [0.5, 0.9] {
            let labels = Values::Integers(0, 520).sprinkled(-100.0, share);
            let sparse = of_width(BF16, &[1500, 520], 72, reduction).variable("bias", &[520]).drawn("labels", labels);
            cases.medium(named(&format!("{share} of the labels ignored")), sparse.set("scratch_budget", 6e5));
        }
        // Hopper stores a tile's exponentials in one way up to a largest logit of 40, and in another past it. With few
        // rows it saves them for backward.
        for rows in [40, 300] {
            let wide = of_width(BF16, &[rows, 520], 72, reduction).variable("bias", &[520]).without("dbias");
            for (name, bias) in
                [("near 40", 37.0), ("near -40", -43.0), ("past the range of their exponentials", 100.0)]
            {
                let shifted = wide.clone().enable("frozen_bias").drawn("bias", Values::Bell(bias, 0.25));
                cases.small(named(&format!("{rows} rows of logits {name}")), shifted);
            }
        }
        for width in NARROW_WIDTHS {
            let row = |value| vec![value; width];
            let scaled = of_width(F16, &[1, 2], width, reduction).holding("x", &[1.0]).holding("labels", &[0.0]);
            let scaled = scaled.holding("weight", &[row(0.0), row(-20.0 / width as f64)].concat());
            let scaled = scaled.holding("dloss", &[32768.0]).cancelling("loss", 1.0);
            let scaled = scaled.expecting("dweight", &[6.753_988e-5]).specified_at("dweight", width..2 * width);
            cases.small(named(&format!("loss scaling at width {width}")), scaled);
        }
        for dtype in FLOATS {
            let odd = of_width(dtype, &[9, 50257], 8, reduction).holding("dloss", &[64.0]);
            cases.medium(named("an odd vocabulary"), odd.set("scratch_budget", 1.5e6));
            cases
                .medium(named("several tiles"), of_width(dtype, &[300, 520], 72, reduction).set("scratch_budget", 6e5));
        }
    }
    saved_logits(cases);
    long_sums(cases);
    cases.small("TF32 allowed", case(F32, &[5, 128], "mean").enable("allow_tf32").accuracy(Accuracy::Tf32));
    for width in NARROW_WIDTHS {
        let halves = &[vec![-2048.0; width], vec![2048.0; width]].concat();
        let even = |dtype, rows, reduction| {
            let even = of_width(dtype, &[rows, 2], width, reduction).holding("weight labels", &[0.0]);
            even.holding("x dloss", &[1.0]).expecting("dweight", halves)
        };
        cases.small(format!("sums past f16 at width {width}"), even(F16, 64, "mean").holding("x", &[4096.0]));
        let equal = even(BF16, 4096, "sum").set("scratch_budget", 384.0);
        cases.medium(format!("thousands of equal terms at width {width}"), equal);
    }
    cases.medium("scratch keeps to its budget", Case::custom("fused_linear_cross_entropy", keeps_to_budget));
    let logits_past_f16 = of_width(F16, &[3, 2], 8, "sum").holding("x weight", &[128.0]).cancelling("dx dweight", 64.0);
    cases.small("logits past f16", logits_past_f16);
    cases.medium("many rows", of_width(BF16, &[crate::cases::PAST_GRID_LIMIT, 3], 4, "mean"));
    cases.wrong_shapes(&case(BF16, &[5, 128], "mean"), "weight dweight");
    let tiled = Demand::Tiled(10_923, &["x", "dx", "labels"]);
    let one_chunk = of_width(BF16, &[3, 100_352], 8, "sum").set("scratch_budget", 3e10);
    cases.huge("logits past 2^31", one_chunk.demand(tiled));
}

/// Not all of these rows' gradients fit in the room of the weight's, but 48 do. Hopper saves them if no more rows count.
fn saved_logits(cases: &mut Cases) {
    let with_live = |dtype, live: usize| {
        let labels: Vec<_> =
            (0..200).map(|row| if row * 7 % 200 < live { (row % 128) as f64 } else { -100.0 }).collect();
        case(dtype, &[200, 128], "mean").holding("labels", &labels).set("scratch_budget", 12e3)
    };
    for live in [0, 1, 48, 49] {
        for dtype in [BF16, F16] {
            cases.small(format!("{live} of 200 rows count"), with_live(dtype, live));
        }
    }
    for live in [40, 150] {
        let (usual, named) = (with_live(BF16, live), |name| format!("{live} of 200 rows count, {name}"));
        cases.small(named("with a bias"), usual.clone().variable("bias", &[128]));
        cases.small(named("with every option"), every_option(usual.clone()));
        cases.small(named("with an f16 dweight"), usual.clone().typed("dweight", F16));
        cases.small(named("adding"), usual.clone().adding_to("dweight").drawn("dweight", Values::Bell(0.0, 0.01)));
        cases.small(named("in a graph"), usual.demand(Demand::Replayed));
    }
}

/// With this many classes, Hopper makes `dx` in tiles whose height depends on the rows that count.
fn long_sums(cases: &mut Cases) {
    let each_height = (137..320).step_by(16).map(|rows| (rows, 8));
    for (rows, width) in each_height.chain([(20, 456), (40, 136), (330, 72)]) {
        let dtype = if rows % 3 == 0 { BF16 } else { F16 };
        let long = of_width(dtype, &[rows, 16400], width, "mean").drawn("labels", Values::Integers(0, 16400));
        cases.medium(format!("{rows} rows of a large vocabulary"), long);
    }
}

/// The budget is more than a matrix product's own workspace, and less than all the logits in bf16.
fn keeps_to_budget(stream: &Stream) -> Result<(), Failure> {
    const BUDGET: usize = 40 << 20;
    let scratch = Scratch::new(usize::MAX);
    let [x, weight] = [4096, 8192].map(|rows| Tensor::zeros(stream, BF16, &[rows, 8]));
    let (x, weight, labels) = (x?, weight?, Tensor::zeros(stream, DType::I32, &[4096])?);
    let op = ops::FusedLinearCrossEntropy::new(x.view(), weight.view(), labels.view()).scratch_budget(BUDGET);
    let (mut loss, mut saved) = (Tensor::empty(stream, F32, &[])?, Tensor::empty(stream, F32, &[op.saved_len()])?);
    op.forward(loss.view_mut()).saved(saved.view_mut()).run(&stream.with_allocator(Arc::clone(&scratch) as _))?;
    let largest = scratch.largest();
    Failure::unless((1..=BUDGET).contains(&largest), format!("{largest} bytes of scratch, with a budget of {BUDGET}"))
}
