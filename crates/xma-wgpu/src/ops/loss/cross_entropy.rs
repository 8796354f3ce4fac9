use crate::ops::norm::softmax::{read_once, read_twice, with_logits};
use crate::ops::prelude::*;

fn over_logits<'a>(gpu: &'a Wgpu, stream: &Stream, kernel: &'static str, op: &CrossEntropy<'a>) -> Launch<'a> {
    let options = &op.options;
    with_logits(gpu.kernel("loss/cross_entropy", kernel), op.x, options.multiplier, options.softcap)
        .reads("labels", op.labels)
        .long(options.ignore_index as u64)
        .float("multiplier", options.multiplier)
        .float("smoothing", options.label_smoothing)
        .float("z_loss", options.z_loss)
        .fault(LossOptions::fault(stream))
}

impl CrossEntropyKernels for Wgpu {
    fn rows(&self, stream: &Stream, call: Checked<LossRows<'_>>) -> Result<()> {
        let launch = over_logits(self, stream, "losses", &call.op).writes("losses", &call.losses);
        read_once(launch.writes("statistics", &call.statistics).in_packs(&["x"]), call.op.x)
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
        let launch = (over_logits(self, stream, "gradient", &call.op).reads("statistics", call.statistics))
            .reads("dloss", Operand::strided(call.dloss))
            .reads("weight", call.weight)
            .writes("dx", &call.dx);
        read_once(launch.in_packs(&["x", "dx"]), call.op.x)
    }

    fn one_pass(&self, stream: &Stream, call: Checked<LossOnePass<'_>>) -> Result<()> {
        let launch = over_logits(self, stream, "one_pass", &call.op).reads("weight", call.weight);
        let launch = launch.float("gradient_scale", call.gradient_scale);
        read_twice(launch.writes("losses", &call.losses).writes("dx", &call.dx).in_packs(&["x", "dx"]), call.op.x)
    }
}
