use xma_core::{Stream, Tensor};

use crate::Failure;
use crate::case::Role;
use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE, dot};

pub const GLOBAL_NORM: Op = Op { reference: norm_reference, run: run_norm, cases: norm_cases };
pub const CLIP: Op = Op { reference: clip_reference, run: run_clip, cases: clip_cases };

/// The shapes of a few parameters, one of them empty.
pub const FEW_SHAPES: &[&[usize]] = &[&[3, 5, 16], &[131], &[0, 4], &[]];
pub const LARGE_SHAPES: &[&[usize]] = &[&[300, 1031], &[7], &[65_536]];
/// More than one launch can name.
pub const MANY_SHAPES: &[&[usize]] = &[[33].as_slice(); 300];

/// What the case's `norm` and `max_norm` scale by.
pub fn clip_factor(given: &Given<'_>) -> f64 {
    let ratio = |norm: &[f64]| given.case.number("max_norm").unwrap_or(1.0) / (norm[0] + 1e-6);
    given.optional("norm").map_or(1.0, |norm| ratio(norm).clamp(0.0, 1.0))
}

pub fn clip_of<'a>(call: &Call<'a>) -> Option<ops::Clip<'a>> {
    Some(ops::Clip::new(call.optional("norm")?, call.case.number("max_norm").unwrap_or(1.0) as f32))
}

pub fn clipped(case: Case, norm: f64) -> Case {
    case.input("norm", &[]).typed("norm", F32).holding("norm", &[norm]).set("max_norm", 1.5)
}

fn norm_reference(given: &Given<'_>) -> Arrays {
    let squares: f64 = given.arrays.values().map(|tensor| dot(tensor, tensor)).sum();
    arrays([("norm", vec![squares.sqrt()])])
}

fn run_norm(call: &Call<'_>) -> Result<()> {
    let tensors = call.case.entries("tensors").into_iter().map(|name| call.input(&name));
    ops::GlobalNorm::new(tensors).forward(call.output("norm")).run(call.stream)
}

fn clip_reference(given: &Given<'_>) -> Arrays {
    let factor = clip_factor(given);
    given.arrays.iter().map(|(name, tensor)| (name.clone(), tensor.iter().map(|x| x * factor).collect())).collect()
}

fn run_clip(call: &Call<'_>) -> Result<()> {
    let tensors = call.case.entries("tensors").into_iter().map(|name| call.output(&name));
    clip_of(call).expect("a case of clip has a norm").apply(tensors).run(call.stream)
}

fn with_tensors(op: &'static str, dtype: DType, role: Role, shapes: &[&[usize]]) -> Case {
    let empty = Case::new(op, dtype, Accuracy::OfResult);
    shapes.iter().enumerate().fold(empty, |case, (index, shape)| case.with(role, &format!("tensors.{index}"), shape))
}

fn norm_case(dtype: DType, shapes: &[&[usize]]) -> Case {
    with_tensors("global_norm", dtype, Role::Input, shapes).output("norm", &[]).typed("norm", F32)
}

fn clip_case(dtype: DType, shapes: &[&[usize]]) -> Case {
    clipped(with_tensors("clip", dtype, Role::InPlace, shapes), 4.25)
}

fn common_cases(cases: &mut Cases, case: fn(DType, &[&[usize]]) -> Case) {
    cases.standard(|dtype| case(dtype, FEW_SHAPES));
    cases.small("no tensors", case(F32, &[]));
    cases.small("three dtypes", case(F32, FEW_SHAPES).typed("tensors.1", BF16).typed("tensors.3", F16));
    cases.small("many tensors", case(BF16, MANY_SHAPES));
    for dtype in FLOATS {
        cases.medium("large tensors", case(dtype, LARGE_SHAPES));
    }
    cases.wrong_shapes(&case(BF16, FEW_SHAPES), "norm");
    cases.properties(9, |random, dtype| {
        case(dtype, &[&random.shape(33), &[random.between(1, 9000)], &random.shape(64)]).typed("tensors.1", F32)
    });
}

fn norm_cases(cases: &mut Cases) {
    common_cases(cases, norm_case);
    let scaled =
        |dtype, size| norm_case(dtype, &[&[1000], &[77]]).drawn("tensors.0 tensors.1", Values::Bell(0.0, size));
    for (dtype, size) in [(F32, 1e30), (BF16, 1e30), (F16, 2e4), (F32, 1e-30), (BF16, 0.0)] {
        cases.small(format!("values of {size:e}"), scaled(dtype, size));
    }
    for value in [f64::NAN, f64::INFINITY] {
        let values = Values::Bell(0.0, 1.0).patched(value, 500..501);
        cases.small(format!("one {value}"), scaled(F32, 1.0).drawn("tensors.0", values));
    }
    cases.medium("a million equal terms", norm_case(BF16, &[&[1 << 20]]).holding("tensors.0", &[0.3]));
    cases.huge("past 2^31", Case::custom("global_norm", huge_norm));
}

fn huge_norm(stream: &Stream) -> Result<(), Failure> {
    let (mut x, mut norm) = (Tensor::zeros(stream, BF16, &[(1 << 31) + 16])?, Tensor::zeros(stream, F32, &[])?);
    ops::Fill::new(x.view_mut().narrow(0, 1 << 31, 16)?, 2.0).run(stream)?;
    ops::GlobalNorm::new([x.view()]).forward(norm.view_mut()).run(stream)?;
    let norm = norm.to_f32_vec()?[0];
    Failure::unless((norm - 8.0).abs() < 1e-4, format!("the norm is {norm}, not 8"))
}

fn clip_cases(cases: &mut Cases) {
    common_cases(cases, clip_case);
    for norm in [0.0, 1.25, f64::INFINITY, f64::NAN] {
        let case = clip_case(BF16, FEW_SHAPES).holding("norm", &[norm]).accuracy(Accuracy::Exact);
        cases.small(format!("a norm of {norm}"), case);
    }
    cases.small("a norm as small as eps", clip_case(F32, FEW_SHAPES).holding("norm", &[1e-6]).set("max_norm", 1e-6));
    cases.wrong_options(&clip_case(F32, FEW_SHAPES), &[("max_norm", -1.0), ("max_norm", f64::NAN)]);
    cases.huge("past 2^31", clip_case(BF16, &[&HUGE_TILE]).demand(Demand::Tiled(HUGE_REPEATS, &["tensors.0"])));
}
