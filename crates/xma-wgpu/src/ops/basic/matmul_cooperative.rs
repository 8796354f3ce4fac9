//! The tiles of a product on cooperative matrices.

use std::ops::RangeInclusive;

use crate::cooperative::Cooperative;
use crate::device::Device;
use crate::ops::prelude::*;

/// With fewer, a large GPU is better filled by smaller tiles.
const ENOUGH_TILES: usize = 200;

/// So many large tiles give most of its processors one each.
const ONE_WAVE: RangeInclusive<usize> = 96..=128;
/// The matrices along the terms in a part of a sum that is split. With fewer, adding the parts costs what it saves.
const LEAST_PART_STEPS: usize = 128;

/// Those of a result, or none if they would be half empty.
fn large_tiles(matrices: Cooperative, size: [usize; 2]) -> usize {
    let side = 8 * matrices.edge;
    size.iter().map(|&length| if 2 * length > side { length.div_ceil(side) } else { 0 }).product()
}

/// The equal parts that a long sum is split into, where its result has too few tiles to fill the GPU.
pub(super) fn parts_of_sum(matrices: Cooperative, size: [usize; 2], terms: usize) -> usize {
    let (tiles, most) = (large_tiles(matrices, size).max(1), terms / (LEAST_PART_STEPS * matrices.edge));
    let most_within = |wave: usize| (1..=most.min(wave / tiles)).rfind(|parts| terms.is_multiple_of(8 * parts));
    // Two tiles for each processor are better than one, but a number in between is worse.
    let for_two = most_within(2 * ONE_WAVE.end()).filter(|parts| parts * tiles >= ENOUGH_TILES);
    for_two.or(most_within(*ONE_WAVE.end())).unwrap_or(1)
}

#[derive(Clone, Copy)]
pub(super) struct Tiling {
    matrices: Cooperative,
    /// Down and across: the subgroups of a workgroup, and the accumulators of each.
    subgroups: [usize; 2],
    accumulators: [usize; 2],
    /// The matrices along the terms of a stage.
    steps: usize,
    /// Whether `a`, and `b`, are dense along the terms.
    along: [bool; 2],
}

impl Tiling {
    pub fn choose(device: &Device, matrices: Cooperative, size: [usize; 2], batches: usize, along: [bool; 2]) -> Self {
        // Longer stages read longer runs of memory, but leave room for fewer workgroups.
        let large = Self { matrices, subgroups: [2, 2], accumulators: [4, 4], steps: 2, along };
        let small = Self { accumulators: [2, 2], steps: 4, ..large };
        // The same tile as `large`, for a processor that has only one.
        let lone = Self { subgroups: [2, 4], accumulators: [4, 2], ..small };
        let tiles = batches * large_tiles(matrices, size);
        let fits = 16 * lone.units() <= device.workgroup_bytes();
        match tiles {
            ENOUGH_TILES.. => large,
            _ if ONE_WAVE.contains(&tiles) && fits => lone,
            _ => small,
        }
    }

    pub fn tile(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.subgroups[axis] * self.accumulators[axis] * self.matrices.edge)
    }

    fn stage(&self) -> usize {
        self.steps * self.matrices.edge
    }

    /// The workgroup memory, in units of 16 bytes: a stage, or a row of accumulators for each subgroup.
    fn units(&self) -> usize {
        let (tile, stage, edge) = (self.tile(), self.stage(), self.matrices.edge);
        let slice = |axis: usize| tile[axis] * stage / 8 + if self.along[axis] { tile[axis] } else { stage };
        let results = self.subgroups[0] * self.subgroups[1] * edge * (self.accumulators[1] * edge / 4 + 1);
        results.max(slice(0) + slice(1))
    }

    pub fn describe<'a>(&self, launch: Launch<'a>, dtype: DType) -> Launch<'a> {
        let subgroups = self.subgroups[0] * self.subgroups[1];
        let loads = self.tile().map(|lines| lines * self.stage() / 8 / (subgroups * self.matrices.subgroup_size));
        (self.matrices.describe(launch.in_file("basic/matmul_cooperative"), subgroups, dtype))
            .constant("A_ALONG", self.along[0].into())
            .constant("B_ALONG", self.along[1].into())
            .constant("A_LOADS", loads[0])
            .constant("B_LOADS", loads[1])
            .constant("DOWN", self.accumulators[0])
            .constant("ACROSS", self.accumulators[1])
            .constant("STEPS", self.steps)
            .constant("STAGE", self.stage())
            .constant("UNITS", self.units())
    }
}
