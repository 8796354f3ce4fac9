use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::CheckedSequences;

use_kernel!("basic/matmul.cuh": Matrix, MatmulArguments, GROUPED_ROWS, GROUPED_SUM);

/// A block's square of the result, and the panels of the operands that it keeps in flight.
#[derive(Clone, Copy)]
struct Blocking {
    side: usize,
    depth: usize,
    stages: usize,
}

impl Blocking {
    /// Fastest first. The last fits any device.
    const TILES: [Self; 3] = [
        Self { side: 128, depth: 64, stages: 3 },
        Self { side: 128, depth: 32, stages: 3 },
        Self { side: 64, depth: 32, stages: 4 },
    ];
    const PLAIN: Self = Self { side: 64, depth: 32, stages: 2 };

    /// For 16-bit operands: the panels, whose space half the f32 square takes over at the end.
    fn shared_bytes(self) -> usize {
        let panel = self.side * self.depth * 2;
        (2 * self.stages * panel).max(self.side / 2 * (self.side + 8) * 4)
    }
}

/// What each group has a run of.
#[derive(Clone, Copy, PartialEq)]
pub enum Grouping {
    /// The rows of a and y. b and the bias have an entry for each group.
    Rows = GROUPED_ROWS as isize,
    /// The summed axis. y has an entry for each group.
    Sum = GROUPED_SUM as isize,
}

/// `y = scale · a b + bias`, set or added. Only this crate makes one, from a call that xma-core has checked.
#[non_exhaustive]
pub struct Product<'a> {
    pub stream: &'a Stream,
    /// a, b and y, each with a [`MatrixLayout`].
    pub matrices: [View<'a>; 3],
    pub bias: Option<View<'a>>,
    pub scale: f32,
    pub write: Write,
    pub allow_tf32: bool,
    pub groups: Option<(Grouping, &'a CheckedSequences)>,
}

impl<'a> Product<'a> {
    /// A plain product for each group.
    ///
    /// # Safety
    /// The matrices are those of a checked call, and the groups lie within the axis that they share out.
    pub unsafe fn grouped(
        stream: &'a Stream,
        matrices: [View<'a>; 3],
        write: Write,
        groups: (Grouping, &'a CheckedSequences),
    ) -> Self {
        Self { stream, matrices, bias: None, scale: 1.0, write, allow_tf32: false, groups: Some(groups) }
    }

    pub(crate) fn launch(&self, gpu: &Gpu) -> Result<()> {
        if gpu.offer(|overrides| overrides.product(self))? {
            return Ok(());
        }
        let layouts @ [a, b, y] =
            self.matrices.map(|view| MatrixLayout::of(&view).expect("xma-core promises matrices"));
        let matrices = [0, 1, 2].map(|i| Matrix {
            address: self.matrices[i].address(),
            stride: layouts[i].stride,
            batch_stride: layouts[i].batch_stride,
        });
        let (dtype, batch, grouping) =
            (self.matrices[0].dtype(), b.batch.max(y.batch), self.groups.map(|(grouping, _)| grouping));
        // A group's sum starts at any step, which keeps the alignment only where steps are whole rows apart.
        let starts_within_rows = grouping == Some(Grouping::Sum) && (!a.transposed || b.transposed);
        let is_aligned = |matrix: &Matrix| {
            u32::try_from(matrix.stride).is_ok()
                && (matrix.address | ((matrix.stride | matrix.batch_stride) * dtype.size()) as u64).is_multiple_of(16)
        };
        let aligned = !starts_within_rows && matrices[..2].iter().all(is_aligned);

        let squares = |side: usize| {
            let down =
                if grouping == Some(Grouping::Rows) { y.rows / side + batch } else { batch * y.rows.div_ceil(side) };
            down * y.columns.div_ceil(side)
        };
        // The rows are often tokens, and a new number of those must compile nothing.
        let suits =
            |blocking: &Blocking| blocking.shared_bytes() <= gpu.limits.shared_bytes && y.columns >= 2 * blocking.side;
        let (file, name, threads, Blocking { side, depth, stages }, planned_shared_bytes) = if dtype == DType::F32 {
            ("basic/matmul_plain.cu", "matmul_plain", 256, Blocking::PLAIN, 0)
        } else {
            let [.., smallest] = Blocking::TILES;
            let blocking = Blocking::TILES.into_iter().find(suits).unwrap_or(smallest);
            ("basic/matmul_tiles.cu", "matmul_tiles", 4 * gpu.warp(), blocking, blocking.shared_bytes())
        };
        let kernel = kernel!(
            file,
            name,
            side,
            depth,
            stages,
            !a.transposed,
            b.transposed,
            aligned,
            dtype,
            self.matrices[2].dtype()
        );
        let arguments = MatmulArguments {
            a: matrices[0],
            b: matrices[1],
            y: matrices[2],
            bias: AnyFloats::of(&self.bias),
            offsets: self.groups.map_or(0, |(_, groups)| groups.argument().offsets),
            grouping: grouping.map_or(0, |grouping| grouping as usize),
            batch,
            m: y.rows,
            n: y.columns,
            k: a.columns,
            scale: self.scale,
            add: (self.write == Write::Add).into(),
        };
        gpu.launch(
            kernel.with_threads(threads).with_resident_blocks(2).with_planned_shared_bytes(planned_shared_bytes),
            squares(side),
            &arguments,
        )
    }
}

impl MatmulKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<MatmulForward<'_>>) -> Result<()> {
        let Matmul { a, b, bias, scale, allow_tf32, .. } = call.op;
        let matrices = [a, b, call.y.view()];
        Product { stream, matrices, bias, scale, write: call.write, allow_tf32, groups: None }.launch(self)
    }
}
