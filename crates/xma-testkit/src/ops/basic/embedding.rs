use xma_core::{Stream, Tensor, Write};

use crate::Failure;
use crate::ops::prelude::*;
use crate::ops::{HUGE_REPEATS, HUGE_TILE, USUAL_SHAPE, add_scaled, ending_in, expect_rows, leading};

pub const OP: Op = Op { reference, run, cases };

fn reference(given: &Given<'_>) -> Arrays {
    let (table, ids, width) = (given.get("table"), given.get("ids"), given.case.width("table"));
    let (mut y, mut dtable) = (vec![f64::NAN; ids.len() * width], vec![0.0; table.len()]);
    let dy = given.or_zeros("dy", y.len());
    for (token, &id) in ids.iter().enumerate().filter(|(_, id)| (0.0..(table.len() / width) as f64).contains(*id)) {
        y[token * width..][..width].copy_from_slice(&table[id as usize * width..][..width]);
        add_scaled(&mut dtable[id as usize * width..], 1.0, &dy[token * width..][..width]);
    }
    arrays([("y", y), ("dtable", dtable)])
}

fn empty(dtype: DType) -> Case {
    Case::new("embedding", dtype, Accuracy::OfResult)
}

fn with_entries(dtype: DType, shape: &[usize], entries: usize) -> Case {
    let case = empty(dtype).variable("table", &[entries, shape[shape.len() - 1]]).result("y", shape);
    case.input("ids", leading(shape)).typed("ids", DType::I64).drawn("ids", Values::Integers(0, entries as i64))
}

fn case(dtype: DType, shape: &[usize]) -> Case {
    with_entries(dtype, shape, 7)
}

fn cases(cases: &mut Cases) {
    cases.golden(golden!["embedding/repeats"], empty);
    cases.standard(|dtype| case(dtype, &USUAL_SHAPE));
    cases.row_shapes(case);
    cases.small("i32 ids", case(BF16, &USUAL_SHAPE).typed("ids", DType::I32));
    cases.in_each_dtype("adding", |dtype| with_entries(dtype, &USUAL_SHAPE, 40).adding_to("dtable"));
    cases.in_each_dtype("adding to f32", |dtype| case(dtype, &USUAL_SHAPE).typed("dtable", F32).adding_to("dtable"));
    cases.small("an f32 table", case(BF16, &USUAL_SHAPE).typed("table dtable", F32));
    cases.small("adding no rows", case(BF16, &[0, 12]).adding_to("dtable"));
    cases.small("one entry", with_entries(BF16, &USUAL_SHAPE, 1));
    cases.small("about 64 tokens for each entry", with_entries(BF16, &[380, 12], 6));
    cases.medium("many entries", with_entries(BF16, &[3000, 12], 70_000));
    for (dtype, width) in [(F32, 1101), (BF16, 2200)] {
        cases.medium(format!("a table of width {width} past a cache"), with_entries(dtype, &[2100, width], 2100));
    }
    cases.medium("bytes", with_entries(BF16, &[8, 600, 96], 256).typed("dtable", F32));
    cases.in_each_dtype("thousands of equal terms", |dtype| {
        with_entries(dtype, &[4096, 3], 2).holding("ids", &[1.0]).holding("dy", &[1.0]).accuracy(Accuracy::Exact)
    });
    for (dtype, id) in [(DType::I64, 7.0), (DType::I32, -1.0), (DType::I64, 2f64.powi(32)), (DType::I32, 2e9)] {
        let bad = case(BF16, &USUAL_SHAPE).typed("ids", dtype).drawn("ids", Values::Integers(0, 7).patched(id, 4..6));
        cases.small(format!("an id of {id}"), bad.demand(Demand::Fault("ids")));
    }
    cases.wrong_shapes(&case(BF16, &USUAL_SHAPE), "y dy dtable");
    cases.properties(12, |random, dtype| {
        let width = random.width();
        (with_entries(dtype, &random.shape(width), random.between(1, 90)))
            .typed("ids", random.pick(&[DType::I32, DType::I64]))
            .when(random.coin(), |case| case.adding_to("dtable"))
    });
    cases.huge("past 2^31", case(BF16, &HUGE_TILE).demand(Demand::Tiled(HUGE_REPEATS, &["ids", "y", "dy"])));
    cases.huge("a table past 2^31", Case::custom("embedding", huge_table));
}

fn huge_table(stream: &Stream) -> Result<(), Failure> {
    let (entries, width) = (HUGE_REPEATS * HUGE_TILE[0], HUGE_TILE[1]);
    let (table, mut y) = (ending_in(stream, &[entries, width], 3.0)?, Tensor::zeros(stream, BF16, &[1, width])?);
    let mut dtable = Tensor::full(stream, BF16, &[entries, width], f64::NAN)?;
    let ids = Tensor::from_slice(stream, &[1], &[entries as i32 - 1])?;
    let op = ops::Embedding::new(table.view(), ids.view());
    op.forward(y.view_mut()).run(stream)?;
    op.backward(y.view(), dtable.view_mut(), Write::Set).run(stream)?;
    expect_rows("dtable", dtable.view(), &[(0, 0.0), (entries - 2, 0.0), (entries - 1, 3.0)])
}
