//! The rows of a head's state evolve independently, so a block of them runs through a chunk of steps in the
//! first-level cache. Backward recomputes each chunk from its checkpoint.

mod backward;
mod forward;
mod problem;
mod step;

use crate::ops::prelude::*;

impl M2RnnKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<M2RnnForward<'_>>) -> Result<()> {
        let problem = problem::Problem::new(self, stream, call.op)?;
        forward::run(stream, &problem, call.into_inner())
    }

    fn backward(&self, stream: &Stream, call: Checked<M2RnnBackward<'_>>) -> Result<()> {
        let problem = problem::Problem::new(self, stream, call.op)?;
        backward::run(stream, &problem, call.into_inner())
    }
}
