//! One launch over many contiguous tensors. Mirrors kernels/optim/many_tensors.cuh.

use xma_core::ops::Clip;

use crate::Kernel;

const MANY: usize = 32;
const PIECE: usize = Kernel::THREADS * 16;

#[repr(C)]
pub(crate) struct ManyTensors<Entry> {
    count: usize,
    lengths: [usize; MANY],
    piece_ends: [usize; MANY],
    entries: [Entry; MANY],
}

impl<Entry: Copy + Default> ManyTensors<Entry> {
    /// One launch's worth at a time. `describe` gives a tensor's entry and its length.
    pub fn batches<T>(tensors: &[T], describe: impl Fn(&T) -> (Entry, usize)) -> impl Iterator<Item = Self> {
        tensors.chunks(MANY).map(move |tensors| {
            let mut batch = Self {
                count: tensors.len(),
                lengths: [0; MANY],
                piece_ends: [0; MANY],
                entries: [Entry::default(); MANY],
            };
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

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(crate) struct ClipArgument {
    norm: u64,
    max_norm: f32,
    eps: f32,
}

impl From<Clip<'_>> for ClipArgument {
    fn from(clip: Clip<'_>) -> Self {
        Self { norm: clip.norm.address(), max_norm: clip.max_norm, eps: Clip::EPS }
    }
}
