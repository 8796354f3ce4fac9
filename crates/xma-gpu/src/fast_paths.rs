//! How a backend puts kernels of its own before the shared ones, and the parts of launch plans that it may reuse.

use xma_core::backend::{AttentionFp8Kernels, Fusions};
use xma_core::ops::AttentionBackward;
use xma_core::{Result, View};

pub use crate::arguments::{AnyFloats, Indices, Operand};
pub use crate::backend::Gpu;
pub use crate::faults::FaultArgument;
pub use crate::ops::loss::logits::Logits;
pub use crate::ops::recurrent::sequences::{Sequences, SequencesArgument, Tokens};
pub use crate::ops::{AttentionProblem, Grouping, LossArguments, Product, activation_code, sum_rows};

/// Each method returns `false`, having queued nothing, for what it leaves to the shared kernel.
pub trait FastPaths: Fusions + AttentionFp8Kernels + Send + Sync {
    fn product(&self, product: &Product<'_>) -> Result<bool>;

    fn attention(&self, problem: &AttentionProblem<'_>, y: View<'_>, lse: Option<View<'_>>) -> Result<bool>;

    /// `normalisers` is f32 `[heads, batch · queries, 2]`, as kernels/attention/attention_backward.cu describes.
    fn attention_gradients(
        &self,
        problem: &AttentionProblem<'_>,
        call: &AttentionBackward<'_>,
        normalisers: View<'_>,
    ) -> Result<bool>;
}
