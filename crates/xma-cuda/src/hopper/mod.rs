//! Launch plans of the kernels that need sm_90a. Each takes 16-bit operands whose rows start on 16 bytes, and leaves the
//! rest to the shared kernels.

mod attention;
mod attention_backward;
mod byte_gemm;
mod gate;
mod gated;
mod gemm;
mod linear_loss;
mod long_sum;
mod paged_attention;
mod paged_decode;
mod project;
mod score_tiles;
mod streamed;
mod tensor_map;

use std::sync::atomic::AtomicBool;

use std::sync::LazyLock;

use include_dir::include_dir;
use xma_core::backend::{AttentionFp8Kernels, Checked, ScanShape};
use xma_core::internal::{FusedProductKernels, Gate, GateGradient, LinearLoss, RoutedSum, ScaledSum};
use xma_core::ops::{AttentionBackward, LossOptions, PagedAttention, ProjectForward};
use xma_core::{Result, Stream, View};
use xma_gpu::overrides::{
    self, AttentionProblem, DecodeKernel, GatedKernels, Gpu, Overrides, Product, ProjectKernel, PromptKernel,
};
use xma_gpu::{Kernel, KernelStruct, Sources, sources_in};

use crate::device::Device;

/// The files that only Hopper compiles.
pub static SOURCES: Sources = LazyLock::new(|| sources_in(include_dir!("$CARGO_MANIFEST_DIR/kernels")));

struct Hopper {
    gpu: Gpu,
    /// Absent where launches are only listed.
    device: Option<&'static Device>,
    /// Whether attention has drawn jobs from a counter.
    has_drawn: AtomicBool,
}

pub(crate) fn kernels(gpu: Gpu, device: &'static Device) -> Box<dyn Overrides> {
    Box::new(Hopper { gpu, device: Some(device), has_drawn: AtomicBool::new(false) })
}

/// For a `Gpu` that only lists its launches. Tensor maps are left blank.
pub fn plans_only(gpu: Gpu) -> Box<dyn Overrides> {
    Box::new(Hopper { gpu, device: None, has_drawn: AtomicBool::new(false) })
}

impl Hopper {
    /// The plans of this module fill the arguments from checked calls and from their own scratch.
    fn launch(&self, kernel: Kernel, blocks: usize, arguments: &impl KernelStruct) -> Result<()> {
        // SAFETY: see above.
        unsafe { overrides::launch(&self.gpu, kernel, blocks, arguments) }
    }
}

impl Overrides for Hopper {
    fn product(&self, product: &Product<'_>) -> Result<bool> {
        gemm::product(self, product, gemm::Extras::default())
    }

    fn attention(&self, problem: &AttentionProblem<'_>, y: View<'_>, lse: Option<View<'_>>) -> Result<bool> {
        attention::forward(self, problem, y, lse)
    }

    fn attention_gradients(
        &self,
        problem: &AttentionProblem<'_>,
        call: &mut AttentionBackward<'_>,
        normalisers: View<'_>,
    ) -> Result<bool> {
        attention_backward::run(self, problem, call, normalisers)
    }

    fn paged_prompts(&self, op: &PagedAttention<'_>, y: View<'_>) -> Option<&dyn PromptKernel> {
        paged_attention::suits(op, y).then_some(self)
    }

    fn paged_decoding(&self, op: &PagedAttention<'_>) -> Option<&dyn DecodeKernel> {
        paged_decode::suits(op).then_some(self)
    }

    fn project(&self, call: &ProjectForward<'_>) -> Option<&dyn ProjectKernel> {
        project::suits(call).then_some(self)
    }

    fn gated_kernels(&self, shape: &ScanShape, tensors: &[View<'_>]) -> Option<&dyn GatedKernels> {
        gated::suits(shape, tensors).then_some(self)
    }

    fn fused_products(&self) -> Option<&dyn FusedProductKernels> {
        Some(self)
    }

    fn attention_fp8(&self) -> Option<&dyn AttentionFp8Kernels> {
        Some(self)
    }
}

impl FusedProductKernels for Hopper {
    fn gate(&self, stream: &Stream, call: Checked<&Gate<'_>>) -> Result<bool> {
        gate::forward(self, stream, &call)
    }

    fn gate_gradient(&self, stream: &Stream, call: Checked<&GateGradient<'_>>) -> Result<bool> {
        gate::backward(self, stream, &call)
    }

    fn routed_sum(&self, stream: &Stream, call: Checked<&RoutedSum<'_>>) -> Result<bool> {
        gemm::routed_sum(self, stream, &call)
    }

    fn scaled_sum(&self, stream: &Stream, call: Checked<&ScaledSum<'_>>) -> Result<bool> {
        gemm::scaled_sum(self, stream, &call)
    }

    fn linear_loss_row_bytes(
        &self,
        x: &View<'_>,
        weight: &View<'_>,
        options: &LossOptions,
        summarizes: bool,
    ) -> Option<usize> {
        linear_loss::row_bytes(x, weight, options, summarizes)
    }

    fn linear_loss(&self, stream: &Stream, call: Checked<LinearLoss<'_>>) -> Result<()> {
        linear_loss::run(self, stream, &call)
    }
}

/// What every plan's module uses.
mod prelude {
    pub(super) use xma_core::backend::*;
    pub(super) use xma_core::internal::{Choices, Gate, GateGradient, LinearLoss, RoutedSum, ScaledSum};
    pub(super) use xma_core::ops::*;
    pub(super) use xma_core::{DType, Result, Stream, Tensor, View};
    pub(super) use xma_gpu::overrides::*;
    pub(super) use xma_gpu::{Kernel, KernelStruct, kernel, use_kernel};

    pub(super) use super::Hopper;
    pub(super) use super::tensor_map::{Axis, TensorMap};
}
