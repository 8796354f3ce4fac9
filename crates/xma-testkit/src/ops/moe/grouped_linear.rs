use xma_core::{Stream, Tensor, Write};

use crate::Failure;
use crate::cases::PAST_GRID_LIMIT;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{bad_offsets, runs};
use crate::ops::{add_scaled, dot, ending_in, expect_rows};

pub const OP: Op = Op { reference, run, cases };

/// A weight `[experts, outputs, inputs]` and its bias, with their gradients.
pub struct Experts<'a> {
    weight: &'a [f64],
    bias: Vec<f64>,
    pub dweight: Vec<f64>,
    pub dbias: Vec<f64>,
    outputs: usize,
}

impl<'a> Experts<'a> {
    pub fn new(given: &'a Given<'_>, weight: &str, bias: &str) -> Self {
        let (shape, weight) = (given.case.shape(weight), given.get(weight));
        let (outputs, bias) = (shape[shape.len() - 2], given.or_zeros(bias, weight.len() / shape[shape.len() - 1]));
        Self { weight, dweight: vec![0.0; weight.len()], dbias: vec![0.0; bias.len()], bias, outputs }
    }

    pub fn forward(&self, expert: usize, x: &[f64]) -> Vec<f64> {
        let rows = expert * self.outputs..(expert + 1) * self.outputs;
        rows.map(|row| dot(x, &self.weight[row * x.len()..]) + self.bias[row]).collect()
    }

    /// Adds to the expert's own gradients, and returns that of `x`.
    pub fn backward(&mut self, expert: usize, x: &[f64], dy: &[f64]) -> Vec<f64> {
        let mut dx = vec![0.0; x.len()];
        for (row, &dy) in (expert * self.outputs..).zip(dy) {
            add_scaled(&mut dx, dy, &self.weight[row * x.len()..]);
            add_scaled(&mut self.dweight[row * x.len()..], dy, x);
            self.dbias[row] += dy;
        }
        dx
    }
}

fn reference(given: &Given<'_>) -> Arrays {
    let (rows, inputs, outputs) = (given.case.shape("x")[0], given.case.width("x"), given.case.width("y"));
    let (runs, mut experts) = (runs(given.get("offsets"), rows), Experts::new(given, "weight", "bias"));
    let [mut y, mut dx] =
        [outputs, inputs].map(|width| vec![if runs.is_some() { 0.0 } else { f64::NAN }; rows * width]);
    let dy = given.or_zeros("dy", y.len());
    for (expert, run) in runs.into_iter().flatten().enumerate() {
        for row in run {
            let (x, dy) = (&given.get("x")[row * inputs..][..inputs], &dy[row * outputs..][..outputs]);
            y[row * outputs..][..outputs].copy_from_slice(&experts.forward(expert, x));
            dx[row * inputs..][..inputs].copy_from_slice(&experts.backward(expert, x, dy));
        }
    }
    arrays([("y", y), ("dx", dx), ("dweight", experts.dweight), ("dbias", experts.dbias)])
}

fn with_offsets(dtype: DType, rows: usize, offsets: &[f64], [inputs, outputs]: [usize; 2]) -> Case {
    (Case::new("grouped_linear", dtype, Accuracy::OfInputs).variable("x", &[rows, inputs]))
        .variable("weight", &[offsets.len() - 1, outputs, inputs])
        .indices("offsets", &[offsets.len()], Values::given(offsets))
        .variable("bias", &[offsets.len() - 1, outputs])
        .result("y", &[rows, outputs])
}

/// `groups` has each expert's number of rows, after which come `spare` rows of no expert.
fn case(dtype: DType, groups: &[usize], spare: usize, sizes: [usize; 2]) -> Case {
    let mut offsets = vec![0.0];
    groups.iter().enumerate().for_each(|(expert, &rows)| offsets.push(offsets[expert] + rows as f64));
    with_offsets(dtype, groups.iter().sum::<usize>() + spare, &offsets, sizes)
}

fn cases(cases: &mut Cases) {
    let usual = |dtype| case(dtype, &[5, 0, 17, 2], 0, [40, 16]);
    cases.standard(usual);
    cases.small("a transposed weight", usual(BF16).laid_out("weight", Layout::Transposed));
    cases.in_each_dtype("no bias", |dtype| usual(dtype).without("bias dbias"));
    cases.in_each_dtype("adding", |dtype| usual(dtype).adding_to("dx dweight dbias"));
    cases.in_each_dtype("f32 results", |dtype| usual(dtype).typed("y dx bias dweight dbias", F32).adding_to("dweight"));
    cases.small("frozen experts", usual(BF16).without("dweight dbias"));
    cases.small("only the bias's gradient", usual(BF16).without("dx dweight"));
    cases.small("i64 offsets", usual(BF16).typed("offsets", DType::I64));
    cases.in_each_dtype("odd widths", |dtype| case(dtype, &[3, 9], 0, [13, 7]));
    cases.small("widths of 1", case(BF16, &[3, 9], 0, [1, 1]));
    cases.small("two tiles of rows", case(BF16, &[1, 130, 3], 0, [16, 8]));
    cases.in_each_dtype("NaN past the last offset", |dtype| {
        case(dtype, &[0, 3, 4, 0], 3, [16, 16]).drawn("x dy", Values::Bell(0.0, 1.0).patched(f64::NAN, 112..160))
    });
    let one_spoilt = Values::Bell(0.0, 1.0).patched(f64::NAN, 48..64);
    cases.small("NaN stays with its expert", case(BF16, &[3, 1, 4], 0, [16, 16]).drawn("x dy", one_spoilt));
    cases.small("only empty experts", case(BF16, &[0, 0], 4, [40, 16]));
    cases.small("no rows", case(BF16, &[0, 0], 0, [40, 16]));
    cases.small("adding no rows", case(BF16, &[0, 0], 0, [40, 16]).adding_to("dweight dbias"));
    for (offsets, dtype) in bad_offsets() {
        let bad = with_offsets(BF16, 7, &offsets, [40, 16]).typed("offsets", dtype);
        cases.small(format!("offsets {offsets:?}"), bad.demand(Demand::Fault("offsets")));
    }
    size_cases(cases);
    let (near_one, identity) = (1.0 + 2f64.powi(-12), Values::given(&[1., 0., 0., 0., 0., 0., 0., 0., 0.]));
    let exact = case(F32, &[20], 0, [8, 8]).without("bias dbias").forward_alone().accuracy(Accuracy::Exact);
    cases
        .small("no hidden TF32", exact.holding("x", &[near_one]).drawn("weight", identity).expecting("y", &[near_one]));
    cases.wrong_shapes(&usual(BF16), "weight offsets bias y dy dx dweight dbias");
    cases.small("a weight of another dtype", usual(BF16).typed("weight", F16).refused_for("weight"));
    cases.properties(18, |random, dtype| {
        let groups: Vec<_> = (0..random.between(1, 9)).map(|_| random.pick(&[0, 1, 7, 64, 100, 129])).collect();
        case(dtype, &groups, random.between(0, 2), [random.between(4, 140), random.between(4, 140)])
            .when(random.coin(), |case| case.adding_to("dweight dbias"))
    });
    cases.huge(
        "expert 512 past 2^31",
        Case::custom("grouped_linear", |stream| last_expert(stream, 4, [513, 2048, 2048])),
    );
    cases.huge("x past 2^31", Case::custom("grouped_linear", |stream| last_expert(stream, 524_292, [2, 8, 4096])));
    cases.huge("y past 2^31", Case::custom("grouped_linear", |stream| last_expert(stream, 524_292, [2, 4096, 8])));
}

fn size_cases(cases: &mut Cases) {
    for dtype in FLOATS {
        cases.medium("ragged tiles", case(dtype, &[128, 0, 1, 300, 127, 129, 0, 64], 131, [256, 384]));
        cases.medium("ragged tiles of odd widths", case(dtype, &[130, 0, 257, 5], 1, [133, 261]));
        cases.medium("whole vectors in part of a tile", case(dtype, &[70, 200], 0, [200, 328]).adding_to("dweight"));
        let equal = case(dtype, &[4096, 4096], 0, [8, 8]).holding("x dy", &[1.0]);
        cases.medium("thousands of equal terms", equal.expecting("dweight dbias", &[4096.0]));
    }
    let transposed = case(BF16, &[140, 3, 260], 0, [256, 256]).laid_out("weight", Layout::Transposed);
    cases.medium("ragged tiles of a transposed weight", transposed.typed("dweight", F32));
    cases.medium("deep", case(BF16, &[9, 20], 0, [4096, 136]));
    // Hopper cuts the sums of a last round of tiles into slabs.
    for (rows, spare, inputs) in [(0, 9, 16), (130, 3, 264), (300, 0, 8)] {
        let long = case(BF16, &[rows], spare, [inputs, 16_456]).without("bias dbias dweight").typed("dx", F32);
        cases.medium(format!("a long sum for {rows} rows of {inputs}"), long);
    }
    cases.medium("wide", case(BF16, &[9, 20], 0, [72, 3420]));
    let skewed: Vec<_> = (0..64).map(|expert| if expert == 41 { 1500 } else { expert % 3 }).collect();
    cases.medium("skewed", case(BF16, &skewed, 0, [128, 128]));
    cases.medium("513 experts", case(BF16, &(0..513).map(|expert| expert % 5).collect::<Vec<_>>(), 0, [32, 24]));
    cases.medium(
        "many experts",
        case(F32, &(0..PAST_GRID_LIMIT).map(|expert| expert % 2).collect::<Vec<_>>(), 0, [3, 2]),
    );
    cases.medium("many rows", case(F32, &[PAST_GRID_LIMIT, 5], 0, [8, 8]));
}

/// The last expert has the last four rows, and is the only one whose weight is not zero.
fn last_expert(stream: &Stream, rows: usize, shape @ [experts, outputs, inputs]: [usize; 3]) -> Result<(), Failure> {
    let (x, weight) = (ending_in(stream, &[rows, inputs], 3.0)?, ending_in(stream, &shape, 1.0 / inputs as f64)?);
    let offsets = [vec![0], vec![rows as i32 - 4; experts - 1], vec![rows as i32]].concat();
    let (offsets, spoilt) = (Tensor::from_slice(stream, &[experts + 1], &offsets)?, |shape: &[usize]| {
        Tensor::full(stream, BF16, shape, f64::NAN)
    });
    let (mut y, mut dx, mut dweight) = (spoilt(&[rows, outputs])?, spoilt(x.shape())?, spoilt(&shape)?);
    let op = ops::GroupedLinear::new(x.view(), weight.view(), offsets.view());
    op.forward(y.view_mut()).run(stream)?;
    op.backward(y.view()).dx(dx.view_mut(), Write::Set).dweight(dweight.view_mut(), Write::Set).run(stream)?;
    expect_rows("y", y.view(), &[(0, 0.0), (rows - 2, 0.0), (rows - 1, 3.0)])?;
    expect_rows("dx", dx.view(), &[(0, 0.0), (rows - 1, 3.0 * outputs as f32 / inputs as f32)])?;
    expect_rows("dweight", dweight.view(), &[(0, 0.0), (experts - 2, 0.0), (experts - 1, 9.0)])
}
