use crate::ops::basic::matmul::{Matrix, Product, multiply};
use crate::ops::prelude::*;

impl Cpu {
    /// Each expert's rows. Bad offsets raise the fault.
    fn experts<'a>(&self, stream: &Stream, op: GroupedLinear<'a>) -> (Segments<'a>, usize) {
        let count = op.weight.shape()[0];
        (Segments::new(Some(op.offsets), count, op.x.shape()[0]).checked(self, GroupedLinear::fault(stream)), count)
    }
}

impl GroupedLinearKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<GroupedLinearForward<'_>>) -> Result<()> {
        let GroupedLinearForward { op, y, .. } = call.into_inner();
        let ((experts, count), biases, outputs) = (self.experts(stream, op), op.bias.map(Rows::new), y.view());
        let product = |expert| Product {
            a: Matrix::new(&op.x, 0).rows(experts.range(expert)),
            b: Matrix::new(&op.weight, expert).transpose(),
            y: Matrix::new(&outputs, 0).rows(experts.range(expert)).lines,
            scale: 1.0,
            bias: biases.as_ref().map(|biases| biases.row(expert)),
            write: Write::Set,
        };
        // SAFETY: `y` is a writable view, and the experts' rows do not overlap.
        unsafe {
            multiply(stream, (0..count).filter(|&expert| !experts.range(expert).is_empty()).map(product).collect())
        }?;
        RowsMut::new(y).fill(experts.unused());
        Ok(())
    }

    fn backward(&self, stream: &Stream, call: Checked<GroupedLinearBackward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let ((experts, count), dy) = (self.experts(stream, call.op), Rows::new(call.dy));
        if let Some(dweight) = call.dweight {
            let (used, idle): (Vec<_>, Vec<_>) = (0..count).partition(|&expert| !experts.range(expert).is_empty());
            let matrices = dweight.view();
            let product = |expert| Product {
                a: Matrix::new(&call.dy, 0).rows(experts.range(expert)).transpose(),
                b: Matrix::new(&call.op.x, 0).rows(experts.range(expert)),
                y: Matrix::new(&matrices, expert).lines,
                scale: 1.0,
                bias: None,
                write: call.dweight_write,
            };
            // SAFETY: `dweight` is a writable view, and each expert has its own matrix.
            unsafe { multiply(stream, used.into_iter().map(product).collect()) }?;
            if call.dweight_write == Write::Set {
                let (outputs, rows) = (dy.width(), RowsMut::new(dweight));
                parallel::items(idle.len() * outputs, rows.width(), |item| {
                    // SAFETY: each item has its own row.
                    unsafe { rows.row(idle[item / outputs] * outputs + item % outputs) }.fill(0.0);
                });
            }
        }
        let Some(dbias) = call.dbias.map(RowsMut::new) else { return Ok(()) };
        parallel::tasks_with_scratch(stream, count, LongSum::room(dy.width()), |expert, scratch| {
            let mut sum = LongSum::new(scratch, dy.width());
            experts.range(expert).for_each(|row| sum.add(dy.row(row)));
            // SAFETY: each task has its own row.
            unsafe { dbias.row(expert) }.assign(sum.total(), call.dbias_write);
        })
    }
}
