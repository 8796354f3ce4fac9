//! One launch over many contiguous tensors.

use xma_core::ops::Clip;

use crate::{Kernel, use_kernel};

use_kernel!("optim/many_tensors.cuh": ManyTensors, MANY, MANY_N, MANY_PACKS, ClipFactor);

const PIECE: usize = Kernel::THREADS * MANY_PACKS * MANY_N;

impl<Entry: Copy + Default> ManyTensors<Entry> {
    /// One launch's worth at a time. `describe` gives a tensor's entry and its length.
    pub fn batches<T>(tensors: &[T], describe: impl Fn(&T) -> (Entry, usize)) -> impl Iterator<Item = Self> {
        tensors.chunks(MANY).map(move |tensors| {
            let mut batch = Self { count: tensors.len(), ..Self::default() };
            let mut pieces = 0;
            for (place, tensor) in tensors.iter().enumerate() {
                (batch.entries[place], batch.lengths[place]) = describe(tensor);
                pieces += batch.lengths[place].div_ceil(PIECE);
                batch.piece_ends[place] = pieces;
            }
            batch
        })
    }

    /// Blocks' worth of work.
    pub fn pieces(&self) -> usize {
        self.piece_ends[self.count - 1]
    }
}

impl From<Clip<'_>> for ClipFactor {
    fn from(clip: Clip<'_>) -> Self {
        Self { norm: clip.norm.address(), max_norm: clip.max_norm, eps: Clip::EPS }
    }
}
