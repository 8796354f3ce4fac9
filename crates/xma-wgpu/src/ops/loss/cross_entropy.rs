use crate::logits::{Logits, with_scaling};
use crate::memory::shares_memory;
use crate::ops::prelude::*;

fn over_logits<'a>(
    gpu: &'a Wgpu,
    stream: &Stream,
    kernel: &'static str,
    options: &LossOptions,
    labels: View<'a>,
) -> Launch<'a> {
    with_scaling(gpu.kernel("loss/cross_entropy", kernel), options.multiplier, options.softcap)
        .reads("labels", labels)
        .long(options.ignore_index as u64)
        .float("multiplier", options.multiplier)
        .float("smoothing", options.label_smoothing)
        .float("z_loss", options.z_loss)
        .fault(LossOptions::fault(stream))
}

impl CrossEntropyKernels for Wgpu {
    fn rows(&self, stream: &Stream, call: Checked<LossRows<'_>>) -> Result<()> {
        let tensors = [call.op.x, call.op.labels, call.losses.view(), call.statistics.view()];
        self.in_runs_of_rows(tensors, |[x, labels, losses, statistics]| {
            let launch = over_logits(self, stream, "losses", &call.op.options, labels).writes("losses", losses);
            Logits { x, result: None, is_read_twice: false }.sweep(
                self,
                stream,
                launch.writes("statistics", statistics),
            )
        })
    }

    fn reduce(&self, _: &Stream, call: Checked<LossReduce<'_>>) -> Result<()> {
        (self.kernel("loss/cross_entropy", "reduce").reads("losses", call.losses).reads("labels", call.labels))
            .writes("loss", &call.loss)
            .writes("weight", &call.weight)
            .long(call.options.ignore_index as u64)
            .count("rows", call.labels.len())
            .flag("is_mean", call.options.reduction == Reduction::Mean)
            .run(1)
    }

    fn gradient(&self, stream: &Stream, call: Checked<LossGradient<'_>>) -> Result<()> {
        let tensors = [call.op.x, call.op.labels, call.statistics, call.dloss, call.dx.view()];
        self.in_runs_of_rows(tensors, |[x, labels, statistics, dloss, dx]| {
            let launch = (over_logits(self, stream, "gradient", &call.op.options, labels)
                .reads("statistics", statistics))
            .reads("dloss", Operand::strided(dloss.reshape(&[dloss.len()])?))
            .reads("weight", call.weight);
            Logits { x, result: Some(("dx", dx)), is_read_twice: false }.sweep(self, stream, launch)
        })
    }

    fn one_pass(&self, stream: &Stream, call: Checked<LossOnePass<'_>>) -> Result<()> {
        self.in_runs_of_rows(
            [call.op.x, call.op.labels, call.losses.view(), call.dx.view()],
            |[x, labels, losses, dx]| {
                let launch =
                    over_logits(self, stream, "one_pass", &call.op.options, labels).reads("weight", call.weight);
                let launch = launch.float("gradient_scale", call.gradient_scale).writes("losses", losses);
                let launch = launch.flag("is_in_place", shares_memory(x, dx));
                Logits { x, result: Some(("dx", dx)), is_read_twice: true }.sweep(self, stream, launch)
            },
        )
    }
}
