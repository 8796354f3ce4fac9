//! How a pass of attention is cut into blocks, given the sizes of the heads and the device's shared memory.

use crate::ops::prelude::*;

const TILE: usize = 16;

/// The tiles of results, and again of scores, that a warp's registers hold.
const RESULT_TILES: usize = 16;
const SCORE_TILES: usize = 8;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Pass {
    Forward,
    Queries,
    Keys,
    Values,
    KeysAndValues,
}

impl Pass {
    /// Wide heads leave room for only one of the keys' two gradients at a time.
    pub fn of_backward(shape: &AttentionShape) -> &'static [Self] {
        if Self::KeysAndValues.result_tiles(shape) <= RESULT_TILES {
            &[Self::KeysAndValues, Self::Queries]
        } else {
            &[Self::Keys, Self::Values, Self::Queries]
        }
    }

    /// Whether the keys are resident, and the queries streamed.
    pub fn by_keys(self) -> bool {
        !matches!(self, Self::Forward | Self::Queries)
    }

    /// Whether it makes `dq` or `dk`, for which it holds the gradients of the scores too.
    fn is_scored(self) -> bool {
        !matches!(self, Self::Forward | Self::Values)
    }

    fn is_valued(self) -> bool {
        !matches!(self, Self::Queries | Self::Keys)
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
        let stages = if gpu.limits.platform == crate::Platform::Nvidia && dtype != DType::F32 { 2 } else { 1 };
        let longest = |down: usize| match dtype {
            DType::F32 if key.max(value) <= 64 => 64,
            DType::F32 => 32,
            _ => SCORE_TILES * TILE / down / (1 + usize::from(pass.is_scored())),
        };
        // Fastest first, each with the number of blocks that must fit on a multiprocessor.
        let choices = [(2, 4, 2, 64), (2, 4, 2, 32), (2, 4, 1, 64), (2, 4, 1, 32), (1, 8, 1, 32), (1, 4, 1, 32)];
        let plans = choices
            .into_iter()
            .chain([(1, 4, 1, 16), (1, 2, 1, 16)])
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
        let columns = self.key.max(self.value).next_power_of_two();
        let (resident, row) = match self.dtype {
            DType::F32 => (16, 6 * columns),
            _ => (self.rows() * 2 * columns, 2 * columns),
        };
        let normaliser = if self.pass == Pass::Forward { 0 } else { 8 };
        (1 + usize::from(self.pass.is_scored())) * resident + self.stages * self.chunk * (2 * row + normaliser)
    }

    /// Key ranges and dropout take registers, so they have kernels of their own.
    pub fn kernel(self, gpu: &Gpu, op: &Attention<'_>) -> Kernel {
        let (padded, drops) = (op.key_ranges.is_some(), op.seeded_dropout().is_some());
        let Self { pass, dtype, key, value, warps, down, chunk, stages } = self;
        let kernel = match pass {
            Pass::Forward => {
                kernel!(
                    "attention/attention_forward.cu",
                    "attention_forward",
                    key,
                    value,
                    down,
                    chunk,
                    stages,
                    dtype,
                    padded,
                    drops
                )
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
                pass.by_keys(),
                pass.is_scored(),
                pass.is_valued(),
                padded,
                drops
            ),
        };
        kernel.with_threads(warps * gpu.warp()).with_planned_shared_bytes(self.shared_bytes())
    }
}
