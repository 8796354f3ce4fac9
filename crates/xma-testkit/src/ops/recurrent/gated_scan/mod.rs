//! The cases of the gated recurrences, and of their step.

mod reference;

use xma_core::{Stream, Tensor};

use super::pieces;
use super::sequences::{self, LONG_SCAN, stateless, with_offsets};
use crate::Failure;
use crate::case::Role;
use crate::ops::prelude::*;

pub const OP: Op = Op { reference: reference::scan, run: |call| pieces::run(call, run), cases };
pub const STEP: Op = Op { reference: reference::step, run, cases: step_cases };

/// The members of the family, as models use them.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Member {
    Linear,
    Delta,
    SimpleGla,
    GatedDelta,
    Gla,
    Kda,
    /// The gated delta rule, with its gates made from projections.
    Qwen,
    /// KDA, likewise.
    Kimi,
    Mamba2,
}
use Member::*;

const MEMBERS: [Member; 9] = [Linear, Delta, SimpleGla, GatedDelta, Gla, Kda, Qwen, Kimi, Mamba2];

/// Key heads and heads, and the widths of a key and a value.
type Sizes = [usize; 4];
const TILES: Sizes = [1, 2, 16, 16];
const ODD: Sizes = [2, 2, 9, 5];
/// Wide enough that a GPU takes f16, and f32 without gates, to its matrix cores too.
const WIDE: Sizes = [1, 2, 32, 24];

fn over(
    member: Member,
    dtype: DType,
    tokens: &[usize],
    sequences: usize,
    [key_heads, heads, key, value]: Sizes,
) -> Case {
    let per_token = |axes: &[usize]| [tokens, axes].concat();
    let gate: &[usize] = if matches!(member, Gla | Kda | Kimi) { &[heads, key] } else { &[heads] };
    let state = if member == Mamba2 { [sequences, heads, value, key] } else { [sequences, heads, key, value] };
    let case = (Case::new("gated_scan", dtype, Accuracy::OfInputs).variable("q", &per_token(&[key_heads, key])))
        .variable("k", &per_token(&[key_heads, key]))
        .variable("v", &per_token(&[heads, value]))
        .when(!matches!(member, Linear | Delta), |case| {
            let case = case.variable("decay", &per_token(gate)).drawn("decay", Values::Uniform(-0.25, 0.0));
            case.when(gate.len() == 2, |case| case.enable("per_channel"))
        })
        .when(matches!(member, Delta | GatedDelta | Kda | Qwen | Kimi), |case| {
            case.variable("beta", &per_token(&[heads])).drawn("beta", Values::Uniform(0.0, 1.0)).enable("normalize_qk")
        })
        .when(matches!(member, Qwen | Kimi | Mamba2), |case| {
            (case.variable("decay_bias", gate).variable("decay_rate", &[heads]).enable("softplus"))
                .drawn("decay decay_bias", Values::Uniform(-2.5, 0.5))
                .drawn("decay_rate", Values::Uniform(-1.5, -0.25))
        });
    let case = match member {
        Qwen | Kimi => case.enable("log_rate").set("beta_sigmoid", 1.0).drawn("beta", Values::Bell(0.0, 1.0)),
        Mamba2 => case.variable("skip", &[heads, 1]).enable("step_scales_v").enable("value_major").set("scale", 1.0),
        _ => case,
    };
    case.variable("state", &state).result("y", &per_token(&[heads, value])).result("final_state", &state)
}

fn dense(member: Member, dtype: DType, batch: usize, length: usize, sizes: Sizes) -> Case {
    over(member, dtype, &[batch, length], batch, sizes)
}

fn cases(cases: &mut Cases) {
    cases.standard(|dtype| dense(Qwen, dtype, 2, 3, TILES));
    for (member, sizes) in [(GatedDelta, TILES), (Mamba2, [2, 8, 9, 5]), (Kda, [2, 2, 16, 16])] {
        let build = |dtype, tokens: &[usize], count| over(member, dtype, tokens, count, sizes);
        sequences::common_cases(cases, &format!("{member:?}"), &build);
    }
    sequences::packed_cases(cases, "Kimi", &|dtype, tokens, count| over(Kimi, dtype, tokens, count, ODD));
    for member in MEMBERS {
        cases.in_each_dtype(format!("{member:?}"), |dtype| dense(member, dtype, 2, 19, TILES));
        cases.small(format!("{member:?} odd"), dense(member, F32, 1, 4, ODD));
        cases.small(format!("{member:?} two spans"), dense(member, BF16, 1, 150, [1, 2, 9, 5]));
        for dtype in FLOATS {
            cases.medium(format!("{member:?} three spans"), dense(member, dtype, 2, 300, [2, 6, 32, 48]));
        }
    }
    option_cases(cases);
    size_cases(cases);
    hazard_cases(cases);
    wide_cases(cases);
    group_cases(cases);
    sequences::many_sequences(cases, &|dtype, tokens, count| over(GatedDelta, dtype, tokens, count, [1, 1, 2, 3]));
    cases.properties(24, |random, dtype| {
        let (member, [key, value]) = (random.pick(&MEMBERS), random.pick(&[[16, 16], [9, 5], [64, 64], [33, 20]]));
        let sizes = [random.pick(&[1, 2, 3]), 6, key, value];
        sequences::random_case(random, dtype, &|dtype, tokens, count| over(member, dtype, tokens, count, sizes))
    });
    let per_token = &["q", "k", "v", "decay", "beta", "y", "dy", "dq", "dk", "dv", "ddecay", "dbeta"];
    let huge = stateless(dense(GatedDelta, BF16, 3, 256, [4, 4, 64, 64]));
    cases.huge("past 2^31", huge.demand(Demand::Tiled(10_925, per_token)));
}

fn option_cases(cases: &mut Cases) {
    let usual = |member, dtype| dense(member, dtype, 2, 5, TILES);
    for scale in [-1.5, 0.0] {
        cases.in_each_dtype(format!("scale {scale}"), |dtype| usual(GatedDelta, dtype).set("scale", scale));
    }
    let as_given = |mut case: Case| {
        case.settings.remove("normalize_qk");
        case.drawn("k", Values::Bell(0.0, 0.25))
    };
    cases.in_each_dtype("keys as given", |dtype| as_given(usual(GatedDelta, dtype)));
    cases.in_each_dtype("normalised without beta", |dtype| usual(SimpleGla, dtype).enable("normalize_qk"));
    cases.in_each_dtype("beta up to 2", |dtype| dense(Qwen, dtype, 1, 40, TILES).set("beta_sigmoid", 2.0));
    cases.in_each_dtype("beta without the delta rule", |dtype| usual(GatedDelta, dtype).set("delta_rule", 0.0));
    cases
        .in_each_dtype("some writes of strength 0", |dtype| usual(GatedDelta, dtype).holding("beta", &[0.0, 0.5, 1.0]));
    cases.in_each_dtype("a decay above 1", |dtype| usual(Kda, dtype).drawn("decay", Values::Bell(0.0, 0.25)));
    cases.small("a decay above 1 for each head", usual(SimpleGla, BF16).drawn("decay", Values::Bell(0.0, 0.25)));
    cases.in_each_dtype("value major", |dtype| {
        let states = "state dstate final_state dfinal_state";
        dense(GatedDelta, dtype, 2, 5, ODD).enable("value_major").edit(states, |state| state.shape.swap(2, 3))
    });
    cases.in_each_dtype("limited steps", |dtype| usual(Mamba2, dtype).set("min_step", 0.0625).set("max_step", 0.25));
    cases.in_each_dtype("steps as given", |dtype| {
        let mut case = usual(Mamba2, dtype).without("decay_bias ddecay_bias").drawn("decay", Values::Uniform(0.0, 0.5));
        case.settings.remove("softplus");
        case
    });
    for width in [4, 16] {
        let skip = |dtype| usual(Mamba2, dtype).edit("skip dskip", |skip| skip.shape[1] = width);
        cases.in_each_dtype(format!("a skip of width {width}"), skip);
    }
    for member in [Qwen, Kimi] {
        let f32_gates = usual(member, BF16).typed("decay ddecay beta dbeta decay_rate ddecay_rate", F32);
        cases.small(format!("{member:?} f32 gates"), f32_gates);
        cases.small(format!("{member:?} frozen gates"), usual(member, BF16).without("ddecay dbeta"));
        let frozen = usual(member, BF16).without("ddecay_bias ddecay_rate");
        cases.small(format!("{member:?} frozen bias and rate"), frozen);
    }
    cases.small("limited steps for each channel", usual(Kimi, BF16).set("min_step", 0.0625).set("max_step", 0.25));
    let skip = usual(Gla, BF16).variable("skip", &[2, 16]).enable("normalize_qk");
    cases.small("a skip and a decay for each channel", skip);

    let wrong = usual(Qwen, BF16);
    cases.wrong_shapes(&wrong, "k decay beta decay_bias decay_rate state y final_state dy dq dv ddecay dbeta");
    cases.wrong_options(&wrong, &[("scale", f64::NAN), ("beta_sigmoid", f64::INFINITY), ("min_step", f64::NAN)]);
    cases.small("heads that do not divide", dense(Delta, BF16, 2, 3, [2, 3, 16, 16]).refused_for("v"));
    cases.small(
        "limits the wrong way round",
        wrong.clone().set("min_step", 1.0).set("max_step", 0.5).refused_for("min_step"),
    );
    cases.small("a step and a beta", wrong.clone().enable("step_scales_v").refused_for("step_scales_v"));
    cases.small("a skip with the delta rule", wrong.input("skip", &[2, 1]).refused_for("skip"));
    cases.small("a softplus of nothing", usual(Delta, BF16).enable("softplus").refused_for("softplus"));
    cases.small("the gradient of no beta", usual(SimpleGla, BF16).output("dbeta", &[2, 5, 2]).refused_for("beta"));
}

/// With gates that keep a state for thousands of tokens, and writes that are too weak to replace it.
fn slow(case: Case, member: Member) -> Case {
    match member {
        Mamba2 => case.drawn("decay_rate", Values::Uniform(-2e-3, -1e-3)),
        Gla => case.drawn("decay", Values::Uniform(-4e-3, 0.0)),
        _ => case.drawn("decay", Values::Uniform(-1e-3, 0.0)).drawn("beta", Values::Uniform(0.0, 0.0625)),
    }
}

fn size_cases(cases: &mut Cases) {
    cases.in_each_dtype("[1, 1]", |dtype| dense(SimpleGla, dtype, 3, 9, [2, 2, 1, 1]));
    cases.small("[65, 17]", dense(GatedDelta, BF16, 1, 4, [1, 1, 65, 17]));
    let real = [[128, 128], [96, 192], [256, 512], [128, 64], [256, 128], [64, 64]];
    for [key, value] in real.into_iter().chain([[3, 12], [16, 1], [100, 7], [20, 65], [200, 130]]) {
        for (member, dtype) in [(GatedDelta, BF16), (Mamba2, BF16), (Kda, F32), (Kda, BF16)] {
            cases.medium(format!("{member:?} [{key}, {value}]"), dense(member, dtype, 1, 133, [1, 2, key, value]));
        }
        for member in [Gla, Kimi] {
            cases.medium(format!("{member:?} [{key}, {value}]"), dense(member, BF16, 1, 133, [2, 2, key, value]));
        }
    }
    // Few heads are cut into segments.
    for (member, sizes) in [(GatedDelta, [1, 2, 16, 16]), (Mamba2, [1, 4, 16, 8]), (Gla, [1, 1, 16, 16])] {
        cases.small(format!("{member:?} in segments"), slow(dense(member, BF16, 1, 2060, sizes), member));
    }
    let long = slow(dense(GatedDelta, BF16, 1, 2060, [1, 2, 64, 64]), GatedDelta);
    cases.medium("in segments, with nothing saved", long.enable("nothing_saved"));
    let wide = [GatedDelta, Kda, Gla].map(|member| (member, [1, 2, 128, 128]));
    for (member, sizes) in wide.into_iter().chain([(GatedDelta, [1, 2, 100, 70]), (Mamba2, [1, 4, 128, 64])]) {
        let packed = with_offsets(over(member, BF16, &[6200], 3, sizes), &[0.0, 5899.0, 5899.0, 6190.0]);
        cases.medium(format!("{member:?} {sizes:?} packed, in segments"), slow(packed, member));
    }
    // A device with many processors takes whole heads, and whole groups of them, only when there are enough.
    for member in [GatedDelta, Mamba2, Kda] {
        cases.medium(format!("{member:?} many wide heads"), dense(member, BF16, 1, 133, [35, 70, 128, 128]));
        cases.medium(format!("{member:?} many narrow heads"), dense(member, BF16, 2, 133, [35, 105, 32, 64]));
        cases.medium(format!("{member:?} one group of 48"), dense(member, BF16, 1, 300, [1, 48, 32, 16]));
    }
}

/// One head with queries and keys of 1, and nothing normalised.
fn ones(member: Member, dtype: DType, length: usize) -> Case {
    let mut case = stateless(dense(member, dtype, 1, length, [1; 4])).holding("q k v dy", &[1.0]).set("scale", 1.0);
    case.settings.remove("normalize_qk");
    case
}

fn slow_gates(member: Member, dtype: DType, sizes: Sizes) -> Case {
    dense(member, dtype, 1, LONG_SCAN / 4, sizes).typed("decay", F32).holding("decay", &[-1e-3])
}

/// Gates that strain a chunk's running sums, and its triangular inverse.
fn hard_gates(dtype: DType, sizes: Sizes, parallel_sizes: Sizes) -> Vec<(String, Case)> {
    let mut named = Vec::new();
    for member in [GatedDelta, Kda, SimpleGla, Gla] {
        let usual = || dense(member, dtype, 1, 150, sizes);
        let with_one = |g| Values::Uniform(-0.25, 0.0).patched(g, 70..71).patched(g, 131..132);
        for g in [-1e8, f64::NEG_INFINITY] {
            named.push((format!("{member:?} a reset by {g}"), usual().typed("decay", F32).drawn("decay", with_one(g))));
        }
        named.push((format!("{member:?} quick gates"), usual().drawn("decay", Values::Uniform(-4.0, -1.0))));
    }
    for member in [GatedDelta, Kda] {
        let parallel = dense(member, dtype, 1, 200, parallel_sizes).drawn("k", Values::Bell(1.0, 0.125));
        let parallel = parallel.drawn("beta", Values::Uniform(0.85, 1.0)).holding("decay", &[-1e-3]);
        named.push((format!("{member:?} nearly parallel keys"), parallel));
    }
    // Over a chunk, the first channels' decays are far past f32's range.
    let mixed = [-1000.0, -20.0, -6.0, -1.0, -0.125, -1e-3, 0.0];
    let far_apart = dense(Kda, dtype, 1, 150, [1, 2, sizes[2] - 2, sizes[3]]).holding("decay", &mixed);
    named.push(("channels that decay far apart".into(), far_apart));
    named
}

fn wide_cases(cases: &mut Cases) {
    for member in [Qwen, Kda] {
        cases.small(format!("wide {member:?}"), dense(member, F16, 1, 150, WIDE));
    }
    for (name, case) in hard_gates(F16, WIDE, WIDE) {
        cases.medium(format!("wide, {name}"), case);
    }
    for member in [GatedDelta, Kda, SimpleGla, Gla] {
        cases.medium(format!("wide, {member:?} slow gates"), slow_gates(member, F16, WIDE));
    }
    for (member, dtype) in [(Qwen, F16), (Kda, F16), (Mamba2, F16), (Linear, F32)] {
        let packed = over(member, dtype, &[300], 3, [2, 4, 100, 70]);
        cases.medium(format!("wide, {member:?} packed"), with_offsets(packed, &[0.0, 141.0, 141.0, 290.0]));
        cases.medium(format!("wide, {member:?} [128, 128]"), dense(member, dtype, 1, 133, [1, 2, 128, 128]));
    }
    cases.medium("wide, a long sum", dense(Linear, F32, 1, LONG_SCAN / 4, WIDE).enable("normalize_qk"));
    cases.medium("wide, [256, 512]", dense(GatedDelta, F16, 1, 133, [1, 1, 256, 512]));
    let plain = || stateless(dense(SimpleGla, F16, 1, 150, WIDE));
    let large = plain().set("scale", 1.0 / 1024.0).drawn("k v", Values::Bell(128.0, 32.0));
    cases.medium("wide, a state past f16", large.drawn("q dy", Values::Bell(0.0, 1.0 / 64.0)));
    let small = plain().set("scale", 1024.0).drawn("k v", Values::Bell(0.0, 1.0 / 4096.0));
    cases.medium("wide, a state under f16", small.drawn("q", Values::Bell(0.0, 16.0)));
}

/// Without the delta rule, heads that share their keys in groups of four or more have a backward pass of their own.
fn group_cases(cases: &mut Cases) {
    const GROUP: Sizes = [1, 4, 64, 40];
    for sizes in [[2, 8, 128, 64], [1, 4, 96, 136], [1, 5, 40, 72], [2, 8, 21, 67]] {
        cases.medium(format!("group {sizes:?}"), dense(Mamba2, BF16, 2, 300, sizes));
    }
    cases.small("group, two spans", dense(Mamba2, BF16, 1, 150, [1, 4, 16, 8]));
    cases.medium("group, whole spans", stateless(dense(Mamba2, BF16, 2, 256, [1, 4, 128, 64])));
    // Enough groups that a block takes all the heads of one, and has several jobs.
    cases.medium("group, many", dense(Mamba2, BF16, 2, 260, [36, 144, 64, 40]));
    let packed = with_offsets(over(Mamba2, BF16, &[700], 4, GROUP), &[0.0, 130.0, 130.0, 386.0, 690.0]);
    cases.medium("group, packed", packed.edit("skip dskip", |skip| skip.shape[1] = 40));
    cases.medium("group, no gates", dense(Linear, BF16, 1, 300, GROUP).set("scale", -0.5));
    cases.medium("group, slow gates", slow_gates(SimpleGla, BF16, GROUP));
    let usual = || dense(SimpleGla, BF16, 1, 300, GROUP);
    let with_beta = usual().variable("beta", &[1, 300, 4]).holding("beta", &[0.0, 0.5, 1.0]).set("delta_rule", 0.0);
    cases.medium("group, some writes of strength 0", with_beta);
    cases.medium("group, a decay above 1", usual().drawn("decay", Values::Bell(0.0, 0.125)));
    for (name, case) in hard_gates(BF16, GROUP, GROUP).into_iter().filter(|(name, _)| name.starts_with("SimpleGla")) {
        cases.medium(format!("group, {name}"), case);
    }
}

/// Inputs on which other implementations have gone wrong.
fn hazard_cases(cases: &mut Cases) {
    let counting: Vec<_> = (0..130).map(f64::from).collect();
    let halving: Vec<_> = (1..=130).map(|step| 1.0 - 0.5f64.powi(step)).collect();
    for dtype in FLOATS {
        let no_decay = || ones(GatedDelta, dtype, 130).holding("decay", &[0.0]).forward_alone();
        cases.small("no decay", no_decay().holding("beta", &[1.0]).holding("v", &counting).expecting("y", &counting));
        cases.small("no decay, beta 0.5", no_decay().holding("beta", &[0.5]).expecting("y", &halving));
        for g in [-20.0, -1000.0] {
            let strong = ones(GatedDelta, dtype, 130).holding("decay", &[g]).holding("beta", &[0.5]);
            cases.small(format!("a decay of {g}"), strong.expecting("y dv", &[0.5]).cancelling("ddecay", 1e-2));
        }
        for (name, case) in hard_gates(dtype, TILES, [1, 4, 32, 16]) {
            cases.small(name, case);
        }
        for member in [GatedDelta, Kda, SimpleGla, Gla] {
            cases.medium(format!("{member:?} slow gates"), slow_gates(member, dtype, TILES));
        }

        let mut packed = over(Mamba2, dtype, &[73], 2, [1; 4]).forward_alone().without("decay_bias skip");
        packed.settings.remove("softplus");
        let expected = (1..=3).map(|step| (8.0, step)).chain((1..=70).map(|step| (1.0, step)));
        let expected: Vec<_> = expected.map(|(state, step)| state * (-0.01 * f64::from(step)).exp()).collect();
        let packed = (with_offsets(packed, &[0.0, 3.0, 73.0]).holding("v", &[0.0]).holding("q decay", &[1.0]))
            .typed("decay_rate", F32)
            .holding("decay_rate", &[-0.01])
            .holding("state", &[8.0, 1.0]);
        cases.small("a sequence that starts in mid-chunk", packed.expecting("y", &expected));
    }
    let large = stateless(dense(SimpleGla, F16, 1, 70, [1, 1, 64, 16])).forward_alone().set("scale", 1.0 / 1024.0);
    cases.small("a state past f16", large.holding("k v", &[128.0]).holding("q", &[1.0 / 64.0]));
    cases.small("later tokens change no earlier bits", Case::custom("gated_scan", |stream| is_causal(stream, 16)));
    cases.medium(
        "wide, later tokens change no earlier bits",
        Case::custom("gated_scan", |stream| is_causal(stream, 32)),
    );
}

fn is_causal(stream: &Stream, width: usize) -> Result<(), Failure> {
    const LENGTH: usize = 48;
    const KEPT: usize = 21;
    let outputs = |dtype, gate_width: usize, later: f32| {
        let tensor = |axes: &[usize], size: f32, mean: f32| {
            let width: usize = axes.iter().product();
            let wave = |at: usize| mean + size * (at as f32 * if at < KEPT * width { 0.7 } else { later }).sin();
            let values: Vec<_> = (0..LENGTH * width).map(wave).collect();
            let mut tensor = Tensor::empty(stream, dtype, &[&[1, LENGTH], axes].concat())?;
            let exact = Tensor::from_slice(stream, tensor.shape(), &values)?;
            ops::CopyInto::new(exact.view(), tensor.view_mut()).run(stream).map(|()| tensor)
        };
        let (x, beta) = (tensor(&[1, width], 1.0, 0.0)?, tensor(&[1], 0.5, 0.5)?);
        let decay = tensor(&[1, gate_width][..1 + usize::from(gate_width > 1)], 2.0, -2.0)?;
        let op = ops::GatedScan::new(x.view(), x.view(), x.view()).normalize_qk(true).per_channel(gate_width > 1);
        let mut y = Tensor::empty(stream, dtype, x.shape())?;
        op.decay(decay.view()).beta(beta.view()).forward(y.view_mut()).run(stream)?;
        y.to_f32_vec()
    };
    for (dtype, gate_width) in FLOATS.into_iter().flat_map(|dtype| [(dtype, 1), (dtype, width)]) {
        let (first, second) = (outputs(dtype, gate_width, 0.7)?, outputs(dtype, gate_width, 1.9)?);
        if first[..KEPT * width] != second[..KEPT * width] || first == second {
            return Err(Failure::Wrong(format!("in {dtype}, outputs changed other than from the changed token on")));
        }
    }
    Ok(())
}

fn step(member: Member, dtype: DType, slots: &[f64], length: usize, sizes: Sizes) -> Case {
    let scan = dense(member, dtype, slots.len(), length, sizes).forward_alone();
    let pool = [&[5], &scan.shape("state")[1..]].concat();
    let case = Case { op: "gated_step", ..scan.without("state final_state") };
    case.with(Role::InPlace, "states", &pool).typed("states", F32).indices(
        "slots",
        &[slots.len()],
        Values::given(slots),
    )
}

fn step_cases(cases: &mut Cases) {
    cases.standard(|dtype| step(Qwen, dtype, &[3.0, 0.0], 1, TILES));
    for member in MEMBERS {
        cases.small(format!("{member:?}"), step(member, BF16, &[4.0, 1.0, 2.0], 1, TILES));
        cases.small(format!("{member:?} three tokens"), step(member, F32, &[4.0, 1.0], 3, ODD));
        cases.medium(format!("{member:?} [128, 128]"), step(member, BF16, &[4.0, 1.0], 2, [2, 4, 128, 128]));
    }
    cases.medium("[256, 512]", step(GatedDelta, BF16, &[2.0], 1, [1, 1, 256, 512]));
    let usual = |slots: &[f64]| step(GatedDelta, BF16, slots, 2, TILES);
    cases.small("states in 16 bits", usual(&[1.0, 2.0]).typed("states", BF16));
    cases.small("i64 slots", usual(&[1.0, 2.0]).typed("slots", DType::I64));
    cases.small("padding", usual(&[-1.0, 2.0, -1.0]));
    cases.small("no entries", usual(&[]));
    cases.small("no slots", usual(&[0.0; 5]).without("slots"));
    cases.small("no slots, and a larger pool", usual(&[0.0; 4]).without("slots").refused_for("states"));
    for bad in [5.0, 2e9] {
        cases.small(format!("a slot of {bad}"), usual(&[1.0, bad]).demand(Demand::Fault("slots")));
    }
    cases.small("some new sequences", usual(&[1.0, 2.0, 0.0]).indices("is_new", &[3], Values::given(&[0.0, 1.0, 0.0])));
    let no_tokens = step(Delta, BF16, &[1.0], 0, TILES).indices("is_new", &[1], Values::given(&[1.0]));
    cases.small("a new sequence of no tokens", no_tokens.refused_for("q"));
    cases.in_each_dtype("a reused slot", |dtype| {
        let mut case = step(Delta, dtype, &[3.0], 1, [1; 4]).indices("is_new", &[1], Values::given(&[1.0]));
        case.settings.remove("normalize_qk");
        let case = case.drawn("states", Values::Bell(0.0, 1.0).patched(f64::NAN, 3..4)).holding("q k", &[1.0]);
        case.holding("v", &[4.0]).holding("beta", &[0.5]).expecting("y", &[2.0])
    });
    cases.wrong_shapes(&usual(&[1.0, 2.0]), "slots states y");
    cases.small("a state of its own", usual(&[1.0]).input("state", &[1, 2, 16, 16]).refused_for("state"));
    cases.huge("a pool past 2^31", Case::custom("gated_step", reaches_the_last_slot));
}

fn reaches_the_last_slot(stream: &Stream) -> Result<(), Failure> {
    const SLOTS: usize = 147_456;
    let mut states = Tensor::empty(stream, DType::F32, &[SLOTS, 1, 128, 128])?;
    ops::Fill::new(states.view_mut().narrow(0, SLOTS - 2, 2)?, 2.0).run(stream)?;
    let x = Tensor::full(stream, DType::F32, &[1, 1, 1, 128], 1.0)?;
    let (slots, mut y) = (Tensor::from_slice(stream, &[1], &[SLOTS as i32 - 1])?, x.view().to_tensor()?);
    let scan = ops::GatedScan::new(x.view(), x.view(), x.view()).scale(1.0);
    ops::GatedStep::new(scan).slots(slots.view()).forward(states.view_mut(), y.view_mut()).run(stream)?;
    let last = states.view().narrow(0, SLOTS - 2, 2)?.to_f32_vec()?;
    if y.to_f32_vec()? != [384.0; 128] || last != [[2.0; 128 * 128], [3.0; 128 * 128]].concat() {
        return Err(Failure::Wrong("the last slot was not the one that was read and written".into()));
    }
    Ok(())
}
