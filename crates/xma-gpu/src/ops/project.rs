use super::activation::activation_code;
use super::append_kv::{PACK, Slots, have_whole_packs};
use super::prelude::*;
use super::rope::RotaryArgument;

/// With more rows the multiply-adds would take longer than reading the weight.
const MOST_ROWS: usize = 4;

#[derive(Default)]
#[repr(C)]
struct Arguments {
    x: u64,
    weight: u64,
    norm_weight: u64,
    x_stride: usize,
    weight_stride: usize,
    tokens: usize,
    inputs: usize,
    outputs: usize,
    bias: AnyFloats,
    y: AnyFloats,
    y_strides: [usize; 2],
    add: usize,
    is_fixed: usize,
    rotary: RotaryArgument,
    to: Slots,
    query_heads: usize,
    interleaved: usize,
    eps: f64,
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
        let (op, mut arguments) = (call.op, Arguments::default());
        let ([tokens, outputs], inputs) = (op.product_shape()?, op.x.shape()[1]);
        let (y, output, activation, stored): (_, usize, _, _) = match &call.output {
            Projected::Plain { y, write, .. } => {
                arguments.add = (*write == Write::Add).into();
                (y.view(), 0, 0, None)
            }
            Projected::Gated { y, activation, .. } => (y.view(), 1, activation_code(stream, *activation)?, None),
            Projected::Heads { q, rotary, slots, cache, .. } => {
                arguments.rotary = RotaryArgument::new(*rotary, q.shape()[2], 1.0);
                arguments.to = Slots::new(self, stream, *slots, cache);
                (arguments.query_heads, arguments.interleaved) = (q.shape()[1], rotary.interleaved.into());
                (q.view(), 2, 0, Some(cache.k_cache.dtype()))
            }
            _ => return Err(stream.unsupported("this output")),
        };
        let arguments = Arguments {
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
            y_strides: [0, 1].map(|axis| y.strides()[axis]),
            is_fixed: op.fixed_weight.into(),
            eps: op.eps.into(),
            ..arguments
        };
        let (room, packs) = (tokens.next_power_of_two(), inputs / PACK);
        let threads = packs.next_multiple_of(self.wave()).min(Kernel::THREADS);
        // Either way a thread has eight loads in flight.
        let (pairs, depth): (usize, usize) = if packs > threads { (2, 2) } else { (4, 1) };
        let dtypes = (op.x.dtype(), op.weight.dtype(), op.norm_weight.element());
        let kernel = kernel!(
            "project.cu",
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
        let shared_bytes = threads / self.wave() * room * 8 * (1 + pairs);
        let kernel = kernel.with_regular(true).with_threads(threads).with_shared_bytes(shared_bytes);
        self.launch(kernel.overlapping(), outputs.div_ceil(2 * pairs), &arguments)
    }
}
