use crate::ops::prelude::*;

/// The lanes that share a row.
const LANES: usize = 8;

#[repr(C)]
struct Arguments {
    extent: Extent,
    rows: [Rows; 2],
    lses: [u64; 2],
}

impl MergeAttentionKernels for Gpu {
    fn merge(&self, _: &Stream, call: Checked<MergeAttention<'_>>) -> Result<()> {
        let operands: [&dyn Operand; 2] = [&call.y, &call.part_y];
        let (extent, pack) = (Extent::of(&call.part_y), pack_of(&operands));
        let kernel = kernel!(
            "attention/merge_attention.cu",
            "merge_attention",
            LANES,
            pack,
            call.y.dtype(),
            call.part_y.dtype()
        );
        let arguments =
            Arguments { extent, rows: operands.map(Rows::of), lses: [call.lse.address(), call.part_lse.address()] };
        let warps = (extent.rows * LANES).div_ceil(self.warp());
        self.launch_warps(kernel.with_regular(is_regular(&operands, pack)), warps, &arguments)
    }
}
