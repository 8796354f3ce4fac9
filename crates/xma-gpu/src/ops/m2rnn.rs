//! The structs mirror kernels/m2rnn.cuh.

use super::prelude::*;
use crate::Limits;
use crate::sequences::{
    Segment, Sequences, SequencesArgument, Summed, Tokens, are_regular, both_ways, sum_weight_parts,
};

const TILE: usize = 16;

/// Backward runs in segments, so that the parts of its sums over heads take about this much for each multiprocessor.
const PARTS_BYTES_PER_PROCESSOR: usize = 2 << 20;

#[repr(C)]
struct Inputs {
    sequences: SequencesArgument,
    tokens: [Tokens; 4],
    weight: AnyFloats,
    checkpoints: u64,
    checkpoint_stride: usize,
    weight_readers: usize,
    heads: usize,
    key: usize,
    value: usize,
    bands: usize,
}

#[repr(C)]
struct ForwardArguments {
    inputs: Inputs,
    y: Tokens,
    state: AnyFloats,
    final_state: AnyFloats,
}

#[repr(C)]
struct BackwardArguments {
    inputs: Inputs,
    dy: Tokens,
    gradients: [Tokens; 4],
    dfinal_state: AnyFloats,
    dstate: AnyFloats,
    dweight_parts: u64,
    history: u64,
    segment: Segment,
    limit: f32,
}

#[derive(Clone, Copy, PartialEq)]
enum Pass {
    Forward,
    Backward,
}

/// Which kernel runs, and how a block holds its band of the state.
#[derive(Clone, Copy)]
enum Plan {
    /// m2rnn_tiles.cu: each wave holds `wide` tiles side by side.
    Tiles { waves: usize, wide: usize },
    /// m2rnn_plain.cu: each thread holds `held` rows of one column.
    Plain { columns: usize, held: usize },
}

impl Plan {
    /// Both passes get the same plan, since it decides the format of the checkpoints.
    fn choose(limits: &Limits, shape: &M2RnnShape, dtype: DType) -> Option<Self> {
        let [wide, needed] = [shape.value, shape.key].map(|size| size.div_ceil(TILE).next_power_of_two());
        let tiles = [4, 2, 1].into_iter().filter(|&waves| dtype != DType::F32 && wide <= 8 && waves <= needed);
        let columns = wide * TILE;
        let plain = [16, 8, 4].into_iter().filter(|&held| columns <= Kernel::THREADS && held <= columns / 4);
        (tiles.map(|waves| Self::Tiles { waves, wide }).chain(plain.map(|held| Self::Plain { columns, held })))
            .find(|plan| plan.shared_bytes(limits, dtype, Pass::Backward) <= limits.shared_bytes)
    }

    fn rows(self) -> usize {
        match self {
            Self::Tiles { waves, .. } => waves * TILE,
            Self::Plain { columns, held } => Kernel::THREADS / columns * held,
        }
    }

    fn threads(self, limits: &Limits) -> usize {
        match self {
            Self::Tiles { waves, .. } => waves * limits.platform.wave(),
            Self::Plain { .. } => Kernel::THREADS,
        }
    }

    /// The size of each kernel's `Shared`, which the kernel checks when it is compiled.
    fn shared_bytes(self, limits: &Limits, dtype: DType, pass: Pass) -> usize {
        let steps = |count: usize, columns: usize| {
            let (dy, row) = (if pass == Pass::Backward { count } else { 1 }, |width| width * dtype.size() + 16);
            2 * count * row(self.rows()) + (count + dy) * row(columns) + 4 * count
        };
        match self {
            Self::Tiles { waves, wide } => {
                let (chunk, columns) = (16, wide * TILE);
                let (inputs, sums) =
                    (columns * (columns + 8) * 2 + 2 * steps(chunk, columns), chunk * (columns + 4) * 4);
                let history = chunk * (2 * self.threads(limits) + 2 * self.rows() * columns);
                inputs + if pass == Pass::Backward { waves.div_ceil(wide) * sums + history } else { 2 * waves * sums }
            }
            Self::Plain { columns, .. } => {
                let copy = columns * (self.rows() + 4) * 4;
                steps(8, columns) + if pass == Pass::Backward { 2 * copy + 32 } else { copy }
            }
        }
    }
}

/// What both passes set up.
struct Setup {
    shape: M2RnnShape,
    plan: Plan,
    bands: usize,
    threads: usize,
    shared_bytes: usize,
    sequences: Sequences,
    /// For the plain kernels: W and Wᵀ in f32.
    plain_weight: Option<Tensor>,
}

impl Setup {
    fn new(gpu: &Gpu, stream: &Stream, op: &M2Rnn<'_>, pass: Pass) -> Result<Self> {
        let (shape, limits, dtype) = (op.shape()?, &gpu.limits, op.q.dtype());
        let plan = Plan::choose(limits, &shape, dtype).ok_or_else(|| {
            stream.unsupported(format_args!("a value size of {}; the most is {}", shape.value, Kernel::THREADS))
        })?;
        let is_plain = matches!(plan, Plan::Plain { .. });
        let plain_weight = is_plain.then(|| both_ways(stream, op.weight, pass == Pass::Backward)).transpose()?;
        Ok(Self {
            shape,
            plan,
            bands: shape.key.div_ceil(plan.rows()),
            threads: plan.threads(limits),
            shared_bytes: plan.shared_bytes(limits, dtype, pass),
            sequences: Sequences::new(gpu, stream, shape.sequences, op.q.shape()[1], op.cu_seqlens)?,
            plain_weight,
        })
    }

    fn inputs(&self, op: &M2Rnn<'_>, checkpoints: &dyn Operand) -> Inputs {
        let M2RnnShape { heads, key, value, .. } = self.shape;
        Inputs {
            sequences: self.sequences.argument(),
            tokens: [op.q, op.k, op.v, op.forget].map(|view| Tokens::of(&view, heads)),
            weight: AnyFloats::of(&self.plain_weight.as_ref().map_or(op.weight, Tensor::view)),
            checkpoints: checkpoints.pointer(),
            checkpoint_stride: heads * key * value,
            weight_readers: heads / op.weight.shape()[0],
            heads,
            key,
            value,
            bands: self.bands,
        }
    }

    fn blocks(&self) -> usize {
        self.shape.sequences * self.shape.heads * self.bands
    }

    /// Whether the tile kernels may be `REGULAR`, given the pass's other per-token tensors.
    fn is_regular(&self, op: &M2Rnn<'_>, checkpoints: &dyn Operand, others: &[View<'_>]) -> bool {
        let M2RnnShape { key, value, .. } = self.shape;
        let whole_tiles = key.is_multiple_of(TILE) && value >= TILE && value.is_power_of_two();
        whole_tiles
            && checkpoints.pointer().is_multiple_of(16)
            && are_regular([op.q, op.k, op.v].into_iter().chain(others.iter().copied()), self.shape.heads * self.bands)
    }

    /// Sizes the block, with few enough registers that `resident_threads` fit on a multiprocessor.
    fn sized(&self, kernel: Kernel, resident_threads: usize) -> Kernel {
        kernel
            .with_threads(self.threads)
            .with_shared_bytes(self.shared_bytes)
            .with_resident_blocks((resident_threads / self.threads).max(1))
    }
}

impl M2RnnKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<M2RnnForward<'_>>) -> Result<()> {
        let (op, dtype) = (&call.op, call.op.q.dtype());
        let setup = Setup::new(self, stream, op, Pass::Forward)?;
        let y = Summed::new(stream, call.y.view(), setup.shape.heads * setup.bands)?;
        let kernel = match setup.plan {
            Plan::Tiles { wide, .. } => {
                let kernel = kernel!("m2rnn_tiles.cu", "m2rnn_tiles_forward", wide, dtype);
                setup.sized(kernel.with_regular(setup.is_regular(op, &call.checkpoints, &[call.y.view()])), 768 / wide)
            }
            Plan::Plain { columns, held } => {
                setup.sized(kernel!("m2rnn_plain.cu", "m2rnn_plain_forward", columns, held, dtype), 512)
            }
        };
        let (state, final_state) = (AnyFloats::of(&op.state), AnyFloats::of(&call.final_state));
        self.launch(
            kernel,
            setup.blocks(),
            &ForwardArguments { inputs: setup.inputs(op, &call.checkpoints), y: y.argument(), state, final_state },
        )?;
        setup.sequences.finish(self, y)
    }

    fn backward(&self, stream: &Stream, call: Checked<M2RnnBackward<'_>>) -> Result<()> {
        let (op, dtype) = (&call.op, call.op.q.dtype());
        let setup = Setup::new(self, stream, op, Pass::Backward)?;
        let M2RnnShape { sequences, tokens, heads, value, .. } = setup.shape;
        let rows = [(call.dq.view(), heads), (call.dk.view(), heads), (call.dv.view(), heads * setup.bands)];
        let mut segments = 1;
        let (kernel, blocks, parts_per_band, history_per_step) = match setup.plan {
            Plan::Tiles { waves, wide } => {
                let parts_bytes: usize =
                    rows.iter().map(|(result, entries)| Summed::parts_bytes(result, *entries)).sum();
                segments = parts_bytes
                    .div_ceil(PARTS_BYTES_PER_PROCESSOR * self.limits.processors)
                    .clamp(1, Segment::most(tokens, sequences));
                let regular = setup.is_regular(op, &call.checkpoints, &[call.dy, rows[0].0, rows[1].0, rows[2].0]);
                let kernel = kernel!("m2rnn_tiles.cu", "m2rnn_tiles_backward", wide, dtype).with_regular(regular);
                (setup.sized(kernel, 384 / wide), setup.blocks(), waves.div_ceil(wide), 0)
            }
            Plan::Plain { columns, held } => {
                // Each block has its own history, so there are no more than fill the device.
                let (kernel, resident) = (
                    kernel!("m2rnn_plain.cu", "m2rnn_plain_backward", columns, held, dtype),
                    if held > 4 { 1 } else { 2 },
                );
                (
                    setup.sized(kernel, resident * setup.threads),
                    setup.blocks().min(resident * self.limits.processors),
                    1,
                    setup.threads * held,
                )
            }
        };
        let [dq, dk, dv] =
            rows.map(|(result, entries)| Summed::in_segments(stream, result, entries, segments, sequences));
        let (rows, dforget) = ([dq?, dk?, dv?], Summed::new(stream, call.dforget.view(), heads * setup.bands)?);
        let history = Tensor::empty(stream, DType::F32, &[blocks, M2RnnShape::CHECKPOINT_INTERVAL, history_per_step])?;
        let dweight_parts = Tensor::empty(stream, DType::F32, &[setup.blocks() * parts_per_band, value * value])?;
        let carried = (segments > 1).then(|| Tensor::empty(stream, DType::F32, &setup.shape.state())).transpose()?;
        let carried = carried.as_ref().map(Tensor::view);
        for index in (0..segments).rev() {
            let segment = Segment { index, count: segments };
            let arguments = BackwardArguments {
                inputs: setup.inputs(op, &call.checkpoints),
                dy: Tokens::of(&call.dy, heads),
                gradients: [&rows[0], &rows[1], &rows[2], &dforget].map(Summed::argument),
                dfinal_state: AnyFloats::of(if index + 1 == segments { &call.dfinal_state } else { &carried }),
                dstate: if index == 0 { AnyFloats::of(&call.dstate) } else { AnyFloats::of(&carried) },
                dweight_parts: dweight_parts.view().address(),
                history: history.view().address(),
                segment,
                limit: op.gradient_clipping.map_or(f32::INFINITY, f32::abs),
            };
            self.launch(kernel, blocks, &arguments)?;
            rows.iter().try_for_each(|gradient| setup.sequences.finish_segment(self, gradient, segment))?;
        }
        call.dweight
            .get()
            .map_or(Ok(()), |dweight| sum_weight_parts(self, &dweight_parts, dweight, call.dweight_write))?;
        setup.sequences.finish(self, dforget)
    }
}
