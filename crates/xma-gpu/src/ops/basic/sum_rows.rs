use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::CheckedSequences;

use_kernel!("basic/sum_rows.cu": SumRowsArguments);

/// Packs that a block takes from each row, and the most rows that one block adds up.
const ACROSS: usize = 8;
const ROWS_PER_PART: usize = 1024;

pub(crate) enum Parts<'a> {
    Even,
    Groups(&'a CheckedSequences),
}

/// Writes to each row of the contiguous `y` the sum of one part of the rows of `x`.
pub(crate) fn sum_parts_of_rows(gpu: &Gpu, x: View<'_>, parts: Parts<'_>, y: View<'_>, write: Write) -> Result<()> {
    let (extent, pack) = (Extent::of(&x), pack_of(&[&x]));
    let offsets = match parts {
        Parts::Even => 0,
        Parts::Groups(groups) => groups.argument().offsets,
    };
    let (parts, add) = (y.len() / extent.width, (write == Write::Add).into());
    let arguments = SumRowsArguments {
        extent,
        x: Rows::of(&x),
        y: AnyFloats::of(&y),
        offsets,
        parts,
        rows_per_part: ROWS_PER_PART,
        add,
    };
    let kernel =
        kernel!("basic/sum_rows.cu", "sum_rows", pack, ACROSS, x.dtype()).overlapping().with_own_carveout(true);
    gpu.launch(
        kernel.with_regular(is_regular(&[&x], pack) && extent.width % (ACROSS * pack) == 0),
        parts * extent.width.div_ceil(ACROSS * pack),
        &arguments,
    )
}

/// Writes the sum of the rows of `x` to `y`. Many rows are summed in parts, and then the parts.
pub(crate) fn sum_rows(gpu: &Gpu, stream: &Stream, x: View<'_>, y: View<'_>, write: Write) -> Result<()> {
    let Extent { rows, width } = Extent::of(&x);
    // Other types always take both steps, so that more rows compile nothing.
    if rows <= ROWS_PER_PART && x.dtype() == DType::F32 {
        return sum_parts_of_rows(gpu, x, Parts::Even, y, write);
    }
    let parts = Tensor::empty(stream, DType::F32, &[rows.div_ceil(ROWS_PER_PART).max(1), width])?;
    sum_parts_of_rows(gpu, x, Parts::Even, parts.view(), Write::Set)?;
    sum_rows(gpu, stream, parts.view(), y, write)
}

impl SumRowsKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<SumRowsForward<'_>>) -> Result<()> {
        sum_rows(self, stream, call.op.x, call.y.view(), call.write)
    }
}
