use crate::cases::PAST_GRID_LIMIT;
use crate::ops::HUGE_REPEATS;
use crate::ops::prelude::*;

pub const OP: Op = Op { reference, run, cases };

const USUAL_SHAPE: [usize; 4] = [2, 5, 3, 32];

/// Turns `x`, whose heads have `dim` elements, by the case's positions and options.
pub(crate) fn turned(given: &Given<'_>, x: &[f64], dim: usize, direction: f64) -> Vec<f64> {
    let (case, positions, frequencies) = (given.case, given.get("positions"), given.optional("frequencies"));
    let pairs = case.number("rotary_dim").map_or(frequencies.map_or(dim / 2, <[f64]>::len), |size| size as usize / 2);
    let (theta, mut y) = (case.number("theta").unwrap_or(10000.0), x.to_vec());
    for (row, head) in y.chunks_mut(dim).enumerate() {
        for pair in 0..pairs {
            let frequency = frequencies.map_or(theta.powf(-(pair as f64) / pairs as f64), |given| given[pair]);
            let (sin, cos) = (direction * positions[row * dim * positions.len() / x.len()] * frequency).sin_cos();
            let (a, b) = if case.enabled("interleaved") { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            (head[a], head[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
    }
    y
}

fn reference(given: &Given<'_>) -> Arrays {
    let (x, dim) = (given.get("x"), given.case.width("x"));
    arrays([("y", turned(given, x, dim, 1.0)), ("dx", turned(given, &given.or_zeros("dy", x.len()), dim, -1.0))])
}

pub(crate) fn rotary<'a>(call: &Call<'a>) -> ops::Rotary<'a> {
    let rotary = ops::Rotary::new(call.input("positions"))
        .frequencies(call.optional("frequencies"))
        .rotary_dim(call.case.number("rotary_dim").map(|size| size as usize))
        .interleaved(call.case.enabled("interleaved"));
    call.case.number("theta").map_or(rotary, |theta| rotary.theta(theta))
}

fn empty(dtype: DType) -> Case {
    Case::new("rope", dtype, Accuracy::OfResult)
}

fn case(dtype: DType, shape: &[usize]) -> Case {
    let case = empty(dtype).variable("x", shape).result("y", shape);
    case.indices("positions", &shape[..shape.len() - 2], Values::Integers(0, 5000))
}

fn with_frequencies(case: Case, pairs: usize) -> Case {
    case.input("frequencies", &[pairs]).typed("frequencies", F32).drawn("frequencies", Values::Uniform(0.0, 1.0))
}

fn cases(cases: &mut Cases) {
    let usual = case(BF16, &USUAL_SHAPE);
    cases.golden(golden!["rope/halves", "rope/partial"], empty);
    cases.standard(|dtype| with_frequencies(case(dtype, &USUAL_SHAPE), 16));
    cases.in_each_dtype("another theta", |dtype| case(dtype, &USUAL_SHAPE).set("theta", 500_000.0));
    cases.in_each_dtype("interleaved", |dtype| case(dtype, &USUAL_SHAPE).enable("interleaved"));
    cases.small("part of a head", usual.clone().set("rotary_dim", 16.0));
    cases.small("part of an odd head", case(BF16, &[4, 85, 13]).set("rotary_dim", 6.0));
    cases.small("as many pairs as frequencies", with_frequencies(usual.clone(), 5));
    cases.small("one token without an axis", case(BF16, &[3, 32]));
    cases.small("no tokens", case(BF16, &[2, 0, 3, 32]));
    cases.small("shared positions", usual.clone().laid_out("positions", Layout::Broadcast));
    cases.medium("an f32 result", usual.clone().typed("y dx", F32));
    let late =
        case(BF16, &[2, 1, 2]).forward_alone().holding("x", &[1.0, 0.0]).holding("positions", &[257.0, 131071.0]);
    cases.small(
        "positions that bf16 lacks",
        late.expecting("y", &[0.819305529, -0.573357175, -0.817983499, -0.575241684]),
    );
    let far = case(F32, &USUAL_SHAPE).typed("positions", DType::I64);
    let far = far.drawn("positions", Values::Integers(-1 << 26, 1 << 26));
    cases.small("far and negative positions", far.clone());
    cases.small("far positions with frequencies", with_frequencies(far, 16));
    cases.medium("many tokens", case(BF16, &[PAST_GRID_LIMIT, 1, 2]));
    cases.medium("heads that share their angles", case(BF16, &[1100, 37, 128]).forward_alone());
    cases.wrong_shapes(&usual, "positions y dy dx");
    cases.wrong_shapes(&with_frequencies(usual.clone(), 16), "frequencies");
    cases.small("bf16 frequencies", usual.clone().input("frequencies", &[16]).refused_for("frequencies"));
    cases.small("an odd head", case(BF16, &[4, 2, 7]).refused_for("rotary_dim"));
    let options = [("theta", 0.0), ("theta", f64::NAN), ("rotary_dim", 0.0), ("rotary_dim", 7.0), ("rotary_dim", 34.0)];
    cases.wrong_options(&usual, &options);
    cases.properties(12, |random, dtype| {
        let (dim, heads) = (random.width(), random.between(1, 9));
        let pairs = if random.coin() { dim / 2 } else { random.between(1, dim / 2) };
        (case(dtype, &[random.shape(heads), vec![dim]].concat()).set("rotary_dim", 2.0 * pairs as f64))
            .when(random.coin(), |case| case.enable("interleaved"))
            .when(random.coin(), |case| with_frequencies(case, pairs))
    });
    let tiled = Demand::Tiled(HUGE_REPEATS, &["x", "positions", "y", "dy", "dx"]);
    cases.huge("past 2^31", case(BF16, &[3, 32, 128]).demand(tiled));
}
