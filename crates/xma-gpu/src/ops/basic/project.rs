use crate::ops::attention::append_kv::{PACK, Slots, have_whole_packs};
use crate::ops::attention::rope::RotaryAngles;
use crate::ops::gate::activation::activation_code;
use crate::ops::prelude::*;

use_kernel!("basic/project.cu": ProjectArguments, PLAIN, GATED, HEADS);

/// With more rows the multiply-adds would take longer than reading the weight.
const MOST_ROWS: usize = 4;

/// What a thread holds of the weight at once: `depth` packs of each row of `pairs` pairs.
struct Shape {
    pairs: usize,
    depth: usize,
    resident_blocks: usize,
}

impl Shape {
    /// A thread holds 256 bytes where the rows are long, or so many that large blocks still fill the device, and else 128.
    fn new(gpu: &Gpu, op: &Project<'_>, tokens: usize, are_long: bool) -> Self {
        let are_many = op.weight.shape()[0] >= 64 * gpu.limits.processors;
        let (pairs, depth, resident_blocks) = match tokens {
            1 | 2 if are_long => (4, 2, 2),
            1 if are_many => (8, 1, 2),
            1 => (4, 1, 3),
            _ => (4, 1, 2),
        };
        Self { pairs: pairs * 2 / op.weight.dtype().size(), depth, resident_blocks }
    }
}

impl ProjectKernels for Gpu {
    fn takes(&self, ProjectForward { op, output, .. }: &ProjectForward<'_>) -> bool {
        let is_known = match output {
            Projected::Plain { .. } | Projected::Gated { .. } => true,
            Projected::Heads { q, .. } => q.shape()[2].is_multiple_of(2),
            _ => false,
        };
        is_known
            && op.x.shape()[0] <= MOST_ROWS
            && op.weight.shape().iter().all(|&size| size < 1 << 30)
            && have_whole_packs([op.x, op.weight].into_iter().chain(op.norm_weight), PACK)
    }

    fn forward(&self, stream: &Stream, call: Checked<ProjectForward<'_>>) -> Result<()> {
        let (op, mut arguments) = (call.op, ProjectArguments::default());
        let ([tokens, outputs], inputs) = (op.product_shape()?, op.x.shape()[1]);
        let (y, output, activation, stored) = match &call.output {
            Projected::Plain { y, write, .. } => {
                arguments.add = (*write == Write::Add).into();
                (y.view(), PLAIN, 0, None)
            }
            Projected::Gated { y, activation, .. } => (y.view(), GATED, activation_code(stream, *activation)?, None),
            Projected::Heads { q, rotary, slots, cache, .. } => {
                arguments.rotary = RotaryAngles::new(*rotary, q.shape()[2], 1.0);
                arguments.to = Slots::new(self, stream, *slots, cache);
                (arguments.query_heads, arguments.interleaved) = (q.shape()[1], rotary.interleaved.into());
                (q.view(), HEADS, 0, Some(cache.k_cache.dtype()))
            }
            _ => return Err(stream.unsupported("this output")),
        };
        let arguments = ProjectArguments {
            x: op.x.address(),
            weight: op.weight.address(),
            norm_weight: op.norm_weight.pointer(),
            x_stride: op.x.strides()[0],
            weight_stride: op.weight.strides()[0],
            tokens,
            inputs,
            outputs,
            bias: AnyFloats::of(&op.bias),
            y: AnyFloats::of(&y),
            y_stride: y.strides()[0],
            y_head_stride: y.strides()[1],
            is_fixed: op.fixed_weight.into(),
            eps: op.eps.into(),
            ..arguments
        };
        let (room, packs) = (tokens.next_power_of_two(), inputs / PACK);
        let threads = packs.next_multiple_of(self.warp()).min(Kernel::THREADS);
        let Shape { pairs, depth, resident_blocks } = Shape::new(self, &op, room, packs > threads);
        let dtypes = (op.x.dtype(), op.weight.dtype(), op.norm_weight.element());
        let kernel = kernel!(
            "basic/project.cu",
            "project",
            room,
            pairs,
            depth,
            output,
            activation,
            dtypes.0,
            dtypes.1,
            dtypes.2,
            stored
        );
        let kernel = kernel.with_regular(true).with_threads(threads);
        self.launch(kernel.with_resident_blocks(resident_blocks).overlapping(), outputs.div_ceil(2 * pairs), &arguments)
    }
}
