//! Products with a long sum and an f32 result: kernels/gemm/long_sum.cu.

use super::gemm::{DEPTH, Lines, Matrix, on_pairs};
use super::prelude::*;

use_kernel!("gemm/long_sum.cu": LongSum, LongSumArguments, TALLEST, WIDEST, BOX_HEIGHT, SLAB_ROUNDS);

const FILE: &str = "gemm/long_sum.cu";

/// A sum of this length or more is worth cutting into slabs.
pub(super) const LEAST_LENGTH: usize = 1 << 14;

/// They have named their arguments.
pub(super) fn kernels(dtype: DType) -> [Kernel; 2] {
    [
        on_pairs(kernel!(FILE, "long_sum", dtype)).taking::<LongSumArguments>(),
        kernel!(FILE, "add_slabs").taking::<LongSum>(),
    ]
}

/// Sets `y` to `a b`. All three have dense rows, and there is at most one group, of rows.
pub(super) fn run(hopper: &Hopper, product: &Product<'_>, [a, b, y]: [Lines; 3]) -> Result<()> {
    let blocks = hopper.gpu.limits().processors / 2 * 2;
    let parts = Tensor::empty(product.stream, DType::F32, &[SLAB_ROUNDS * blocks, TALLEST, WIDEST])?;
    let sum = LongSum {
        y: y.matrix(),
        offsets: product.groups.map_or(0, |(_, groups)| groups.argument().offsets),
        parts: parts.view().address(),
        m: y.layout.rows as i32,
        n: y.layout.columns as i32,
        k: a.layout.columns as i32,
        blocks: blocks as u32,
    };
    let [multiply, add] = kernels(product.matrices[0].dtype());
    hopper.gpu.compile([multiply, add]);
    let arguments = LongSumArguments { a: a.map(hopper, BOX_HEIGHT)?, b: b.map(hopper, DEPTH)?, sum };
    hopper.launch(multiply, blocks / 2, &arguments)?;
    hopper.launch(add, 8 * blocks, &sum)
}
