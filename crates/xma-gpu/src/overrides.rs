//! How a backend puts kernels of its own before the shared ones, and the parts of launch plans that it may reuse.

use xma_core::backend::{AttentionFp8Kernels, Fault, LinearAttentionKernels, ScanShape};
use xma_core::internal::FusedProductKernels;
use xma_core::ops::{AttentionBackward, LinearAttention, PagedAttention, ProjectForward};
use xma_core::{Result, Stream, View, Write};

pub use crate::arguments::{AnyFloats, Divisor, Indices, Operand};
pub use crate::backend::Gpu;
pub use crate::faults::FaultFlag;
pub use crate::kernel::Parameter;
pub use crate::ops::attention::append_kv::{Cache, have_whole_packs};
pub use crate::ops::attention::attention::DropoutInputs;
pub use crate::ops::attention::paged_attention::{DecodeKernel, PagedArguments, PromptKernel};
pub use crate::ops::basic::project::{
    ProjectArguments, ProjectKernel, Setup as ProjectSetup, has_tiled_epilogue, parts_of,
};
pub use crate::ops::loss::linear_loss::Summaries;
pub use crate::ops::loss::logits::Logits;
pub use crate::ops::quantized::{QuantizedWeight, format_code, span_of};
pub use crate::ops::recurrent::gated_scan::{GatedArguments, GatedKernels, GatedScanKernel, ScanTiles};
pub use crate::ops::recurrent::sequences::{CheckedSequences, GivenOffsets, Sequences, Tokens};
pub use crate::ops::{AttentionProblem, Grouping, LossArguments, Product, activation_code};
use crate::{Kernel, KernelStruct, Launch};

/// A backend's own kernels, or a vendor's library. Every method declines by default, which leaves the work to the next
/// override and at last to the shared kernels.
///
/// A method that returns a `bool` is offered one step, and says whether it has queued it. One that returns kernels takes
/// all the passes of an op.
pub trait Overrides: Send + Sync {
    fn product(&self, _product: &Product<'_>) -> Result<bool> {
        Ok(false)
    }

    /// Whether it takes only products without groups, and is much faster at those than the shared kernel.
    fn outruns_grouped_products(&self) -> bool {
        false
    }

    fn attention(&self, _problem: &AttentionProblem<'_>, _y: View<'_>, _lse: Option<View<'_>>) -> Result<bool> {
        Ok(false)
    }

    /// `normalisers` is f32 `[heads, batch · queries, 2]`, as kernels/attention/attention_backward.cu describes.
    fn attention_gradients(
        &self,
        _problem: &AttentionProblem<'_>,
        _call: &mut AttentionBackward<'_>,
        _normalisers: View<'_>,
    ) -> Result<bool> {
        Ok(false)
    }

    /// A kernel for the sequences of paged attention that have many queries.
    fn paged_prompts(&self, _op: &PagedAttention<'_>, _y: View<'_>) -> Option<&dyn PromptKernel> {
        None
    }

    /// A kernel for paged attention with one query for each sequence.
    fn paged_decoding(&self, _op: &PagedAttention<'_>) -> Option<&dyn DecodeKernel> {
        None
    }

    /// A kernel for this call, which has been validated.
    fn project(&self, _call: &ProjectForward<'_>) -> Option<&dyn ProjectKernel> {
        None
    }

    /// A recurrence's backward pass reads what its forward pass saved. So both ask with the op alone, and the answer
    /// must follow from its shapes, dtypes and options, which are the same in both. Strides and addresses may not be.
    fn linear_attention(&self, _op: &LinearAttention<'_>) -> Option<&dyn LinearAttentionKernels> {
        None
    }

    /// Stand-ins for the gated scans' kernels on the matrix cores. `tensors` are the pass's queries, keys and values, and
    /// their gradients. The answer is used only if those are regular.
    fn gated_kernels(&self, _shape: &ScanShape, _tensors: &[View<'_>]) -> Option<&dyn GatedKernels> {
        None
    }

    /// With no kernels for these, xma-core makes them from other ops.
    fn fused_products(&self) -> Option<&dyn FusedProductKernels> {
        None
    }

    /// With no kernels for this, it is unsupported.
    fn attention_fp8(&self) -> Option<&dyn AttentionFp8Kernels> {
        None
    }
}

/// Queues a kernel on at most `blocks` blocks, or clusters if it has them.
///
/// # Safety
/// The arguments describe memory of `gpu`'s stream, which holds all that the kernel reads and which it may write.
pub unsafe fn launch(gpu: &Gpu, kernel: Kernel, blocks: usize, arguments: &impl KernelStruct) -> Result<()> {
    gpu.launch(kernel, blocks, arguments)
}

/// Queues a kernel that was not compiled for one size of cluster, on exactly this many clusters of `cluster` blocks.
///
/// # Safety
/// As for [`launch`]. The grid is within the device's limits.
pub unsafe fn launch_clusters(
    gpu: &Gpu,
    kernel: Kernel,
    [clusters, cluster]: [usize; 2],
    arguments: &impl KernelStruct,
) -> Result<()> {
    let mut launch = Launch::new(kernel, (clusters * cluster) as u32, arguments);
    launch.cluster = cluster as u32;
    // SAFETY: promised by the caller.
    unsafe { gpu.driver.launch(&launch) }
}

/// Writes the sum of the rows of `x` to `y`.
///
/// # Safety
/// `stream` is `gpu`'s, and `x` and `y` are as [`SumRowsKernels`](xma_core::backend::SumRowsKernels) promises.
pub unsafe fn sum_rows(gpu: &Gpu, stream: &Stream, x: View<'_>, y: View<'_>, write: Write) -> Result<()> {
    crate::ops::basic::sum_rows::sum_rows(gpu, stream, x, y, write)
}

/// Queues the check of offsets that cut `tokens` into sequences. If any is bad, all the sequences are empty.
///
/// # Safety
/// `stream` is `gpu`'s, and `offsets` are contiguous indices on it.
pub unsafe fn check_offsets(
    gpu: &Gpu,
    stream: &Stream,
    offsets: View<'_>,
    tokens: usize,
    fault: Fault,
) -> Result<CheckedSequences> {
    CheckedSequences::checked(gpu, stream, offsets, tokens, tokens, fault)
}
