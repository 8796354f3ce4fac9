use crate::kernel::Parameter;
use crate::ops::prelude::*;

use_kernel!("moe/continuous_count.cu": CountArguments, TALLIES);

/// Packs that a thread loads at once.
const AT_ONCE: usize = 4;

impl ContinuousCountKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<ContinuousCountForward<'_>>) -> Result<()> {
        let ContinuousCountForward { op: ContinuousCount { x, .. }, mut counts, .. } = call.into_inner();
        Fill::new(counts.reborrow(), 0.0).run(stream)?;
        let bins = if x.dtype() == DType::I32 { counts.len().min(1 << 31) } else { counts.len() };
        let copies = (TALLIES / bins.next_power_of_two()).min(32);
        let kernel =
            kernel!("moe/continuous_count.cu", "continuous_count", AT_ONCE, Parameter::Bits(x.dtype().size() as u8));
        // Few blocks, since each adds its counters to the result, but enough that no counter overflows.
        let pieces = (x.len() * x.dtype().size()).div_ceil(AT_ONCE * Kernel::THREADS * 16);
        let blocks = pieces.min((4 * self.limits.processors).max(x.len() >> 30));
        let arguments =
            CountArguments { x: x.address(), counts: Indices::of(&counts.view()), length: x.len(), bins, copies };
        self.launch(kernel.with_resident_blocks(4), blocks, &arguments)
    }
}
