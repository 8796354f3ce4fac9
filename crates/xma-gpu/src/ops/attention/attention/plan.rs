//! How a pass of attention is cut into blocks, given the sizes of the heads and the device's shared memory.

use std::f32::consts::LOG2_E;

use crate::ops::prelude::*;

use_kernel!("attention/attention.cuh": HAS_RANGES, DROPS, ADJUSTS, SPLITS_GROUPS);

pub(super) const TILE: usize = 16;

/// The tiles of results, and again of scores, that a warp's registers hold.
const RESULT_TILES: usize = 16;
const SCORE_TILES: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Forward,
    Queries,
    /// `dq` from the stored gradients of the scores.
    StoredQueries,
    Keys,
    Values,
    KeysAndValues,
}

impl Pass {
    /// Wide heads leave room for only one of the keys' two gradients at a time.
    pub fn of_keys(shape: &AttentionShape) -> &'static [Self] {
        if Self::KeysAndValues.result_tiles(shape) <= RESULT_TILES {
            &[Self::KeysAndValues]
        } else {
            &[Self::Keys, Self::Values]
        }
    }

    /// Whether the keys are resident, and the queries streamed.
    pub fn by_keys(self) -> bool {
        !matches!(self, Self::Forward | Self::Queries | Self::StoredQueries)
    }

    /// Whether it makes `dq` or `dk`, for which it holds the gradients of the scores too.
    fn is_scored(self) -> bool {
        !matches!(self, Self::Forward | Self::Values)
    }

    fn is_valued(self) -> bool {
        !matches!(self, Self::Queries | Self::StoredQueries | Self::Keys)
    }

    fn result_tiles(self, shape: &AttentionShape) -> usize {
        usize::from(self.is_scored()) * shape.key.div_ceil(TILE)
            + usize::from(self.is_valued()) * shape.value.div_ceil(TILE)
    }
}

#[derive(Clone, Copy)]
pub(super) struct Plan {
    pass: Pass,
    dtype: DType,
    key: usize,
    value: usize,
    warps: usize,
    /// Tiles of rows that are resident in a warp. Two halve the reads of shared memory.
    down: usize,
    /// Rows of the other side that are fetched at once.
    chunk: usize,
    stages: usize,
}

impl Plan {
    pub fn choose(gpu: &Gpu, pass: Pass, shape: &AttentionShape, dtype: DType) -> Option<Self> {
        let [key, value] = [shape.key, shape.value].map(|size| size.next_multiple_of(TILE));
        // The split operands of f32 leave no room for a second tile.
        let tallest = if dtype != DType::F32 && 2 * pass.result_tiles(shape) <= RESULT_TILES { 2 } else { 1 };
        // Only NVIDIA's copies run in the background, and f32 is split on its way.
        let copies_overlap = gpu.limits.platform == crate::Platform::Nvidia && dtype != DType::F32;
        // Forward's keys and values take turns, and so need no second stage.
        let stages = if copies_overlap && pass != Pass::Forward { 2 } else { 1 };
        let longest = |down: usize| match (dtype, pass) {
            (DType::F32, _) if key.max(value) <= 64 => 64,
            (DType::F32, _) => 32,
            (_, Pass::StoredQueries) => 64,
            // Narrow values leave room for more scores.
            (_, Pass::Forward) => (SCORE_TILES + RESULT_TILES - down * pass.result_tiles(shape)) * TILE / down,
            _ => SCORE_TILES * TILE / down / (1 + usize::from(pass.is_scored())),
        };
        // Fastest first, each with the number of blocks that must fit on a multiprocessor.
        let choices: &[_] = match copies_overlap {
            true => &[(2, 4, 2, 128), (2, 4, 2, 64), (1, 8, 2, 64), (2, 4, 2, 32), (2, 4, 1, 64), (1, 8, 1, 64)],
            false => &[(2, 4, 2, 64), (2, 4, 2, 32), (2, 4, 1, 64)],
        };
        let plans = (choices.iter().copied())
            .chain([(2, 4, 1, 32), (1, 8, 1, 32), (1, 4, 1, 32), (1, 4, 1, 16), (1, 2, 1, 16)])
            .map(|(blocks, warps, down, chunk)| (blocks, Self { pass, dtype, key, value, warps, down, chunk, stages }));
        let mut plans = plans.filter(|(_, plan)| plan.down <= tallest && plan.chunk <= longest(plan.down));
        plans.find(|(blocks, plan)| gpu.limits.resident_blocks(plan.shared_bytes()) >= *blocks).map(|(_, plan)| plan)
    }

    /// The rows that are resident in a block.
    pub fn rows(self) -> usize {
        self.warps * self.down * TILE
    }

    /// The size of the kernel's shared memory.
    fn shared_bytes(self) -> usize {
        if self.pass == Pass::StoredQueries {
            let columns = self.key.next_power_of_two();
            return 2 * (self.stages * self.chunk * (columns + self.rows())).max(self.rows() * columns);
        }
        let columns = self.key.max(self.value).next_power_of_two();
        let (resident, row) = match self.dtype {
            DType::F32 => (16, 6 * columns),
            _ => (self.rows() * 2 * columns, 2 * columns),
        };
        let normaliser = if self.pass == Pass::Forward { 0 } else { 8 };
        (1 + usize::from(self.pass.is_scored())) * resident + self.stages * self.chunk * (2 * row + normaliser)
    }

    pub fn kernel(self, gpu: &Gpu, op: &Attention<'_>, is_split: bool) -> Kernel {
        let Self { pass, dtype, key, value, warps, down, chunk, stages } = self;
        let is_scale_plain = (op.score_scale() * LOG2_E).is_normal() && op.score_scale() > 0.0;
        let adjusts = op.softcap.is_some() || op.alibi_slopes.is_some() || !is_scale_plain || dtype == DType::F32;
        let options = usize::from(op.key_ranges.is_some()) * HAS_RANGES
            + usize::from(op.seeded_dropout().is_some()) * DROPS
            + usize::from(adjusts) * ADJUSTS
            + usize::from(is_split) * SPLITS_GROUPS;
        let kernel = match pass {
            Pass::Forward => {
                kernel!("attention/attention_forward.cu", "attention_forward", key, value, down, chunk, dtype, options)
            }
            Pass::StoredQueries => {
                // It waits for memory, so it takes a third block where its sums leave the registers for one.
                let has_third = key <= 64 && gpu.limits.resident_blocks(self.shared_bytes()) >= 3;
                kernel!("attention/attention_dq.cu", "attention_dq", key, down, chunk, stages, dtype)
                    .with_resident_blocks(if has_third { 3 } else { 1 })
            }
            _ => kernel!(
                "attention/attention_backward.cu",
                "attention_backward",
                key,
                value,
                down,
                chunk,
                stages,
                dtype,
                options,
                pass.by_keys(),
                pass.is_scored(),
                pass.is_valued()
            ),
        };
        kernel.with_threads(warps * gpu.warp()).with_planned_shared_bytes(self.shared_bytes())
    }
}
