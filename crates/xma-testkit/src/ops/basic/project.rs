use xma_core::ops::Activation;
use xma_core::quantized::{Quantization, WeightFormat};

use crate::ops::attention::append_kv::{appended, cache, with_cache, with_scales};
use crate::ops::attention::rope::{rotary, turned};
use crate::ops::dot;
use crate::ops::prelude::*;
use crate::ops::quantized::weights::{
    INT4, Q4K, Q6K, on_floats, quantizations, quantized, stack, weight, with_bytes_for_x, with_e4m3_for_x,
};

pub const OP: Op = Op { reference, run, cases };

const EPS: f64 = 1e-5;
const NAMES: [&str; 2] = ["weight", "tiles"];
const DOWN: [&str; 2] = ["down", "down_tiles"];

fn activation(case: &Case) -> Activation {
    if case.enabled("relu") { Activation::Relu } else { Activation::Silu }
}

fn normalised(x: &[f64], weight: Option<&[f64]>, eps: f64) -> Vec<f64> {
    let rms = (dot(x, x) / x.len() as f64 + eps).sqrt();
    weight.map_or(x.to_vec(), |weight| x.iter().zip(weight).map(|(x, weight)| x / rms * weight).collect())
}

fn reference(given: &Given<'_>) -> Arrays {
    on_floats(given, &[NAMES, DOWN], false, of_floats)
}

fn of_floats(given: &Given<'_>) -> Arrays {
    let (case, inputs, outputs) = (given.case, given.case.width("x"), given.case.shape("weight")[0]);
    let (bias, mut h) = (given.or_zeros("bias", outputs), Vec::new());
    for x in given.get("x").chunks(inputs) {
        let x = normalised(x, given.optional("norm_weight"), case.number("eps").unwrap_or(EPS));
        h.extend(given.get("weight").chunks(inputs).zip(&bias).map(|(weight, bias)| dot(&x, weight) + bias));
    }
    if case.operand("q").is_some() {
        let (dim, heads) = (case.width("q"), case.shape("q")[1]);
        let apart = if case.operand("gates").is_some() { 2 } else { 1 };
        let kv_heads = (outputs / dim - apart * heads) / 2;
        let part = |first: usize, count: usize, apart: usize, weight: Option<&[f64]>| {
            let heads = h.chunks(outputs).flat_map(|row| row.chunks(dim).skip(first).step_by(apart).take(count));
            Vec::from_iter(heads.flat_map(|head| normalised(head, weight, case.number("head_eps").unwrap_or(EPS))))
        };
        let q = turned(given, &part(0, heads, apart, given.optional("q_weight")), dim, 1.0);
        let k = turned(given, &part(apart * heads, kv_heads, 1, given.optional("k_weight")), dim, 1.0);
        let [k_cache, v_cache] = appended(given, &k, &part(apart * heads + kv_heads, kv_heads, 1, None));
        return arrays([("q", q), ("gates", part(1, heads, apart, None)), k_cache, v_cache]);
    }
    if case.enabled("gated") {
        let activated = |gate: f64| if case.enabled("relu") { gate.max(0.0) } else { gate / (1.0 + (-gate).exp()) };
        let pairs = h.chunks(outputs).flat_map(|row| row.iter().zip(&row[outputs / 2..]));
        let hidden = Vec::from_iter(pairs.map(|(&gate, up)| activated(gate) * up));
        let Some(down) = given.optional("down") else { return arrays([("y", hidden)]) };
        let rows = hidden.chunks(outputs / 2).flat_map(|row| down.chunks(outputs / 2).map(|down| dot(row, down)));
        return arrays([("y", rows.collect())]);
    }
    arrays([("y", h)])
}

fn run(call: &Call<'_>) -> Result<()> {
    let (case, parts) = (call.case, stack(call, NAMES[1])?);
    let first = parts.as_ref().map_or_else(|| weight(call, NAMES), |parts| ops::Weight::Stacked(parts));
    let op = ops::Project::new(call.input("x"), first).bias(call.optional("bias"));
    let op =
        call.optional("norm_weight").map_or(op, |weight| op.rmsnorm(weight, case.number("eps").unwrap_or(EPS) as f32));
    if case.enabled("fixed_weight") {
        call.stream.synchronize()?;
    }
    let op = op.fixed_weight(case.enabled("fixed_weight")).quantized_dtype(Some(case.dtype));
    let op = op.quantize_x(case.enabled("quantize_x"));
    if DOWN.iter().any(|name| case.operand(name).is_some()) {
        let hidden = op.gate_for(call.stream, activation(case), weight(call, DOWN))?;
        return hidden.project().plain(call.output("y"), case.write("y")).run(call.stream);
    }
    match call.wanted("q") {
        Some(q) => {
            let mut options = ops::HeadOptions::default().gates(call.wanted("gates"));
            if let Some(q_weight) = call.optional("q_weight") {
                let eps = case.number("head_eps").unwrap_or(EPS) as f32;
                options = options.rmsnorm(q_weight, call.input("k_weight"), eps);
            }
            op.heads_with(q, rotary(call), call.input("slots"), cache(call), options)
        }
        None if case.enabled("gated") => op.gated(call.output("y"), activation(case)),
        None if case.write("y") == xma_core::Write::Add => op.add_to(call.output("y")),
        None => op.forward(call.output("y")),
    }
    .run(call.stream)
}

fn product(dtype: DType, [rows, inputs, outputs]: [usize; 3]) -> Case {
    let case =
        Case::new("project", dtype, Accuracy::OfInputs).input("x", &[rows, inputs]).input("weight", &[outputs, inputs]);
    case.drawn("weight", Values::Bell(0.0, (inputs as f64).powf(-0.5)))
}

fn plain(dtype: DType, sizes: [usize; 3]) -> Case {
    product(dtype, sizes).output("y", &[sizes[0], sizes[2]])
}

fn gated(dtype: DType, sizes: [usize; 3]) -> Case {
    product(dtype, sizes).output("y", &[sizes[0], sizes[2] / 2]).enable("gated")
}

/// A gate, and then a product back to the width of `x`.
fn mlp(dtype: DType, sizes @ [rows, inputs, outputs]: [usize; 3]) -> Case {
    let case = product(dtype, sizes).input("down", &[inputs, outputs / 2]).output("y", &[rows, inputs]).enable("gated");
    case.drawn("down", Values::Bell(0.0, (outputs as f64).powf(-0.5)))
}

/// Three query heads, on two of keys and values.
fn heads(dtype: DType, rows: usize, inputs: usize, dim: usize) -> Case {
    let case = product(dtype, [rows, inputs, 7 * dim]).output("q", &[rows, 3, dim]);
    with_cache(case, rows, [rows.div_ceil(8).max(5), 8, 2, dim]).indices(
        "positions",
        &[rows],
        Values::Integers(0, 200_000),
    )
}

fn with_head_norms(case: Case) -> Case {
    let dim = case.width("q");
    case.input("q_weight", &[dim]).input("k_weight", &[dim]).drawn("q_weight k_weight", Values::Bell(1.0, 0.3))
}

fn with_gates(case: Case) -> Case {
    let q = case.shape("q").to_vec();
    case.edit("weight", |weight| weight.shape[0] += q[1] * q[2]).output("gates", &q)
}

fn with_norm_and_bias(case: Case) -> Case {
    let (outputs, inputs) = (case.shape("weight")[0], case.width("weight"));
    case.input("bias", &[outputs]).input("norm_weight", &[inputs]).drawn("norm_weight", Values::Bell(1.0, 0.3))
}

/// As a model has them, with an f32 residual stream.
fn quantized_cases(cases: &mut Cases) {
    let normed = |case, quantization| quantized(with_norm_and_bias(case).typed("x", F32), NAMES, quantization);
    for rows in [1, 3, 9, 20, 40] {
        let add = if [1, 9].contains(&rows) { Cases::small } else { Cases::medium };
        add(
            cases,
            format!("quantised heads of {rows} rows"),
            normed(heads(BF16, rows, 288, 32), INT4).enable("fixed_weight"),
        );
        add(cases, format!("a quantised gate of {rows} rows"), normed(gated(BF16, [rows, 2304, 96]), Q4K));
        let residual = quantized(plain(BF16, [rows, 4352, 37]), NAMES, Q6K).typed("y", F32).adding_to("y");
        add(cases, format!("a quantised residual of {rows} rows"), residual.enable("quantize_x"));
    }
    for quantization in quantizations() {
        cases.medium(
            format!("a gate in {}", quantization.format.name()),
            normed(gated(F16, [2, 160, 42]), quantization),
        );
    }
    cases.medium("quantised heads of 128", normed(heads(BF16, 2, 64, 128), INT4));
    cases.medium("quantised heads that turn in part", normed(heads(BF16, 2, 64, 80), INT4).set("rotary_dim", 20.0));
    cases.medium("quantised heads, interleaved", normed(heads(BF16, 2, 64, 32), INT4).enable("interleaved"));
    cases.medium("quantised heads with norms", normed(with_head_norms(heads(BF16, 2, 64, 32)), INT4));
    cases.medium("quantised heads in f32", normed(heads(F32, 2, 64, 32), INT4));
    for size in [1e25, 1e-25] {
        let extreme = normed(plain(F16, [2, 64, 21]), INT4).set("eps", 0.0).drawn("x", Values::Bell(0.0, size));
        cases.medium(format!("an x of {size:e} for a quantised weight"), extreme);
    }
}

/// The ways in which Hopper shares out a few rows' product: rounds of items, chunks of `x`, and halves of the columns.
fn streamed_cases(cases: &mut Cases) {
    let normed = |case| with_norm_and_bias(case).typed("x", F32).enable("fixed_weight");
    for (index, quantization) in quantizations().enumerate() {
        let (name, rows) = (quantization.format.name(), [3, 7, 12, 16, 29][index % 5]);
        for rows in [1 + index % 2, rows] {
            let case = quantized(normed(gated(BF16, [rows, 4736, 96])), NAMES, quantization);
            cases.medium(format!("a normalised gate of {rows} rows in {name}"), case);
        }
    }
    for (rows, inputs) in [(1, 96), (1, 2080), (2, 2080), (1, 4160)] {
        let case =
            quantized(normed(plain(BF16, [rows, inputs, if inputs < 100 { 20_001 } else { 4300 }])), NAMES, INT4);
        cases.medium(format!("{rows} rows of {inputs}, and several items for each block"), case);
    }
    for rows in [6, 13, 32] {
        for (kind, quantization) in [("dense", None), ("int4", Some(INT4))] {
            let mut add = |what: &str, case: Case| {
                let case = quantization.map_or(case.clone(), |quantization| quantized(case, NAMES, quantization));
                cases.medium(format!("{rows} rows, {kind}: {what}"), case);
            };
            add("rounds of items", normed(plain(BF16, [rows, 96, 40_001])));
            add("three items at a time", normed(gated(BF16, [rows, 640, 9600])));
            add("chunks of x", normed(heads(BF16, rows, 4480, 32)));
            add("halves of the columns", plain(F16, [rows, 1152, 2500]).typed("y", F32).adding_to("y"));
        }
    }
    for rows in [1, 9, 40] {
        let stacked = |case, split| quantized(normed(case), NAMES, INT4).set("split", split);
        let in_two_formats = stacked(heads(BF16, rows, 2304, 64), 320.0).enable("as_int8");
        cases.medium(format!("heads in two formats for {rows} rows"), in_two_formats);
        cases.medium(format!("a stack of heads for {rows} rows"), stacked(heads(BF16, rows, 512, 64), 320.0));
        cases.medium(format!("a stack for {rows} rows"), stacked(plain(BF16, [rows, 512, 96]), 64.0));
        cases.medium(format!("a ragged stack for {rows} rows"), stacked(plain(BF16, [rows, 512, 70]), 21.0));
    }
    for size in [1e25, 1e-25] {
        let extreme = quantized(normed(plain(BF16, [2, 64, 21])), NAMES, INT4).set("eps", 0.0);
        cases.medium(format!("an x of {size:e} beside bf16"), extreme.drawn("x", Values::Bell(0.0, size)));
    }
}

/// Prompts, for which `x` may be rounded to bytes. Where the rounding is not exact, the bound is that of FP8.
fn byte_cases(cases: &mut Cases) {
    for (format, exact) in
        [(WeightFormat::Fp8, with_e4m3_for_x as fn(Case) -> Case), (WeightFormat::Int8, with_bytes_for_x)]
    {
        for (groups, group) in [("rows", 1 << 20), ("groups", 128)] {
            let quantization = Quantization { format, group };
            let mut add = |what: &str, case| {
                cases.medium(
                    format!("bytes in {} by {groups}: {what}", format.name()),
                    quantized(case, NAMES, quantization),
                );
            };
            let rounded = |case: Case| case.enable("quantize_x").accuracy(Accuracy::Fp8);
            add("a residual", exact(plain(BF16, [300, 800, 530])).typed("y", F32).adding_to("y"));
            add("odd outputs", exact(plain(F16, [65, 160, 37])).input("bias", &[37]).adding_to("y"));
            add("a gate", exact(gated(BF16, [130, 384, 544])).input("bias", &[544]));
            add("bands of tiles", exact(plain(BF16, [2400, 32, 1800])));
            add("heads", rounded(with_norm_and_bias(heads(BF16, 70, 288, 32)).typed("x", F32)));
            add("an MLP", rounded(quantized(exact(mlp(BF16, [150, 256, 704])), DOWN, quantization)));
            let spoilt = Values::Integers(0, 2).patched(f64::NAN, 200..201);
            add("NaN spoils one row", exact(plain(BF16, [70, 160, 20])).drawn("x", spoilt));
        }
    }
}

fn cases(cases: &mut Cases) {
    quantized_cases(cases);
    streamed_cases(cases);
    byte_cases(cases);
    for rows in [1, 9, 40] {
        let usual = with_norm_and_bias(mlp(BF16, [rows, 64, 192])).typed("x y", F32).adding_to("y");
        cases.small(format!("an MLP of {rows} rows"), usual.enable("fixed_weight"));
    }
    cases.medium("a prompt's heads", heads(BF16, 2500, 16, 16));
    cases.medium(
        "a prompt's runs of heads",
        with_head_norms(with_gates(heads(BF16, 7300, 8, 12))).set("rotary_dim", 4.0),
    );
    let (usual, attending) = (with_norm_and_bias(plain(BF16, [2, 64, 21])), with_norm_and_bias(heads(BF16, 2, 64, 16)));
    cases.standard(|dtype| with_scales(with_norm_and_bias(heads(dtype, 2, 64, 16))));
    cases.small("plain", usual.clone());
    cases.small("a residual in f32", usual.clone().typed("y", F32).adding_to("y"));
    cases.small("a fixed weight", usual.clone().enable("fixed_weight"));
    cases.small(
        "a fixed weight that is copied",
        usual.clone().enable("fixed_weight").laid_out("weight", Layout::Spaced),
    );
    cases.small("no rows", plain(BF16, [0, 64, 5]));
    cases.small("a large eps", usual.clone().set("eps", 4.0));
    for size in [1e25, 1e-25] {
        cases.small(format!("an x of {size:e}"), usual.clone().set("eps", 0.0).drawn("x", Values::Bell(0.0, size)));
    }
    cases.in_each_dtype("gated", |dtype| gated(dtype, [1, 2080, 22]));
    cases.medium("gated by ReLU", gated(F32, [3, 64, 40]).enable("relu"));
    cases.small("interleaved", attending.clone().enable("interleaved"));
    cases.small("part of a head", attending.clone().set("rotary_dim", 6.0).set("theta", 500.0));
    let frequencies = attending.clone().input("frequencies", &[5]).typed("frequencies", F32);
    cases.small("frequencies", frequencies.drawn("frequencies", Values::Uniform(0.0, 1.0)));
    cases.small("heads before tokens", attending.clone().laid_out("k_cache v_cache", Layout::HeadsFirst));
    cases.small("a padding slot", attending.clone().holding("slots", &[-1.0, 39.0]));
    cases.small(
        "a slot past the cache",
        attending.clone().holding("slots", &[40.0, 3.0]).demand(Demand::Fault("slots")),
    );
    cases.medium("odd heads", heads(F32, 2, 64, 7).set("rotary_dim", 4.0));
    for rows in [1, 9, 40] {
        let gated = with_norm_and_bias(with_head_norms(with_gates(heads(BF16, rows, 64, 80))));
        cases.small(format!("{rows} rows of normalised heads with gates"), gated.set("rotary_dim", 20.0));
    }
    let normed = with_head_norms(attending.clone());
    cases.small("normalised heads", normed.clone().typed("q_weight", F32).set("head_eps", 2.0));
    cases.small("normalised heads and a padding slot", normed.clone().holding("slots", &[-1.0, 39.0]));
    cases.small("gates apart", with_gates(heads(F16, 2, 64, 16)).laid_out("gates", Layout::Spaced));
    cases.small("odd normalised heads", with_head_norms(with_gates(heads(F32, 2, 64, 7))).set("rotary_dim", 4.0));
    cases.wrong_shapes(&with_head_norms(with_gates(heads(BF16, 2, 64, 16))), "q_weight k_weight gates");
    cases.small("a negative eps of the heads", normed.set("head_eps", -1.0).refused_for("eps"));
    for rows in [5, 16, 17, 32] {
        cases.small(format!("tiles of {rows} rows"), plain(BF16, [rows, 2208, 37]).typed("y", F32).adding_to("y"));
    }
    cases.small("tiles of heads", with_norm_and_bias(heads(F16, 19, 96, 16)).enable("fixed_weight"));
    for (rows, outputs) in [(7, 2600), (23, 9002)] {
        cases.medium(format!("tiles of {outputs} gates"), with_norm_and_bias(gated(BF16, [rows, 1056, outputs])));
    }
    // Small integers at position 0, whose products are exact, so that FP8 can be held to its very bits.
    for rows in [1, 9] {
        let exact = with_scales(heads(BF16, rows, 16, 8))
            .drawn("x weight", Values::Integers(-2, 3))
            .holding("positions", &[0.0]);
        cases.medium(
            format!("FP8 for {rows} rows"),
            exact.typed("k_cache v_cache", DType::F8E4M3).accuracy(Accuracy::Exact),
        );
    }
    for rows in [1, 3, 4, 5, 8, 9, 33] {
        // As a model has them: an f32 residual stream beside 16-bit weights.
        let add = if rows == 9 { Cases::small } else { Cases::medium };
        add(cases, format!("heads of {rows} rows"), with_norm_and_bias(heads(BF16, rows, 576, 64)).typed("x", F32));
        add(cases, format!("a gate of {rows} rows"), with_norm_and_bias(gated(BF16, [rows, 576, 90])).typed("x", F32));
        add(cases, format!("a residual of {rows} rows"), plain(BF16, [rows, 8200, 37]).typed("y", F32).adding_to("y"));
        cases.medium(
            format!("{rows} rows into another dtype"),
            plain(BF16, [rows, 48, 9]).typed("y", F16).adding_to("y"),
        );
    }
    cases.medium(
        "f32 rows keep their digits",
        plain(BF16, [1, 2048, 300]).typed("x y", F32).accuracy(Accuracy::OfResult),
    );
    for sizes in [[48, 2, 1], [49, 70, 65], [601, 4130, 150]] {
        let prompt = plain(BF16, sizes).input("bias", &[sizes[2]]).typed("x y", F32);
        cases.medium(format!("a prompt of {sizes:?}"), prompt.clone().laid_out("y", Layout::Padded));
        cases.medium(format!("a prompt of {sizes:?}, added"), prompt.adding_to("y"));
    }
    cases.medium("many gates", with_norm_and_bias(gated(BF16, [1, 256, 20_002])));
    cases.medium("two long rows", with_norm_and_bias(heads(F16, 2, 4104, 16)));
    cases.medium("many outputs", plain(BF16, [1, 16, 600_001]));
    cases.wrong_shapes(&usual, "weight bias norm_weight y");
    cases.wrong_shapes(&attending, "q slots positions v_cache");
    cases.small("a gate without its half", gated(BF16, [1, 8, 5]).refused_for("weight"));
    cases.small("no queries", attending.edit("weight bias", |operand| operand.shape[0] = 64).refused_for("weight"));
    cases.wrong_options(&usual, &[("eps", -1.0)]);
    cases.properties(12, |random, dtype| {
        let sizes = [random.between(1, 6), random.width().max(2), 2 * random.between(8, 40)];
        [plain, gated][random.between(0, 1)](dtype, sizes).when(random.coin(), with_norm_and_bias)
    });
}
