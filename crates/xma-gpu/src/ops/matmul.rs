use super::prelude::*;

#[repr(C)]
struct Matrix {
    address: u64,
    stride: usize,
    batch_stride: usize,
}

#[repr(C)]
struct Arguments {
    matrices: [Matrix; 3],
    bias: AnyFloats,
    batch: usize,
    m: usize,
    n: usize,
    k: usize,
    scale: f32,
    add: u32,
}

/// A block's square of the result, and the panels of the operands that it keeps in flight.
#[derive(Clone, Copy)]
struct Blocking {
    side: usize,
    depth: usize,
    stages: usize,
}

impl Blocking {
    /// Fastest first. The last of each list fits any device.
    const TILES: &[Self] = &[
        Self { side: 128, depth: 64, stages: 3 },
        Self { side: 128, depth: 32, stages: 3 },
        Self { side: 64, depth: 32, stages: 4 },
    ];
    const PLAIN: &[Self] = &[Self { side: 64, depth: 32, stages: 2 }];

    fn squares(self, y: &MatrixLayout) -> usize {
        y.batch * y.rows.div_ceil(self.side) * y.columns.div_ceil(self.side)
    }

    /// The padded panels, whose space half the f32 square takes over at the end.
    fn shared_bytes(self, dtype: DType) -> usize {
        let panel = self.side * self.depth * dtype.size() + 16 * self.side.max(self.depth);
        (2 * self.stages * panel).max(self.side / 2 * (self.side + 8) * 4)
    }
}

impl MatmulKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<MatmulForward<'_>>) -> Result<()> {
        // SAFETY: the call is checked.
        if unsafe { self.driver.matmul(stream, &call)? } {
            return Ok(());
        }
        let views = [call.op.a, call.op.b, call.y.view()];
        let layouts @ [a, b, y] = views.map(|view| MatrixLayout::of(&view).expect("xma-core promises matrices"));
        let matrices = [0, 1, 2].map(|i| Matrix {
            address: views[i].address(),
            stride: layouts[i].stride,
            batch_stride: layouts[i].batch_stride,
        });
        let dtype = call.op.a.dtype();
        let aligned = matrices[..2].iter().all(|matrix| {
            matrix.address.is_multiple_of(16)
                && ((matrix.stride | matrix.batch_stride) * dtype.size()).is_multiple_of(16)
        });

        let (name, threads, choices) = match dtype {
            DType::F32 => ("matmul_plain", 256, Blocking::PLAIN),
            _ => ("matmul_tiles", 4 * self.wave(), Blocking::TILES),
        };
        let suits = |blocking: &&Blocking| {
            blocking.shared_bytes(dtype) <= self.limits.shared_bytes && blocking.squares(&y) >= self.limits.processors
        };
        let blocking @ Blocking { side, depth, stages } =
            *choices.iter().find(suits).unwrap_or(&choices[choices.len() - 1]);
        let kernel = kernel!(
            "matmul.cu",
            name,
            side,
            depth,
            stages,
            !a.transposed,
            b.transposed,
            aligned,
            dtype,
            call.y.dtype()
        );
        let (bias, scale, add) = (AnyFloats::of(&call.op.bias), call.op.scale, (call.write == Write::Add).into());
        let arguments = Arguments { matrices, bias, batch: y.batch, m: y.rows, n: y.columns, k: a.columns, scale, add };
        self.launch(
            kernel.with_threads(threads).with_resident_blocks(2).with_shared_bytes(blocking.shared_bytes(dtype)),
            blocking.squares(&y),
            &arguments,
        )
    }
}
