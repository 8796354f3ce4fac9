use xma_core::ops::LossOptions;

use crate::ops::leading;
use crate::ops::prelude::*;

pub const OP: Op = Op { reference, run, cases };

const MASKED: f64 = f64::NEG_INFINITY;

/// A logit after the multiplier and the cap, and its slope.
pub fn scaled_with_slope(given: &Given<'_>, x: f64) -> (f64, f64) {
    let multiplier = given.case.number("multiplier").unwrap_or(1.0);
    match given.case.number("softcap") {
        _ if x == MASKED => (MASKED, 0.0),
        Some(cap) => (cap * (x * multiplier / cap).tanh(), multiplier * (x * multiplier / cap).cosh().powi(-2)),
        None => (x * multiplier, multiplier),
    }
}

/// The case's own loss, and the gradient of the logits.
pub fn loss_of(given: &Given<'_>, logits: &[f64], classes: usize) -> (Vec<f64>, Vec<f64>) {
    cross_entropy(given, logits, classes, given.case.choice("reduction").unwrap_or("mean"), &given.or_zeros("dloss", 1))
}

pub fn cross_entropy(
    given: &Given<'_>,
    logits: &[f64],
    classes: usize,
    reduction: &str,
    dloss: &[f64],
) -> (Vec<f64>, Vec<f64>) {
    let labels = given.get("labels");
    let number = |option, default| given.case.number(option).unwrap_or(default);
    let (smoothing, z_loss, ignored) =
        (number("label_smoothing", 0.0), number("z_loss", 0.0), number("ignore_index", -100.0));
    let live = labels.iter().filter(|&&label| label != ignored).count().max(1);
    let weight = if reduction == "mean" { 1.0 / live as f64 } else { 1.0 };
    let (mut losses, mut dlogits) = (vec![0.0; labels.len()], vec![0.0; logits.len()]);
    for (row, &label) in labels.iter().enumerate().filter(|(_, label)| **label != ignored) {
        let dlogits = &mut dlogits[row * classes..][..classes];
        if !(0.0..classes as f64).contains(&label) {
            losses[row] = f64::NAN;
            dlogits.fill(f64::NAN);
            continue;
        }
        let (z, slopes): (Vec<_>, Vec<_>) =
            logits[row * classes..][..classes].iter().map(|&x| scaled_with_slope(given, x)).unzip();
        let largest = z.iter().copied().fold(MASKED, f64::max);
        let log_sum = z.iter().map(|z| (z - largest).exp()).sum::<f64>().ln();
        let z_loss_slope = 2.0 * z_loss * (largest + log_sum);
        losses[row] = z_loss_slope * (largest + log_sum) / 2.0;
        for class in 0..classes {
            let log_probability = z[class] - largest - log_sum;
            let target = smoothing / classes as f64 + if class == label as usize { 1.0 - smoothing } else { 0.0 };
            losses[row] -= if target == 0.0 { 0.0 } else { target * log_probability };
            let dz = log_probability.exp() * (1.0 + z_loss_slope) - target;
            dlogits[class] = dloss[row % dloss.len()] * weight * slopes[class] * dz;
        }
    }
    (if reduction == "none" { losses } else { vec![losses.iter().sum::<f64>() * weight] }, dlogits)
}

fn reference(given: &Given<'_>) -> Arrays {
    let (loss, dx) = loss_of(given, given.get("x"), given.case.width("x"));
    arrays([("loss", loss), ("dx", dx)])
}

pub fn options(case: &Case) -> Result<LossOptions> {
    let mut options = LossOptions::default();
    let number = |option| case.number(option).map(|value| value as f32);
    options.reduction = case.choice("reduction").map_or(Ok(options.reduction), str::parse)?;
    options.ignore_index = case.number("ignore_index").map_or(options.ignore_index, |index| index as i64);
    options.multiplier = number("multiplier").unwrap_or(options.multiplier);
    options.label_smoothing = number("label_smoothing").unwrap_or(options.label_smoothing);
    options.z_loss = number("z_loss").unwrap_or(options.z_loss);
    options.softcap = number("softcap");
    Ok(options)
}

/// Adds labels, of which the second and some others are ignored, and a loss under `reduction`.
pub fn with_loss(case: Case, rows: &[usize], classes: usize, reduction: &str) -> Case {
    let labels = Values::Integers(0, classes as i64);
    let labels = if rows.iter().product::<usize>() > 8 { labels.sprinkled(-100.0, 0.1) } else { labels };
    (case.input("labels", rows).typed("labels", DType::I64))
        .drawn("labels", labels.patched(classes as f64 - 1.0, 0..1).patched(-100.0, 1..2))
        .result("loss", if reduction == "none" { rows } else { &[] })
        .typed("loss dloss", F32)
        .drawn("dloss", Values::Uniform(0.5, 2.0))
        .when(reduction != "mean", |case| case.choose("reduction", reduction))
}

pub fn every_option(case: Case) -> Case {
    case.set("multiplier", 0.75).set("label_smoothing", 0.125).set("z_loss", 0.03125).set("softcap", 4.0)
}

/// The cases of both losses. `case` takes the shape of the logits and the reduction.
pub fn loss_cases(cases: &mut Cases, case: fn(DType, &[usize], &str) -> Case) {
    let usual = |dtype, reduction| case(dtype, &[3, 5, 128], reduction);
    cases.standard(|dtype| usual(dtype, "mean"));
    let options = [
        ("multiplier", -1.5),
        ("label_smoothing", 0.25),
        ("label_smoothing", 1.0),
        ("z_loss", 0.125),
        ("softcap", 1.5),
    ];
    for (option, value) in options {
        cases.in_each_dtype(format!("{option} {value}"), |dtype| usual(dtype, "mean").set(option, value));
    }
    for reduction in ["mean", "sum", "none"] {
        let named = |name: &str| format!("{name}, {reduction}");
        cases.in_each_dtype(named("every option"), |dtype| every_option(usual(dtype, reduction)));
        cases.small(named("all ignored"), usual(BF16, reduction).holding("labels", &[-100.0]));
        cases.small(named("no rows"), case(BF16, &[0, 128], reduction));
        cases.small(named("forward alone"), usual(BF16, reduction).without("dloss dx dweight"));
        for (dtype, label) in [(DType::I64, 128.0), (DType::I32, -1.0), (DType::I64, 2f64.powi(32))] {
            let labels = Values::Integers(0, 128).patched(label, 4..5);
            let bad = usual(BF16, reduction).typed("labels", dtype).drawn("labels", labels);
            cases.small(named(&format!("a label of {label}")), bad.demand(Demand::Fault("labels")));
        }
    }
    for layout in [Layout::Constant, Layout::Spaced, Layout::Transposed] {
        cases.small(format!("per-row losses {layout:?}"), usual(BF16, "none").laid_out("dloss", layout));
    }
    cases.small("per-row losses written apart", usual(BF16, "none").laid_out("loss", Layout::Padded));
    cases.small("i32 labels", usual(BF16, "mean").typed("labels", DType::I32));
    cases.small("ignoring a class", usual(BF16, "mean").set("ignore_index", 2.0).holding("labels", &[2.0, 0.0, 127.0]));
    let far = usual(BF16, "mean").set("ignore_index", 2f64.powi(32)).typed("labels", DType::I32);
    cases.small("an ignore_index past i32", far.holding("labels", &[0.0, 5.0]));
    cases.wrong_shapes(&usual(BF16, "none"), "labels loss dloss dx");
    let wrong = [("multiplier", f64::NAN), ("label_smoothing", 1.5), ("z_loss", f64::INFINITY), ("softcap", 0.0)];
    cases.wrong_options(&usual(BF16, "mean"), &wrong);
    cases.properties(18, |random, dtype| {
        let classes = random.width();
        (case(dtype, &random.shape(classes), random.pick(&["mean", "sum", "none"])))
            .typed("labels", random.pick(&[DType::I32, DType::I64]))
            .when(random.coin(), every_option)
    });
}

fn empty(dtype: DType) -> Case {
    Case::new("cross_entropy", dtype, Accuracy::OfInputs)
}

fn case(dtype: DType, shape: &[usize], reduction: &str) -> Case {
    let classes = shape[shape.len() - 1];
    let case = with_loss(empty(dtype).variable("x", shape), leading(shape), classes, reduction);
    case.drawn("x", Values::Bell(0.0, 2.0)).when(classes == 1, |case| case.cancelling("loss dx", 1.0))
}

fn cases(cases: &mut Cases) {
    cases.golden(
        golden!["cross_entropy/mean", "cross_entropy/sum", "cross_entropy/none", "cross_entropy/options"],
        empty,
    );
    loss_cases(cases, case);
    cases.row_shapes(|dtype, shape| case(dtype, shape, if dtype == BF16 { "mean" } else { "none" }));
    cases.small("an f32 gradient", case(BF16, &[5, 128], "mean").typed("dx", F32));
    cases.medium("a bf16 gradient", case(F32, &[5, 128], "mean").typed("dx", BF16));
    cases.medium("wide with every option", every_option(case(F32, &[3, 50257], "sum")));
    cases.medium("wide and unaligned", case(BF16, &[3, 32768], "sum").laid_out("x", Layout::Unaligned));
    cases.medium("a mean of many rows", case(F32, &[crate::cases::PAST_GRID_LIMIT, 12], "mean"));

    let zeros = |dtype, labels: &[f64]| case(dtype, &[2, 4], "mean").holding("x", &[0.0]).holding("labels", labels);
    cases.in_each_dtype("one label ignored", |dtype| zeros(dtype, &[1.0, -100.0]).expecting("loss", &[1.386_294_4]));
    cases.in_each_dtype("both labels ignored", |dtype| zeros(dtype, &[-100.0]).expecting("loss dx", &[0.0]));
    let scaled = case(F16, &[1, 2], "mean").holding("x", &[0.0, -20.0]).holding("labels", &[0.0]);
    let scaled = scaled.holding("dloss", &[32768.0]).cancelling("loss", 1.0);
    cases.small("loss scaling", scaled.expecting("dx", &[0.0, 6.753_988e-5]).specified_at("dx", 1..2));
    for (dtype, logit) in [(F16, 100.0), (F16, -200.0), (F16, 6e4), (F32, 1e6), (F32, -3e38), (BF16, 3e38)] {
        let equal = case(dtype, &[1, 2], "mean").holding("x", &[logit]).holding("dloss", &[1.0]);
        let halves = equal.expecting("loss", &[std::f64::consts::LN_2]).expecting("dx", &[0.5, -0.5]);
        cases.small(format!("two logits of {logit:e}"), halves);
    }
    cases.small("logits far from zero", case(F32, &[5, 128], "none").drawn("x", Values::Bell(3e4, 2.0)));
    cases.small(
        "logits far past the cap",
        every_option(case(F32, &[5, 128], "none")).drawn("x", Values::Bell(0.0, 300.0).sprinkled(1.0, 0.3)),
    );
    masked_cases(cases);
    ragged_cases(cases);
    let tiled = Demand::Tiled(10_923, &["x", "dx", "labels", "loss", "dloss"]);
    cases.huge("past 2^31", case(BF16, &[3, 100_352], "none").demand(tiled));
}

/// Rows of 515 start at each of the eight places in a unit of 16 bytes, and the labels lie near their ends.
fn ragged_cases(cases: &mut Cases) {
    let labels = [514.0, 0.0, 1.0, 6.0, 508.0, 510.0, 7.0, -100.0, 256.0];
    let ragged = |dtype| case(dtype, &[9, 515], "none").holding("labels", &labels);
    cases.small("ragged rows", ragged(BF16));
    cases.small("ragged rows with every option", every_option(ragged(F32)));
    cases.medium("ragged rows, unaligned", ragged(F16).laid_out("x dx", Layout::Unaligned));
    cases.medium("ragged rows, out of step", ragged(BF16).laid_out("dx", Layout::Padded));
    cases.medium("ragged rows, an f32 gradient", ragged(BF16).typed("dx", F32));
}

fn masked_cases(cases: &mut Cases) {
    for classes in [3, 128, 5000, 50257] {
        let add = if classes <= 128 { Cases::small } else { Cases::medium };
        // Row 0 keeps only its last two entries, row 1 is ignored and wholly masked, row 2 keeps its first two.
        let logits = Values::Bell(0.0, 2.0).patched(MASKED, 0..classes - 2).patched(MASKED, classes..2 * classes);
        let logits = logits.patched(MASKED, 2 * classes + 2..3 * classes).patched(0.5, classes - 1..classes);
        let masked = |dtype| {
            case(dtype, &[3, classes], "none")
                .drawn("x", logits.clone())
                .holding("labels", &[classes as f64 - 1.0, -100.0, 0.0])
        };
        for multiplier in [1.0, 0.0, -2.0] {
            add(
                cases,
                format!("masked of {classes}, multiplier {multiplier}"),
                masked(BF16).set("multiplier", multiplier),
            );
        }
        add(cases, format!("masked of {classes}, capped"), masked(F32).set("softcap", 3.0).set("z_loss", 0.125));
        add(cases, format!("masked of {classes}, smoothed"), masked(F32).set("label_smoothing", 0.125));
        add(cases, format!("masked of {classes}, at the label"), masked(F16).holding("labels", &[0.0, -100.0, 1.0]));
    }
    let ignored_nan = Values::Bell(0.0, 2.0).patched(f64::NAN, 128..256);
    cases.small("NaN in an ignored row", case(BF16, &[5, 128], "mean").drawn("x", ignored_nan));
    let live_nan = Values::Bell(0.0, 2.0).patched(f64::NAN, 7..8);
    cases.small("NaN in a row that counts", case(BF16, &[5, 128], "none").drawn("x", live_nan));
}
