use xma_core::{Stream, Tensor, bf16};

use crate::Failure;
use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE, USUAL_SHAPE};

pub const OP: Op = Op { reference, run, cases };

fn reference(given: &Given<'_>) -> Arrays {
    let scale = given.case.number("scale").unwrap_or(1.0) * given.optional("scale_by").map_or(1.0, |scalar| scalar[0]);
    arrays([("y", given.get("x").iter().map(|x| x * scale).collect())])
}

fn case(dtype: DType, shape: &[usize]) -> Case {
    Case::new("copy", dtype, Accuracy::Exact).input("x", shape).output("y", shape)
}

fn scaled(dtype: DType, shape: &[usize]) -> Case {
    case(dtype, shape).input("scale_by", &[]).typed("scale_by", F32).set("scale", -0.75).accuracy(Accuracy::OfResult)
}

fn cases(cases: &mut Cases) {
    cases.standard(|dtype| scaled(dtype, &USUAL_SHAPE));
    cases.row_shapes(case);
    for layout in Layout::WRITABLE {
        for (side, name) in [("from", "x"), ("to", "y")] {
            cases.in_each_dtype(format!("{side} {layout:?}"), |dtype| case(dtype, &USUAL_SHAPE).laid_out(name, layout));
        }
    }
    for dtype in [DType::I32, DType::I64, DType::U8] {
        for layout in [Layout::Dense, Layout::Unaligned, Layout::Transposed, Layout::Broadcast] {
            let integers = case(dtype, &[5, 33]).drawn("x", Values::Integers(0, 250));
            cases.small(format!("{layout:?}"), integers.laid_out("x", layout));
        }
    }
    let edges = [65504.0, 65519.0, 65520.0, -1e30, 3.4e38, 6e-8, 2.9e-8, 1e-40, f64::INFINITY, f64::NAN, 1.00048828125];
    for target in FLOATS {
        cases.in_each_dtype(format!("to {target}"), |dtype| case(dtype, &USUAL_SHAPE).typed("y", target));
        let sum = |dtype| case(dtype, &USUAL_SHAPE).typed("y", target).adding_to("y");
        cases.in_each_dtype(format!("adding to {target}"), sum);
        for dtype in FLOATS {
            cases.medium(format!("edges to {target}"), case(dtype, &[3, 37]).holding("x", &edges).typed("y", target));
        }
    }
    cases.small("scaled alone", scaled(BF16, &USUAL_SHAPE).without("scale_by"));
    cases.small("scaled on the device alone", scaled(F32, &[]).set("scale", 1.0));
    cases.small("scaled and added", scaled(F32, &USUAL_SHAPE).typed("y", BF16).adding_to("y"));
    cases.small("eight axes", case(F32, &[2; 8]).laid_out("x", Layout::Padded).laid_out("y", Layout::Permuted));
    cases.medium("a large transpose", case(BF16, &[3, 257, 300]).laid_out("x", Layout::Transposed));
    cases.small("bf16 is rounded to even", Case::custom("copy", rounds_to_even));
    cases.small("every bit is kept", Case::custom("copy", keeps_bits));
    cases.wrong_shapes(&scaled(BF16, &USUAL_SHAPE), "y scale_by");
    cases.wrong_options(&case(BF16, &[3]), &[("scale", f64::NAN)]);
    cases.properties(18, |random, dtype| {
        let width = random.width();
        let plain_or_scaled = random.pick(&[case, scaled]);
        let case = plain_or_scaled(dtype, &random.shape(width)).typed("y", random.pick(&FLOATS));
        case.when(random.coin(), |case| case.adding_to("y"))
    });
    cases.huge("past 2^31", case(BF16, &HUGE_TILE).typed("y", F32).demand(Demand::Tiled(HUGE_REPEATS, &["x", "y"])));
}

/// Long enough for both a vector loop and its tail.
fn rounds_to_even(stream: &Stream) -> Result<(), Failure> {
    let values = [0x3F80_C000, 0x3F80_8000, 0x3F81_8000, 0x7F80_0001].map(f32::from_bits).repeat(17);
    let (x, mut y) = (Tensor::from_slice(stream, &[68], &values)?, Tensor::empty(stream, BF16, &[68])?);
    ops::CopyInto::new(x.view(), y.view_mut()).run(stream)?;
    y.to_vec::<bf16>()?.chunks(4).try_for_each(|four| {
        let bits: Vec<_> = four.iter().map(|value| value.to_bits()).collect();
        Failure::unless(bits[..3] == [0x3F81, 0x3F80, 0x3F82] && four[3].is_nan(), format!("stored {bits:04X?}"))
    })
}

/// Signalling NaNs, subnormals, -0 and integers that no float holds.
fn keeps_bits(stream: &Stream) -> Result<(), Failure> {
    let bytes = [0x7F80_0001_8000_0000u64, 0x7C01_7F81_0000_0001, 0x7FFF_FFFF_FFFF_FFFD].map(u64::to_le_bytes).concat();
    for dtype in [F32, F16, BF16, DType::I32, DType::I64] {
        let len = bytes.len() / dtype.size();
        let x = Tensor::from_bytes(stream, dtype, &[len], &bytes)?;
        let mut spaced = Tensor::empty(stream, dtype, &[2 * len])?;
        ops::CopyInto::new(x.view().to_tensor()?.view(), spaced.strided_mut(0, &[len], &[2])?).run(stream)?;
        let mut copied = vec![0; bytes.len()];
        spaced.strided(0, &[len], &[2])?.read_bytes(&mut copied)?;
        Failure::unless(copied == bytes, format!("{dtype} bytes {bytes:02X?} became {copied:02X?}"))?;
    }
    Ok(())
}
