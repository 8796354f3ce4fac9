//! Each task makes one rectangle of `y`, summing over all of `k` in a fixed order, so how `y` is cut changes no bit.

mod output;
mod pack;
mod thin;
mod tiled;

use std::ops::Range;

use self::output::Output;
use self::pack::Matrix;
use super::prelude::*;

/// A rectangle of one product of the batch.
struct Task<'a> {
    a: Matrix<'a>,
    b: Matrix<'a>,
    rows: Range<usize>,
    columns: Range<usize>,
    depth: usize,
    output: Output<'a>,
}

impl MatmulKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<MatmulForward<'_>>) -> Result<()> {
        let (Matmul { a, b, bias, scale, .. }, y, write) = (call.op, call.y.view(), call.write);
        let layout = MatrixLayout::of(&a).expect("core promises a matrix");
        let (batch, m, depth, n) = (layout.batch, layout.rows, layout.columns, y.len() / (layout.batch * layout.rows));
        let thin = thin::columns(&a, &b);
        let [rows, columns] = thin.map_or_else(|| tiled::task_size(batch, m, depth, n), |columns| [m, columns]);
        let room = if thin.is_some() { rows * columns } else { tiled::room(rows, columns) };
        let (down, across) = (m.div_ceil(rows), n.div_ceil(columns));
        parallel::tasks_with_scratch(stream, batch * down * across, room, |task, scratch| {
            let (index, place) = (task / (down * across), task % (down * across));
            let (rows, columns) = (piece(place / across, rows, m), piece(place % across, columns, n));
            // SAFETY: `y` is a writable view, and each task has its own rectangle of it.
            let y = unsafe { BlockMut::from_raw(Matrix::new(&y, index).lines.part(rows.clone(), columns.clone())) };
            let output = Output { y, scale, bias: bias.map(|bias| Row::of(bias).slice(columns.clone())), write };
            let task = Task { a: Matrix::new(&a, index), b: Matrix::new(&b, index), rows, columns, depth, output };
            if thin.is_some() { thin::product(task, scratch) } else { tiled::product(task, scratch) }
        })
    }
}
