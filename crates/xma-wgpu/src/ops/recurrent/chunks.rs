//! Scans that take a chunk of steps at a time, on cooperative matrices. Mirrors prelude/chunks.wgsl.

use super::strips::Strips;
use crate::cooperative::Cooperative;
use crate::ops::prelude::*;

/// Those of a scan's workgroup, and the pairs of accumulators that each has registers for.
pub(super) const SUBGROUPS: usize = 4;
const MOST_PAIRS: usize = 4;

#[derive(Clone, Copy)]
pub(super) struct Chunks {
    pub matrices: Cooperative,
    pub dtype: DType,
    pairs: usize,
}

impl Chunks {
    /// For states of `depth` rows. Only bf16 will do, since a state or a score may be past the range of f16.
    pub fn choose(gpu: &Wgpu, inputs: [View<'_>; 3], depth: usize) -> Option<Self> {
        let dtype = DType::BF16;
        let matrices = gpu.device.matrices_for(&[dtype, inputs[0].dtype(), inputs[1].dtype(), inputs[2].dtype()])?;
        let pairs = depth.div_ceil(2 * matrices.edge);
        (pairs <= MOST_PAIRS).then_some(Self { matrices, dtype, pairs })
    }

    /// The steps of a chunk.
    pub fn steps(&self) -> usize {
        2 * self.matrices.edge
    }

    /// How many of a chunk's units of 16 bytes a thread loads, for `width` elements of each step.
    pub fn loads(&self, width: usize, subgroups: usize) -> usize {
        (self.steps() * width / 8).div_ceil(subgroups * self.matrices.subgroup_size)
    }

    pub fn describe<'a>(&self, launch: Launch<'a>, subgroups: usize) -> Launch<'a> {
        let lane_units = self.loads(self.matrices.edge, 1);
        (self.matrices.describe(launch, subgroups, self.dtype).constant("CHUNK", self.steps()))
            .constant("BLOCKS", 2)
            .constant("PAIRS", self.pairs)
            .constant("LANE_UNITS", lane_units)
            .constant("QUADS", 2 * lane_units)
            .constant("DEPTH_LOADS", self.loads(self.pairs * self.steps(), subgroups))
    }

    pub fn scan(&self, launch: Launch<'_>, strips: &Strips, sequences: &Sequences) -> Result<()> {
        let launch = self.describe(strips.describe(launch), SUBGROUPS);
        let groups = sequences.count * strips.heads * strips.width.div_ceil(SUBGROUPS * self.matrices.edge);
        let mut segments = sequences.segments((LOOP_BUDGET / 2).next_multiple_of(self.steps()));
        segments.try_for_each(|segment| sequences.scan(&launch, segment, 2, groups))
    }
}
