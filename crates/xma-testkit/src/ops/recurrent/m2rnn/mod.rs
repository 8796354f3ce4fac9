mod reference;

use super::pieces;
use super::sequences::{self, LONG_SCAN, clipped, stateless, with_offsets};
use crate::cases::PAST_GRID_LIMIT;
use crate::ops::prelude::*;
use crate::random::Random;

pub const OP: Op = Op { reference: reference::reference, run: |call| pieces::run(call, run), cases };

/// The heads of q, k, v, the weight and the forget gate.
type Heads = [usize; 5];

/// As in the paper: one query and one key for all heads.
const fn shared(heads: usize) -> Heads {
    [1, 1, heads, heads, heads]
}

fn empty(dtype: DType) -> Case {
    Case::new("m2rnn", dtype, Accuracy::OfInputs)
}

/// The weight's norm is about 1, so that rounding errors do not grow along the scan.
fn over(dtype: DType, tokens: &[usize], sequences: usize, heads: Heads, [key, value]: [usize; 2]) -> Case {
    let (most, per_token) = (heads.into_iter().fold(1, usize::max), |rest: &[usize]| [tokens, rest].concat());
    (empty(dtype).variable("q", &per_token(&[heads[0], key])))
        .variable("k", &per_token(&[heads[1], key]))
        .variable("v", &per_token(&[heads[2], value]))
        .variable("weight", &[heads[3], value, value])
        .variable("forget", &per_token(&[heads[4]]))
        .variable("state", &[sequences, most, key, value])
        .result("y", &per_token(&[most, value]))
        .result("final_state", &[sequences, most, key, value])
        .drawn("q k state", Values::Bell(0.0, 0.5))
        .drawn("weight", Values::Bell(0.0, 0.5 / (value as f64).sqrt()))
        .drawn("forget", Values::Uniform(0.0, 1.0))
}

pub fn dense(dtype: DType, batch: usize, length: usize, heads: Heads, sizes: [usize; 2]) -> Case {
    over(dtype, &[batch, length], batch, heads, sizes)
}

fn packed(dtype: DType, tokens: usize, offsets: &[f64], heads: Heads, sizes: [usize; 2]) -> Case {
    with_offsets(over(dtype, &[tokens], offsets.len() - 1, heads, sizes), offsets)
}

fn cases(cases: &mut Cases) {
    let files: &[(&str, &[u8])] =
        golden!["m2rnn/dense", "m2rnn/dense_clipped", "m2rnn/packed", "m2rnn/packed_clipped", "m2rnn/paper_heads"];
    cases.golden(files, empty);
    cases.standard(|dtype| dense(dtype, 2, 3, [1, 2, 2, 2, 2], [16, 16]));
    cases.small("paper heads", clipped(dense(BF16, 1, 35, shared(2), [64, 16])));
    // The first are tensor-core tiles and the second are not, which a backend may run by different kernels.
    for sizes in [[16, 16], [9, 5]] {
        option_cases(cases, sizes);
        let build = |dtype, tokens: &[usize], sequences| over(dtype, tokens, sequences, shared(2), sizes);
        sequences::packed_cases(cases, &format!("{sizes:?}"), &build);
        pieces::cases(cases, &format!("{sizes:?}"), &build);
        for dtype in FLOATS {
            let offsets = [0., 31., 64., 96., 97., 160., 225., 226., 227., 420.];
            cases.medium(
                format!("{sizes:?} packed, around checkpoints"),
                clipped(packed(dtype, 470, &offsets, shared(2), sizes)),
            );
        }
    }
    size_cases(cases);
    refusals(cases);
    cases.properties(30, random_case);
    let tiled = &["q", "k", "v", "forget", "y", "dy", "dq", "dk", "dv", "dforget"];
    let wide = stateless(dense(BF16, 3, 64, shared(16), [16, 16]));
    cases.huge("past 2^31", wide.demand(Demand::Tiled(43_700, tiled)));
    let tiled = &["q", "k", "v", "forget", "y", "state", "final_state"];
    let forward = dense(BF16, 3, 1, shared(16), [64, 16]).without("dy dq dk dv dforget dweight dstate dfinal_state");
    cases.huge("states past 2^31", forward.demand(Demand::Tiled(43_700, tiled)));
}

fn option_cases(cases: &mut Cases, sizes: [usize; 2]) {
    let (usual, named) = (|dtype| dense(dtype, 2, 5, shared(2), sizes), |name: &str| format!("{sizes:?} {name}"));
    cases.in_each_dtype(named("clipped"), |dtype| clipped(usual(dtype)));
    cases.small(named("a negative limit"), usual(BF16).set("gradient_clipping", -0.5));
    cases.small(named("a limit of zero"), usual(BF16).set("gradient_clipping", 0.0));
    cases.in_each_dtype(named("no state"), |dtype| stateless(usual(dtype)));
    cases.small(named("only a final state"), usual(BF16).without("state dfinal_state"));
    cases.small(named("a frozen weight"), usual(BF16).without("dweight dstate"));
    cases.small(named("forward alone"), usual(BF16).without("dy dq dk dv dforget dweight dstate dfinal_state"));
    cases.small(named("no checkpoints"), dense(BF16, 1, 34, shared(1), sizes).enable("nothing_saved"));
    cases.in_each_dtype(named("adding to dweight"), |dtype| usual(dtype).adding_to("dweight"));
    cases.in_each_dtype(named("f32 beside the tokens"), |dtype| {
        usual(dtype)
            .typed("weight dweight forget dforget state dstate final_state dfinal_state", F32)
            .adding_to("dweight")
    });
    cases.medium(named("f32 results"), usual(BF16).typed("dweight final_state dfinal_state", F32));
    cases.medium(
        named("16 bits beside f32 tokens"),
        usual(F32).typed("weight dforget state", BF16).typed("forget dstate", F16),
    );
    cases.small(named("gates of 0, 1 and beyond"), usual(BF16).holding("forget", &[0.0, 1.0, 1.25, -0.25, 0.5]));
    for dtype in FLOATS {
        let saturated = usual(dtype).holding("k v", &[300.0, -300.0, 300.0]).forward_alone();
        cases.medium(named("k times v past f16"), saturated);
    }
    // Each step moves the state by less than bf16 can show.
    let slow = dense(BF16, 1, 600, shared(1), sizes).typed("forget dforget", F32).holding("forget", &[0.9995]);
    cases.medium(
        named("a state that changes slowly"),
        slow.holding("state", &[1.0]).holding("k", &[1.0]).holding("v", &[-2.0]).holding("weight", &[0.0]),
    );
    for heads in [[4, 4, 4, 4, 4], [4, 1, 2, 1, 2], [1, 4, 1, 2, 1], [1, 1, 1, 4, 1], [2, 2, 1, 1, 4]] {
        cases.in_each_dtype(named(&format!("heads {heads:?}")), |dtype| dense(dtype, 2, 3, heads, sizes));
    }
    for heads in [shared(85), [5, 17, 85, 1, 85], [2, 2, 14, 7, 14], [2, 3, 6, 6, 1], [1, 2, 32, 2, 16]] {
        for dtype in [F32, BF16] {
            cases.medium(named(&format!("heads {heads:?}")), clipped(dense(dtype, 2, 35, heads, sizes)));
        }
    }
    for length in [0, 1, 15, 16, 17, 31, 32, 33, 64, 65] {
        cases.in_each_dtype(named(&format!("length {length}")), |dtype| {
            dense(dtype, 1, length, shared(2), sizes).when(length == 1, |case| case.cancelling("dforget", 1.0))
        });
    }
    cases.small(named("an empty batch"), dense(BF16, 0, 5, shared(2), sizes));
    for dtype in FLOATS {
        cases.medium(
            named("a long scan"),
            clipped(dense(dtype, 1, LONG_SCAN, shared(2), sizes)).drawn("forget", Values::Uniform(0.5, 1.0)),
        );
    }
}

fn size_cases(cases: &mut Cases) {
    cases.in_each_dtype("[1, 1]", |dtype| dense(dtype, 3, 9, shared(2), [1, 1]));
    cases.small("[32, 32]", dense(BF16, 1, 4, shared(2), [32, 32]));
    cases.small("[65, 17]", dense(BF16, 1, 4, shared(2), [65, 17]));
    // A GPU's backward pass has helper warps for these.
    cases.small("[64, 64]", clipped(dense(BF16, 1, 21, shared(1), [64, 64])));
    let helped = packed(F16, 1200, &[0., 1100., 1100., 1107., 1190.], shared(2), [70, 50]);
    cases.medium("[70, 50] packed", clipped(helped));
    let tiles = [[32, 16], [48, 16], [64, 16], [128, 16], [256, 16], [16, 32], [48, 48], [64, 32], [64, 64], [16, 128]];
    let odd = [[3, 12], [1, 16], [16, 1], [64, 8], [33, 20], [100, 7], [20, 65]];
    for (index, sizes) in tiles.into_iter().chain(odd).enumerate() {
        for dtype in [BF16, if index % 3 == 0 { F16 } else { F32 }] {
            cases.medium(format!("{sizes:?} two spans"), clipped(dense(dtype, 2, 35, shared(2), sizes)));
        }
    }
    for sizes in [[128, 128], [256, 64], [8, 256], [200, 130], [256, 256]] {
        for dtype in [F32, BF16] {
            cases.medium(format!("{sizes:?}"), dense(dtype, 1, 3, shared(2), sizes));
        }
    }
    cases.medium("[80, 144] two spans", dense(BF16, 1, 34, shared(1), [80, 144]));
    for dtype in FLOATS {
        cases.medium("the paper's layer", stateless(clipped(dense(dtype, 2, 70, shared(12), [64, 16]))));
    }
    // A GPU takes these in segments, to bound the parts of the shared gradients: the simulator both, an H100 the second.
    let offsets = [0., 700., 700., 763., 1290.];
    cases.medium("long, with shared keys", clipped(packed(BF16, 1300, &offsets, shared(13), [64, 2])));
    let offsets = offsets.map(|offset| 9.0 * offset);
    cases.medium("longer, with shared keys", clipped(packed(BF16, 11_700, &offsets, shared(48), [64, 1])));
    // These leave the last round of blocks nearly empty, so the chains take turns: in the simulator, and on an H100.
    for heads in [7, 400] {
        // Positive, since rows of one element would cancel now and then.
        let light =
            stateless(dense(BF16, 1, 2048, [heads; 5], [1, 1])).drawn("q k v weight dy", Values::Uniform(0.25, 1.0));
        cases.medium(format!("long, with {heads} heads"), light);
    }
    cases.medium("many sequences", dense(F32, PAST_GRID_LIMIT, 1, shared(1), [2, 3]));
    cases.medium("many heads", dense(BF16, 1, 2, shared(PAST_GRID_LIMIT), [2, 3]));
    let offsets: Vec<_> = (0..=PAST_GRID_LIMIT).map(|sequence| (sequence / 64) as f64).collect();
    let mostly_empty = |sizes| stateless(packed(BF16, PAST_GRID_LIMIT / 64, &offsets, shared(1), sizes));
    cases.medium("many packed sequences", mostly_empty([2, 3]));
}

fn refusals(cases: &mut Cases) {
    let usual = dense(BF16, 2, 3, shared(4), [16, 16]);
    cases.wrong_shapes(&usual, "k weight state y final_state dy dfinal_state dq dk dv dforget dweight dstate");
    cases.wrong_options(&usual, &[("gradient_clipping", f64::NAN)]);
    cases.small("heads that do not divide", dense(BF16, 2, 3, [1, 3, 4, 4, 4], [16, 16]).refused_for("k"));
    cases.small("v of another dtype", usual.clone().typed("v", F16).refused_for("v"));
    cases.small(
        "a forget gate of another length",
        usual.edit("forget", |forget| forget.shape[1] += 1).refused_for("forget"),
    );
    let float_offsets = packed(BF16, 7, &[0., 7.], shared(2), [16, 16]).typed("cu_seqlens", F32);
    cases.small("float offsets", float_offsets.refused_for("cu_seqlens"));
}

fn random_case(random: &mut Random, dtype: DType) -> Case {
    let sizes = random.pick(&[[16, 16], [9, 5], [64, 16], [32, 32], [33, 20]]);
    let heads = sequences::random_heads(random);
    let case = sequences::random_case(random, dtype, &|dtype, tokens, count| over(dtype, tokens, count, heads, sizes));
    case.when(random.coin(), clipped)
        .when(random.coin(), |case| case.adding_to("dweight"))
        .when(random.coin(), |case| case.enable("nothing_saved"))
}
