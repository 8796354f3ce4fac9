use super::prelude::*;

/// Packs that a block takes from each row, and the most rows that one block adds up.
const ACROSS: usize = 8;
const ROWS_PER_PART: usize = 1024;

#[repr(C)]
struct Arguments {
    extent: Extent,
    x: Rows,
    y: AnyFloats,
    rows_per_part: usize,
    add: usize,
}

/// Writes the sum of the rows of `x` to `y`. Many rows are summed in parts, and then the parts.
pub(super) fn sum_rows(gpu: &Gpu, stream: &Stream, x: View<'_>, y: View<'_>, write: Write) -> Result<()> {
    let (extent, pack) = (Extent::of(&x), pack_of(&[&x]));
    let count = extent.rows.div_ceil(ROWS_PER_PART);
    let launch = |y: View<'_>, write| {
        let kernel =
            kernel!("sum_rows.cu", "sum_rows", pack, ACROSS, x.dtype()).with_shared_bytes(Kernel::THREADS * pack * 4);
        let arguments = Arguments {
            extent,
            x: Rows::of(&x),
            y: AnyFloats::of(&y),
            rows_per_part: ROWS_PER_PART,
            add: (write == Write::Add).into(),
        };
        gpu.launch(kernel, count * extent.width.div_ceil(ACROSS * pack), &arguments)
    };
    if count == 1 {
        return launch(y, write);
    }
    let parts = Tensor::empty(stream, DType::F32, &[count, extent.width])?;
    launch(parts.view(), Write::Set)?;
    sum_rows(gpu, stream, parts.view(), y, write)
}

impl SumRowsKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<SumRowsForward<'_>>) -> Result<()> {
        sum_rows(self, stream, call.op.x, call.y.view(), call.write)
    }
}
