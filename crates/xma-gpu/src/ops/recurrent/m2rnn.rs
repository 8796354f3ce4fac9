//! M2RNN, whose formulas are in kernels/recurrent/m2rnn.cuh.

use std::ops::Range;

use crate::Limits;
use crate::kernel::Parameter;
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{
    CheckedSequences, Segment, Sequences, Summed, Tokens, are_regular, both_ways, sum_weight_parts,
};
use crate::ops::recurrent::steps::{Slots, is_small};
use crate::schedule::Schedule;

use_kernel!("recurrent/m2rnn.cuh": M2RnnInputs, M2RnnForwardArguments, M2RnnBackwardArguments, M2RnnStepArguments);

const TILE: usize = 16;

/// Room for the small fields of a kernel's shared memory, beside its buffers.
const SMALL_FIELDS_BYTES: usize = 384;

/// Backward runs in segments, so that the parts of its sums over heads take about this much for each multiprocessor.
const PARTS_BYTES_PER_PROCESSOR: usize = 3 << 20;

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    Backward,
}

/// Which kernel runs, and how a block holds its band of the state.
#[derive(Clone, Copy)]
enum Plan {
    /// m2rnn_tiles.cuh: each warp holds `wide` tiles side by side.
    Tiles { warps: usize, wide: usize },
    /// m2rnn_plain.cu: each thread holds `held` rows of one column.
    Plain { columns: usize, held: usize },
}

impl Plan {
    /// Both passes get the same plan, since it decides the format of the checkpoints.
    fn choose(limits: &Limits, stream: &Stream, shape: &M2RnnShape, dtype: DType) -> Result<Self> {
        let [wide, needed] = [shape.value, shape.key].map(|size| size.div_ceil(TILE).next_power_of_two());
        let widest = match dtype {
            // Split operands keep 16 bits, whose errors even out only in sums of many terms.
            DType::F32 if shape.key.min(shape.value) < TILE => 0,
            // They also take twice the registers.
            DType::F32 => 4,
            _ => 8,
        };
        let most = needed.min(if wide * dtype.size() <= 8 { 4 } else { 2 });
        let tiles = [4, 2, 1].into_iter().filter(|&warps| wide <= widest && warps <= most);
        let tiles = tiles.map(|warps| Self::Tiles { warps, wide });
        Self::first_to_fit(limits, stream, shape, dtype, tiles)
    }

    /// Tries the plain plans after the `preferred` ones.
    fn first_to_fit(
        limits: &Limits,
        stream: &Stream,
        shape: &M2RnnShape,
        dtype: DType,
        preferred: impl IntoIterator<Item = Self>,
    ) -> Result<Self> {
        let columns = shape.value.div_ceil(TILE).next_power_of_two() * TILE;
        let plain = [16, 8, 4].into_iter().filter(|&held| columns <= Kernel::THREADS && held <= columns / 4);
        (preferred.into_iter().chain(plain.map(|held| Self::Plain { columns, held })))
            .find(|plan| plan.shared_bytes(limits, dtype, Pass::Backward) <= limits.shared_bytes)
            .ok_or_else(|| {
                stream.unsupported(format_args!("a value size of {}; the most is {}", shape.value, Kernel::THREADS))
            })
    }

    fn rows(self) -> usize {
        match self {
            Self::Tiles { warps, .. } => warps * TILE,
            Self::Plain { columns, held } => Kernel::THREADS / columns * held,
        }
    }

    /// Whether the pass is m2rnn_helped_backward.cu.
    fn is_helped(self, pass: Pass) -> bool {
        pass == Pass::Backward && matches!(self, Self::Tiles { warps: 4, wide: 4 })
    }

    /// Whether the pass is m2rnn_narrow_backward.cu.
    fn is_narrow(self, dtype: DType, pass: Pass) -> bool {
        pass == Pass::Backward && dtype.size() == 2 && matches!(self, Self::Tiles { wide: 1, .. })
    }

    fn threads(self, limits: &Limits, pass: Pass) -> usize {
        match self {
            Self::Tiles { warps, .. } if self.is_helped(pass) => 2 * warps * limits.platform.warp(),
            Self::Tiles { warps, .. } => warps * limits.platform.warp(),
            Self::Plain { .. } => Kernel::THREADS,
        }
    }

    fn resident_blocks(self, limits: &Limits, dtype: DType, pass: Pass) -> usize {
        // The registers that each kernel needs allow this many threads.
        let threads = match (self, pass) {
            (Self::Tiles { wide, .. }, Pass::Forward) => 1536 / (wide * dtype.size()),
            (Self::Tiles { wide, .. }, Pass::Backward) => 1024 / (wide * dtype.size()),
            (Self::Plain { held: 5.., .. }, Pass::Backward) => 256,
            (Self::Plain { .. }, _) => 512,
        };
        let by_registers = threads.max(Limits::LEAST_RESIDENT_THREADS) / self.threads(limits, pass);
        by_registers.min(limits.resident_blocks(self.shared_bytes(limits, dtype, pass))).max(1)
    }

    /// The size of the kernel's shared memory.
    fn shared_bytes(self, limits: &Limits, dtype: DType, pass: Pass) -> usize {
        let steps = |count: usize, columns: usize| {
            let (dy, row) = (if pass == Pass::Backward { count } else { 1 }, |width| width * dtype.size() + 16);
            2 * count * row(self.rows()) + (count + dy) * row(columns) + 4 * count
        };
        match self {
            Self::Tiles { warps, wide } => {
                let (chunk, columns) = (16, wide * TILE);
                let (inputs, sums) = (
                    SMALL_FIELDS_BYTES + columns * (columns + 8) * dtype.size() + 2 * steps(chunk, columns),
                    chunk * (columns + 4) * 4,
                );
                let state = dtype.size() * self.rows() * columns;
                let history = chunk * (2 * warps * limits.platform.warp() + state);
                let parked_g = if wide >= 4 { 4 * self.rows() * columns } else { 0 };
                match pass {
                    Pass::Forward => inputs + 2 * warps * sums,
                    Pass::Backward if self.is_helped(pass) => inputs + history + 2 * state,
                    Pass::Backward => inputs + history + warps.div_ceil(wide) * sums + parked_g,
                }
            }
            Self::Plain { columns, .. } => {
                let copy = columns * (self.rows() + 4) * 4;
                steps(8, columns) + if pass == Pass::Backward { 2 * copy + SMALL_FIELDS_BYTES } else { copy }
            }
        }
    }
}

impl M2RnnInputs {
    /// With no checkpoints and no segments.
    fn of(op: &M2Rnn<'_>, shape: M2RnnShape, sequences: &CheckedSequences, bands: usize) -> Self {
        let M2RnnShape { heads, key, value, .. } = shape;
        let [q, k, v, forget] = [op.q, op.k, op.v, op.forget].map(|view| Tokens::of(&view, heads));
        let (sequences, weight, weight_readers) =
            (sequences.argument(), AnyFloats::of(&op.weight), Divisor::of(heads / op.weight.shape()[0]));
        Self { sequences, q, k, v, forget, weight, weight_readers, heads, key, value, bands, ..Self::default() }
    }
}

/// What both passes set up.
struct Setup {
    shape: M2RnnShape,
    plan: Plan,
    bands: usize,
    threads: usize,
    shared_bytes: usize,
    /// Blocks on a multiprocessor.
    resident: usize,
    sequences: CheckedSequences,
    schedule: Schedule,
    /// The state between segments.
    carried: Option<Tensor>,
    /// For the plain kernels: W and Wᵀ in f32.
    plain_weight: Option<Tensor>,
}

impl Setup {
    /// `parts_bytes` gives the size of the pass's parts for whole sequences, from the number of bands.
    fn new(
        gpu: &Gpu,
        stream: &Stream,
        op: &M2Rnn<'_>,
        pass: Pass,
        parts_bytes: impl Fn(usize) -> usize,
    ) -> Result<Self> {
        let (shape, limits, dtype) = (op.shape()?, &gpu.limits, op.q.dtype());
        let plan = Plan::choose(limits, stream, &shape, dtype)?;
        let (bands, threads, shared_bytes) =
            (shape.key.div_ceil(plan.rows()), plan.threads(limits, pass), plan.shared_bytes(limits, dtype, pass));
        let resident = plan.resident_blocks(limits, dtype, pass);
        let (chains, is_plain) = (shape.sequences * shape.heads * bands, matches!(plan, Plan::Plain { .. }));
        let least = match parts_bytes(bands) as f64 / (PARTS_BYTES_PER_PROCESSOR * limits.processors) as f64 {
            ..=1.0 => 1,
            excess => (2.0 * excess).ceil() as usize,
        };
        let segments = least..=Segment::most(shape.tokens, shape.sequences);
        let schedule = if is_plain {
            Schedule::whole(chains)
        } else {
            Schedule::new(chains, limits.processors, resident, op.cu_seqlens.is_none(), segments)
        };
        Ok(Self {
            shape,
            plan,
            bands,
            threads,
            shared_bytes,
            resident,
            sequences: CheckedSequences::new(gpu, stream, shape.sequences, op.q.shape()[1], op.cu_seqlens)?,
            schedule,
            carried: (schedule.segments > 1).then(|| Tensor::empty(stream, DType::F32, &shape.state())).transpose()?,
            plain_weight: is_plain.then(|| both_ways(stream, op.weight, pass == Pass::Backward)).transpose()?,
        })
    }

    fn inputs(&self, op: &M2Rnn<'_>, checkpoints: &dyn Operand, items: &Range<usize>) -> M2RnnInputs {
        let M2RnnShape { heads, key, value, .. } = self.shape;
        M2RnnInputs {
            weight: AnyFloats::of(&self.plain_weight.as_ref().map_or(op.weight, Tensor::view)),
            checkpoints: checkpoints.pointer(),
            checkpoint_stride: heads * key * value,
            first_item: items.start,
            items: items.len(),
            segments: self.schedule.segments,
            carried: AnyFloats::of(&self.carried.as_ref().map(Tensor::view)),
            ..M2RnnInputs::of(op, self.shape, &self.sequences, self.bands)
        }
    }

    /// One of the two kernels, given the types of any results that it is specialised on, and the pass's other
    /// per-token tensors.
    fn kernel(
        &self,
        pass: Pass,
        results: &[Parameter],
        op: &M2Rnn<'_>,
        checkpoints: &dyn Operand,
        others: &[View<'_>],
    ) -> Kernel {
        let (M2RnnShape { heads, key, value, .. }, dtype) = (self.shape, op.q.dtype());
        let (tiles_file, tiles, plain) = match pass {
            Pass::Forward => ("recurrent/m2rnn_tiles_forward.cu", "m2rnn_tiles_forward", "m2rnn_plain_forward"),
            Pass::Backward => ("recurrent/m2rnn_tiles_backward.cu", "m2rnn_tiles_backward", "m2rnn_plain_backward"),
        };
        let kernel = match self.plan {
            Plan::Tiles { wide, .. } => {
                let of_one_width = |file, name| Kernel::new(file, name, [dtype.into()].iter().chain(results));
                let kernel = if self.plan.is_helped(pass) {
                    of_one_width("recurrent/m2rnn_helped_backward.cu", "m2rnn_helped_backward")
                } else if self.plan.is_narrow(dtype, pass) {
                    of_one_width("recurrent/m2rnn_narrow_backward.cu", "m2rnn_narrow_backward")
                } else {
                    Kernel::new(tiles_file, tiles, [wide.into(), dtype.into()].iter().chain(results))
                };
                kernel.with_regular(
                    key.is_multiple_of(TILE)
                        && value == wide * TILE
                        && checkpoints.pointer().is_multiple_of(16)
                        && are_regular(
                            [op.q, op.k, op.v].into_iter().chain(others.iter().copied()),
                            heads * self.bands,
                        ),
                )
            }
            Plan::Plain { columns, held } => kernel!("recurrent/m2rnn_plain.cu", plain, columns, held, dtype),
        };
        kernel
            .with_threads(self.threads)
            .with_planned_shared_bytes(self.shared_bytes)
            .with_resident_blocks(self.resident)
    }
}

pub(super) fn step(gpu: &Gpu, stream: &Stream, op: &M2Rnn<'_>, pool: &Pool<'_>, y: View<'_>) -> Result<()> {
    let (shape @ M2RnnShape { sequences, heads, key, value, .. }, dtype) = (op.shape()?, y.dtype());
    let (limits, weight, slots) = (&gpu.limits, op.weight.dtype(), Slots::of(gpu, stream, pool));
    let plan = match dtype {
        DType::F32 => Plan::first_to_fit(limits, stream, &shape, dtype, [])?,
        _ => Plan::choose(limits, stream, &shape, dtype)?,
    };
    let kernel = match plan {
        Plan::Tiles { wide, .. } => {
            // A warp has four tiles in flight, if the state has as many.
            let tall = (4 / wide).clamp(1, key.div_ceil(TILE));
            let warps = key.div_ceil(tall * TILE).min(4);
            let regular = key.is_multiple_of(tall * TILE)
                && value == wide * TILE
                && (op.weight.address() | pool.states.pointer()).is_multiple_of(16)
                && are_regular([op.v], heads)
                && is_small(gpu, sequences * heads, [op.q, op.k, op.v, op.forget, op.weight, y]);
            // Enough to keep the memory busy, with the registers that each needs.
            let resident_warps = match (regular, wide) {
                (true, 1 | 4) => 20,
                (true, 2) => 16,
                _ => 1,
            };
            let (one_band, indexed, states) = (key <= warps * tall * TILE, slots.are_indexed(), pool.states.dtype());
            const FILE: &str = "recurrent/m2rnn_tiles_step.cu";
            kernel!(FILE, "m2rnn_tiles_step", tall, wide, one_band, indexed, states, weight, dtype)
                .with_threads(warps * gpu.warp())
                .with_resident_blocks((resident_warps / warps).max(1))
                .with_regular(regular)
        }
        Plan::Plain { columns, held } => {
            kernel!("recurrent/m2rnn_plain.cu", "m2rnn_plain_step", columns, held, weight, dtype)
        }
    };
    let arguments = M2RnnStepArguments {
        inputs: M2RnnInputs::of(op, shape, &CheckedSequences::even(sequences, y.shape()[1]), key.div_ceil(plan.rows())),
        y: Tokens::of(&y, heads),
        states: AnyFloats::of(&pool.states),
        slots,
        by_heads: Divisor::of(heads),
    };
    gpu.launch(kernel, sequences * heads, &arguments)
}

impl M2RnnKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<M2RnnForward<'_>>) -> Result<()> {
        let (op, setup) = (&call.op, Setup::new(self, stream, &call.op, Pass::Forward, |_| 0)?);
        let y = Summed::new(stream, call.y.view(), setup.shape.heads * setup.bands)?;
        let kernel = setup.kernel(Pass::Forward, &[], op, &call.checkpoints, &[call.y.view()]);
        let (state, final_state) = (AnyFloats::of(&op.state), AnyFloats::of(&call.final_state));
        for (items, _) in setup.schedule.launches() {
            let inputs = setup.inputs(op, &call.checkpoints, &items);
            self.launch(kernel, items.len(), &M2RnnForwardArguments { inputs, y: y.argument(), state, final_state })?;
        }
        setup.sequences.finish(self, y)
    }

    fn backward(&self, stream: &Stream, call: Checked<M2RnnBackward<'_>>) -> Result<()> {
        let (op, M2RnnShape { sequences, tokens, heads, value, .. }) = (&call.op, call.op.shape()?);
        let [dq, dk, dv] = [call.dq.view(), call.dk.view(), call.dv.view()];
        let rows = |bands: usize| [(dq, heads), (dk, heads), (dv, heads * bands)];
        let parts_bytes =
            |bands| rows(bands).iter().map(|(result, entries)| Summed::parts_bytes(result, *entries)).sum();
        let setup = Setup::new(self, stream, op, Pass::Backward, parts_bytes)?;
        let keys = [dq, dk].map(|result| if result.shape()[2] == heads { result.dtype() } else { DType::F32 }.into());
        let kernel = setup.kernel(Pass::Backward, &keys, op, &call.checkpoints, &[call.dy, dq, dk, dv]);
        let (chains, segments) = (sequences * heads * setup.bands, setup.schedule.segments);
        let (parts_per_band, history_per_block) = match setup.plan {
            Plan::Tiles { warps, wide } => {
                (warps.div_ceil(wide), if wide >= 4 && wide > warps { (wide * TILE).pow(2) } else { 0 })
            }
            Plan::Plain { held, .. } => (1, M2RnnShape::CHECKPOINT_INTERVAL * setup.threads * held),
        };
        // Where each block has scratch, there are no more than fill the device.
        let most_blocks =
            if history_per_block > 0 { chains.min(setup.resident * self.limits.processors) } else { chains };
        let segment = Segment::first_of(segments, tokens, sequences);
        let [dq, dk, dv] =
            rows(setup.bands).map(|(result, entries)| Summed::in_segments(stream, result, entries, segment));
        let (rows, dforget) = ([dq?, dk?, dv?], Summed::new(stream, call.dforget.view(), heads * setup.bands)?);
        let history = Tensor::empty(stream, DType::F32, &[most_blocks, history_per_block])?;
        let dweight_parts = Tensor::empty(stream, DType::F32, &[chains * parts_per_band, value * value])?;
        for (items, completed) in setup.schedule.launches() {
            let arguments = M2RnnBackwardArguments {
                inputs: setup.inputs(op, &call.checkpoints, &items),
                dy: Tokens::of(&call.dy, heads),
                dq: rows[0].argument(),
                dk: rows[1].argument(),
                dv: rows[2].argument(),
                dforget: dforget.argument(),
                dfinal_state: AnyFloats::of(&call.dfinal_state),
                dstate: AnyFloats::of(&call.dstate),
                dweight_parts: dweight_parts.view().address(),
                history: history.view().address(),
                are_parts: rows.each_ref().map(|gradient| gradient.has_parts().into()),
                odd_start: segment.odd_start,
                limit: op.gradient_clipping.map_or(f32::INFINITY, f32::abs),
            };
            self.launch(kernel, items.len().min(most_blocks), &arguments)?;
            let Some(visit) = completed else { continue };
            rows.iter().try_for_each(|gradient| {
                setup.sequences.finish_segment(self, gradient, segment.at(segments - 1 - visit))
            })?;
        }
        call.dweight
            .get()
            .map_or(Ok(()), |dweight| sum_weight_parts(self, &dweight_parts, dweight, call.dweight_write))?;
        setup.sequences.finish(self, dforget)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Platform;

    #[test]
    fn two_forward_blocks_of_a_wide_state_share_a_multiprocessor() {
        let (platform, blocks) = (Platform::Nvidia, Limits::MOST_BLOCKS);
        let h100 = Limits { platform, processors: 132, shared_bytes: 227 << 10, cluster_blocks: 8, blocks };
        for plan in [Plan::Tiles { warps: 4, wide: 4 }, Plan::Tiles { warps: 2, wide: 8 }] {
            let resident = [Pass::Forward, Pass::Backward].map(|pass| plan.resident_blocks(&h100, DType::BF16, pass));
            assert_eq!(resident, [2, 1]);
        }
    }
}
