use super::cross_entropy::{cross_entropy, every_option, loss_cases, options, with_loss};
use super::linear::{projected, projection_gradients};
use super::prelude::*;
use super::{leading, with_width};

pub const OP: Op = Op { reference, run, cases };

fn reference(given: &Given<'_>) -> Arrays {
    let (loss, dlogits) = cross_entropy(given, &projected(given), given.case.shape("weight")[0]);
    let mut results = projection_gradients(given, &dlogits);
    results.insert("loss".into(), loss);
    results
}

fn run(call: &Call<'_>) -> Result<()> {
    let op = ops::FusedLinearCrossEntropy::new(call.input("x"), call.input("weight"), call.input("labels"));
    let op = op.options(options(call.case)?).allow_tf32(call.case.enabled("allow_tf32"));
    let op = call.option(op, "scratch_budget", |op, bytes| op.scratch_budget(bytes as usize));
    let saves = call.optional("dloss").is_some() && !call.case.enabled("nothing_saved");
    let mut saved = saves.then(|| call.saved(&[op.saved_len()])).transpose()?;
    op.forward(call.output("loss")).saved(saved.as_mut().map(|saved| saved.view_mut())).run(call.stream)?;
    let Some(dloss) = call.backward_from("dloss") else { return Ok(()) };
    (op.backward(dloss).saved(saved.as_ref().map(|saved| saved.view())))
        .dx(call.wanted("dx"), call.case.write("dx"))
        .dweight(call.wanted("dweight"), call.case.write("dweight"))
        .run(call.stream)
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
        "fused_linear_cross_entropy.mean",
        "fused_linear_cross_entropy.none",
        "fused_linear_cross_entropy.options"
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
        cases.in_each_dtype(named("adding"), |dtype| {
            usual(dtype).typed("dweight", F32).adding_to("dx dweight").drawn("dx dweight", Values::Bell(0.0, 0.01))
        });
        let scaled = of_width(F16, &[1, 2], 1, reduction).holding("x", &[1.0]).holding("weight", &[0.0, -20.0]);
        let scaled = scaled.holding("labels", &[0.0]).holding("dloss", &[32768.0]).cancelling("loss", 1.0);
        let scaled = scaled.expecting("dweight", &[0.0, 6.753_988e-5]).specified_at("dweight", 1..2);
        cases.small(named("loss scaling"), scaled);
        for dtype in FLOATS {
            let odd = of_width(dtype, &[9, 50257], 8, reduction).holding("dloss", &[64.0]);
            cases.medium(named("an odd vocabulary"), odd.set("scratch_budget", 1.5e6));
            cases
                .medium(named("several tiles"), of_width(dtype, &[300, 520], 72, reduction).set("scratch_budget", 6e5));
        }
    }
    cases.small("TF32 allowed", case(F32, &[5, 128], "mean").enable("allow_tf32").accuracy(Accuracy::Tf32));
    let large = of_width(F16, &[64, 2], 1, "mean").holding("x", &[4096.0]).holding("weight labels", &[0.0]);
    cases.small("sums past f16", large.holding("dloss", &[1.0]).expecting("dweight", &[-2048.0, 2048.0]));
    let equal = of_width(BF16, &[4096, 2], 1, "sum").holding("x dloss", &[1.0]).holding("weight labels", &[0.0]);
    let equal = equal.set("scratch_budget", 384.0).expecting("dweight", &[-2048.0, 2048.0]);
    cases.medium("thousands of equal terms", equal);
    let logits_past_f16 = of_width(F16, &[3, 2], 8, "sum").holding("x weight", &[128.0]).cancelling("dx dweight", 64.0);
    cases.small("logits past f16", logits_past_f16);
    cases.medium("many rows", of_width(BF16, &[crate::cases::PAST_GRID_LIMIT, 3], 4, "mean"));
    cases.wrong_shapes(&case(BF16, &[5, 128], "mean"), "weight dweight");
    let tiled = Demand::Tiled(10_923, &["x", "dx", "labels"]);
    let one_chunk = of_width(BF16, &[3, 100_352], 8, "sum").set("scratch_budget", 3e10);
    cases.huge("logits past 2^31", one_chunk.demand(tiled));
}
