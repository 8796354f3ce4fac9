use super::runs;
use crate::ops::prelude::*;

impl FillKernels for Cpu {
    fn fill(&self, _: &Stream, call: Checked<Fill<'_>>) -> Result<()> {
        let (y, bits) = (call.y.view(), call.bits());
        let (address, size) = (y.address() as usize, y.dtype().size());
        let low_bytes = &raw const bits as usize + if cfg!(target_endian = "big") { 8 - size } else { 0 };
        runs::for_each(y, y, &|run| {
            // SAFETY: each run is a different part of `y`, and `bits` outlives the call.
            unsafe {
                runs::move_bits(size, run.len, (low_bytes, 0), (address + run.offsets[1] * size, run.strides[1]))
            };
        });
        Ok(())
    }
}
