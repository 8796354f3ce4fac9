//! Scans whose state stays in registers. Mirrors prelude/strips.wgsl.

use crate::ops::prelude::*;

/// With fewer in all, a thread holds fewer rows, so that a step takes less time.
const ENOUGH_THREADS: usize = 1 << 15;
/// The steps that are taken together. A slice has one of them, so there are at least as many slices.
const STEPS: [usize; 2] = [8, 4];
/// Units of 16 bytes of workgroup memory that are left to the kernel, beside one vector along the rows.
const SPARE_UNITS: usize = 48;

/// One scan over the states in `carry`.
#[derive(Clone, Copy)]
pub(crate) struct Strips {
    pub heads: usize,
    /// The rows of a state, which a step sums over, and its columns.
    pub depth: usize,
    pub width: usize,
    /// Whether the scan's rows are the stored state's columns.
    pub is_transposed: bool,
}

impl Strips {
    pub fn describe<'a>(&self, launch: Launch<'a>) -> Launch<'a> {
        (launch.count("heads", self.heads).count("depth", self.depth).count("width", self.width))
            .flag("is_transposed", self.is_transposed)
    }

    /// For a scan whose steps each read `row_vectors` inputs along the rows, and stage `slots` along the columns.
    pub fn tiling(self, gpu: &Wgpu, sequences: &Sequences, row_vectors: usize, slots: usize) -> StripTiling {
        let (states, [depth_quads, quads]) =
            (sequences.count * self.heads, [self.depth, self.width].map(|n| n.div_ceil(4)));
        let slices_for = |held: usize| depth_quads.div_ceil(held).next_power_of_two();
        let is_busy = |held| slices_for(held) * quads >= 32 && states * slices_for(held) * quads >= ENOUGH_THREADS;
        // Past 32 slices, their sums leave the subgroup.
        let held = [4, 2].into_iter().find(|&held| is_busy(held) || slices_for(held / 2) > 32).unwrap_or(1);
        let slices = slices_for(held).clamp(STEPS[1], THREADS / 2);
        let held = depth_quads.div_ceil(slices);
        let strip_of = |threads: usize| quads.next_power_of_two().max(4).min(threads / slices);
        let (wide, narrow) = (strip_of(THREADS), strip_of(THREADS / 2).min(16));
        let room = gpu.device.workgroup_bytes().min(32 << 10) / 16 - SPARE_UNITS;
        // The last term is what the sums over the slices may take.
        let units = |(strip_quads, steps): (usize, usize)| {
            (row_vectors * steps + 1) * held * slices + slots * steps * (strip_quads + 2) + slices * strip_quads
        };
        // Each strip stages the same rows, so wide ones are faster if there are enough to fill the GPU.
        let widest = if states * quads.div_ceil(wide) >= ENOUGH_THREADS / THREADS { wide } else { narrow };
        let choices = [(widest, STEPS[0]), (narrow, STEPS[0]), (widest, STEPS[1]), (narrow, STEPS[1])];
        let staged = choices.into_iter().find(|&choice| choice.1 <= slices && units(choice) <= room);
        let ((strip_quads, steps), stages_rows) = (staged.unwrap_or(choices[3]), staged.is_some());
        StripTiling { strips: self, slices, held, strip_quads, row_vectors, slots, steps, stages_rows }
    }
}

/// How a workgroup's threads share a strip.
pub(crate) struct StripTiling {
    strips: Strips,
    slices: usize,
    held: usize,
    strip_quads: usize,
    row_vectors: usize,
    slots: usize,
    /// Those that are taken together.
    pub steps: usize,
    pub stages_rows: bool,
}

impl StripTiling {
    pub fn threads(&self) -> usize {
        self.slices * self.strip_quads
    }

    /// The fours of rows, with the padding.
    pub fn depth_quads(&self) -> usize {
        self.held * self.slices
    }

    pub fn run(&self, sequences: &Sequences, launch: Launch<'_>) -> Result<()> {
        let Self { strips, slices, held, strip_quads, steps, stages_rows, .. } = *self;
        let launch = (strips.describe(launch).threads(self.threads()).constant("SLICES", slices))
            .constant("HELD", held)
            .constant("STEPS", steps)
            .constant("STAGES_ROWS", stages_rows.into())
            .constant("ROW_LOADS", if stages_rows { (steps * held).div_ceil(strip_quads) } else { 0 })
            .constant("ROW_VECTORS", self.row_vectors)
            .constant("SLOTS", self.slots);
        // lavapipe counts the loops of the sums over the slices, which a GPU makes with a few shuffles.
        let step_iterations = 2 + 3 * held + if launch.device().is_software { 32 + slices / 2 } else { 0 };
        let groups = sequences.count * strips.heads * strips.width.div_ceil(4 * strip_quads);
        let mut segments = sequences.segments(LOOP_BUDGET.div_ceil(step_iterations).next_multiple_of(steps));
        segments.try_for_each(|segment| sequences.scan(&launch, segment, step_iterations, groups))
    }
}
