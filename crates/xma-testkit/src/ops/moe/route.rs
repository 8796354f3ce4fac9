use crate::cases::PAST_GRID_LIMIT;
use crate::ops::norm::softmax::{MASKED, softmax, softmax_gradient};
use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, dot, with_width};

pub const OP: Op = Op { reference, run, cases };

/// A case's way of routing.
pub struct Router<'a> {
    top_k: usize,
    is_sigmoid: bool,
    renormalize: bool,
    scale: f64,
    bias: Option<&'a [f64]>,
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

impl<'a> Router<'a> {
    /// `prefix` comes before the names of the scale and the bias.
    pub fn new(given: &'a Given<'_>, top_k: usize, prefix: &str) -> Self {
        Self {
            top_k,
            is_sigmoid: given.case.choice("scoring") == Some("sigmoid"),
            renormalize: given.case.number("renormalize") != Some(0.0),
            scale: given.case.number(&format!("{prefix}scale")).unwrap_or(1.0),
            bias: given.optional(&format!("{prefix}bias")),
        }
    }

    pub fn choose(&self, logits: &[f64]) -> Vec<usize> {
        let rank = |expert: usize| {
            let score = self.bias.map_or(logits[expert], |bias| sigmoid(logits[expert]) + bias[expert]);
            (score.is_nan(), if score.is_nan() { 0.0 } else { score })
        };
        let mut experts: Vec<_> = (0..logits.len()).collect();
        experts.sort_by(|&first, &second| rank(second).partial_cmp(&rank(first)).expect("no rank is NaN"));
        experts.truncate(self.top_k);
        experts
    }

    /// The weights, and the logits' gradient given theirs.
    pub fn weigh(&self, logits: &[f64], experts: &[usize], dweights: &[f64]) -> (Vec<f64>, Vec<f64>) {
        let chosen = |all: &[f64]| experts.iter().map(|&expert| all[expert]).collect::<Vec<_>>();
        let spread = |chosen: &[f64]| {
            let mut all = vec![0.0; logits.len()];
            experts.iter().zip(chosen).for_each(|(&expert, value)| all[expert] = *value);
            all
        };
        let (weights, dlogits) = match (self.is_sigmoid, self.renormalize) {
            (false, true) => {
                let weights = softmax(&chosen(logits), 1.0).0;
                let dlogits = spread(&softmax_gradient(&weights, dweights));
                (weights, dlogits)
            }
            (false, false) => {
                let scores = softmax(logits, 1.0).0;
                (chosen(&scores), softmax_gradient(&scores, &spread(dweights)))
            }
            (true, renormalize) => {
                let scores: Vec<_> = chosen(logits).into_iter().map(sigmoid).collect();
                let sum = if renormalize { scores.iter().sum::<f64>() + 1e-20 } else { 1.0 };
                let through_sum = if renormalize { dot(&scores, dweights) / sum } else { 0.0 };
                let gradient = |(x, dweight): (f64, &f64)| sigmoid(x) * sigmoid(-x) * (dweight - through_sum) / sum;
                let gradients: Vec<_> = chosen(logits).into_iter().zip(dweights).map(gradient).collect();
                (scores.iter().map(|score| score / sum).collect(), spread(&gradients))
            }
        };
        [weights, dlogits].map(|values| values.into_iter().map(|value| self.scale * value).collect()).into()
    }
}

/// Every way of scoring but the default one, with a name.
pub fn scorings(case: &Case) -> [(&'static str, Case); 3] {
    let sigmoids = case.clone().choose("scoring", "sigmoid");
    [
        ("a softmax over all", case.clone().set("renormalize", 0.0)),
        ("plain sigmoids", sigmoids.clone().set("renormalize", 0.0)),
        ("renormalised sigmoids", sigmoids),
    ]
}

fn reference(given: &Given<'_>) -> Arrays {
    let (logits, count, top_k) = (given.get("logits"), given.case.width("logits"), given.case.width("experts"));
    let dweights = given.or_zeros("dweights", logits.len() / count * top_k);
    let router = Router::new(given, top_k, "");
    let (mut all_experts, mut all_weights, mut dlogits) = (Vec::new(), Vec::new(), vec![0.0; logits.len()]);
    for (token, (logits, dlogits)) in logits.chunks(count).zip(dlogits.chunks_mut(count)).enumerate() {
        let (experts, own) = (router.choose(logits), token * top_k..(token + 1) * top_k);
        let (weights, gradients) = router.weigh(logits, &experts, &dweights[own.clone()]);
        dlogits.copy_from_slice(&gradients);
        let is_bad = |expert: &f64| !(0.0..count as f64).contains(expert);
        if given.optional("experts").is_some_and(|experts| experts[own].iter().any(is_bad)) {
            dlogits.fill(f64::NAN);
        }
        all_experts.extend(experts.into_iter().map(|expert| expert as f64));
        all_weights.extend(weights);
    }
    arrays([("experts", all_experts), ("weights", all_weights), ("dlogits", dlogits)])
}

fn run(call: &Call<'_>) -> Result<()> {
    Passes::of(call).or("top_k", call.case.width("experts") as f64).run()
}

/// The logits are not centred, which keeps them out of the test by differences: in 16 bits many are tied.
fn case(dtype: DType, shape: &[usize], top_k: usize) -> Case {
    let chosen = with_width(shape, top_k);
    (Case::new("route", dtype, Accuracy::OfInputs).variable("logits", shape).drawn("logits", Values::Bell(0.125, 1.0)))
        .output("experts", &chosen)
        .typed("experts", DType::I32)
        .result("weights", &chosen)
}

fn cases(cases: &mut Cases) {
    let usual = |dtype| case(dtype, &[3, 5, 16], 3);
    cases.standard(usual);
    cases.amend("dweights Constant", |case| case.cancelling("dlogits", 0.1));
    cases.small("smooth", usual(F32).drawn("logits", Values::Bell(0.0, 1.0)));
    cases.small("f32 weights", usual(BF16).typed("weights dweights", F32));
    cases.medium("a bf16 gradient", usual(F32).typed("dlogits", BF16));
    for (count, top_k) in [(1, 1), (8, 1), (8, 8), (65, 4), (40, 35), (600, 9)] {
        cases.in_each_dtype(format!("{top_k} of {count}"), |dtype| {
            case(dtype, &[9, count], top_k).when(top_k == 1, |case| case.cancelling("dlogits", 1.0))
        });
    }
    for (count, top_k) in
        [(3, 2), (32, 4), (33, 2), (64, 8), (85, 6), (128, 8), (256, 8), (513, 16), (130, 130), (5000, 3)]
    {
        for dtype in [F32, BF16] {
            cases.medium(format!("{top_k} of {count}"), case(dtype, &[67, count], top_k));
        }
    }
    let smooth = usual(F32).drawn("logits", Values::Bell(0.0, 1.0));
    let spoilt = usual(BF16).drawn("logits", Values::Bell(0.0, 1.0).patched(f64::NAN, 21..22));
    let far = case(F32, &[1, 4], 3).forward_alone().holding("logits", &[MASKED, 200.0, -200.0, 0.0]);
    let kinds = [("smooth", smooth.clone()), ("bf16", usual(BF16)), ("a NaN logit", spoilt), ("far apart", far)];
    for (kind, case) in kinds.into_iter().chain([("wide", case(F32, &[9, 130], 35))]) {
        for (name, case) in scorings(&case) {
            cases.small(format!("{name}, {kind}"), case.set("scale", 2.5));
        }
    }
    cases.small("a scale", smooth.clone().set("scale", -0.5));
    let closed = case(F32, &[2, 4], 3).forward_alone().holding("logits", &[MASKED]).expecting("weights", &[0.0]);
    cases.small("every expert masked", closed.clone());
    cases.small("every sigmoid 0", closed.choose("scoring", "sigmoid"));
    let biased = smooth.input("bias", &[16]).drawn("bias", Values::Bell(0.0, 0.25));
    cases.small("a bias with a softmax", biased.clone().refused_for("scoring"));
    let biased = biased.choose("scoring", "sigmoid");
    cases.small("a bias", biased.clone());
    cases.small("a strided bf16 bias", biased.clone().typed("bias", BF16).laid_out("bias", Layout::Spaced));
    cases.wrong_shapes(&biased, "bias");
    cases.small("one token without an axis", case(BF16, &[16], 3));
    cases.small("no tokens", case(BF16, &[2, 0, 16], 3));
    cases.medium("many tokens", case(F32, &[PAST_GRID_LIMIT, 8], 3));
    for logits in [&[1.5][..], &[0.0, -0.0], &[-0.0, 0.0], &[-3e38], &[3e38]] {
        let tied = usual(BF16).holding("logits", logits).expecting("experts", &[0.0, 1.0, 2.0]);
        cases.small(format!("ties of {:?}", logits.iter().map(|logit| format!("{logit:e}")).collect::<Vec<_>>()), tied);
    }
    let masked = case(BF16, &[4, 4], 3).holding("logits", &[MASKED, 0.5, MASKED, 1.0]);
    cases.small("masked experts", masked.expecting("experts", &[3.0, 1.0, 0.0]));
    for (name, places) in [("a NaN logit", 21..22), ("a token of NaN", 16..32)] {
        for nan in [f64::NAN, -f64::NAN] {
            let spoilt = usual(BF16).drawn("logits", Values::Bell(0.0, 1.0).patched(nan, places.clone()));
            cases.small(format!("{name} of sign {}", 1f64.copysign(nan)), spoilt);
        }
    }
    for expert in [4.0, -1.0, 2e9] {
        let experts = Values::given(&[3.0, 1.0]).patched(expert, 3..4);
        let bad = case(BF16, &[3, 4], 2).without("experts weights").indices("experts", &[3, 2], experts);
        let bad = bad.holding("logits", &[0.0, 0.5, -1.0, 1.0]).demand(Demand::Fault("experts"));
        cases.small(format!("an expert of {expert}"), bad);
    }
    cases.wrong_shapes(&usual(BF16).set("top_k", 3.0), "experts weights dweights dlogits");
    cases.wrong_options(&usual(BF16), &[("top_k", 0.0), ("top_k", 17.0), ("scale", f64::NAN)]);
    cases.properties(12, |random, dtype| {
        let count = random.width();
        case(dtype, &random.shape(count), random.between(2, 9))
    });
    let tiled = Demand::Tiled(16 * HUGE_REPEATS, &["logits", "dlogits", "experts", "weights", "dweights"]);
    cases.huge("past 2^31", case(BF16, &[3, 256], 4).demand(tiled));
}
