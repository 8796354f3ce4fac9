use crate::ops::prelude::*;

impl QuantizeFp8Kernels for Wgpu {
    fn forward(&self, _: &Stream, call: Checked<QuantizeFp8Forward<'_>>) -> Result<()> {
        let x = call.op.x;
        (self
            .kernel("attention/quantize_fp8", "quantize")
            .constant("BLOCK", QuantizeFp8::BLOCK)
            .reads("x", Operand::strided(x)))
        .writes("values", &call.values)
        .writes("scales", &call.scales)
        .count("length", x.shape()[1])
        .count("heads", x.shape()[2])
        .count("size", x.shape()[3])
        .count("blocks", call.scales.shape()[2])
        .flag("transposed", call.op.transposed)
        .run(call.scales.len())
    }
}
