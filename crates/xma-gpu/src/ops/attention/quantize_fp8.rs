use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{Tokens, are_regular};

use_kernel!("attention/quantize_fp8.cu": QuantizeArguments);

const WIDEST_HEAD: usize = 256;
/// A thread holds this many columns of as many tokens.
const SQUARE: usize = 8;

impl QuantizeFp8Kernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<QuantizeFp8Forward<'_>>) -> Result<()> {
        let (x, values, scales) = (call.op.x, call.values.address(), call.scales.address());
        let [batch, length, heads, size] = [0, 1, 2, 3].map(|axis| x.shape()[axis]);
        if size > WIDEST_HEAD {
            return Err(stream.unsupported(format_args!("heads of {size}; the most is {WIDEST_HEAD}")));
        }
        let threads = (QuantizeFp8::BLOCK / SQUARE * size.div_ceil(SQUARE).next_power_of_two()).max(self.warp());
        let regular = are_regular([x], 1) && size.is_multiple_of(SQUARE) && values.is_multiple_of(SQUARE as u64);
        let kernel = kernel!("attention/quantize_fp8.cu", "quantize_fp8", call.op.transposed, x.dtype());
        let kernel = kernel.with_threads(threads).with_regular(regular);
        let arguments = QuantizeArguments { x: Tokens::of(&x, heads), values, scales, batch, length, heads, size };
        self.launch(kernel, call.scales.len(), &arguments)
    }
}
