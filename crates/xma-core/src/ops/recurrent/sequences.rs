//! What the recurrences share: a batch of sequences, or sequences packed end to end.

use crate::backend::Fault;
use crate::ops::prelude::*;

/// For backends: what bad `cu_seqlens` raise in a recurrence.
///
/// Every recurrence's kernels are promised at least one token and one sequence. Packed tokens arrive as
/// `[1, tokens, ...]`, so per-token tensors always start with two axes, and their last axis is dense. Weights, states,
/// offsets and their gradients are contiguous. Tokens past the last offset get zeros. If any offset is bad, no token is
/// processed, the outputs and gradients of every token are NaN, and this fault is raised.
pub fn offsets_fault(stream: &Stream) -> Fault {
    stream.fault("cu_seqlens", "offsets that start at 0, never fall, and do not pass the number of tokens")
}
