//! An override takes both passes of the recurrences that it asks for, and leaves the others to the shared kernels.

use xma_core::backend::{Checked, LinearAttentionKernels};
use xma_core::ops::{LinearAttention, LinearAttentionBackward, LinearAttentionForward};
use xma_core::{DType, Result, Stream, Tensor};
use xma_gpu::overrides::Overrides;
use xma_gpu::{Limits, Platform};
use xma_sim::Simulator;

/// Takes bf16, and launches nothing.
struct Idle;

impl Overrides for Idle {
    fn linear_attention(&self, op: &LinearAttention<'_>) -> Option<&dyn LinearAttentionKernels> {
        (op.q.dtype() == DType::BF16).then_some(self)
    }
}

impl LinearAttentionKernels for Idle {
    fn forward(&self, _: &Stream, _: Checked<LinearAttentionForward<'_>>) -> Result<()> {
        Ok(())
    }

    fn backward(&self, _: &Stream, _: Checked<LinearAttentionBackward<'_>>) -> Result<()> {
        Ok(())
    }
}

#[test]
fn an_override_of_a_recurrence_takes_both_passes_or_neither() {
    let limits =
        Limits { platform: Platform::Nvidia, processors: 2, shared_bytes: 64 << 10, cluster_blocks: 1, blocks: 5 };
    for dtype in [DType::BF16, DType::F16] {
        for is_backward in [false, true] {
            let work = |stream: &Stream| {
                let [x, mut a, mut b, mut c] = [(); 4].map(|()| Tensor::empty(stream, dtype, &[1, 32, 2, 16]).unwrap());
                let op = LinearAttention::new(x.view(), x.view(), x.view());
                if is_backward {
                    op.backward(x.view(), a.view_mut(), b.view_mut(), c.view_mut()).run(stream)
                } else {
                    op.forward(a.view_mut()).run(stream)
                }
            };
            let shared_kernels = Simulator::kernels_of(limits, Some(|_| Box::new(Idle)), work).unwrap();
            assert_eq!(shared_kernels.is_empty(), dtype == DType::BF16, "{dtype:?}, backward: {is_backward}");
        }
    }
}
