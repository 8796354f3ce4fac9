//! How a backend puts kernels of its own before the shared ones, and the parts of launch plans that it may reuse.

use xma_core::Result;
use xma_core::backend::Fusions;

pub use crate::arguments::{AnyFloats, Indices, Operand};
pub use crate::backend::Gpu;
pub use crate::faults::FaultArgument;
pub use crate::logits::Logits;
pub use crate::ops::{Grouping, LossArguments, Product, activation_code, sum_rows};
pub use crate::sequences::{Sequences, SequencesArgument};

/// Each method returns `false`, having queued nothing, for what it leaves to the shared kernel.
pub trait FastPaths: Fusions + Send + Sync {
    fn product(&self, product: &Product<'_>) -> Result<bool>;
}
