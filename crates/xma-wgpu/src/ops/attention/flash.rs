//! The tiles of attention's passes and of paged attention, and their dispatches. Mirrors prelude/flash.wgsl.

use crate::cooperative::Cooperative;
use crate::memory::shares_memory;
use crate::ops::prelude::*;

const WIDEST_HEAD: usize = 256;
/// Places are i32, and a kernel adds three.
pub(crate) const FARTHEST: usize = 1 << 29;
/// The matrices across a head that a subgroup has registers for.
const MOST_STEPS: usize = 16;
/// The threads of attention/on_registers.wgsl.
const REGISTER_THREADS: usize = 128;

pub(crate) fn check_length(stream: &Stream, length: usize) -> Result<()> {
    if length < FARTHEST { Ok(()) } else { Err(stream.unsupported(format_args!("{length} tokens; 2^29 are too many"))) }
}

#[derive(Clone, Copy)]
pub(crate) struct Tiles {
    /// The resident rows of a workgroup.
    pub rows: usize,
    /// The streamed rows of a chunk.
    pub chunk: usize,
    matrices: Option<Cooperative>,
    dtype: DType,
    /// Of the keys and of the values.
    widths: [usize; 2],
}

impl Tiles {
    /// `inputs` are what the products read, and `rows` the most that a workgroup could have.
    pub fn choose(
        gpu: &Wgpu,
        stream: &Stream,
        inputs: &[View<'_>],
        outputs: &[View<'_>],
        widths: [usize; 2],
        rows: usize,
    ) -> Result<Self> {
        let widest = widths[0].max(widths[1]);
        if widest > WIDEST_HEAD {
            return Err(stream.unsupported(format_args!("heads of {widest}; the most is {WIDEST_HEAD}")));
        }
        let (dtypes, room) = (Vec::from_iter(inputs.iter().map(View::dtype)), gpu.device.workgroup_bytes());
        let small = Self { rows: 32, chunk: 32, matrices: None, dtype: dtypes[0], widths };
        // A binding in units of 16 bytes cannot be written in part.
        let is_apart = |view: &View<'_>| outputs.iter().all(|output| !shares_memory(*view, *output));
        if !inputs.iter().all(|view| Operand::from(*view).is_aligned && view.dtype().size() > 1 && is_apart(view)) {
            return Ok(small);
        }
        if let Some(matrices) = gpu.device.matrices_for(&dtypes).filter(|matrices| widest <= MOST_STEPS * matrices.edge)
        {
            // Small workgroups overlap better, but wide heads take too long to stage for so few rows.
            let (edge, most) = (matrices.edge, if rows > 4 * matrices.edge && widest > 64 { 8 } else { 4 });
            let tiles = |subgroups| Self { rows: subgroups * edge, chunk: 2 * edge, matrices: Some(matrices), ..small };
            if let Some(tiles) = [most, 4].map(tiles).into_iter().find(|tiles| tiles.bytes_on(matrices) <= room) {
                return Ok(tiles);
            }
        }
        let is_large = room >= 32 << 10 && widest <= 128 && rows > small.rows;
        Ok(if is_large { Self { rows: 64, chunk: 64, ..small } } else { small })
    }

    /// The workgroup memory of attention/on_matrices.wgsl, with the backward pass's normalisers.
    fn bytes_on(&self, matrices: Cooperative) -> usize {
        let pitches: usize = self.widths.iter().map(|width| (width.next_multiple_of(matrices.edge) / 8) | 1).sum();
        16 * (self.chunk * (pitches + 1) + self.rows * (self.chunk / 4 + 1))
    }

    /// Whether a thread has registers for the sums of both tensors.
    pub fn holds_both(&self) -> bool {
        self.widths[0] + self.widths[1] <= if self.matrices.is_some() { 128 } else { 256 }
    }

    /// Whether they are register tiles with four rows to a thread, between whose passes `ds` can be stored.
    pub fn can_store(&self) -> bool {
        self.own_rows() == 4
    }

    fn threads(&self) -> usize {
        self.matrices.map_or(REGISTER_THREADS, |matrices| self.rows / matrices.edge * matrices.subgroup_size)
    }

    /// Those that a thread has a share of.
    fn own_rows(&self) -> usize {
        self.matrices.map_or(8 * self.rows / REGISTER_THREADS, |_| 1)
    }

    /// The columns of a part of the accumulator.
    fn part(&self) -> usize {
        self.matrices.map_or(32, |_| self.chunk)
    }
}

/// How the chunks that pass a workgroup are cut into dispatches.
pub(crate) struct Chunks {
    pub tiles: Tiles,
    count: usize,
    each: usize,
    /// The parts of the accumulator for each tensor.
    parts: [usize; 2],
    groups: usize,
    /// Whether the keys come in several pieces, each of which all the chunks pass over.
    pub is_in_pieces: bool,
    /// Whether the weights are read, and not made.
    pub has_stored_weights: bool,
}

impl Chunks {
    /// `is_summed` says which streamed tensors are summed into the results `y0` and `y1`.
    pub fn new(tiles: Tiles, count: usize, groups: usize, is_summed: [bool; 2]) -> Self {
        // The iterations of a thread's loops for one chunk, at most.
        let loops = tiles.matrices.map_or(20 * tiles.widths[0].max(tiles.widths[1]).div_ceil(32) + 32, |_| 8);
        let parts = [0, 1].map(|tensor| usize::from(is_summed[tensor]) * tiles.widths[tensor].div_ceil(tiles.part()));
        Self { tiles, count, each: LOOP_BUDGET / loops, parts, groups, is_in_pieces: false, has_stored_weights: false }
    }

    fn parts(&self) -> usize {
        self.parts[0] + self.parts[1]
    }

    /// The floats that one dispatch hands to the next.
    pub fn carried(&self) -> usize {
        let each =
            self.tiles.rows * self.parts() * self.tiles.part() + 2 * self.tiles.own_rows() * self.tiles.threads();
        if self.count > self.each || self.is_in_pieces { self.groups * each } else { 0 }
    }

    /// Names the tensors that the products read, and gives the launch its library.
    fn describe<'a>(&self, launch: Launch<'a>, inputs: &'static [&'static str]) -> Launch<'a> {
        let (Tiles { rows, chunk, matrices, dtype, widths }, threads) = (self.tiles, self.tiles.threads());
        let launch = (launch.constant("ROWS", rows).constant("CHUNK", chunk).constant("PARTS", self.parts()))
            .constant("FIRST_PARTS", self.parts[0])
            .constant("IS_IN_PIECES", self.is_in_pieces.into())
            .count("key", widths[0])
            .count("value", widths[1]);
        let Some(matrices) = matrices else {
            let launch = if rows > 32 { launch.in_packs(inputs) } else { launch };
            return (launch.with_library("attention/on_registers").threads(threads))
                .constant("OWN", self.tiles.own_rows())
                .constant("QUADS", chunk / 32)
                .constant("HAS_STORED_WEIGHTS", self.has_stored_weights.into())
                .constant("PART_QUADS", 1)
                .constant("ROW_LOADS", 4 * rows / threads)
                .constant("SLICES", self.parts[0].max(self.parts[1]).next_power_of_two());
        };
        let (edge, lanes) = (matrices.edge, matrices.subgroup_size / matrices.edge);
        let steps = widths.map(|width| width.div_ceil(edge));
        let resident = steps[0] + if self.parts[0] > 0 { steps[1] } else { 0 };
        let loads = steps.map(|steps| (chunk * steps * edge / 8).div_ceil(threads));
        (matrices.describe(launch.with_library("attention/on_matrices"), rows / edge, dtype).in_packs(inputs))
            .constant("OWN", self.tiles.own_rows())
            .constant("QUADS", chunk / lanes / 4)
            .constant("PART_QUADS", chunk / lanes / 4)
            .constant("BLOCKS", chunk / edge)
            .constant("KEY_STEPS", steps[0])
            .constant("VALUE_STEPS", steps[1])
            .constant("RESIDENT_STEPS", resident)
            .constant("ROUNDS", resident.div_ceil(2 * chunk / edge))
            .constant("KEY_LOADS", loads[0])
            .constant("VALUE_LOADS", loads[1])
    }

    /// `ends` are whether this is the first piece of the keys, and the last.
    pub fn run<'a>(
        &self,
        launch: Launch<'a>,
        inputs: &'static [&'static str],
        carry: View<'a>,
        ends: [bool; 2],
    ) -> Result<()> {
        let launch = self.describe(launch.writes("carry", (self.carried() > 0).then_some(carry)), inputs);
        let Tiles { rows, chunk, widths, matrices, .. } = self.tiles;
        if matrices.is_some() && !launch.is_wide() {
            return Err(launch.past_limit("indices at the very end of a buffer that also holds the heads".into()));
        }
        // In the pace's unit of 16 multiply-adds, of which matrices do many at once.
        let cost = rows * chunk * (2 * widths[0] + widths[1]) / self.tiles.threads() / matrices.map_or(16, |_| 128);
        (0..self.count.max(1)).step_by(self.each).try_for_each(|first| {
            let launch = launch.clone().iterations(self.each.min(self.count - first) * cost);
            let launch = launch.flag("resumes", first > 0 || !ends[0]);
            let launch = launch.flag("suspends", first + self.each < self.count || !ends[1]);
            launch.count("first_chunk", first).count("end_chunk", first + self.each).run(self.groups)
        })
    }
}
