//! The structs mirror kernels/m2rnn.cuh.

use super::prelude::*;
use crate::Limits;
use crate::sequences::{Sequences, SequencesArgument, Summed, Tokens, both_ways, sum_parts};

const TILE: usize = 16;

#[repr(C)]
struct Inputs {
    sequences: SequencesArgument,
    tokens: [Tokens; 4],
    weight: AnyFloats,
    checkpoints: u64,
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
    fn choose(limits: &Limits, shape: &M2RnnShape, dtype: DType, pass: Pass) -> Option<Self> {
        let (wide, needed) = (shape.value.div_ceil(TILE), shape.key.div_ceil(TILE).next_power_of_two());
        let most_waves = if wide == 1 { 8 } else { 4 };
        let tiles = [8, 4, 2, 1]
            .into_iter()
            .filter(|&waves| dtype != DType::F32 && wide <= 4 && waves <= needed.min(most_waves));
        let columns = shape.value.next_power_of_two().max(TILE);
        let plain = [16, 8, 4].into_iter().filter(|&held| columns <= Kernel::THREADS && held <= columns / 4);
        (tiles.map(|waves| Self::Tiles { waves, wide }).chain(plain.map(|held| Self::Plain { columns, held })))
            .find(|plan| plan.shared_bytes(limits, dtype, pass) <= limits.shared_bytes)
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
            let dy = if pass == Pass::Backward { count } else { 1 };
            (2 * count * self.rows() + (count + dy) * columns) * dtype.size() + 4 * count
        };
        match self {
            Self::Tiles { waves, wide } => {
                let (chunk, columns) = (16, wide * TILE);
                let (weight, sums) = (columns * (columns + 8) * 2, waves * chunk * columns * 4);
                let history = chunk
                    * (8 * self.rows() + 2 * self.threads(limits) + wide * waves * limits.platform.operand_bytes());
                weight
                    + if pass == Pass::Backward {
                        3 * steps(chunk, columns) + sums + history
                    } else {
                        2 * (steps(chunk, columns) + sums)
                    }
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
        let plan = Plan::choose(limits, &shape, dtype, pass).ok_or_else(|| {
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
                setup.sized(kernel!("m2rnn_tiles.cu", "m2rnn_tiles_forward", wide, dtype), 768 / wide)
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
        let M2RnnShape { heads, value, .. } = setup.shape;
        let gradients = [
            Summed::new(stream, call.dq.view(), heads)?,
            Summed::new(stream, call.dk.view(), heads)?,
            Summed::new(stream, call.dv.view(), heads * setup.bands)?,
            Summed::new(stream, call.dforget.view(), heads * setup.bands)?,
        ];
        let (kernel, blocks, parts_per_band, history_per_step) = match setup.plan {
            Plan::Tiles { waves, wide } => {
                let kernel = kernel!("m2rnn_tiles.cu", "m2rnn_tiles_backward", wide, dtype);
                (setup.sized(kernel, 384 / wide), setup.blocks(), waves, 0)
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
        let history = Tensor::empty(stream, DType::F32, &[blocks, M2RnnShape::CHECKPOINT_INTERVAL, history_per_step])?;
        let dweight_parts = Tensor::empty(stream, DType::F32, &[setup.blocks() * parts_per_band, value * value])?;
        let arguments = BackwardArguments {
            inputs: setup.inputs(op, &call.checkpoints),
            dy: Tokens::of(&call.dy, heads),
            gradients: gradients.each_ref().map(Summed::argument),
            dfinal_state: AnyFloats::of(&call.dfinal_state),
            dstate: AnyFloats::of(&call.dstate),
            dweight_parts: dweight_parts.view().address(),
            history: history.view().address(),
            limit: op.gradient_clipping.map_or(f32::INFINITY, f32::abs),
        };
        self.launch(kernel, blocks, &arguments)?;
        if let Some(dweight) = &call.dweight {
            let as_one_token = dweight.view().reshape(&[1, 1, dweight.shape()[0], value * value])?;
            sum_parts(self, &dweight_parts, &as_one_token, call.dweight_write)?;
        }
        gradients.into_iter().try_for_each(|gradient| setup.sequences.finish(self, gradient))
    }
}
