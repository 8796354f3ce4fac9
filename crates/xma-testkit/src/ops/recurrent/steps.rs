//! The steps of the convolution, the RNN, the GRU and M2RNN. Each one's reference is its scan's, on the named slots.

use xma_core::{Stream, Tensor, View, ViewMut};

use super::sequences::{each, is_weight};
use super::{causal_conv1d, gru, m2rnn, rnn};
use crate::Failure;
use crate::case::Role;
use crate::cases::PAST_GRID_LIMIT;
use crate::ops::prelude::*;
use crate::ops::{ending_in, expect_rows};

pub const CAUSAL_CONV1D: Op = Op { reference: convolution_reference, run, cases: convolution_cases };
pub const RNN: Op = Op { reference: |given| reference(&rnn::OP, given), run, cases: rnn_cases };
pub const GRU: Op = Op { reference: |given| reference(&gru::OP, given), run, cases: gru_cases };
pub const M2RNN: Op = Op { reference: |given| reference(&m2rnn::OP, given), run, cases: m2rnn_cases };

/// Without any, the pool is the batch.
pub(super) fn slots_of(given: &Given<'_>) -> Vec<f64> {
    let in_order = || (0..given.case.shape("states")[0]).map(|slot| slot as f64).collect();
    given.arrays.get("slots").cloned().unwrap_or_else(in_order)
}

/// Runs `scan` from the entries' initial states. It returns `y` and the final states.
fn pooled(given: &Given<'_>, scan: impl FnOnce(Vec<f64>) -> [Vec<f64>; 2]) -> Arrays {
    let (mut states, shape) = (given.get("states").to_vec(), given.case.shape("states"));
    let (len, slots) = (shape[1..].iter().product::<usize>(), slots_of(given));
    let place = |entry: usize| {
        let slot = (0.0..shape[0] as f64).contains(&slots[entry]).then_some(slots[entry] as usize)?;
        Some(slot * len..(slot + 1) * len)
    };
    let is_new = given.or_zeros("is_new", slots.len());
    let before =
        |entry| place(entry).filter(|_| is_new[entry] == 0.0).map_or(vec![0.0; len], |own| states[own].to_vec());
    let [mut y, after] = scan((0..slots.len()).flat_map(before).collect());
    let outputs = y.len() / slots.len().max(1);
    for entry in 0..slots.len() {
        match place(entry) {
            Some(own) => states[own].copy_from_slice(&after[entry * len..][..len]),
            None => y[entry * outputs..][..outputs].fill(0.0),
        }
    }
    arrays([("y", y), ("states", states)])
}

fn scanned(scan: &Op, given: &Given<'_>, state: Vec<f64>) -> [Vec<f64>; 2] {
    let mut given = given.clone();
    given.arrays.insert("state".into(), state);
    let mut results = (scan.reference)(&given);
    ["y", "final_state"].map(|name| results.remove(name).expect("a recurrence has it"))
}

fn reference(scan: &Op, given: &Given<'_>) -> Arrays {
    pooled(given, |before| scanned(scan, given, before))
}

/// A longer history is that of a wider convolution, whose oldest taps are zeros.
fn convolution_reference(given: &Given<'_>) -> Arrays {
    let (width, wider) = (given.case.width("weight"), given.case.width("states") + 1);
    let case = given.case.clone().edit("weight", |weight| weight.shape[1] = wider);
    let weight = given.get("weight").chunks(width).flat_map(|taps| [&vec![0.0; wider - width], taps].concat());
    let mut widened = Given { case: &case, arrays: given.arrays.clone() };
    widened.arrays.insert("weight".into(), weight.collect());
    reference(&causal_conv1d::OP, &widened)
}

/// A scan's case as a step's, with the slots given and a pool of at least five.
fn step(op: &'static str, scan: Case, slots: &[f64]) -> Case {
    let state = scan.operand("state").expect("the scan has a state").clone();
    let pool = [&[slots.len().max(5)], &state.shape[1..]].concat();
    let case = Case { op, ..scan.forward_alone().without("state final_state") };
    let case = case.with(Role::InPlace, "states", &pool).typed("states", F32).drawn("states", state.values);
    case.indices("slots", &[slots.len()], Values::given(slots))
}

/// Every slot of a pool of `count`, out of order, but for some padding.
fn shuffled(count: usize) -> Vec<f64> {
    (0..count).map(|entry| if entry % 7 == 5 { -1.0 } else { ((count + 2 - entry) % count) as f64 }).collect()
}

/// Makes a step's case from a dtype, the slots, and the number of tokens.
type Build<'a> = &'a dyn Fn(DType, &[f64], usize) -> Case;

/// What a pool promises, for each kernel that may take it.
fn pool_cases(cases: &mut Cases, label: &str, dtype: DType, build: Build<'_>) {
    let usual = |slots: &[f64]| build(dtype, slots, 2);
    let marked = |case: Case, is_new: &[f64]| case.indices("is_new", &[is_new.len()], Values::given(is_new));
    let mut add = |name: &str, case| cases.small(format!("{label}, {name}"), case);
    for length in [0, 1, 3, 19] {
        add(&format!("length {length}"), build(dtype, &[4.0, 1.0, 2.0], length));
    }
    add("states in bf16", usual(&[1.0, 2.0]).typed("states", BF16));
    add("i64 slots", marked(usual(&[1.0, -1.0, 2.0]), &[0.0, 0.0, 2f64.powi(32)]).typed("slots is_new", DType::I64));
    add("padding", usual(&[-1.0, 2.0, -7.0]));
    add("no entries", usual(&[]));
    add("no slots", usual(&[0.0; 19]).without("slots"));
    add("no slots, and a new sequence", marked(usual(&[0.0; 5]), &[0.0, 0.0, 1.0, 0.0, 0.0]).without("slots"));
    add("no slots, and a larger pool", usual(&[0.0; 4]).without("slots").refused_for("states"));
    add("only padding, and no pool", usual(&[-1.0]).edit("states", |states| states.shape[0] = 0));
    add("a batch of 19", usual(&shuffled(19)));
    for (bad, index) in [(5.0, DType::I32), (2e9, DType::I32), (2f64.powi(32) + 2.0, DType::I64)] {
        add(&format!("a slot of {bad}"), usual(&[1.0, bad]).typed("slots", index).demand(Demand::Fault("slots")));
    }
    add("some new sequences", marked(build(dtype, &[1.0, 2.0, 0.0, -1.0], 11), &[0.0, 1.0, 0.0, 1.0]));
    // Slot 0 is where a kernel might look on behalf of padding.
    let reused = marked(build(dtype, &[3.0, -1.0, 4.0], 1), &[1.0, 0.0, 0.0]).edit("states", |states| {
        states.values = states.values.clone().patched(f64::NAN, 0..states.len() / 5 * 4);
    });
    add("a reused slot of NaN", reused);
    let first = usual(&[]).operands[0].name.clone();
    let garbage = usual(&[-1.0, 2.0]).edit(&first, |tokens| {
        tokens.values = tokens.values.clone().patched(f64::NAN, 0..tokens.len() / 2);
    });
    add("padding that holds NaN", garbage);
}

/// `tiles` fills a kernel's vectors and tiles, `odd` does not, and `tiny` has a few elements in a state.
fn common_cases(cases: &mut Cases, [tiles, odd, tiny]: [Build<'_>; 3]) {
    cases.standard(|dtype| tiles(dtype, &[3.0, 0.0], 1));
    pool_cases(cases, "whole", BF16, tiles);
    pool_cases(cases, "odd", F32, odd);
    cases.small("odd", odd(BF16, &[4.0, -1.0, 1.0], 3));
    for dtype in FLOATS {
        cases.medium("states in f16", tiles(dtype, &[1.0, 2.0], 2).typed("states", F16));
        let weights = if dtype == F32 { BF16 } else { F32 };
        cases.medium(
            "weights of another dtype",
            each(tiles(dtype, &[1.0, 2.0], 2), is_weight, |weight| weight.dtype = weights),
        );
        cases.medium("many entries", tiny(dtype, &shuffled(PAST_GRID_LIMIT), 1));
    }

    let usual = tiles(BF16, &[1.0, 2.0], 2);
    let (first, state) = (usual.operands[0].name.clone(), [&[2], &usual.shape("states")[1..]].concat());
    cases.wrong_shapes(&usual, "slots y");
    cases.small(
        "a pool of other heads",
        usual.clone().edit("states", |states| states.shape[1] += 1).refused_for("states"),
    );
    cases.small("a state of its own", usual.input("state", &state).refused_for("state"));
    let offsets = tiles(BF16, &[1.0], 2).indices("cu_seqlens", &[2], Values::given(&[0.0, 2.0]));
    cases.small("offsets", offsets.refused_for("cu_seqlens"));
    let no_tokens = tiles(BF16, &[1.0], 0).indices("is_new", &[1], Values::given(&[1.0]));
    cases.small("a new sequence of no tokens", no_tokens.refused_for(&first));
}

fn convolution(dtype: DType, slots: &[f64], length: usize, [channels, width, history]: [usize; 3]) -> Case {
    let scan = causal_conv1d::over(dtype, &[slots.len(), length], slots.len(), channels, width);
    step("causal_conv1d_step", scan, slots).edit("states", |states| states.shape[2] = history)
}

fn convolution_cases(cases: &mut Cases) {
    let sized = |sizes| move |dtype, slots: &[f64], length| convolution(dtype, slots, length, sizes);
    common_cases(cases, [&sized([32, 4, 3]), &sized([11, 3, 5]), &sized([3, 2, 1])]);
    let usual = |dtype, length, sizes| convolution(dtype, &[4.0, -1.0, 1.0], length, sizes);
    for sizes in [[32, 4, 4], [11, 4, 3], [32, 1, 0], [32, 1, 1], [32, 8, 7], [12, 9, 8]] {
        cases.in_each_dtype(format!("{sizes:?}"), |dtype| usual(dtype, 2, sizes).typed("states", dtype));
    }
    cases.small("a bad slot with no history", convolution(BF16, &[5.0], 1, [8, 1, 0]).demand(Demand::Fault("slots")));
    cases.small("no bias or activation", Case { settings: [].into(), ..usual(BF16, 1, [32, 4, 3]).without("bias") });
    cases.small("a short history", usual(BF16, 1, [32, 4, 2]).refused_for("states"));
    for dtype in FLOATS {
        cases.medium("a layer", convolution(dtype, &shuffled(9), 1, [3420, 4, 3]).typed("states", dtype));
        cases.medium("a long run", usual(dtype, 70, [300, 4, 4]));
    }
    cases.huge("a pool past 2^31", Case::custom("causal_conv1d_step", convolution_reaches_the_last_slot));
}

/// `heads` has those of each gate's input and weight in turn.
fn cell_cases(cases: &mut Cases, op: &'static str, cell: &rnn::Cell) {
    let sized = |heads: [usize; 6], size| {
        move |dtype, slots: &[f64], length| {
            let empty = Case::new(op, dtype, Accuracy::OfInputs);
            step(op, cell.case(empty, &[slots.len(), length], slots.len(), &heads, size), slots)
        }
    };
    common_cases(cases, [&sized([2; 6], 16), &sized([2; 6], 9), &sized([1; 6], 3)]);
    cases.in_each_dtype("shared heads", |dtype| sized([4, 1, 2, 4, 1, 2], 16)(dtype, &[4.0, 1.0], 2));
    cases.in_each_dtype("a shared input", |dtype| sized([1, 4, 1, 2, 4, 1], 16)(dtype, &[4.0, 1.0], 2));
    cases.small("size 40", sized([2; 6], 40)(BF16, &[4.0, -1.0, 1.0], 3));
    for size in [1, 12, 32, 33, 64, 65, 128, 200, 256] {
        for dtype in [F32, BF16] {
            cases.medium(format!("size {size} in a batch"), sized([3; 6], size)(dtype, &shuffled(19), 3));
        }
    }
    for dtype in FLOATS {
        cases.medium("85 heads", sized([85; 6], 16)(dtype, &shuffled(33), 1));
        let saturated = sized([2; 6], 16)(dtype, &[1.0, 2.0], 2).holding("x", &[6e4, -300.0, 45.0, -6e4, 0.5]);
        cases.medium("saturated", saturated);
    }
    cases.in_each_dtype("one weight in f32", |dtype| sized([2; 6], 16)(dtype, &[1.0, 2.0], 2).typed("weight", F32));
}

fn rnn_cases(cases: &mut Cases) {
    cell_cases(cases, "rnn_step", &rnn::CELL);
    cases.huge("a pool past 2^31", Case::custom("rnn_step", |stream| cell_reaches_the_last_slot(stream, false)));
}

fn gru_cases(cases: &mut Cases) {
    cell_cases(cases, "gru_step", &gru::CELL);
    cases.huge("a pool past 2^31", Case::custom("gru_step", |stream| cell_reaches_the_last_slot(stream, true)));
}

fn m2rnn_cases(cases: &mut Cases) {
    let sized = |heads, sizes| {
        move |dtype, slots: &[f64], length| {
            step("m2rnn_step", m2rnn::dense(dtype, slots.len(), length, heads, sizes), slots)
        }
    };
    common_cases(cases, [&sized([1, 1, 2, 2, 2], [64, 16]), &sized([2; 5], [9, 5]), &sized([1; 5], [2, 3])]);
    cases.in_each_dtype("shared heads", |dtype| sized([4, 2, 1, 2, 1], [16, 16])(dtype, &[4.0, 1.0], 2));
    cases.in_each_dtype("several bands", |dtype| sized([1; 5], [150, 20])(dtype, &[4.0, -1.0, 1.0], 10));
    for sizes in [[1, 1], [16, 32], [48, 16], [300, 16], [64, 64], [65, 33], [128, 128], [100, 130], [20, 256]] {
        for dtype in [F32, BF16] {
            cases.medium(format!("{sizes:?}"), sized([2; 5], sizes)(dtype, &[4.0, -1.0, 1.0], 3));
        }
    }
    for dtype in FLOATS {
        cases.medium("a layer", sized([1, 1, 84, 84, 84], [64, 16])(dtype, &shuffled(9), 1));
    }
    cases.huge("a pool past 2^31", Case::custom("m2rnn_step", m2rnn_reaches_the_last_slot));
}

/// Steps the last slot of a bf16 pool whose last two lie past element 2³¹, once by the kernel for each of two dtypes.
/// The slot starts as ones and must end as `expected`, and so must `y`.
fn reaches_the_last_slot(
    stream: &Stream,
    [state, y]: [&[usize]; 2],
    expected: f32,
    step: impl Fn(DType, View<'_>, ViewMut<'_>, ViewMut<'_>) -> Result<()>,
) -> Result<(), Failure> {
    let last = (1 << 31) / state.iter().product::<usize>() + 1;
    let slots = Tensor::from_slice(stream, &[1], &[last as i32])?;
    for dtype in [BF16, F32] {
        let mut states = ending_in(stream, &[&[last + 1], state].concat(), 1.0)?;
        let mut y = Tensor::empty(stream, dtype, y)?;
        step(dtype, slots.view(), states.view_mut(), y.view_mut())?;
        expect_rows("states", states.view(), &[(0, 0.0), (1, 0.0), (last - 1, 0.0), (last, expected)])?;
        expect_rows("y", y.view(), &[(0, expected)])?;
    }
    Ok(())
}

/// Only the older tap counts, so `y` is three times what the slot held. With two parts, each takes every other channel
/// of the pool, which is then not dense.
fn convolution_reaches_the_last_slot(stream: &Stream) -> Result<(), Failure> {
    [1, 2].into_iter().try_for_each(|parts| {
        let channels = 4096 / parts;
        let weight = Tensor::from_slice(stream, &[channels, 2], &[3f32, 0.0].repeat(channels))?;
        reaches_the_last_slot(
            stream,
            [&[channels, parts], &[1, parts, channels]],
            3.0,
            |dtype, slots, mut states, mut y| {
                let x = Tensor::full(stream, dtype, &[1, 1, channels], 3.0)?;
                let step = ops::CausalConv1dStep::new(ops::CausalConv1d::new(x.view(), weight.view())).slots(slots);
                (0..parts).try_for_each(|part| {
                    step.forward(states.reborrow().narrow(2, part, 1)?, y.reborrow().narrow(1, part, 1)?).run(stream)
                })
            },
        )
    })
}

/// With the ones of the last slot the sums are −32, and with zeros they would be 32.
fn cell_reaches_the_last_slot(stream: &Stream, is_gated: bool) -> Result<(), Failure> {
    let (weight, zeros) = (Tensor::full(stream, BF16, &[1, 16, 16], -4.0)?, Tensor::zeros(stream, BF16, &[1, 16, 16])?);
    reaches_the_last_slot(stream, [&[256, 16], &[1, 1, 256, 16]], -1.0, |dtype, slots, states, y| {
        let (x, shut) = (Tensor::full(stream, dtype, y.shape(), 32.0)?, Tensor::full(stream, dtype, y.shape(), -32.0)?);
        if !is_gated {
            return ops::RnnStep::new(ops::Rnn::new(x.view(), weight.view()))
                .slots(slots)
                .forward(states, y)
                .run(stream);
        }
        let scan = ops::Gru::new(x.view(), weight.view(), shut.view(), zeros.view(), x.view(), zeros.view());
        ops::GruStep::new(scan).slots(slots).forward(states, y).run(stream)
    })
}

/// The candidate is 0, so the state is halved.
fn m2rnn_reaches_the_last_slot(stream: &Stream) -> Result<(), Failure> {
    let (weight, forget) = (Tensor::zeros(stream, BF16, &[1, 16, 16])?, Tensor::full(stream, F32, &[1, 1, 4], 0.5)?);
    reaches_the_last_slot(stream, [&[4, 64, 16], &[1, 1, 4, 16]], 0.5, |dtype, slots, states, y| {
        let (q, v) =
            (Tensor::full(stream, dtype, &[1, 1, 1, 64], 1.0 / 64.0)?, Tensor::zeros(stream, dtype, y.shape())?);
        let scan = ops::M2Rnn::new(q.view(), q.view(), v.view(), weight.view(), forget.view());
        ops::M2RnnStep::new(scan).slots(slots).forward(states, y).run(stream)
    })
}
