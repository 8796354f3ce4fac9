use crate::ops::prelude::*;

use_kernel!("moe/sort_by_expert.cu": SortArguments);

/// The most counters that one block scans, unless there are more experts than that.
const MOST_CURSORS: usize = 1 << 15;

impl SortByExpertKernels for Gpu {
    fn forward(&self, stream: &Stream, call: Checked<SortByExpertForward<'_>>) -> Result<()> {
        let (count, experts) = (call.order.len(), call.offsets.len() - 1);
        let run_length = count.div_ceil((MOST_CURSORS / (experts + 1)).max(1)).next_multiple_of(256);
        let runs = count.div_ceil(run_length);
        let cursors = Tensor::zeros(stream, DType::I32, &[((experts + 1) * runs).next_multiple_of(4)])?;
        let arguments = SortArguments {
            choices: Indices::of(&call.op.experts),
            order: call.order.address(),
            places: call.places.address(),
            offsets: call.offsets.address(),
            cursors: cursors.view().address(),
            fault: self.fault_flag(Route::fault(stream)),
            count,
            experts,
            runs,
            run_length,
        };
        self.launch(kernel!("moe/sort_by_expert.cu", "sort_count"), count.div_ceil(Kernel::THREADS), &arguments)?;
        self.launch(kernel!("moe/sort_by_expert.cu", "sort_scan").with_threads(1024), 1, &arguments)?;
        self.launch_warps(kernel!("moe/sort_by_expert.cu", "sort_place"), runs, &arguments)
    }
}
