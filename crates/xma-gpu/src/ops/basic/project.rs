use crate::ops::attention::append_kv::{PACK, Slots, have_whole_packs};
use crate::ops::attention::rope::RotaryAngles;
use crate::ops::gate::activation::activation_code;
use crate::ops::moe::moe_step;
use crate::ops::prelude::*;
use crate::ops::quantized;
use xma_core::quantized::TILE;

use_kernel!("basic/project.cuh": ProjectArguments, PLAIN, GATED, HEADS);
use_kernel!("basic/project_heads.cu": HeadsArguments);
use_kernel!("basic/project_tiles.cu": STEP_COLUMNS);

/// With more rows the multiply-adds would take longer than reading the weight.
const MOST_ROWS: usize = 4;
/// Each block reads all of `x`. With more rows that would take longer than reading the weight.
const MOST_TILED_ROWS: usize = 32;

/// A block has a thread for each of a head's pairs.
const LARGEST_SPLIT_HEAD: usize = 2048;
const MOST_SPLIT_ROWS: usize = 256;

/// What a thread holds of the weight at once: `depth` packs of each row of `pairs` pairs.
struct Shape {
    pairs: usize,
    depth: usize,
    resident_blocks: usize,
}

impl Shape {
    /// A thread holds 256 bytes where the rows are long, or so many that large blocks still fill the device, and else 128.
    fn new(gpu: &Gpu, weight: View<'_>, tokens: usize, are_long: bool) -> Self {
        let are_many = weight.shape()[0] >= 64 * gpu.limits.processors;
        let (pairs, depth, resident_blocks) = match tokens {
            1 | 2 if are_long => (4, 2, 2),
            1 if are_many => (8, 1, 2),
            1 => (4, 1, 3),
            _ => (4, 1, 2),
        };
        Self { pairs: pairs * 2 / weight.dtype().size(), depth, resident_blocks }
    }
}

/// A call as its kernels take it.
#[derive(Clone, Copy)]
pub struct Setup {
    pub arguments: ProjectArguments,
    pub output: usize,
    pub activation: usize,
    /// The cache's dtype.
    pub stored: Option<DType>,
}

impl Setup {
    pub fn plain(op: &Project<'_>, outputs: usize, y: View<'_>, write: Write) -> Self {
        let arguments = ProjectArguments {
            x: op.x.address(),
            weight: op.weight.dense().pointer(),
            norm_weight: op.norm_weight.pointer(),
            x_stride: op.x.strides()[0],
            weight_stride: op.weight.dense().map_or(0, |weight| weight.strides()[0]),
            tokens: op.x.shape()[0],
            inputs: op.x.shape()[1],
            outputs,
            bias: AnyFloats::of(&op.bias),
            y: AnyFloats::of(&y),
            y_stride: y.strides()[0],
            y_head_stride: y.strides()[1],
            add: (write == Write::Add).into(),
            is_fixed: op.fixed_weight.into(),
            eps: op.eps.into(),
            ..ProjectArguments::default()
        };
        Self { arguments, output: PLAIN, activation: 0, stored: None }
    }

    pub fn new(gpu: &Gpu, stream: &Stream, ProjectForward { op, output, .. }: &ProjectForward<'_>) -> Result<Self> {
        let [_, outputs] = op.product_shape()?;
        Ok(match output {
            Projected::Plain { y, write, .. } => Self::plain(op, outputs, y.view(), *write),
            Projected::Gated { y, activation, .. } => {
                let activation = activation_code(stream, *activation)?;
                Self { output: GATED, activation, ..Self::plain(op, outputs, y.view(), Write::Set) }
            }
            Projected::Heads { q, rotary, slots, cache, .. } => {
                let arguments = ProjectArguments {
                    rotary: RotaryAngles::new(*rotary, q.shape()[2], 1.0),
                    to: Slots::new(gpu, stream, *slots, cache),
                    query_heads: q.shape()[1],
                    interleaved: rotary.interleaved.into(),
                    ..Self::plain(op, outputs, q.view(), Write::Set).arguments
                };
                Self { arguments, output: HEADS, activation: 0, stored: Some(cache.k_cache.dtype()) }
            }
            _ => return Err(stream.unsupported("this output")),
        })
    }

    fn launch_plain(self, gpu: &Gpu, op: &Project<'_>, weight: View<'_>) -> Result<()> {
        let Self {
            arguments: arguments @ ProjectArguments { tokens, inputs, outputs, .. },
            output,
            activation,
            stored,
        } = self;
        let (room, packs) = (tokens.next_power_of_two(), inputs / PACK);
        let threads = packs.next_multiple_of(gpu.warp()).min(Kernel::THREADS);
        let Shape { pairs, depth, resident_blocks } = Shape::new(gpu, weight, room, packs > threads);
        let (x, weight, norm) = (op.x.dtype(), weight.dtype(), op.norm_weight.element());
        let kernel =
            kernel!("basic/project.cu", "project", room, pairs, depth, output, activation, x, weight, norm, stored);
        let kernel = kernel.with_regular(true).with_threads(threads);
        gpu.launch(kernel.with_resident_blocks(resident_blocks).overlapping(), outputs.div_ceil(2 * pairs), &arguments)
    }

    /// Two tiles halve the reads of `x`, where there are outputs enough to fill the device with them. A multiprocessor
    /// has 16 warps either way.
    fn launch_tiles(self, gpu: &Gpu, dtype: DType) -> Result<()> {
        let Self { arguments: arguments @ ProjectArguments { tokens, outputs, .. }, output, activation, stored } = self;
        let blocks_of = |tiles: usize| outputs.div_ceil(16 * tiles);
        let tiles = if blocks_of(2) >= 2 * gpu.limits.processors { 2 } else { 1 };
        let resident_blocks = if blocks_of(tiles) > gpu.limits.processors { 2 } else { 1 };
        let (token_tiles, depth) = (tokens.div_ceil(16), 4 / tiles);
        let kernel = kernel!(
            "basic/project_tiles.cu",
            "project_tiles",
            token_tiles,
            tiles,
            depth,
            output,
            activation,
            dtype,
            stored
        );
        let kernel =
            kernel.with_regular(true).with_threads(512 / resident_blocks).with_resident_blocks(resident_blocks);
        gpu.launch(kernel.overlapping().with_own_carveout(resident_blocks > 1), blocks_of(tiles), &arguments)
    }
}

/// The kernels index the weight's rows and columns with 32 bits.
pub(crate) fn is_small(shape: &[usize]) -> bool {
    shape.iter().all(|&size| size < 1 << 30)
}

/// Whether a kernel's epilogue can write this.
fn has_epilogue(output: &Projected<'_>) -> bool {
    match output {
        Projected::Plain { .. } | Projected::Gated { .. } => true,
        Projected::Heads { q, options, .. } => {
            q.shape()[2].is_multiple_of(2) && options.norm_weights.is_none() && options.gates.is_none()
        }
        _ => false,
    }
}

/// The same, for a kernel that reads whole tiles of the weight, two of which must hold each 16 pairs of outputs.
pub fn has_tiled_epilogue(output: &Projected<'_>) -> bool {
    let pairs_fill_tiles = match output {
        Projected::Gated { y, .. } => y.shape()[1].is_multiple_of(TILE),
        Projected::Heads { q, rotary, .. } => {
            let dim = q.shape()[2];
            dim.is_multiple_of(2 * TILE)
                && (rotary.interleaved || RotaryAngles::new(*rotary, dim, 1.0).pairs.is_multiple_of(TILE))
        }
        _ => true,
    };
    pairs_fill_tiles && has_epilogue(output)
}

/// A weight's parts, each with its first row and its number of rows, if each can have a launch of its own. It must then
/// hold whole heads, and whole pairs of tiles.
pub fn parts_of<'a>(weight: Weight<'a>, output: &Projected<'_>) -> Option<Vec<(Weight<'a>, usize, usize)>> {
    let parts = match weight {
        Weight::Stacked(parts) => Vec::from_iter(parts.iter().map(|part| part.view())),
        _ => vec![weight],
    };
    let unit = match output {
        _ if parts.len() == 1 => 1,
        Projected::Plain { .. } => 2 * TILE,
        Projected::Heads { q, .. } => q.shape()[2],
        _ => return None,
    };
    let mut end = 0;
    let with_rows = |part| {
        let rows = match part {
            Weight::Dense(view) => view.shape()[0],
            Weight::Quantized(weight) if weight.order.is_none() => weight.outputs,
            _ => return None,
        };
        end += rows;
        (rows.is_multiple_of(unit) && is_small(&[end])).then_some((part, end - rows, rows))
    };
    parts.into_iter().map(with_rows).collect()
}

/// The kernel has no norm.
fn takes_quantized(op: &Project<'_>, weight: &Quantized<'_>, output: &Projected<'_>) -> bool {
    has_tiled_epilogue(output)
        && op.x.shape()[0] <= quantized::MOST_ROWS
        && op.norm_weight.is_none()
        && weight.order.is_none()
        && is_small(&[weight.outputs, weight.inputs])
        && quantized::suits_tiles(op.x)
}

/// A backend's kernel for some calls.
pub trait ProjectKernel {
    fn run(&self, stream: &Stream, call: &ProjectForward<'_>, setup: Setup) -> Result<()>;

    /// As [`ProjectKernels::gate_rounded`].
    fn gate_rounded(
        &self,
        stream: &Stream,
        call: &ProjectForward<'_>,
        setup: Setup,
        down: Weight<'_>,
    ) -> Result<Option<Tensor>>;
}

impl ProjectKernels for Gpu {
    fn takes(&self, call @ ProjectForward { op, output, .. }: &ProjectForward<'_>) -> bool {
        if quantized::suits_vector(call) || self.overridden(|overrides| overrides.project(call)).is_some() {
            return true;
        }
        let weight = match op.weight {
            Weight::Dense(weight) => weight,
            Weight::Quantized(weight) => return takes_quantized(op, &weight, output),
            _ => return false,
        };
        let ([rows, inputs], dtype) = ([0, 1].map(|axis| op.x.shape()[axis]), weight.dtype());
        let suits_tiles = rows <= MOST_TILED_ROWS
            && inputs.is_multiple_of(STEP_COLUMNS)
            && op.norm_weight.is_none()
            && op.x.dtype() == dtype
            && dtype != DType::F32;
        has_epilogue(output)
            && (rows <= MOST_ROWS || suits_tiles)
            && is_small(weight.shape())
            && have_whole_packs([op.x, weight].into_iter().chain(op.norm_weight), PACK)
    }

    fn forward(&self, stream: &Stream, call: Checked<ProjectForward<'_>>) -> Result<()> {
        let setup = Setup::new(self, stream, &call)?;
        if quantized::suits_vector(&call) {
            return quantized::launch_vector(self, stream, &call, setup);
        }
        if let Some(kernel) = self.overridden(|overrides| overrides.project(&call)) {
            return kernel.run(stream, &call, setup);
        }
        match (call.op.weight, setup.arguments.tokens) {
            (Weight::Dense(weight), ..=MOST_ROWS) => setup.launch_plain(self, &call.op, weight),
            (Weight::Quantized(weight), _) => {
                quantized::launch_tiles(self, stream, setup, call.op.x.dtype(), &weight, None)
            }
            _ => setup.launch_tiles(self, call.op.x.dtype()),
        }
    }

    fn gate_rounded(
        &self,
        stream: &Stream,
        call: &Checked<ProjectForward<'_>>,
        down: Weight<'_>,
    ) -> Result<Option<Tensor>> {
        let Some(kernel) = self.overridden(|overrides| overrides.project(call)) else { return Ok(None) };
        kernel.gate_rounded(stream, call, Setup::new(self, stream, call)?, down)
    }

    fn takes_experts(&self, moe: &Moe<'_>) -> bool {
        moe_step::takes(moe)
    }

    fn experts(&self, stream: &Stream, call: Checked<RoutedStep<'_>>) -> Result<()> {
        moe_step::launch(self, stream, &call)
    }

    fn split_heads(&self, stream: &Stream, h: Checked<View<'_>>, call: &Checked<ProjectForward<'_>>) -> Result<bool> {
        let Projected::Heads { q, options, .. } = &call.output else { return Ok(false) };
        let dim = q.shape()[2];
        // Without norms or gates, the separate ops take a prompt's heads faster, as they move whole packs.
        let is_plain_prompt =
            options.norm_weights.is_none() && options.gates.is_none() && h.shape()[0] > MOST_SPLIT_ROWS;
        if is_plain_prompt
            || !dim.is_multiple_of(2)
            || dim > LARGEST_SPLIT_HEAD
            || !is_small(&[h.shape()[1], call.op.x.shape()[1]])
        {
            return Ok(false);
        }
        let Setup { arguments: project, stored, .. } = Setup::new(self, stream, call)?;
        let (heads, gates) = (project.query_heads + 2 * project.to.heads, options.gates.as_ref().map(|it| it.view()));
        let project = ProjectArguments {
            x: h.address(),
            x_stride: h.strides()[0],
            outputs: heads * project.to.dim,
            bias: AnyFloats::default(),
            eps: options.eps.into(),
            ..project
        };
        let arguments = HeadsArguments {
            project,
            norm_weights: [0, 1].map(|which| AnyFloats::of(&options.norm_weights.map(|weights| weights[which]))),
            gates: AnyFloats::of(&gates),
            gates_stride: gates.map_or(0, |gates| gates.strides()[0]),
            gates_head_stride: gates.map_or(0, |gates| gates.strides()[1]),
            // As long as leaves each multiprocessor 64 blocks.
            run: (project.tokens * heads / (64 * self.limits.processors)).clamp(1, heads),
        };
        let (threads, has_norms) = ((dim / 2).next_power_of_two().max(self.warp()), options.norm_weights.is_some());
        let kernel = kernel!(
            "basic/project_heads.cu",
            "project_heads",
            if arguments.run > 1 { 4usize } else { 1 },
            has_norms,
            gates.is_some(),
            h.dtype(),
            stored
        );
        let blocks = project.tokens * heads.div_ceil(arguments.run);
        self.launch(kernel.with_threads(threads).overlapping(), blocks, &arguments).map(|()| true)
    }
}
