use xma_core::backend::Dropout;

use crate::cases::PAST_GRID_LIMIT;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{Shared, bad_offsets, runs};
use crate::ops::{add_scaled, dot};
use crate::random::Random;

pub const OP: Op = Op { reference, run, cases };

/// The tokens of each sequence of `tensor`, unless its offsets are bad.
fn sequences_of(given: &Given<'_>, tensor: &str, offsets: &str) -> Option<Vec<std::ops::Range<usize>>> {
    let shape = given.case.shape(tensor);
    match given.optional(offsets) {
        Some(offsets) => runs(offsets, shape[0]),
        None => Some((0..shape[0]).map(|entry| entry * shape[1]..(entry + 1) * shape[1]).collect()),
    }
}

fn position_offsets(case: &Case) -> Option<[usize; 2]> {
    Some([case.number("position_offsets")? as usize, case.number("key_offset").unwrap_or(0.0) as usize])
}

pub fn reference(given: &Given<'_>) -> Arrays {
    let case = given.case;
    let (&[heads, value], rows) = (case.shape("y").last_chunk().expect("`y` has heads"), given.get("q").len());
    let rows = rows / case.width("q");
    let sequences = sequences_of(given, "q", "cu_seqlens_q").zip(sequences_of(given, "k", "cu_seqlens_k"));
    let unreached = if sequences.is_some() { 0.0 } else { f64::NAN };
    let [mut q, mut k, mut v] = ["q", "k", "v"].map(|name| Shared::per_token(given, name, heads, unreached));
    let (mut y, mut lse) = (vec![unreached; rows * value], vec![unreached - f64::INFINITY; rows]);
    let (dy, dlse) = (given.or_zeros("dy", rows * value), given.or_zeros("dlse", rows));
    let scale = case.number("scale").unwrap_or((case.width("q") as f64).sqrt().recip());
    let (slopes, softcap) = (given.or_zeros("alibi_slopes", heads), case.number("softcap"));
    let (is_causal, window) = (case.enabled("causal"), case.number("window").unwrap_or(f64::INFINITY));
    let (of_queries, of_keys) = sequences.unwrap_or_default();
    let (sinks, mut dsinks) = (given.optional("sinks"), vec![unreached; heads]);
    let (rate, seed) = (case.number("dropout").unwrap_or(0.0) as f32, given.or_zeros("seed", 1)[0] as i64);
    for (sequence, (queries, keys)) in of_queries.into_iter().zip(of_keys).enumerate() {
        let range = given.optional("key_ranges").map(|ranges| ranges[2 * sequence]..ranges[2 * sequence + 1]);
        let is_padding = |key: usize| range.as_ref().is_some_and(|range| !range.contains(&((key - keys.start) as f64)));
        let [first_query, first_key] = position_offsets(case).unwrap_or([keys.len(), queries.len()]);
        for row in queries.start * heads..queries.end * heads {
            let (query, head) = (row / heads, row % heads);
            let age = |key: usize| (first_query + query - queries.start) as f64 - (first_key + key - keys.start) as f64;
            let seen = keys.clone().filter(|&key| age(key).abs() < window && !(is_causal && age(key) < 0.0));
            let seen = seen.filter(|&key| !is_padding(key));
            let (mask, origin) =
                (Dropout::new(rate).mask(seed, sequence, head), position_offsets(case).unwrap_or_default());
            let factor = |key: usize| {
                let is_kept =
                    mask.keeps((origin[0] + query - queries.start) as u32, (origin[1] + key - keys.start) as u32);
                f64::from(is_kept) / (1.0 - f64::from(rate))
            };
            // Each key, its score, and the score's slope in q · k.
            let scored = seen.map(|key| {
                let score = scale * dot(q.at(query, head), k.at(key, head));
                let squashed = softcap.map_or(0.0, |cap| (score / cap).tanh());
                let capped = softcap.map_or(score, |cap| cap * squashed);
                (key, capped - slopes[head] * age(key).abs(), scale * (1.0 - squashed * squashed))
            });
            let scored: Vec<_> = scored.collect();
            let sink = sinks.map(|sinks| sinks[head]).filter(|&sink| sink != f64::NEG_INFINITY);
            let logits = || scored.iter().map(|entry| entry.1).chain(sink);
            let largest = logits().fold(f64::MIN, f64::max);
            let sum: f64 = logits().map(|logit| (logit - largest).exp()).sum();
            let weight_of = |score: f64| (score - largest).exp() / sum;
            lse[row] = largest + sum.ln();
            let (y, dy) = (&mut y[row * value..][..value], &dy[row * value..][..value]);
            scored.iter().for_each(|&(key, score, _)| add_scaled(y, weight_of(score) * factor(key), v.at(key, head)));
            let mean = dot(dy, y) - dlse[row];
            dsinks[head] -= sink.map_or(0.0, |sink| weight_of(sink) * mean);
            for (key, score, slope) in scored {
                let weight = weight_of(score);
                let dscore = weight * (dot(dy, v.at(key, head)) * factor(key) - mean) * slope;
                q.add_scaled_gradient(query, head, dscore, k.at(key, head));
                k.add_scaled_gradient(key, head, dscore, q.at(query, head));
                v.add_scaled_gradient(key, head, weight * factor(key), dy);
            }
        }
    }
    arrays([("y", y), ("lse", lse), ("dq", q.gradient), ("dk", k.gradient), ("dv", v.gradient), ("dsinks", dsinks)])
}

/// A query that sees one key has no gradient, but only because two terms cancel.
fn allowing_lone_keys(case: Case) -> Case {
    case.cancelling("dq dk", 0.01)
}

/// The same holds for every query when a packed sequence's keys, or its values, are one token repeated.
fn allow_repeated_keys(case: &mut Case) {
    let is_repeated = |name| case.operand(name).is_some_and(|operand| operand.layout == Layout::Broadcast);
    if case.operand("cu_seqlens_k").is_some() && (is_repeated("k") || is_repeated("v")) {
        *case = case.clone().cancelling("dq dk", 0.25);
    }
}

/// `heads` are those of q and of k, and `sizes` those of k and of v.
fn over(dtype: DType, [queries, keys]: [&[usize]; 2], [heads, kv_heads]: [usize; 2], [key, value]: [usize; 2]) -> Case {
    let case = (Case::new("attention", dtype, Accuracy::OfInputs).variable("q", &[queries, &[heads, key]].concat()))
        .variable("k", &[keys, &[kv_heads, key]].concat())
        .variable("v", &[keys, &[kv_heads, value]].concat())
        .result("y", &[queries, &[heads, value]].concat())
        .output("lse", &[queries, &[heads]].concat());
    allowing_lone_keys(case.typed("lse", F32))
}

fn dense(dtype: DType, batch: usize, [queries, keys]: [usize; 2], heads: [usize; 2], size: usize) -> Case {
    over(dtype, [&[batch, queries], &[batch, keys]], heads, [size; 2])
}

fn packed(dtype: DType, [queries, keys]: [usize; 2], [of_queries, of_keys]: [&[f64]; 2], size: usize) -> Case {
    (over(dtype, [&[queries], &[keys]], [4, 2], [size; 2]))
        .indices("cu_seqlens_q", &[of_queries.len()], Values::given(of_queries))
        .indices("cu_seqlens_k", &[of_keys.len()], Values::given(of_keys))
}

fn with_dlse(case: Case) -> Case {
    let shape = case.shape("lse").to_vec();
    case.input("dlse", &shape).typed("dlse", F32)
}

fn with_alibi(case: Case) -> Case {
    let heads = case.width("lse");
    case.input("alibi_slopes", &[heads]).drawn("alibi_slopes", Values::Uniform(0.01, 0.3))
}

fn at_positions(case: Case, [query, key]: [f64; 2]) -> Case {
    case.set("position_offsets", query).set("key_offset", key)
}

fn with_sinks(case: Case) -> Case {
    let heads = case.width("lse");
    case.variable("sinks", &[heads]).drawn("sinks", Values::Uniform(-1.0, 4.0))
}

/// Each entry's start and end.
fn with_ranges(case: Case, ranges: &[f64]) -> Case {
    case.indices("key_ranges", &[ranges.len() / 2, 2], Values::given(ranges))
}

/// The same with NaN in the padding.
fn padded(case: Case, ranges: &[f64]) -> Case {
    with_ranges(case, ranges).edit("k v", |operand| {
        let (length, token) = (operand.shape[1], operand.shape[2] * operand.shape[3]);
        for (entry, range) in ranges.chunks(2).enumerate() {
            let [start, end] = [range[0], range[1]].map(|place| (place as usize).min(length));
            for padding in [0..start, end..length] {
                let [from, to] = [padding.start, padding.end].map(|place| (entry * length + place) * token);
                operand.values = operand.values.clone().patched(f64::NAN, from..to);
            }
        }
    })
}

fn with_dropout(case: Case, rate: f64) -> Case {
    case.set("dropout", rate).indices("seed", &[], Values::given(&[-12_345_678_901_234.0])).typed("seed", DType::I64)
}

fn cases(cases: &mut Cases) {
    let empty = |dtype| Case::new("attention", dtype, Accuracy::OfInputs);
    cases.golden(golden!["attention/causal", "attention/full", "attention/options", "attention/packed"], empty);
    cases.list.iter_mut().for_each(|case| *case = allowing_lone_keys(case.clone()));
    cases.standard(|dtype| with_alibi(with_dlse(dense(dtype, 2, [3, 5], [2, 2], 16))));
    // Hopper's kernels do not take heads so narrow.
    let first = cases.list.len();
    cases.standard(|dtype| with_dlse(dense(dtype, 2, [3, 5], [2, 2], 64)).enable("causal"));
    cases.list[first..].iter_mut().for_each(|case| case.name += ", heads of 64");
    option_cases(cases);
    sink_cases(cases);
    key_range_cases(cases);
    dropout_cases(cases);
    packed_cases(cases);
    size_cases(cases);
    hazard_cases(cases);
    let usual = with_alibi(with_dlse(dense(BF16, 2, [3, 5], [4, 2], 16)));
    cases.wrong_shapes(&usual, "k y lse alibi_slopes dy dlse dq dk dv");
    let options = [("scale", f64::NAN), ("scale", f64::INFINITY), ("window", 0.0), ("position_offsets", 3e9)];
    cases.wrong_options(&usual, &options);
    cases.wrong_options(&usual, &[0.0, -1.0, f64::NAN, f64::INFINITY].map(|softcap| ("softcap", softcap)));
    cases.small("heads that do not divide", dense(BF16, 2, [3, 5], [4, 3], 16).refused_for("k"));
    cases.small("more values than keys", usual.clone().edit("v", |v| v.shape[1] += 1).refused_for("v"));
    cases.small("keys of another batch", usual.clone().edit("k v", |keys| keys.shape[0] += 1).refused_for("k"));
    cases.small("v of another dtype", usual.clone().typed("v", F16).refused_for("v"));
    cases.small("lse in 16 bits", usual.typed("lse", BF16).refused_for("lse"));
    cases.properties(36, random_case);
    cases.list.iter_mut().for_each(allow_repeated_keys);
    // Hopper stores the gradients of the scores for some heads at a time, or with large groups for some queries.
    let copies = |count| Demand::Tiled(count, &["q", "k", "v", "y", "lse", "dy", "dq", "dk", "dv"]);
    cases.huge("pieces of heads", dense(BF16, 3, [140, 140], [4, 1], 72).enable("causal").demand(copies(1200)));
    cases.huge("pieces of heads in split groups", dense(BF16, 1, [600, 40], [64, 1], 72).demand(copies(100)));
    cases.huge("pieces of heads in split groups, wide", dense(BF16, 1, [600, 9], [64, 1], 200).demand(copies(100)));
    // This group can be split only in two, which is too few.
    cases.huge("pieces of queries", dense(BF16, 1, [600, 40], [106, 1], 72).demand(copies(100)));
    cases.huge("pieces of queries, wide", dense(BF16, 1, [600, 9], [106, 1], 200).demand(copies(100)));
    cases.huge("past 2^31", dense(BF16, 3, [64, 64], [16, 16], 64).enable("causal").demand(copies(10_925)));
}

/// Each option, over lengths that end inside a tile and that let whole tiles be skipped.
fn option_cases(cases: &mut Cases) {
    type Change = fn(Case) -> Case;
    let options: [(&str, Change); 14] = [
        ("every key", |case| case),
        ("causal", |case| case.enable("causal")),
        ("a window", |case| case.set("window", 20.0)),
        ("a causal window", |case| case.enable("causal").set("window", 70.0)),
        ("a window of 1", |case| case.set("window", 1.0).cancelling("dq dk", 1.0)),
        ("a window past every key", |case| case.set("window", 1e18)),
        ("softcap", |case| case.set("softcap", 1.5)),
        ("ALiBi", with_alibi),
        ("a negative scale", |case| case.enable("causal").set("scale", -0.3)),
        ("a scale of 0", |case| case.enable("causal").set("scale", 0.0)),
        ("later queries", |case| at_positions(case, [1e9 + 9.0, 1e9]).enable("causal")),
        ("later keys", |case| at_positions(case, [3.0, 40.0]).enable("causal")),
        ("keys out of reach", |case| at_positions(case, [2e9, 0.0]).set("window", 500.0)),
        ("every option", |case| {
            let case = at_positions(with_alibi(with_dlse(case)), [30.0, 41.0]).holding("dlse", &[0.5, -2.0, 1.0]);
            case.enable("causal").set("window", 50.0).set("softcap", 3.0).set("scale", 0.4)
        }),
    ];
    for (name, option) in options {
        cases.in_each_dtype(name, |dtype| option(dense(dtype, 1, [70, 131], [2, 1], 16)));
        for (lengths, size) in [([300, 300], 64), ([290, 129], 128), ([1, 400], 32)] {
            for dtype in [F32, BF16] {
                cases.medium(format!("{name}, {lengths:?}"), option(dense(dtype, 1, lengths, [2, 1], size)));
            }
        }
    }
    let usual = |dtype| dense(dtype, 2, [9, 7], [2, 2], 16);
    cases.small("forward alone", usual(BF16).forward_alone().without("lse"));
    cases.small("more queries than keys", dense(BF16, 1, [140, 5], [1, 1], 16).enable("causal"));
    cases.small("f32 slopes", with_alibi(usual(BF16)).typed("alibi_slopes", F32));
    cases.medium("a wide softcap", usual(F32).set("softcap", 1e4));
}

/// Offsets of 83 queries and 143 keys, with sequences that lack either.
const UNEVEN: [&[f64]; 2] = [&[0., 0., 70., 70., 71., 80., 83.], &[0., 4., 70., 70., 140., 143., 143.]];

/// Each dtype, and head sizes that take different tiles.
const KERNELS: [(DType, usize); 5] = [(F32, 16), (F16, 16), (BF16, 64), (F16, 128), (BF16, 256)];

fn sink_cases(cases: &mut Cases) {
    let usual = |dtype, size| with_sinks(with_dlse(dense(dtype, 2, [9, 7], [4, 2], size))).enable("causal");
    cases.small("sinks", usual(BF16, 64));
    cases.small("sinks, packed", with_sinks(with_dlse(packed(F32, [85, 143], UNEVEN, 16))));
    for (dtype, size) in KERNELS {
        let long = with_sinks(dense(dtype, 2, [150, 270], [4, 2], size)).enable("causal").set("window", 128.0);
        cases.medium(format!("sinks with a window, heads of {size}"), long);
    }
    cases.medium("sinks, packed, heads of 64", with_sinks(with_dlse(packed(BF16, [85, 143], UNEVEN, 64))));
    cases.medium("sinks of many queries", with_sinks(dense(F32, 3, [7000, 3], [2, 1], 16)));
    cases.medium("sinks, no gradient of theirs", usual(BF16, 64).without("dsinks"));
    cases.medium("sinks, no log-sum-exp", usual(BF16, 64).forward_alone().without("lse"));
    cases.medium("sinks in f32, added to", usual(BF16, 64).typed("sinks dsinks", F32).adding_to("dsinks"));
    cases.medium("sinks, spaced", usual(BF16, 64).laid_out("sinks dsinks lse dlse", Layout::Spaced));
    cases.medium("sinks, no queries", with_sinks(dense(BF16, 2, [0, 3], [2, 1], 16)));
    for (dtype, size) in [(F32, 16), (BF16, 64)] {
        let far = usual(dtype, size).holding("sinks", &[f64::NEG_INFINITY, -200.0, 200.0, 0.0]);
        cases.medium("sinks far from the scores", far);
        // The sink weighs as much as the one key, which the first query does not see.
        let lone = with_sinks(dense(dtype, 1, [2, 1], [1, 1], size)).enable("causal").holding("q k sinks", &[0.0]);
        let lone = lone.holding("v", &[8.0]).holding("dy", &[1.0]).expecting("lse", &[0.0, std::f64::consts::LN_2]);
        let y = [vec![0.0; size], vec![4.0; size]].concat();
        cases.medium("sinks beside one key", lone.expecting("y", &y).expecting("dsinks", &[-2.0 * size as f64]));
    }
    let bad = with_sinks(packed(BF16, [7, 7], [&[0., 3., 7.], &[0., 8., 7.]], 16));
    cases.medium("sinks and bad offsets", bad.demand(Demand::Fault("cu_seqlens_k")));
    cases.wrong_shapes(&usual(BF16, 64), "sinks dsinks");
    cases.small("sinks' gradient without them", usual(BF16, 64).without("sinks").refused_for("dsinks"));
    cases.small("sinks and no keys", with_sinks(dense(BF16, 2, [3, 0], [2, 1], 16)).refused_for("sinks"));
}

fn key_range_cases(cases: &mut Cases) {
    let usual = |dtype, size| dense(dtype, 3, [40, 40], [2, 1], size).enable("causal");
    let short = [35., 40., 0., 9., 7., 7.];
    cases.small("key ranges", padded(usual(BF16, 64), &short));
    cases.small("key ranges", with_ranges(dense(F32, 3, [5, 40], [2, 1], 16), &short));
    // Padded on the left, on the right, on both sides, not at all and wholly.
    let ranges = [141., 300., 0., 131., 17., 290., 0., 300., 300., 300.];
    for (dtype, size) in KERNELS {
        let long = |queries| padded(dense(dtype, 5, [queries, 300], [2, 1], size), &ranges);
        cases.medium(format!("key ranges, causal, heads of {size}"), long(300).enable("causal"));
        cases.medium(format!("key ranges, few queries, heads of {size}"), long(3));
    }
    let long = padded(dense(BF16, 5, [140, 300], [4, 2], 64), &ranges).enable("causal");
    cases.medium("key ranges with a window and sinks", with_sinks(long.clone()).set("window", 70.0));
    cases.medium("key ranges with ALiBi", with_alibi(long.clone()));
    cases.medium("key ranges at positions", at_positions(long.clone(), [90.0, 11.0]));
    for layout in [Layout::HeadsFirst, Layout::Padded, Layout::Permuted, Layout::Spaced] {
        cases.medium(format!("key ranges, keys {layout:?}"), long.clone().laid_out("k v dk dv", layout));
    }
    cases.medium("key ranges, spaced themselves", long.clone().laid_out("key_ranges", Layout::Spaced));
    cases.medium("key ranges, v alone heads first", long.laid_out("v", Layout::HeadsFirst));
    cases.medium("key ranges of one entry", padded(dense(BF16, 1, [3, 300], [2, 1], 64), &[130., 297.]));
    let outside = with_ranges(usual(BF16, 64), &[-5e9, 2f64.powi(32) + 3.0, 30., 10., 2f64.powi(32), 5e9]);
    cases.small("key ranges past the keys", outside.typed("key_ranges", DType::I64));
    let usual = with_ranges(usual(BF16, 64), &short);
    cases.wrong_shapes(&usual, "key_ranges");
    cases.small(
        "key ranges of another batch",
        usual.edit("key_ranges", |all| all.shape[0] = 2).refused_for("key_ranges"),
    );
    let both = with_ranges(packed(BF16, [7, 7], [&[0., 7.]; 2], 16), &[0., 3.]);
    cases.small("key ranges and offsets", both.refused_for("key_ranges"));
}

fn dropout_cases(cases: &mut Cases) {
    let usual = |dtype| with_dropout(dense(dtype, 2, [19, 35], [4, 2], 16), 0.3);
    let all = |dtype, size| {
        let case = with_sinks(with_alibi(with_dlse(dense(dtype, 2, [70, 131], [4, 2], size))));
        let case = at_positions(padded(case, &[13., 131., 0., 100.]), [2e9 + 50.0, 2e9]).set("softcap", 3.0);
        with_dropout(case.enable("causal").set("window", 90.0), 0.25)
    };
    cases.small("dropout", usual(BF16));
    cases.medium("dropout", usual(F32));
    cases.small("dropout with every option, in a graph", all(BF16, 16).demand(Demand::Replayed));
    for (dtype, size) in KERNELS {
        let long = dense(dtype, 2, [150, 270], [4, 2], size).enable("causal");
        cases.medium(format!("dropout, heads of {size}"), with_dropout(long, 0.1));
        cases.medium(format!("dropout with every option, heads of {size}"), all(dtype, size));
    }
    let sequences = with_sinks(with_alibi(packed(BF16, [85, 143], UNEVEN, 16)));
    cases.medium("dropout, packed", with_dropout(sequences, 0.5));
    cases.medium("dropout, packed, heads of 128", with_dropout(packed(BF16, [85, 143], UNEVEN, 128), 0.5));
    cases.medium("dropout of most weights", usual(BF16).set("dropout", 0.95));
    cases.medium("dropout of 0", usual(BF16).set("dropout", 0.0));
    cases.medium("dropout, an i32 seed", usual(BF16).holding("seed", &[-7.0]).typed("seed", DType::I32));
    cases.small("dropout with no seed", usual(BF16).without("seed").refused_for("seed"));
    cases.wrong_shapes(&usual(BF16), "seed");
    cases.wrong_options(&usual(BF16), &[-0.1, 1.0, f64::NAN].map(|rate| ("dropout", rate)));
}

fn packed_cases(cases: &mut Cases) {
    cases.in_each_dtype("packed", |dtype| packed(dtype, [83, 143], UNEVEN, 16));
    cases.in_each_dtype("packed, causal", |dtype| packed(dtype, [83, 143], UNEVEN, 16).enable("causal"));
    let placed = at_positions(with_alibi(packed(BF16, [83, 143], UNEVEN, 16)), [5.0, 2.0]).set("window", 9.0);
    cases.medium("packed, with options", placed);
    let short = |dtype| packed(dtype, [9, 9], [&[0., 2., 6.], &[0., 3., 6.]], 16);
    cases.small("packed, i64 offsets", short(BF16).typed("cu_seqlens_k", DType::I64));
    cases.small("packed, spaced", short(BF16).laid_out("q lse dk cu_seqlens_q cu_seqlens_k", Layout::Spaced));
    cases.in_each_dtype("packed, NaN past the last offset", |dtype| {
        short(dtype).edit("q k v dy", |unread| {
            unread.values = unread.values.clone().patched(f64::NAN, unread.len() / 9 * 6..unread.len());
        })
    });
    cases.small("packed, only empty sequences", packed(BF16, [4, 4], [&[0., 0., 0.]; 2], 16));
    cases.small("packed, no sequences", packed(BF16, [4, 4], [&[0.]; 2], 16));
    cases.small("packed, no keys", packed(BF16, [4, 0], [&[0., 3.], &[0., 0.]], 16));
    for name in ["cu_seqlens_q", "cu_seqlens_k"] {
        for (offsets, dtype) in bad_offsets() {
            let bad = packed(BF16, [7, 7], [&[0., 3., 7.]; 2], 16).holding(name, &offsets).typed(name, dtype);
            cases.small(format!("{name} of {offsets:?}"), bad.demand(Demand::Fault(name)));
        }
        cases.small(format!("no {name}"), short(BF16).without(name).refused_for(name));
        cases.small(format!("float {name}"), short(BF16).typed(name, F32).refused_for(name));
        cases.small(format!("{name} of another stream"), short(BF16).demand(Demand::RefusalOfForeign(name.into())));
    }
    cases.wrong_shapes(&short(BF16), "cu_seqlens_k");
    let offsets: Vec<_> = (0..40).map(|sequence| f64::from(sequence * sequence / 2)).collect();
    for (dtype, size) in [(F32, 16), (BF16, 64), (F16, 128)] {
        cases.medium("packed, ever longer", packed(dtype, [770, 761], [&offsets; 2], size).enable("causal"));
    }
    let offsets: Vec<_> = (0..=PAST_GRID_LIMIT).map(|sequence| (sequence / 64 * 3) as f64).collect();
    cases.medium("many packed sequences", packed(BF16, [PAST_GRID_LIMIT / 64 * 3; 2], [&offsets; 2], 8));
}

fn size_cases(cases: &mut Cases) {
    for (batch, lengths) in [(0, [3, 3]), (2, [0, 3]), (2, [3, 0])] {
        cases.small(format!("a batch of {batch} with lengths {lengths:?}"), dense(BF16, batch, lengths, [2, 1], 16));
    }
    for heads in [[14, 2], [5, 1], [12, 2], [16, 1], [85, 85]] {
        cases.in_each_dtype(format!("heads {heads:?}"), |dtype| dense(dtype, 1, [3, 4], heads, 16).enable("causal"));
    }
    let sized = |dtype, length, sizes| over(dtype, [&[1, length]; 2], [2, 1], sizes).enable("causal");
    cases.in_each_dtype("[9, 5]", |dtype| sized(dtype, 19, [9, 5]));
    cases.small("[256, 256]", sized(BF16, 35, [256, 256]));
    // Wide and long enough that wgpu's register tiles store the gradients of the scores.
    cases.small("[48, 48] over two tiles", sized(BF16, 70, [48, 48]));
    let whole = [[32, 32], [64, 64], [80, 80], [96, 96], [128, 128], [192, 128], [256, 256], [16, 64], [160, 256]];
    for sizes in whole.into_iter().chain([[1, 1], [3, 12], [65, 65], [200, 130]]) {
        for dtype in FLOATS {
            cases.medium(format!("{sizes:?} over several tiles"), sized(dtype, 261, sizes));
        }
    }
    for length in [2, 15, 16, 17, 63, 64, 65, 127, 128, 129, 256, 257] {
        cases.medium(format!("length {length}"), sized(BF16, length, [64, 64]));
    }
    for size in [192, 256] {
        let case = with_alibi(dense(BF16, 1, [290, 333], [4, 2], size)).enable("causal").set("softcap", 3.0);
        cases.medium(format!("a softcap and ALiBi with heads of {size}"), case);
    }
    cases.medium("packed, with ALiBi and heads of 256", with_alibi(packed(BF16, [85, 143], UNEVEN, 256)));
    cases.medium("more jobs than blocks, with heads of 256", dense(BF16, 70, [70, 130], [2, 1], 256).enable("causal"));
    for size in [64, 128, 256] {
        cases.medium(format!("a batch with heads of {size}"), dense(BF16, 2, [256, 384], [4, 2], size));
    }
    // Hopper stores the gradients of the scores, in folded rows of tiles, and takes two heads together if it has many.
    let stored = |lengths, heads| dense(BF16, 1, lengths, heads, 128);
    cases.medium("stored scores in a window", stored([650, 700], [2, 1]).set("window", 130.0));
    cases.medium("stored scores of late keys", at_positions(stored([520, 400], [1, 1]), [0.0, 190.0]).enable("causal"));
    cases.medium("stored scores of many heads", stored([130, 9], [136, 34]));
    split_group_cases(cases);
    for dtype in FLOATS {
        let many_keys = dense(dtype, 1, [3, 70_000], [1, 1], 16);
        // A sum that stalls shows only when its terms lean one way, and then those of `dq` all but cancel.
        cases.medium("many values near 1", many_keys.clone().drawn("v", Values::Bell(1.0, 1.0)).forward_alone());
        cases.medium("many keys", many_keys);
        cases.medium("many queries", dense(dtype, 1, [70_000, 3], [1, 1], 16));
    }
    cases.medium("a long causal sequence", dense(BF16, 1, [2100, 2100], [1, 1], 64).enable("causal"));
    cases.medium("many sequences", dense(F32, PAST_GRID_LIMIT, [1, 2], [1, 1], 4));
    cases.medium("many heads", dense(F32, 1, [1, 2], [PAST_GRID_LIMIT; 2], 8));
}

/// With few jobs, CUDA and ROCm share each group of heads out among several, and sum their parts of `dk` and `dv`.
fn split_group_cases(cases: &mut Cases) {
    // Few enough for the simulator's two multiprocessors.
    cases.small("split groups of one job", dense(BF16, 1, [19, 21], [4, 1], 256).enable("causal"));
    let mut add = |name: &str, case| cases.medium(format!("split groups {name}"), case);
    let usual = |dtype, size| dense(dtype, 2, [270, 300], [12, 2], size).enable("causal");
    for (dtype, size) in [(BF16, 64), (F16, 128), (BF16, 200)] {
        add(&format!("with heads of {size}"), usual(dtype, size));
    }
    add("with every option", with_dropout(with_sinks(with_alibi(usual(BF16, 128))), 0.2).set("softcap", 3.0));
    add("with padding", padded(usual(BF16, 128), &[140.0, 300.0, 0.0, 77.0]));
    add("with keys that no query sees", at_positions(usual(BF16, 128), [0.0, 150.0]));
    let offsets = Values::given(&[0.0, 290.0, 290.0, 500.0]);
    let packed = over(BF16, [&[520]; 2], [7, 1], [128; 2]).indices("cu_seqlens_q", &[4], offsets.clone());
    add("of packed sequences", packed.indices("cu_seqlens_k", &[4], offsets).enable("causal"));
}

fn hazard_cases(cases: &mut Cases) {
    cases.in_each_dtype("queries that see no key", |dtype| {
        let case = dense(dtype, 1, [3, 1], [1, 1], 1).enable("causal").accuracy(Accuracy::Exact);
        (case.holding("q k", &[0.0]).holding("v", &[7.0]).holding("dy", &[1.0]).expecting("y", &[0.0, 0.0, 7.0]))
            .expecting("lse", &[f64::NEG_INFINITY, f64::NEG_INFINITY, 0.0])
            .expecting("dq dk", &[0.0])
            .expecting("dv", &[1.0])
    });
    let two_keys = |dtype, size| {
        let values = [vec![1.0; size], vec![3.0; size]].concat();
        dense(dtype, 1, [1, 2], [1, 1], size).holding("v", &values).expecting("y", &[2.0]).forward_alone()
    };
    for key in [1e30, -1e30] {
        let far = two_keys(BF16, 64).holding("q", &[1.0]).holding("k", &[key]).without("lse");
        cases.medium(format!("equal scores from wide keys of {key:e}"), far);
    }
    let unread = packed(BF16, [300, 300], [&[0., 130., 200.]; 2], 64).edit("q k v dy", |unread| {
        unread.values = unread.values.clone().patched(f64::NAN, unread.len() / 300 * 200..unread.len());
    });
    cases.medium("wide heads, NaN past the last offset", unread);
    cases.medium("more jobs than blocks", dense(F16, 150, [9, 5], [4, 2], 40).enable("causal"));
    cases.medium("products past f16", two_keys(F16, 64).holding("q k", &[64.0]));
    for key in [100.0, -200.0, 1e30, -1e30] {
        let far = |dtype| two_keys(dtype, 16).holding("q", &[1.0]).holding("k", &[key]).without("lse");
        cases.small(format!("equal scores from keys of {key:e}"), far(BF16));
        cases.medium(format!("equal scores from keys of {key:e}"), far(F32));
    }
    // Every tile of keys raises the maximum, or none after the first does.
    for slope in [0.5, -0.5] {
        let tilted = with_alibi(dense(BF16, 1, [3, 200], [1, 1], 16)).holding("alibi_slopes", &[slope]);
        cases.small(format!("scores along a slope of {slope}"), tilted);
    }
    cases.in_each_dtype("a NaN in one query", |dtype| {
        dense(dtype, 1, [5, 9], [1, 1], 16).drawn("q", Values::Bell(0.0, 1.0).patched(f64::NAN, 16..17)).forward_alone()
    });
}

fn random_case(random: &mut Random, dtype: DType) -> Case {
    let size = random.pick(&[16, 9, 64, 128]);
    let case = if random.coin() {
        let lengths = [random.between(4, 200), random.between(4, 200)];
        dense(dtype, random.between(1, 2), lengths, random.pick(&[[2, 2], [3, 1], [6, 2]]), size)
    } else {
        let [of_queries, of_keys] = [(); 2].map(|()| {
            let mut offsets = vec![0.0, random.between(4, 90) as f64];
            (1..3).for_each(|last| offsets.push(offsets[last] + random.between(0, 90) as f64));
            offsets
        });
        let tokens = [of_queries[3], of_keys[3]].map(|end| end as usize + random.between(0, 2));
        packed(dtype, tokens, [&of_queries, &of_keys], size)
    };
    (case.when(random.coin(), |case| case.enable("causal")).when(random.coin(), with_alibi))
        .when(random.coin(), |case| case.set("window", random.between(8, 100) as f64))
        .when(random.coin(), |case| case.set("softcap", 4.0))
}
