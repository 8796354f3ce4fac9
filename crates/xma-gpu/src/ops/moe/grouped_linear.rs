use crate::ops::basic::matmul::{Grouping, Product};
use crate::ops::basic::sum_rows::{Parts, sum_parts_of_rows};
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::CheckedSequences;

fn groups(gpu: &Gpu, stream: &Stream, op: &GroupedLinear<'_>) -> Result<CheckedSequences> {
    let rows = op.x.shape()[0];
    CheckedSequences::checked(gpu, stream, op.offsets, rows, rows, GroupedLinear::fault(stream))
}

impl GroupedLinearKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<GroupedLinearForward<'_>>) -> Result<()> {
        let (op, y, groups) = (&call.op, call.y.view(), groups(self, stream, &call.op)?);
        let matrices = [op.x, op.weight.transpose(1, 2)?, y];
        Product {
            stream,
            matrices,
            bias: op.bias,
            scale: 1.0,
            write: Write::Set,
            allow_tf32: false,
            groups: Some((Grouping::Rows, &groups)),
        }
        .launch(self)?;
        groups.fill_tail(self, &y.reshape(&[1, y.shape()[0], 1, y.shape()[1]])?)
    }

    fn backward(&self, stream: &Stream, call: Checked<GroupedLinearBackward<'_>>) -> Result<()> {
        let groups = groups(self, stream, &call.op)?;
        if let Some(dweight) = call.dweight.get() {
            let matrices = [call.dy.transpose(0, 1)?, call.op.x, dweight];
            // SAFETY: the call is checked, and so are its offsets.
            unsafe { Product::grouped(stream, matrices, call.dweight_write, (Grouping::Sum, &groups)) }.launch(self)?;
        }
        call.dbias
            .get()
            .map_or(Ok(()), |dbias| sum_parts_of_rows(self, call.dy, Parts::Groups(&groups), dbias, call.dbias_write))
    }
}
