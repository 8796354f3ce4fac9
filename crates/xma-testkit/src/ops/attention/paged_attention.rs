use super::append_kv::with_scales;
use crate::cases::PAST_GRID_LIMIT;
use crate::ops::prelude::*;
use crate::ops::{add_scaled, dot};

pub const OP: Op = Op { reference, run, cases };

const CACHES: &str = "k_cache v_cache";

fn reference(given: &Given<'_>) -> Arrays {
    let (case, q, lengths) = (given.case, given.get("q"), given.get("kv_lengths"));
    let (&[tokens, heads, dim], &[blocks, size, kv_heads, _]) = (case.shape("q"), case.shape("k_cache")) else {
        panic!("paged_attention has no reference for these ranks");
    };
    let (width, one_each) = (case.width("block_table"), Vec::from_iter((0..=tokens).map(|token| token as f64)));
    let offsets = given.optional("cu_seqlens_q").unwrap_or(&one_each);
    if offsets[0] != 0.0 || !offsets.is_sorted() || offsets[lengths.len()] > tokens as f64 {
        return arrays([("y", vec![f64::NAN; q.len()])]);
    }
    let stored = |name: &str, scales: &str, sequence: usize, key: usize, head: usize| -> Vec<f64> {
        let (block, head) = (given.get("block_table")[sequence * width + key / size], head / (heads / kv_heads));
        if !(0.0..blocks as f64).contains(&block) {
            return vec![f64::NAN; dim];
        }
        let row = &given.get(name)[((block as usize * size + key % size) * kv_heads + head) * dim..][..dim];
        row.iter().map(|x| x * given.optional(scales).map_or(1.0, |scales| scales[head])).collect()
    };
    let mut y = vec![0.0; q.len()];
    for (sequence, &length) in lengths.iter().enumerate() {
        for row in offsets[sequence] as usize * heads..offsets[sequence + 1] as usize * heads {
            let (y, head) = (&mut y[row * dim..][..dim], row % heads);
            if !(0.0..=(width * size) as f64).contains(&length) {
                y.fill(f64::NAN);
                continue;
            }
            let end = (length + 1.0 - (offsets[sequence + 1] - (row / heads) as f64)) as usize;
            let keys = case.number("window").map_or(0, |window| end.saturating_sub(window as usize))..end;
            let score = |key| {
                let product = dot(&q[row * dim..][..dim], &stored("k_cache", "k_scale", sequence, key, head));
                let score = product * case.number("scale").unwrap_or((dim as f64).powf(-0.5));
                case.number("softcap").map_or(score, |cap| cap * (score / cap).tanh())
                    - given.optional("alibi_slopes").map_or(0.0, |slopes| slopes[head] * (end - 1 - key) as f64)
            };
            let scores: Vec<f64> = keys.clone().map(score).collect();
            let logits = || scores.iter().copied().chain(given.optional("sinks").map(|sinks| sinks[head]));
            let largest = logits().fold(f64::MIN, f64::max);
            let total: f64 = logits().map(|logit| (logit - largest).exp()).sum();
            for (key, score) in keys.zip(scores) {
                add_scaled(y, (score - largest).exp() / total, &stored("v_cache", "v_scale", sequence, key, head));
            }
        }
    }
    arrays([("y", y)])
}

fn empty(dtype: DType) -> Case {
    Case::new("paged_attention", dtype, Accuracy::OfInputs)
}

#[derive(Clone, Copy)]
struct Sizes {
    heads: usize,
    kv_heads: usize,
    dim: usize,
    block: usize,
}

const USUAL: Sizes = Sizes { heads: 4, kv_heads: 2, dim: 16, block: 16 };

fn numbers(values: impl IntoIterator<Item = usize>) -> Values {
    Values::Given(values.into_iter().map(|value| value as f64).collect())
}

/// Sequences take the blocks from the last down. Unused entries are -1, and unused slots NaN.
fn decode(dtype: DType, Sizes { heads, kv_heads, dim, block }: Sizes, lengths: &[usize]) -> Case {
    let width = lengths.iter().max().map_or(0, |longest| longest.div_ceil(block)) + 1;
    let blocks = lengths.iter().map(|length| length.div_ceil(block)).sum::<usize>() + 1;
    let (mut table, mut next, slot) = (vec![-1.0; lengths.len() * width], blocks, kv_heads * dim);
    let mut values = Values::Bell(0.0, 1.0).patched(f64::NAN, 0..block * slot);
    for (row, &length) in table.chunks_mut(width).zip(lengths) {
        for entry in &mut row[..length.div_ceil(block)] {
            next -= 1;
            *entry = next as f64;
        }
        if length % block > 0 {
            values = values.patched(f64::NAN, (next * block + length % block) * slot..(next + 1) * block * slot);
        }
    }
    let shape = [lengths.len(), heads, dim];
    (empty(dtype).input("q", &shape).output("y", &shape))
        .input(CACHES, &[blocks, block, kv_heads, dim])
        .drawn(CACHES, values)
        .indices("block_table", &[lengths.len(), width], Values::Given(table))
        .indices("kv_lengths", &[lengths.len()], numbers(lengths.iter().copied()))
}

/// Each sequence as its queries and its keys.
fn prefill(dtype: DType, sizes: Sizes, sequences: &[(usize, usize)]) -> Case {
    let (queries, lengths): (Vec<_>, Vec<_>) = sequences.iter().copied().unzip();
    let offsets = (0..=queries.len()).map(|count| queries[..count].iter().sum());
    (decode(dtype, sizes, &lengths).edit("q y", |operand| operand.shape[0] = queries.iter().sum())).indices(
        "cu_seqlens_q",
        &[queries.len() + 1],
        numbers(offsets),
    )
}

fn with_slopes(case: Case) -> Case {
    let heads = case.shape("q")[1];
    case.input("alibi_slopes", &[heads]).drawn("alibi_slopes", Values::Uniform(0.0, 0.3))
}

fn with_sinks(case: Case) -> Case {
    let heads = case.shape("q")[1];
    case.input("sinks", &[heads]).drawn("sinks", Values::Uniform(0.0, 6.0))
}

fn in_fp8(case: Case) -> Case {
    with_scales(case).typed(CACHES, DType::F8E4M3).holding("k_scale", &[0.7, 1.3])
}

fn patched(case: &Case, argument: &'static str, bad: f64, places: std::ops::Range<usize>) -> Case {
    case.clone().edit(argument, |operand| operand.values = operand.values.clone().patched(bad, places.clone()))
}

fn cases(cases: &mut Cases) {
    let (step, chunk) = (decode(BF16, USUAL, &[5, 150, 16]), prefill(BF16, USUAL, &[(3, 3), (40, 90), (1, 17)]));
    cases.golden(golden!["paged_attention/decode", "paged_attention/prefill"], empty);
    // Whole blocks, so that a broadcast cache still has numbers.
    let filled = |case: Case| case.drawn(CACHES, Values::Bell(0.0, 1.0));
    cases.standard(|dtype| with_slopes(with_scales(filled(prefill(dtype, USUAL, &[(2, 70), (5, 9)])))));
    for (name, usual) in [("decode", &step), ("prefill", &chunk)] {
        let options = [("window", 1.0), ("window", 20.0), ("window", 1e15), ("softcap", 1.5), ("scale", -0.7)];
        for (option, value) in options {
            cases.small(format!("{name} with a {option} of {value}"), usual.clone().set(option, value));
        }
        cases.small(format!("{name} with ALiBi"), with_slopes(usual.clone()));
        cases.small(format!("{name} with sinks"), with_sinks(usual.clone()));
        let far = with_sinks(usual.clone()).holding("sinks", &[f64::NEG_INFINITY, -200.0, 200.0, 0.0]);
        cases.medium(format!("{name} with sinks far from the scores"), far.typed("sinks", F32));
        cases.medium(format!("{name} with sinks and every option"), with_sinks(with_slopes(in_fp8(usual.clone()))));
        cases.small(format!("{name} with heads before tokens"), usual.clone().laid_out(CACHES, Layout::HeadsFirst));
        cases.small(format!("{name} with i64"), usual.clone().typed("block_table kv_lengths", DType::I64));
        cases.medium(
            format!("{name} of an unaligned FP8 cache"),
            in_fp8(usual.clone()).laid_out(CACHES, Layout::Padded),
        );
        for (dtype, bad) in [(DType::I32, -1.0), (DType::I32, 500.0), (DType::I64, 2f64.powi(32))] {
            for (argument, place) in [("kv_lengths", 1), ("block_table", usual.width("block_table") + 4)] {
                let patch = |operand: &mut crate::case::Operand| {
                    operand.values = operand.values.clone().patched(bad, place..place + 1);
                };
                let case = usual.clone().typed(argument, dtype).edit(argument, patch);
                cases.small(format!("{name} with {bad} in {argument}"), case.demand(Demand::Fault(argument)));
            }
        }
    }
    cases.in_each_dtype("decode of FP8", |dtype| in_fp8(decode(dtype, USUAL, &[5, 150, 16])));
    for dtype in FLOATS {
        cases.medium("sinks over many splits", with_sinks(decode(dtype, USUAL, &[3000, 0, 1])));
    }
    cases.medium("prefill of FP8", in_fp8(chunk.clone()));
    for dim in [48, 128, 256] {
        cases.medium(
            format!("decode of FP8 with heads of {dim}"),
            in_fp8(decode(BF16, Sizes { dim, ..USUAL }, &[700, 3])),
        );
    }
    for size in [1e-12, 1e12] {
        let far = in_fp8(step.clone()).drawn("q", Values::Bell(0.0, size)).set("scale", 0.25 / size);
        cases.small(format!("decode of FP8 with queries near {size:e}"), far);
    }
    let bad =
        in_fp8(step.clone()).edit("block_table", |table| table.values = table.values.clone().patched(-1.0, 15..16));
    cases.small("decode of FP8 with a bad block", bad.demand(Demand::Fault("block_table")));
    cases.medium("a bf16 cache", decode(F32, USUAL, &[5, 150]).typed(CACHES, BF16).accuracy(Accuracy::OfResult));
    cases.medium("an f32 cache", step.clone().typed(CACHES, F32));
    let freed = decode(BF16, USUAL, &[50]).set("window", 18.0);
    cases.small("blocks before the window are free", freed.holding("block_table", &[-1.0, -1.0, 2.0, 1.0, -1.0]));
    hazards(cases);
    shapes(cases);
    long_prompts(cases);
    hopper_steps(cases);
    for offsets in [[1.0, 3.0, 43.0, 44.0], [0.0, 9.0, 3.0, 44.0], [0.0, 3.0, 43.0, 45.0]] {
        let bad = chunk.clone().holding("cu_seqlens_q", &offsets);
        cases.small(format!("offsets of {offsets:?}"), bad.demand(Demand::Fault("cu_seqlens_q")));
    }
    cases.small("rows past the last offset", chunk.clone().holding("cu_seqlens_q", &[0.0, 3.0, 30.0, 31.0]));
    cases.wrong_shapes(
        &with_sinks(with_slopes(with_scales(chunk.clone()))),
        "q v_cache kv_lengths cu_seqlens_q k_scale alibi_slopes sinks y",
    );
    cases.small("queries without offsets", chunk.without("cu_seqlens_q").refused_for("block_table"));
    cases.small("heads in no groups", decode(BF16, Sizes { heads: 3, ..USUAL }, &[4]).refused_for("q"));
    cases.wrong_options(&step, &[("window", 0.0), ("softcap", 0.0), ("scale", f64::NAN)]);
}

fn hazards(cases: &mut Cases) {
    for length in [0, 1, 15, 16, 17, 33] {
        // One block, in which value t is t, and the rest NaN.
        let ramp = |value: fn(usize) -> f64| {
            (0..48 * 32).map(|at| if at / 32 < length { value(at / 32) } else { f64::NAN }).collect()
        };
        let case = decode(BF16, USUAL, &[33]).edit(CACHES, |operand| operand.shape[0] = 3).holding("q", &[0.0]);
        let table = Vec::from_iter((0..4).map(|block| if 16 * block < length { block as f64 } else { -1.0 }));
        let case = case.holding("kv_lengths", &[length as f64]).holding("block_table", &table);
        let case =
            case.drawn("k_cache", Values::Given(ramp(|_| 0.0))).drawn("v_cache", Values::Given(ramp(|t| t as f64)));
        cases
            .small(format!("stale slots after {length}"), case.expecting("y", &[(length as f64 - 1.0).max(0.0) / 2.0]));
    }
    let unseen = prefill(BF16, USUAL, &[(3, 1)]).holding("q k_cache", &[0.0]).holding("v_cache", &[7.0]);
    cases.small("queries that see no key", unseen.expecting("y", &[[0.0; 64], [0.0; 64], [7.0; 64]].concat()));
    let large = decode(F16, Sizes { heads: 1, kv_heads: 1, dim: 64, block: 1 }, &[2]).holding("q k_cache", &[64.0]);
    cases
        .medium("products past f16", large.holding("v_cache", &[[1.0; 64], [3.0; 64]].concat()).expecting("y", &[2.0]));
    cases.small("empty sequences", prefill(BF16, USUAL, &[(0, 9), (4, 4), (0, 0), (2, 0)]));
    cases.small("no sequences", decode(BF16, USUAL, &[]));
    cases.medium(
        "many sequences",
        decode(BF16, Sizes { heads: 1, kv_heads: 1, dim: 2, block: 2 }, &vec![2; PAST_GRID_LIMIT]),
    );
}

/// Hopper has a kernel of its own for sequences of 128 queries or more.
fn long_prompts(cases: &mut Cases) {
    let mixed = [(300, 300), (1, 90), (130, 450), (127, 127), (0, 5), (128, 60)];
    let long = |dtype, dim, block| prefill(dtype, Sizes { dim, block, ..USUAL }, &mixed);
    for (dtype, dim, block) in [(BF16, 128, 16), (F16, 64, 7), (BF16, 256, 256), (BF16, 96, 1), (BF16, 192, 32)] {
        cases.medium(format!("long prompts with heads of {dim} in blocks of {block}"), long(dtype, dim, block));
    }
    let usual = long(BF16, 128, 16);
    let options = with_sinks(with_slopes(usual.clone())).set("softcap", 3.0).set("window", 150.0);
    cases.medium("long prompts with every option", options.typed("block_table kv_lengths", DType::I64));
    cases.medium("long prompts with heads before tokens", usual.clone().laid_out(CACHES, Layout::HeadsFirst));
    cases.medium("long prompts in a graph", usual.clone().demand(Demand::Replayed));
    let row = 2 * usual.width("block_table");
    cases.medium(
        "long prompts past freed blocks",
        patched(&usual, "block_table", -1.0, row..row + 17).set("window", 40.0),
    );
    for (argument, place) in [("kv_lengths", 2), ("block_table", row + 24)] {
        let bad = patched(&usual, argument, -1.0, place..place + 1);
        cases.medium(format!("long prompts with -1 in {argument}"), bad.demand(Demand::Fault(argument)));
    }
    let many_jobs = prefill(BF16, Sizes { heads: 80, kv_heads: 8, dim: 40, block: 16 }, &[(400, 400)]);
    cases.medium("a long prompt with more jobs than blocks", many_jobs);
    let lone = prefill(BF16, Sizes { dim: 64, block: 16, ..USUAL }, &[(130, 200)]);
    for used in [0.0, 3.0] {
        cases.medium(
            format!("a lone prompt of {used} among more rows"),
            lone.clone().holding("cu_seqlens_q", &[0.0, used]),
        );
    }
    for offsets in [[1.0, 130.0], [0.0, 131.0], [0.0, -1.0]] {
        let bad = lone.clone().holding("cu_seqlens_q", &offsets);
        cases.medium(format!("a lone prompt with offsets of {offsets:?}"), bad.demand(Demand::Fault("cu_seqlens_q")));
    }
    let falling = patched(&usual, "cu_seqlens_q", 2.0, 3..4);
    cases.medium("long prompts with offsets that fall", falling.demand(Demand::Fault("cu_seqlens_q")));
    let split = prefill(BF16, Sizes { dim: 64, block: 16, ..USUAL }, &[(1, 1500), (140, 140), (3, 1100), (5, 5)]);
    cases.medium("a prompt beside split contexts", split.holding("cu_seqlens_q", &[0.0, 1.0, 141.0, 144.0, 146.0]));
}

/// Hopper has a kernel of its own for one query each, with groups of up to 8 and heads of whole runs of 64 bytes.
fn hopper_steps(cases: &mut Cases) {
    let sizes = |heads, dim, block| Sizes { heads, kv_heads: 2, dim, block };
    let whole = [(BF16, 8, 128, 16), (F16, 14, 64, 8), (BF16, 16, 256, 24), (F16, 2, 128, 256)];
    for (dtype, heads, dim, block) in
        whole.into_iter().chain([(BF16, 2, 96, 16), (BF16, 4, 192, 8), (F16, 6, 160, 8), (BF16, 2, 224, 8)])
    {
        let step = decode(dtype, sizes(heads, dim, block), &[1301, 0, 1, 8, 37]);
        cases.medium(format!("a step of {heads} heads of {dim}"), step.clone());
        cases.medium(format!("a step of {heads} heads of {dim} in FP8"), in_fp8(step));
    }
    let usual = decode(BF16, sizes(6, 128, 16), &[700, 90, 3]);
    let options = with_sinks(with_slopes(with_scales(usual.clone()))).set("softcap", 3.0).set("window", 83.0);
    cases.medium("a step with every option", options.typed("block_table kv_lengths", DType::I64));
    cases.medium("a step with a negative scale", usual.clone().set("scale", -0.1));
    cases.medium("a step with heads before tokens", usual.clone().laid_out(CACHES, Layout::HeadsFirst));
    cases.medium("a step in a graph", usual.clone().demand(Demand::Replayed));
    let far = in_fp8(usual.clone()).drawn("q", Values::Bell(0.0, 1e12)).set("scale", 1e-13);
    cases.medium("a step of FP8 with queries past f16", far);
    cases.medium("a step past freed blocks", patched(&usual, "block_table", -1.0, 0..41).set("window", 44.0));
    for (argument, bad, place) in [("kv_lengths", -1.0, 1), ("kv_lengths", 9999.0, 0), ("block_table", 500.0, 30)] {
        let case = patched(&usual, argument, bad, place..place + 1);
        cases.medium(format!("a step with {bad} in {argument}"), case.demand(Demand::Fault(argument)));
    }
    cases.medium("a step over many splits", with_sinks(decode(BF16, sizes(4, 64, 16), &[40_003])));
    let lengths = Vec::from_iter((0..150).map(|sequence| if sequence == 7 { 5000 } else { sequence % 40 }));
    cases.medium("a step of a large batch", decode(BF16, sizes(4, 64, 16), &lengths));
    cases.medium("a step of a large batch in FP8", in_fp8(decode(BF16, sizes(4, 64, 16), &lengths)));
}

fn shapes(cases: &mut Cases) {
    for (heads, kv_heads, block) in [(14, 2, 7), (5, 1, 1), (6, 1, 256), (16, 1, 32), (3, 3, 5), (71, 1, 16)] {
        let sizes = Sizes { heads, kv_heads, block, ..USUAL };
        cases.small(format!("decode of {heads} on {kv_heads} in blocks of {block}"), decode(BF16, sizes, &[70, 3]));
        cases.small(
            format!("prefill of {heads} on {kv_heads} in blocks of {block}"),
            prefill(BF16, sizes, &[(9, 20), (2, 2)]),
        );
        cases.medium(format!("{heads} on {kv_heads} in blocks of {block}"), prefill(F32, sizes, &[(9, 70), (2, 2)]));
    }
    cases.small("heads of 256", decode(BF16, Sizes { dim: 256, ..USUAL }, &[70, 3]));
    let split = with_sinks(decode(BF16, Sizes { dim: 136, ..USUAL }, &[530, 0, 3]));
    cases.small("keys in several splits", split.set("window", 520.0));
    for dim in [1, 12, 64, 65, 96, 128, 256] {
        let sizes = Sizes { dim, ..USUAL };
        for dtype in [BF16, F32] {
            cases.medium(format!("decode with heads of {dim}"), decode(dtype, sizes, &[700, 3, 129]));
            cases.medium(format!("prefill with heads of {dim}"), prefill(dtype, sizes, &[(70, 300), (5, 5)]));
        }
    }
    let llama = Sizes { heads: 32, kv_heads: 8, dim: 128, block: 16 };
    cases.medium("a long context", decode(BF16, Sizes { heads: 4, kv_heads: 1, ..llama }, &[20_001]));
    cases.medium("a batch that needs no splits", decode(F16, Sizes { dim: 16, ..llama }, &[333; 48]));
    cases.properties(12, |random, dtype| {
        let (kv_heads, dim) = (random.between(1, 3), random.pick(&[8, 24, 64, 100]));
        let sizes = Sizes { heads: kv_heads * random.between(1, 9), kv_heads, dim, block: random.between(1, 40) };
        let sequences: Vec<_> =
            (0..random.between(1, 4)).map(|_| (random.between(0, 30), random.between(0, 200))).collect();
        (prefill(dtype, sizes, &sequences).drawn(CACHES, Values::Bell(0.0, 1.0)))
            .when(random.coin(), |case| case.set("window", random.between(1, 90) as f64))
            .when(random.coin(), with_slopes)
            .when(random.coin(), with_scales)
    });
}
