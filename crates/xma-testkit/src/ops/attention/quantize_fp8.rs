use crate::ops::prelude::*;

pub const OP: Op = Op { reference, run, cases };

const BLOCK: usize = 128;

/// In f32, as the op is defined, since a value near a tie could otherwise round the other way.
fn reference(given: &Given<'_>) -> Arrays {
    let (x, &[batch, length, heads, size]) = (given.get("x"), given.case.shape("x")) else { panic!("`x` has 4 axes") };
    let (blocks, transposed) = (length.div_ceil(BLOCK), given.case.enabled("transposed"));
    let line = |place: usize| place / (length * heads * size) * heads + place / size % heads;
    let token = |place: usize| place / (heads * size) % length;
    let mut scales = vec![f32::MIN_POSITIVE; batch * heads * blocks];
    for (place, x) in x.iter().enumerate() {
        let scale = &mut scales[line(place) * blocks + token(place) / BLOCK];
        *scale = scale.max(x.abs() as f32 / 448.0);
    }
    let mut values = vec![0.0; given.case.shape("values").iter().product()];
    for (place, x) in x.iter().enumerate() {
        let to = if transposed { (line(place) * size + place % size) * blocks * BLOCK + token(place) } else { place };
        values[to] = (*x as f32 * scales[line(place) * blocks + token(place) / BLOCK].recip()).into();
    }
    arrays([("values", values), ("scales", scales.into_iter().map(f64::from).collect())])
}

fn over(dtype: DType, shape @ [batch, length, heads, size]: [usize; 4], transposed: bool) -> Case {
    let values = if transposed { [batch, heads, size, length.next_multiple_of(BLOCK)] } else { shape };
    (Case::new("quantize_fp8", dtype, Accuracy::Exact).input("x", &shape))
        .output("values", &values)
        .output("scales", &[batch, heads, length.div_ceil(BLOCK)])
        .typed("values", DType::F8E4M3)
        .typed("scales", F32)
        .when(transposed, |case| case.enable("transposed"))
}

fn cases(cases: &mut Cases) {
    cases.standard(|dtype| over(dtype, [2, 5, 2, 16], false));
    for (transposed, way) in [(false, "in rows"), (true, "transposed")] {
        let usual = |dtype| over(dtype, [2, 131, 2, 16], transposed);
        cases.in_each_dtype(way, usual);
        cases.small(format!("{way}, an odd width"), over(BF16, [1, 9, 3, 11], transposed));
        cases.small(format!("{way}, no tokens"), over(BF16, [2, 0, 2, 16], transposed));
        cases.small(format!("{way}, zeros"), usual(BF16).holding("x", &[0.0]).expecting("values", &[0.0]));
        cases.medium(format!("{way}, unaligned"), usual(BF16).laid_out("x values", Layout::Unaligned));
        for value in [3e38, 1e-39, f64::NAN, f64::INFINITY] {
            let stray = usual(BF16).drawn("x", Values::Bell(0.0, 1.0).patched(value, 40..41));
            cases.small(format!("{way}, one {value:e}"), stray);
        }
        for (length, size) in [(128, 64), (300, 128), (257, 256), (129, 1), (200, 100)] {
            for dtype in FLOATS {
                cases.medium(format!("{way}, {length} of {size}"), over(dtype, [2, length, 3, size], transposed));
            }
        }
    }
    let known = over(BF16, [1, 1, 1, 4], false).holding("x", &[896.0, -2.0, 0.0, 3.0]);
    cases.small("known values", known.expecting("values", &[448.0, -1.0, 0.0, 1.5]).expecting("scales", &[2.0]));
    cases.wrong_shapes(&over(BF16, [2, 5, 2, 16], true), "values scales");
    let tiled = Demand::Tiled(10_925, &["x", "values", "scales"]);
    cases.huge("past 2^31", over(BF16, [3, 128, 8, 64], true).demand(tiled));
}
