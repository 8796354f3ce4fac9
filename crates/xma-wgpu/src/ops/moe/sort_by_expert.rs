use crate::link::Access;
use crate::ops::prelude::*;

/// Runs are made longer to stay within both of these.
const MOST_CURSORS: usize = 1 << 22;
const MOST_RUNS: usize = 1024;
const SHORTEST_RUN: usize = 4 * THREADS;

/// The results of a sort, as [`SortByExpertForward`] has them.
pub(crate) struct Sorted<'a> {
    pub order: View<'a>,
    pub places: Option<View<'a>>,
    pub offsets: View<'a>,
}

impl Sorted<'_> {
    pub fn sort(&self, gpu: &Wgpu, stream: &Stream, choices: View<'_>, fault: Fault) -> Result<()> {
        let (count, bins) = (choices.len(), self.offsets.len());
        let run_length = count.div_ceil((MOST_CURSORS / bins).clamp(1, MOST_RUNS)).max(SHORTEST_RUN);
        let runs = count.div_ceil(run_length);
        let cursors = Tensor::zeros(stream, DType::I32, &[runs, bins])?;
        let kernel = |name| gpu.kernel("moe/sort_by_expert", name).count("experts", bins - 1);
        let over_runs = |name| {
            let launch =
                kernel(name).reads("choices", choices).tensor("cursors", cursors.view().into(), Access::Atomic);
            launch.count("count", count).count("run_length", run_length)
        };
        over_runs("count_runs").fault(fault).run(runs)?;
        kernel("scan_runs")
            .writes("counts", cursors.view())
            .writes("offsets", self.offsets)
            .count("runs", runs)
            .run_items(bins)?;
        kernel("scan_experts").writes("counts", self.offsets).run(1)?;
        let launch = over_runs("place_runs").reads("offsets", self.offsets);
        launch.writes("order", self.order).writes("places", self.places).run(runs)
    }
}

impl SortByExpertKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<SortByExpertForward<'_>>) -> Result<()> {
        let sorted =
            Sorted { order: call.order.view(), places: Some(call.places.view()), offsets: call.offsets.view() };
        sorted.sort(self, stream, call.op.experts, Route::fault(stream))
    }
}
