use super::sum_rows::sum_rows;
use crate::cases::PAST_GRID_LIMIT;
use crate::ops::prelude::*;
use crate::ops::{add_scaled, with_width};

pub const OP: Op = Op { reference, run, cases };

/// `[m, k]` by `[k, n]`.
pub fn product(a: &[f64], b: &[f64], [m, k, n]: [usize; 3]) -> Vec<f64> {
    let mut y = vec![0.0; m * n];
    for row in 0..m {
        for inner in 0..k {
            add_scaled(&mut y[row * n..][..n], a[row * k + inner], &b[inner * n..][..n]);
        }
    }
    y
}

pub fn transposed(matrix: &[f64], rows: usize, columns: usize) -> Vec<f64> {
    (0..columns).flat_map(|column| (0..rows).map(move |row| matrix[row * columns + column])).collect()
}

pub fn add_bias(y: &mut [f64], given: &Given<'_>) {
    let Some(bias) = given.optional("bias") else { return };
    y.chunks_mut(bias.len().max(1)).for_each(|row| add_scaled(row, 1.0, bias));
}

fn reference(given: &Given<'_>) -> Arrays {
    let (shape, n) = (given.case.shape("a"), given.case.width("b"));
    let (batch, m, k) = (if shape.len() == 3 { shape[0] } else { 1 }, shape[shape.len() - 2], shape[shape.len() - 1]);
    let (all_dy, [mut y, mut da, mut db]) = (given.or_zeros("dy", batch * m * n), [const { Vec::new() }; 3]);
    let (all_a, all_b) = (given.get("a"), given.get("b"));
    for index in 0..batch {
        let (a, b) = (&all_a[index * m * k..][..m * k], &all_b[index * k * n..][..k * n]);
        let dy = &all_dy[index * m * n..][..m * n];
        y.extend(product(a, b, [m, k, n]));
        da.extend(product(dy, &transposed(b, k, n), [m, n, k]));
        db.extend(product(&transposed(a, m, k), dy, [k, m, n]));
    }
    let scale = given.case.number("scale").unwrap_or(1.0);
    y.iter_mut().chain(&mut da).chain(&mut db).for_each(|value| *value *= scale);
    add_bias(&mut y, given);
    arrays([("y", y), ("da", da), ("db", db), ("dbias", sum_rows(&all_dy, n))])
}

/// `a` is `[m, k]` or `[batch, m, k]`.
fn case(dtype: DType, a: &[usize], n: usize) -> Case {
    let b = [&a[..a.len() - 2], &[a[a.len() - 1], n]].concat();
    Case::new("matmul", dtype, Accuracy::OfInputs).variable("a", a).variable("b", &b).result("y", &with_width(a, n))
}

fn biased(dtype: DType, a: &[usize], n: usize) -> Case {
    case(dtype, a, n).variable("bias", &[n])
}

/// Small whole numbers: every sum is exact in f32, whatever its order.
fn exact(case: Case) -> Case {
    case.drawn("a b dy", Values::Integers(-9, 10)).accuracy(Accuracy::Exact)
}

fn cases(cases: &mut Cases) {
    let usual = |dtype| biased(dtype, &[2, 24, 40], 16);
    cases.standard(usual);
    cases.in_each_dtype("scaled", |dtype| usual(dtype).set("scale", -0.375));
    cases.in_each_dtype("adding", |dtype| usual(dtype).set("scale", 0.25).adding_to("y da db dbias"));
    cases.in_each_dtype("adding to f32", |dtype| usual(dtype).typed("y da db dbias", F32).adding_to("y da db dbias"));
    cases.in_each_dtype("an f32 bias", |dtype| usual(dtype).typed("bias dbias", F32));
    cases.medium("a bias of another dtype", usual(F32).typed("bias dbias", BF16));
    cases.medium("a bias of another dtype", usual(BF16).typed("bias dbias", F16));
    cases.small("a scale of zero", usual(BF16).set("scale", 0.0));
    cases.small("only db", usual(BF16).without("da dbias"));
    cases.small("TF32 allowed", usual(F32).enable("allow_tf32").accuracy(Accuracy::Tf32));
    for operands in ["a", "b", "a b", "y da db", "dy"] {
        let case = |dtype, a: &[usize], n| case(dtype, a, n).laid_out(operands, Layout::Transposed);
        cases.in_each_dtype(format!("{operands} transposed"), |dtype| case(dtype, &[19, 37], 21));
        for dtype in FLOATS {
            cases.medium(format!("ragged tiles, {operands} transposed"), case(dtype, &[261, 131], 143));
            cases.medium(format!("aligned tiles, {operands} transposed"), case(dtype, &[264, 200], 136));
        }
        // Each takes one of wgpu's tilings.
        cases.medium(format!("a split sum, {operands} transposed"), case(F16, &[72, 4112], 80).adding_to("y"));
        cases.medium(format!("a wave of aligned tiles, {operands} transposed"), case(F16, &[100, 72, 80], 88));
        cases.medium(format!("a wave of smaller aligned tiles, {operands} transposed"), case(F16, &[100, 40, 48], 56));
        cases.medium(format!("many aligned tiles, {operands} transposed"), case(F16, &[201, 72, 80], 88));
    }
    for (m, k, n) in [(1, 1, 9), (9, 1, 7), (1, 33, 12), (12, 33, 1), (0, 5, 3), (5, 0, 3), (5, 3, 0), (130, 72, 136)] {
        cases.in_each_dtype(format!("{m} by {k} by {n}"), |dtype| biased(dtype, &[m, k], n));
    }
    cases.small("adding an empty sum", case(BF16, &[5, 0], 3).adding_to("y"));
    cases.small("an empty batch", biased(BF16, &[0, 5, 4], 3));
    for dtype in FLOATS {
        cases.medium("whole tiles", biased(dtype, &[256, 256], 384));
        cases.medium("a batch of ragged tiles", biased(dtype, &[3, 140, 70], 133).adding_to("y db"));
        cases.medium("a long sum", exact(case(dtype, &[17, 4100], 24)).typed("y da db", F32));
        cases.medium("many rows", exact(case(dtype, &[PAST_GRID_LIMIT, 3], 4)).typed("y da db", F32));
    }
    cases.medium("a sum that Hopper cuts into slabs", exact(case(BF16, &[70, 16_400], 72)).typed("y da db", F32));
    cases.medium("many columns", case(BF16, &[4, 8], 131_080));
    cases.medium("many matrices", case(BF16, &[PAST_GRID_LIMIT, 2, 3], 2));
    cases
        .in_each_dtype("f32 results keep every digit", |dtype| exact(case(dtype, &[24, 40], 16)).typed("y da db", F32));
    cases.in_each_dtype("thousands of equal terms", |dtype| exact(case(dtype, &[8, 4096], 8)).holding("a b", &[1.0]));
    let past_f16 = case(F16, &[8, 64], 8).holding("a b", &[64.0]).set("scale", 1.0 / 64.0);
    cases.small("scaled before it is rounded", past_f16.expecting("y", &[4096.0]));
    for size in [16, 256] {
        let identity: Vec<_> = (0..=size).map(|place| f64::from(place == 0)).collect();
        let case = case(F32, &[size, size], size).holding("a", &[1.0 + 2f64.powi(-12)]).holding("b dy", &identity);
        let add = if size == 16 { Cases::small } else { Cases::medium };
        add(cases, format!("no hidden TF32 at {size}"), case.accuracy(Accuracy::Exact));
    }
    cases.wrong_shapes(&usual(BF16), "bias y dy da db dbias");
    cases.wrong_options(&usual(BF16), &[("scale", f64::INFINITY)]);
    cases.small("inner sizes differ", usual(BF16).edit("b", |b| b.shape[1] += 1).refused_for("b"));
    cases.small("dtypes differ", usual(BF16).typed("b", F16).refused_for("b"));
    cases.properties(24, |random, dtype| {
        let a = [random.between(1, 3), random.between(4, 150), random.between(4, 150)];
        let with_or_without_bias = random.pick(&[case, biased]);
        (with_or_without_bias(dtype, &a[random.between(0, 1)..], random.between(4, 150)))
            .set("scale", random.pick(&[1.0, 0.125]))
            .when(random.coin(), |case| case.adding_to("y db"))
            .when(random.coin(), |case| case.typed("y db", F32))
    });
    let tiled = Demand::Tiled(crate::ops::HUGE_REPEATS, &["a", "y", "dy", "da"]);
    cases.huge("a past 2^31", case(BF16, &crate::ops::HUGE_TILE, 8).demand(tiled.clone()));
    cases.huge("y past 2^31", case(BF16, &[3, 8], 4096).demand(tiled));
}
