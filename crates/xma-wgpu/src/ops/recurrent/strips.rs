//! Scans whose state stays in registers. Mirrors prelude/strips.wgsl.

use crate::ops::prelude::*;

/// With fewer in all, a thread holds fewer rows, so that a step takes less time.
const ENOUGH_THREADS: usize = 1 << 15;
const MOST_STEPS: usize = 16;

/// One scan over the states in `carry`.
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

    /// `vectors` are how many a step reads along the rows, reads along the columns, and writes.
    pub fn run(&self, sequences: &Sequences, launch: Launch<'_>, vectors: [usize; 3]) -> Result<()> {
        let (states, [depth_quads, quads]) =
            (sequences.count * self.heads, [self.depth, self.width].map(|n| n.div_ceil(4)));
        let slices_for = |held: usize| depth_quads.div_ceil(held).next_power_of_two();
        let is_busy = |held| slices_for(held) * quads >= 32 && states * slices_for(held) * quads >= ENOUGH_THREADS;
        // Past 32 slices, their sums leave the subgroup.
        let held = [4, 2].into_iter().find(|&held| is_busy(held) || slices_for(held / 2) > 32).unwrap_or(1);
        let slices = slices_for(held).min(THREADS / 2);
        let held = depth_quads.div_ceil(slices);
        let strip_quads = quads.next_power_of_two().min(THREADS / 2 / slices).min(16);
        let threads = slices * strip_quads;

        let [row_vectors, column_vectors, results] = vectors;
        // Less what the sums over the slices may take.
        let room = launch.device().workgroup_bytes().min(32 << 10) / 16 - threads;
        let (of_rows, of_columns) = (row_vectors * held * slices, (column_vectors + results) * strip_quads);
        let stages_rows = of_rows + of_columns <= room;
        let steps = room / (of_columns + if stages_rows { of_rows } else { 0 });
        // A thread has registers for about two loads of each vector.
        let steps = 1 << steps.min(MOST_STEPS).min((2 * slices.min(strip_quads / held)).max(4)).ilog2();
        let launch = (self.describe(launch).threads(threads).constant("SLICES", slices).constant("HELD", held))
            .constant("STEPS", steps)
            .constant("STAGES_ROWS", stages_rows.into())
            .constant("ROW_LOADS", if stages_rows { (steps * held).div_ceil(strip_quads) } else { 0 })
            .constant("COLUMN_LOADS", steps.div_ceil(slices))
            .constant("ROW_VECTORS", row_vectors)
            .constant("COLUMN_VECTORS", column_vectors)
            .constant("RESULTS", results);
        let (step_iterations, groups) = (32 + slices / 2 + 4 * held, states * quads.div_ceil(strip_quads));
        let mut segments = sequences.segments(LOOP_BUDGET.div_ceil(step_iterations).next_multiple_of(steps));
        segments.try_for_each(|segment| sequences.scan(&launch, segment, step_iterations, groups))
    }
}
