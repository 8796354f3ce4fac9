//! The steps of decoding, each of which is one launch.

use crate::ops::prelude::*;
use crate::ops::recurrent::{causal_conv1d, m2rnn, rnn};

use_kernel!("recurrent/step.cuh": Slots);

impl Slots {
    pub(crate) fn of(gpu: &Gpu, stream: &Stream, pool: &Pool<'_>) -> Self {
        let indices = |view: Option<View<'_>>| view.as_ref().map(Indices::of).unwrap_or_default();
        Self {
            given: indices(pool.slots.or(pool.is_new)),
            is_new: indices(pool.is_new.or(pool.slots)),
            has_given: pool.slots.is_some().into(),
            has_is_new: pool.is_new.is_some().into(),
            bad_slot: gpu.fault_flag(slots_fault(stream)),
            count: pool.states.shape()[0],
        }
    }

    /// A kernel's `INDEXED`.
    pub(crate) fn are_indexed(&self) -> bool {
        self.given.address != 0
    }
}

/// What `REGULAR` further promises of a step that has this many blocks, and these tensors beside its pool.
pub(crate) fn is_small<'a>(gpu: &Gpu, blocks: usize, views: impl IntoIterator<Item = View<'a>>) -> bool {
    const LIMIT: usize = 1 << 31;
    let reach = |view: View<'_>| -> usize {
        view.shape().iter().zip(view.strides()).map(|(size, stride)| size.saturating_sub(1) * stride).sum()
    };
    blocks <= gpu.limits.blocks.min(LIMIT / Kernel::THREADS) && views.into_iter().all(|view| reach(view) < LIMIT)
}

impl StepKernels for Gpu {
    fn causal_conv1d(&self, stream: &Stream, call: Checked<CausalConv1dStepForward<'_>>) -> Result<()> {
        let (scan, pool, y) = call.into_inner().into_parts();
        causal_conv1d::step(self, stream, &scan, &pool, y.view())
    }

    fn rnn(&self, stream: &Stream, call: Checked<RnnStepForward<'_>>) -> Result<()> {
        let (scan, pool, y) = call.into_inner().into_parts();
        rnn::Scan::rnn(&scan)?.step(self, stream, &pool, y.view())
    }

    fn gru(&self, stream: &Stream, call: Checked<GruStepForward<'_>>) -> Result<()> {
        let (scan, pool, y) = call.into_inner().into_parts();
        rnn::Scan::gru(&scan)?.step(self, stream, &pool, y.view())
    }

    fn m2rnn(&self, stream: &Stream, call: Checked<M2RnnStepForward<'_>>) -> Result<()> {
        let (scan, pool, y) = call.into_inner().into_parts();
        m2rnn::step(self, stream, &scan, &pool, y.view())
    }
}
