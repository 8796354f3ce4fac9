use crate::ops::prelude::*;

pub const OP: Op = Op { reference, run, cases };

const BLOCK: usize = 128;

/// Attention over what the values and scales stand for.
fn reference(given: &Given<'_>) -> Arrays {
    let mut plain = given.clone();
    let [batch, keys, kv_heads] = [0, 1, 2].map(|axis| given.case.shape("k")[axis]);
    let case = given.case.clone().edit("v", |v| v.shape = vec![batch, keys, kv_heads, given.case.width("y")]);
    for name in ["q", "k", "v"] {
        let [length, heads, size] = [1, 2, 3].map(|axis| case.shape(name)[axis]);
        let (values, scales, blocks) = (given.get(name), given.get(&format!("{name}_scales")), length.div_ceil(BLOCK));
        let scaled = (0..batch * length * heads * size).map(|place| {
            let (line, token) =
                (place / (length * heads * size) * heads + place / size % heads, place / (heads * size) % length);
            let from = if name == "v" { (line * size + place % size) * blocks * BLOCK + token } else { place };
            values[from] * scales[line * blocks + token / BLOCK]
        });
        plain.arrays.insert(name.into(), scaled.collect());
    }
    super::attention::reference(&Given { case: &case, arrays: plain.arrays })
}

fn run(call: &Call<'_>) -> Result<()> {
    let blocks = |name| ops::Fp8Blocks::new(call.input(name), call.input(&format!("{name}_scales")));
    let op = ops::AttentionFp8::new(blocks("q"), blocks("k"), blocks("v")).causal(call.case.enabled("causal"));
    let op = call.option(op, "scale", |op, scale| op.scale(scale));
    let op = op.window(call.case.number("window").map(|window| window as usize));
    op.forward(call.output("y")).lse(call.wanted("lse")).run(call.stream)
}

/// Scales differ by up to three times from block to block.
fn over(dtype: DType, batch: usize, [queries, keys]: [usize; 2], [heads, kv_heads]: [usize; 2], size: usize) -> Case {
    (Case::new("attention_fp8", dtype, Accuracy::Fp8).input("q", &[batch, queries, heads, size]))
        .input("k", &[batch, keys, kv_heads, size])
        .input("v", &[batch, kv_heads, size, keys.next_multiple_of(BLOCK)])
        .typed("q k v", DType::F8E4M3)
        .drawn("q k v", Values::Bell(0.0, 100.0))
        .input("q_scales", &[batch, heads, queries.div_ceil(BLOCK)])
        .input("k_scales v_scales", &[batch, kv_heads, keys.div_ceil(BLOCK)])
        .drawn("q_scales k_scales v_scales", Values::Uniform(0.005, 0.015))
        .output("y", &[batch, queries, heads, size])
        .output("lse", &[batch, queries, heads])
        .typed("q_scales k_scales v_scales lse", F32)
}

fn cases(cases: &mut Cases) {
    let usual = |dtype| over(dtype, 2, [9, 11], [4, 2], 128);
    cases.small("dense", usual(BF16));
    cases.small("dense", usual(F16));
    cases.small("in a graph", usual(BF16).demand(Demand::Replayed));
    cases.small("threads", usual(BF16).demand(Demand::SharedByThreads));
    cases.small("no lse", usual(BF16).without("lse"));
    cases.small("no keys", over(BF16, 2, [3, 0], [2, 1], 128));
    cases.small("spaced", usual(BF16).laid_out("q k v q_scales k_scales v_scales y lse", Layout::Spaced));
    for size in [64, 128] {
        for lengths in [[256, 256], [300, 300], [129, 700], [290, 129], [1, 400]] {
            let (case, name) = (over(BF16, 2, lengths, [4, 2], size), format!("{lengths:?} with heads of {size}"));
            cases.medium(format!("causal, {name}"), case.clone().enable("causal"));
            cases.medium(name, case);
        }
    }
    let long = || over(BF16, 1, [600, 600], [2, 1], 128);
    cases.medium("a window", long().enable("causal").set("window", 150.0));
    cases.medium("a scale", long().set("scale", 0.03));
    cases.medium("a negative scale", long().enable("causal").set("scale", -0.03));
    cases.medium("keys whose scales rise and fall", long().holding("k_scales", &[1e-3, 0.01, 0.05, 0.01, 0.1]));
    let opposed = long().drawn("q", Values::Uniform(10.0, 100.0)).drawn("k", Values::Uniform(-100.0, -10.0));
    cases.medium("only negative scores", opposed);
    let stale = over(BF16, 1, [3, 11], [1, 1], 64).drawn("v", Values::Bell(0.0, 100.0).patched(f64::NAN, 11..BLOCK));
    cases.medium("NaN in the padding of the values", stale);
    cases.medium("heads of 80", over(F16, 1, [140, 140], [2, 1], 80));
    cases.medium("unaligned", usual(BF16).laid_out("q k v y", Layout::Unaligned));
    let many_keys = over(BF16, 1, [3, 70_000], [1, 1], 64).drawn("v", Values::Bell(200.0, 50.0));
    cases.medium("many values that lean one way", many_keys);
    cases.medium("values whose scales are far apart", long().holding("v_scales", &[1e-2, 10.0, 1e-38, 1e-4, 1.0]));
    cases.wrong_shapes(&usual(BF16), "k v q_scales k_scales v_scales y lse");
    cases.wrong_options(&usual(BF16), &[("scale", f64::NAN), ("window", 0.0)]);
    for (name, dtype) in [("q", BF16), ("k", DType::U8), ("v", BF16), ("k_scales", BF16), ("y", F32), ("lse", F16)] {
        cases.small(format!("{name} of {dtype}"), usual(BF16).typed(name, dtype).refused_for(name));
    }
}
