use crate::case::Role;
use crate::cases::PAST_GRID_LIMIT;
use crate::ops::prelude::*;

pub const OP: Op = Op { reference, run, cases };

fn reference(given: &Given<'_>) -> Arrays {
    let (mut y, mut lse, size) = (given.get("y").to_vec(), given.get("lse").to_vec(), given.case.width("y"));
    let parts = given.get("part_y").chunks(size).zip(given.get("part_lse"));
    for ((y, lse), (part_y, part_lse)) in y.chunks_mut(size).zip(&mut lse).zip(parts) {
        let largest = lse.max(*part_lse).max(f64::MIN);
        let (kept, added) = ((*lse - largest).exp(), (part_lse - largest).exp());
        *lse = largest + (kept + added).ln();
        for (y, part) in y.iter_mut().zip(part_y) {
            *y = if kept + added == 0.0 { 0.0 } else { (*y * kept + part * added) / (kept + added) };
        }
    }
    arrays([("y", y), ("lse", lse)])
}

fn over(dtype: DType, shape: &[usize]) -> Case {
    let queries = crate::ops::leading(shape);
    (Case::new("merge_attention", dtype, Accuracy::OfResult).input("part_y", shape).input("part_lse", queries))
        .with(Role::InPlace, "y", shape)
        .with(Role::InPlace, "lse", queries)
        .typed("y lse part_lse", F32)
}

fn cases(cases: &mut Cases) {
    const NOTHING: f64 = f64::NEG_INFINITY;
    cases.standard(|dtype| over(dtype, &[2, 3, 16]));
    for shape in [[0, 8], [9, 1], [37, 128], [5, 200]] {
        cases.in_each_dtype(format!("{shape:?}"), |dtype| over(dtype, &shape));
    }
    cases.medium("many rows", over(BF16, &[PAST_GRID_LIMIT, 8]));
    cases.medium("a 16-bit sum", over(BF16, &[7, 64]).typed("y", BF16));
    let extremes = (over(BF16, &[5, 1]).holding("y", &[0., 0., 4., 4., 4.]).holding("part_y", &[0., 2., 0., 2., 2.]))
        .holding("lse", &[NOTHING, NOTHING, -300.0, 3e38, -3e38])
        .holding("part_lse", &[NOTHING, 500.0, NOTHING, 3e38, 1.0]);
    cases.small("empty and distant parts", extremes.expecting("y", &[0.0, 2.0, 4.0, 3.0, 2.0]));
    cases.wrong_shapes(&over(BF16, &[2, 3, 16]), "part_lse y lse");
}
