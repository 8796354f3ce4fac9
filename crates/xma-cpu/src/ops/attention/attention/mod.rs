//! A task takes a block of queries past the keys that it can see, a chunk at a time. Scores are held with a row for each
//! key, so that the softmax runs down the lanes of a vector and never across them.

mod backward;
mod forward;
mod problem;

use crate::ops::prelude::*;

impl AttentionKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<AttentionForward<'_>>) -> Result<()> {
        forward::run(self, stream, call.into_inner())
    }

    fn backward(&self, stream: &Stream, call: Checked<AttentionBackward<'_>>) -> Result<()> {
        backward::run(self, stream, call.into_inner())
    }
}
