//! Which of Hopper's kernels takes a call of `Project`.

use super::prelude::*;
use super::{byte_gemm, streamed};

/// Both read `x` and the norm's weight 8 elements at a time, and count rows and columns in 32 bits.
pub(super) fn suits(call @ ProjectForward { op, .. }: &ProjectForward<'_>) -> bool {
    op.weight_dtype() != DType::F32
        && have_whole_packs([op.x].into_iter().chain(op.norm_weight), 8)
        && op.x.shape().iter().all(|&size| size < 1 << 24)
        && (byte_gemm::suits(call) || streamed::suits(call))
}

impl ProjectKernel for Hopper {
    fn run(&self, stream: &Stream, call: &ProjectForward<'_>, setup: ProjectSetup) -> Result<()> {
        if byte_gemm::suits(call) {
            return byte_gemm::run(self, stream, call, setup, None).map(drop);
        }
        streamed::run(self, stream, call, setup)
    }

    fn gate_rounded(
        &self,
        stream: &Stream,
        call: &ProjectForward<'_>,
        setup: ProjectSetup,
        down: Weight<'_>,
    ) -> Result<Option<Tensor>> {
        match byte_gemm::in_bytes(down).filter(|_| byte_gemm::suits(call)) {
            Some(down) => byte_gemm::run(self, stream, call, setup, Some(down)),
            None => Ok(None),
        }
    }
}
