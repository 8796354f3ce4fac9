use crate::ops::prelude::*;

use_kernel!("attention/merge_attention.cu": MergeArguments);

/// The lanes that share a row.
const LANES: usize = 8;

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
        let [y, part_y] = operands.map(Rows::of);
        let arguments =
            MergeArguments { extent, y, part_y, lse: call.lse.address(), part_lse: call.part_lse.address() };
        let warps = (extent.rows * LANES).div_ceil(self.warp());
        self.launch_warps(kernel.with_regular(is_regular(&operands, pack)), warps, &arguments)
    }
}
