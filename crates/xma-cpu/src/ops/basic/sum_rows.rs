use crate::ops::prelude::*;

impl SumRowsKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<SumRowsForward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let x = Rows::new(call.op.x);
        sum::over_rows(stream, x.count(), RowMut::of(call.y), call.write, &|row, sum| {
            RowMut::from(sum).assign(x.row(row), Write::Add);
        })
    }
}
