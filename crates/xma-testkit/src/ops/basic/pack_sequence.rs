use xma_core::ops::PackSequence;
use xma_core::{Stream, Tensor};

use crate::Failure;
use crate::cases::PAST_GRID_LIMIT;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{bad_offsets, runs, with_offsets};
use crate::ops::{ending_in, expect_rows};

pub const PACK: Op = Op { reference, run, cases: pack_cases };
pub const UNPACK: Op = Op { reference, run, cases: unpack_cases };

const PACKS: &str = "pack_sequence";
const UNPACKS: &str = "unpack_sequence";

fn reference(given: &Given<'_>) -> Arrays {
    let (case, x) = (given.case, given.get("x"));
    let [padded, packed] = if case.op == PACKS { ["x", "y"] } else { ["y", "x"] }.map(|name| case.shape(name));
    let (length, width) = (padded[1], packed[1..].iter().product::<usize>());
    let (mut y, mut dx) = (vec![0.0; case.shape("y").iter().product()], vec![0.0; x.len()]);
    let dy = given.or_zeros("dy", y.len());
    let runs = runs(given.get("cu_seqlens"), packed[0]).filter(|runs| runs.iter().all(|run| run.len() <= length));
    for (sequence, run) in runs.into_iter().flatten().enumerate() {
        let padding = if case.choice("padding_side") == Some("right") { 0 } else { length - run.len() };
        let starts = [(sequence * length + padding) * width, run.start * width];
        let ([from, to], len) = (if case.op == PACKS { starts } else { [starts[1], starts[0]] }, run.len() * width);
        y[to..][..len].copy_from_slice(&x[from..][..len]);
        dx[from..][..len].copy_from_slice(&dy[to..][..len]);
    }
    arrays([("y", y), ("dx", dx)])
}

fn run(call: &Call<'_>) -> Result<()> {
    let moved = |packs: bool, from: &str, to: &str| {
        let direction = if packs { PackSequence::pack } else { PackSequence::unpack };
        let op = direction(call.input(from), call.input("cu_seqlens"), call.output(to));
        match call.case.choice("padding_side") {
            Some(side) => op.padding_side(side.parse()?).run(call.stream),
            None => op.run(call.stream),
        }
    };
    moved(call.case.op == PACKS, "x", "y")?;
    call.backward_from("dy").map_or(Ok(()), |_| moved(call.case.op != PACKS, "dy", "dx"))
}

/// `token` is the shape of one token.
fn case(op: &'static str, dtype: DType, [length, tokens]: [usize; 2], offsets: &[f64], token: &[usize]) -> Case {
    let (padded, packed) = ([&[offsets.len() - 1, length], token].concat(), [&[tokens], token].concat());
    let (x, y) = if op == PACKS { (padded, packed) } else { (packed, padded) };
    let case = with_offsets(Case::new(op, dtype, Accuracy::Exact).input("x", &x).output("y", &y), offsets);
    case.when(!dtype.is_float(), |case| {
        case.drawn("x", Values::Integers(1, if dtype.size() == 8 { 1 << 50 } else { 256 }))
    })
}

fn pack_cases(cases: &mut Cases) {
    cases
        .golden(golden!["pack_sequence/left", "pack_sequence/right"], |dtype| Case::new(PACKS, dtype, Accuracy::Exact));
    common_cases(cases, PACKS);
    cases.huge("there and back past 2^31", Case::custom(PACKS, huge_batch));
}

fn unpack_cases(cases: &mut Cases) {
    let files: &[(&str, &[u8])] = golden!["unpack_sequence/left", "unpack_sequence/right"];
    cases.golden(files, |dtype| Case::new(UNPACKS, dtype, Accuracy::Exact));
    common_cases(cases, UNPACKS);
}

fn common_cases(cases: &mut Cases, op: &'static str) {
    let of = |dtype, token: &[usize]| case(op, dtype, [5, 11], &[0., 3., 3., 8., 9.], token);
    let (usual, right) = (|dtype| of(dtype, &[2, 16]), |case: Case| case.choose("padding_side", "right"));
    cases.standard(usual);
    cases.amend("x of bytes", |case| case.refused_for("y"));
    cases.in_each_dtype("on the right", |dtype| right(usual(dtype)));
    let (x, y) = (usual(BF16).shape("x").to_vec(), usual(BF16).shape("y").to_vec());
    cases.small("with its gradient", usual(BF16).input("dy", &y).output("dx", &x));
    for dtype in [DType::U8, DType::I32, DType::I64, BF16] {
        for token in [&[][..], &[3], &[16]] {
            cases.small(format!("tokens of {token:?}"), of(dtype, token).when(token == [3], right));
        }
        for width in [12, 85, 3420, 4096, 50_257] {
            cases.medium(format!("tokens of {width}"), of(dtype, &[width]).when(width % 2 == 1, right));
        }
    }
    cases.small("i64 offsets", usual(BF16).typed("cu_seqlens", DType::I64));
    let special = [f64::NAN, f64::NEG_INFINITY, 1e-40, 3.0];
    cases.small("values that are not ordinary", usual(F32).holding("x", &special));
    cases.small("only empty sequences", case(op, BF16, [5, 4], &[0., 0., 0.], &[16]));
    cases.small("no sequences", case(op, BF16, [5, 4], &[0.], &[16]));
    cases.small("no tokens", case(op, BF16, [5, 0], &[0., 0.], &[16]));
    cases.small("a length of 0", case(op, BF16, [0, 4], &[0., 0.], &[16]));
    cases.small("empty tokens", of(BF16, &[0]));
    for (offsets, dtype) in bad_offsets().into_iter().chain([([0., 1., 7.], DType::I32)]) {
        let bad = case(op, BF16, [5, 7], &offsets, &[16]).typed("cu_seqlens", dtype);
        cases.small(format!("offsets {offsets:?}"), bad.demand(Demand::Fault("cu_seqlens")));
    }
    let offsets: Vec<_> = (0..=PAST_GRID_LIMIT).map(|sequence| (sequence * 2 / 3) as f64).collect();
    cases.medium("many sequences", case(op, BF16, [2, 43_700], &offsets, &[8]));
    let mut late_fall = offsets;
    late_fall[PAST_GRID_LIMIT - 1] = 5.0;
    let late_fall = case(op, BF16, [2, 43_700], &late_fall, &[8]);
    cases.medium("a bad offset among many", late_fall.demand(Demand::Fault("cu_seqlens")));
    cases.medium("more than a cache holds", case(op, F32, [3000, 4200], &[0., 1200., 4199.], &[1025]));
    cases.medium("long sequences", case(op, F32, [70_000, 100_001], &[0., 70_000., 100_000.], &[3]));
    cases.wrong_shapes(&usual(BF16), if op == PACKS { "y cu_seqlens" } else { "x cu_seqlens" });
    cases.small("y of another dtype", usual(BF16).typed("y", F16).refused_for("y"));
    cases.properties(12, |random, dtype| {
        let (length, mut offsets) = (random.between(1, 40), vec![0.0]);
        (0..random.between(1, 9)).for_each(|last| offsets.push(offsets[last] + random.between(0, length) as f64));
        let tokens = offsets[offsets.len() - 1] as usize + random.between(1, 3);
        case(op, dtype, [length, tokens], &offsets, &[random.width()]).when(random.coin(), right)
    });
}

fn huge_batch(stream: &Stream) -> Result<(), Failure> {
    let (length, width) = (262_146, 4096);
    let (rows, offsets) = (2 * length, [0, length as i32 - 1, 2 * length as i32 - 1]);
    let mut padded = ending_in(stream, &[rows, width], 3.0)?.reshape(&[2, length, width])?;
    let (offsets, mut packed) =
        (Tensor::from_slice(stream, &[3], &offsets)?, Tensor::full(stream, BF16, &[rows, width], 1.0)?);
    PackSequence::pack(padded.view(), offsets.view(), packed.view_mut()).run(stream)?;
    expect_rows("packed", packed.view(), &[(0, 0.0), (rows - 3, 0.0), (rows - 2, 3.0), (rows - 1, 0.0)])?;
    ops::Fill::new(padded.view_mut(), 1.0).run(stream)?;
    PackSequence::unpack(packed.view(), offsets.view(), padded.view_mut()).run(stream)?;
    expect_rows("padded", padded.view().reshape(&[rows, width])?, &[(0, 0.0), (rows - 2, 0.0), (rows - 1, 3.0)])
}
