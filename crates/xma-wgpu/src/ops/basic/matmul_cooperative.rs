//! The tiles of a product on cooperative matrices.

use crate::cooperative::Cooperative;
use crate::device::Device;
use crate::ops::prelude::*;

/// With fewer, a large GPU is better filled by smaller tiles.
const ENOUGH_TILES: usize = 200;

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
        let large = Self { matrices, subgroups: [2, 2], accumulators: [4, 4], steps: 2, along };
        let small = Self { accumulators: [2, 2], ..large };
        let [down, across] = large.tile();
        let tiles = batches * size[0].div_ceil(down) * size[1].div_ceil(across);
        let is_filled = 2 * size[0] > down && 2 * size[1] > across;
        let chosen = if is_filled && tiles >= ENOUGH_TILES { large } else { small };
        let fits = 16 * chosen.units() <= device.workgroup_bytes();
        Self { steps: if fits { chosen.steps } else { chosen.steps / 2 }, ..chosen }
    }

    pub fn tile(&self) -> [usize; 2] {
        [0, 1].map(|axis| self.subgroups[axis] * self.accumulators[axis] * self.matrices.edge)
    }

    fn stage(&self) -> usize {
        self.steps * self.matrices.edge
    }

    /// The workgroup memory, in units of 16 bytes: two stages, or a row of accumulators for each subgroup.
    fn units(&self) -> usize {
        let (tile, stage, edge) = (self.tile(), self.stage(), self.matrices.edge);
        let slice = |axis: usize| tile[axis] * stage / 8 + if self.along[axis] { tile[axis] } else { stage };
        let results = self.subgroups[0] * self.subgroups[1] * edge * (self.accumulators[1] * edge / 4 + 1);
        results.max(2 * (slice(0) + slice(1)))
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
