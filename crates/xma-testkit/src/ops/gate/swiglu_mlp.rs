use xma_core::ops::Activation;

use super::swiglu::gated;
use crate::ops::moe::grouped_linear::Experts;
use crate::ops::prelude::*;
use crate::ops::{add_scaled, leading, with_width};

pub const OP: Op = Op { reference, run, cases };

const WEIGHT_GRADIENTS: &str = "dw1 dw2 dw3 db1 db2 db3";

/// A case holds `w1` and `w2`, or with `packed` both in `w1`, and likewise their biases.
fn reference(given: &Given<'_>) -> Arrays {
    let (case, x, gated) = (given.case, given.get("x"), gated(given.case));
    let (rows, width) = (leading(case.shape("x")).iter().product::<usize>(), case.width("x"));
    let (outputs, inner) = (case.shape("w3")[0], case.width("w3"));
    let (mut first, mut last) = (Experts::new(given, "w1", "b1"), Experts::new(given, "w3", "b3"));
    let mut second = (!case.enabled("packed")).then(|| Experts::new(given, "w2", "b2"));
    let (mut y, mut dx, dy) = (Vec::new(), Vec::new(), given.or_zeros("dy", rows * outputs));
    for (x, dy) in x.chunks(width).zip(dy.chunks(outputs)) {
        let hidden = [first.forward(0, x), second.iter().flat_map(|second| second.forward(0, x)).collect()].concat();
        let at = |place: usize, dy| gated(hidden[place], hidden[inner + place], dy);
        let between: Vec<_> = (0..inner).map(|place| at(place, 0.0)[0]).collect();
        y.extend(last.forward(0, &between));
        let dbetween = last.backward(0, &between, dy);
        let dhidden: Vec<_> =
            (0..2 * inner).map(|place| at(place % inner, dbetween[place % inner])[1 + place / inner]).collect();
        let mut sum = first.backward(0, x, &dhidden[..case.shape("w1")[0]]);
        second.iter_mut().for_each(|second| add_scaled(&mut sum, 1.0, &second.backward(0, x, &dhidden[inner..])));
        dx.extend(sum);
    }
    let mut results = arrays([("y", y), ("dx", dx), ("dw1", first.dweight), ("db1", first.dbias)]);
    results.extend(arrays([("dw3", last.dweight), ("db3", last.dbias)]));
    results.extend(second.into_iter().flat_map(|second| arrays([("dw2", second.dweight), ("db2", second.dbias)])));
    results
}

fn run(call: &Call<'_>) -> Result<()> {
    let (is_packed, inner) = (call.case.enabled("packed"), call.case.width("w3"));
    macro_rules! pair {
        ($get:ident, $first:literal, $second:literal) => {
            match call.$get($first) {
                Some(both) if is_packed => Some(both.split(0, inner)?).unzip(),
                first => (first, call.$get($second)),
            }
        };
    }
    let ((Some(w1), Some(w2)), (b1, b2)) = (pair!(optional, "w1", "w2"), pair!(optional, "b1", "b2")) else {
        unreachable!("every case has its weights")
    };
    let mut op = ops::SwigluMlp::new(call.input("x"), w1, w2, call.input("w3")).b1(b1).b2(b2).b3(call.optional("b3"));
    op = op.allow_tf32(call.case.enabled("allow_tf32"));
    if let Some(name) = call.case.choice("activation") {
        op = op.activation(name.parse()?);
    }
    let hidden = |_| xma_core::Tensor::empty(call.stream, op.x.dtype(), &op.hidden_shape()?);
    let mut hidden = call.optional("dy").map(hidden).transpose()?;
    op.forward(call.output("y")).hidden(hidden.as_mut().map(|hidden| hidden.view_mut())).run(call.stream)?;
    let (Some(dy), Some(hidden)) = (call.backward_from("dy"), hidden) else { return Ok(()) };
    let ((dw1, dw2), (db1, db2)) = (pair!(wanted, "dw1", "dw2"), pair!(wanted, "db1", "db2"));
    let write = |name: &str| call.case.write(&if is_packed { name.replace('2', "1") } else { name.into() });
    (op.backward(dy, hidden.view()).dx(call.wanted("dx"), write("dx")))
        .dw1(dw1, write("dw1"))
        .dw2(dw2, write("dw2"))
        .dw3(call.wanted("dw3"), write("dw3"))
        .db1(db1, write("db1"))
        .db2(db2, write("db2"))
        .db3(call.wanted("db3"), write("db3"))
        .run(call.stream)
}

fn empty(dtype: DType) -> Case {
    Case::new("swiglu_mlp", dtype, Accuracy::OfInputs)
}

fn laid(dtype: DType, x: &[usize], [inner, outputs]: [usize; 2], is_packed: bool) -> Case {
    let (width, first) = (x[x.len() - 1], if is_packed { 2 * inner } else { inner });
    let scaled = |inputs: usize| Values::Bell(0.0, (inputs as f64).sqrt().recip());
    let case = (empty(dtype).variable("x", x).variable("w1", &[first, width]).variable("b1", &[first]))
        .variable("w3", &[outputs, inner])
        .variable("b3", &[outputs])
        .result("y", &with_width(x, outputs))
        .drawn("w1", scaled(width))
        .drawn("w3", scaled(inner));
    if is_packed {
        return case.enable("packed");
    }
    case.variable("w2", &[inner, width]).variable("b2", &[inner]).drawn("w2", scaled(width))
}

fn cases(cases: &mut Cases) {
    cases.golden(golden!["swiglu_mlp/bias"], empty);
    let (usual, packed) =
        (|dtype| laid(dtype, &[2, 5, 16], [8, 24], false), |dtype| laid(dtype, &[9, 16], [8, 24], true));
    cases.standard(usual);
    cases.in_each_dtype("packed", packed);
    cases.in_each_dtype("packed, no biases, adding", |dtype| packed(dtype).without("b1 b3 db1 db3").adding_to("dw1"));
    cases.in_each_dtype("no biases", |dtype| usual(dtype).without("b1 b2 b3 db1 db2 db3"));
    cases.in_each_dtype("nothing saved", |dtype| usual(dtype).forward_alone());
    cases.in_each_dtype("adding", |dtype| usual(dtype).adding_to("dx").adding_to(WEIGHT_GRADIENTS));
    cases.in_each_dtype("adding to f32", |dtype| usual(dtype).typed(WEIGHT_GRADIENTS, F32).adding_to(WEIGHT_GRADIENTS));
    cases.small("one bias of the two", usual(BF16).without("b1 db1").typed("b2", F32));
    cases.small("frozen weights", usual(BF16).without(WEIGHT_GRADIENTS));
    cases.small("a frozen input", usual(BF16).without("dx dw1"));
    cases.small("TF32 allowed", usual(F32).enable("allow_tf32").accuracy(Accuracy::Tf32));
    cases.small("one row without an axis", laid(BF16, &[16], [8, 24], false));
    cases.small("no rows", laid(BF16, &[2, 0, 16], [8, 24], false));
    let spoilt = usual(BF16).drawn("x", Values::Bell(0.0, 1.0).patched(f64::NAN, 19..20));
    cases.small("NaN spoils one row", spoilt.without(WEIGHT_GRADIENTS));
    for name in Activation::ALL.iter().map(|activation| activation.name()) {
        cases.medium(name, usual(BF16).choose("activation", name));
    }
    for dtype in FLOATS {
        cases.medium("several tiles", laid(dtype, &[300, 136], [456, 72], dtype == F16));
        cases.medium("narrow tiles", laid(dtype, &[140, 72], [320, 40], dtype != F16));
        cases.medium("odd widths", laid(dtype, &[3, 33, 85], [13, 37], dtype == F32));
    }
    cases
        .medium("several tiles for each block", laid(BF16, &[40_000, 16], [8, 24], false).typed(WEIGHT_GRADIENTS, F32));
    cases.wrong_shapes(&usual(BF16), &format!("w1 w2 w3 b1 b2 b3 y dy dx {WEIGHT_GRADIENTS}"));
    cases.properties(9, |random, dtype| {
        let (width, sizes) = (random.pick(&[24, 33, 64]), [random.pick(&[9, 16, 72]), random.between(8, 40)]);
        laid(dtype, &random.shape(width), sizes, random.coin()).when(random.coin(), |case| case.adding_to("dx dw1 dw3"))
    });
    let tiled = Demand::Tiled(87_382, &["x", "dx", "y", "dy"]);
    cases.huge("hidden past 2^31", laid(BF16, &[3, 8], [4096, 8], false).without(WEIGHT_GRADIENTS).demand(tiled));
}
