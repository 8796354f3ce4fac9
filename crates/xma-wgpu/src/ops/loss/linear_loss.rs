use crate::logits::with_scaling;
use crate::ops::prelude::*;

const FILE: &str = "loss/linear_loss";

impl LinearLossKernels for Wgpu {
    fn order(&self, _: &Stream, call: Checked<LossOrder<'_>>) -> Result<()> {
        (self.kernel(FILE, "sort_rows").reads("labels", call.labels).long(call.ignore_index as u64))
            .writes("order", &call.order)
            .writes("places", &call.places)
            .writes("sorted", Operand::from(&call.sorted_labels).in_units(4))
            .writes("offsets", &call.offsets)
            .count("rows", call.labels.len())
            .count("chunk", call.chunk)
            .count("chunks", call.offsets.shape()[0])
            .iterations(2 * call.labels.len().div_ceil(THREADS))
            .run(1)
    }

    fn entropy(&self, _: &Stream, call: Checked<LossEntropy<'_>>) -> Result<()> {
        let op = &call.op;
        let dx = call.gradients.as_ref().map(|(_, dx)| dx.view());
        self.in_pieces(
            [(op.x, "r."), (op.labels, "r"), (call.order, "r")],
            [(dx, "r.")],
            |[x, labels, order], [dx], _| {
                let (rows, width) = rows_and_width(x);
                let launch = |function| {
                    with_scaling(self.kernel(FILE, function), op.options.multiplier, op.options.softcap)
                        .reads("x", x)
                        .reads("labels", labels)
                        .reads("order", order)
                        .long(op.options.ignore_index as u64)
                };
                if let Some(to) = &call.summaries {
                    let launch = launch("summarize").writes("entropy", &to.entropy).writes("top", &to.top);
                    launch.run_rows_in_passes(rows, width, 3)?;
                }
                let Some((dentropy, _)) = &call.gradients else { return Ok(()) };
                let launch = launch("add_entropy_gradient").reads("dentropy", *dentropy).writes("dx", dx);
                launch.float("multiplier", op.options.multiplier).run_rows_in_passes(rows, width, 3)
            },
        )
    }
}
