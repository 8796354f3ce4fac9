use super::prelude::*;

#[repr(C)]
struct Inputs {
    extent: Extent,
    x: Rows,
    labels: Indices,
    ignore_index: i64,
    fault: FaultArgument,
    statistics: u64,
    gain: f32,
    softcap: f32,
    scale: f32,
    multiplier: f32,
    smoothing: f32,
    z_loss: f32,
}

impl Inputs {
    fn new(gpu: &Gpu, stream: &Stream, op: &CrossEntropy<'_>, statistics: u64) -> Self {
        let LossOptions { multiplier, softcap, .. } = op.options;
        // The scale must be positive, so the multiplier's sign, or its being 0, goes into the gain.
        let (gain, scale) = match softcap {
            Some(softcap) => (multiplier / softcap, 1.0),
            None if multiplier == 0.0 => (0.0, 1.0),
            None => (multiplier.signum(), multiplier.abs()),
        };
        Self {
            extent: Extent::of(&op.x),
            x: Rows::of(&op.x),
            labels: Indices::of(&op.labels),
            ignore_index: op.options.ignore_index,
            fault: gpu.driver.faults().argument(LossOptions::fault(stream)),
            statistics,
            gain,
            softcap: softcap.unwrap_or(0.0),
            scale,
            multiplier,
            smoothing: op.options.label_smoothing,
            z_loss: op.options.z_loss,
        }
    }

    /// Threads that share a row: a wave for a small vocabulary, and otherwise a block.
    fn lanes(&self, gpu: &Gpu) -> usize {
        if self.extent.width <= 2048 { gpu.wave() } else { Kernel::THREADS }
    }
}

impl CrossEntropyKernels for Gpu {
    fn rows(&self, stream: &Stream, call: Checked<LossRows<'_>>) -> Result<()> {
        #[repr(C)]
        struct Arguments {
            inputs: Inputs,
            losses: u64,
        }
        let (op, inputs) = (&call.op, Inputs::new(self, stream, &call.op, call.statistics.address()));
        let lanes = inputs.lanes(self);
        let kernel = kernel!(
            "cross_entropy.cu",
            "loss_rows",
            pack_of(&[&op.x]),
            lanes,
            op.options.softcap.is_some(),
            op.x.dtype()
        );
        let blocks = inputs.extent.rows.div_ceil(Kernel::THREADS / lanes);
        self.launch(kernel.with_reductions(), blocks, &Arguments { inputs, losses: call.losses.address() })
    }

    fn reduce(&self, stream: &Stream, call: Checked<LossReduce<'_>>) -> Result<()> {
        #[repr(C)]
        struct Arguments {
            losses: u64,
            labels: Indices,
            rows: usize,
            ignore_index: i64,
            mean: usize,
            loss: u64,
            weight: u64,
        }
        let arguments = Arguments {
            losses: call.losses.address(),
            labels: Indices::of(&call.labels),
            rows: call.labels.len(),
            ignore_index: call.options.ignore_index,
            mean: match call.options.reduction {
                Reduction::Mean => 1,
                Reduction::Sum => 0,
                other => return Err(stream.unsupported(format_args!("the reduction {}", other.name()))),
            },
            loss: call.loss.address(),
            weight: call.weight.address(),
        };
        self.launch(kernel!("cross_entropy.cu", "loss_reduce").with_reductions(), 1, &arguments)
    }

    fn gradient(&self, stream: &Stream, call: Checked<LossGradient<'_>>) -> Result<()> {
        #[repr(C)]
        struct Arguments {
            inputs: Inputs,
            dx: Rows,
            dloss: u64,
            weight: u64,
            dloss_stride: usize,
        }
        let (op, inputs) = (&call.op, Inputs::new(self, stream, &call.op, call.statistics.address()));
        let (pack, lanes, capped) = (pack_of(&[&op.x, &call.dx]), inputs.lanes(self), op.options.softcap.is_some());
        let packs: usize = if lanes == Kernel::THREADS { 4 } else { 2 };
        let kernel =
            kernel!("cross_entropy.cu", "loss_gradient", pack, lanes, packs, capped, op.x.dtype(), call.dx.dtype());
        let strips = (inputs.extent.width + pack - 1).div_ceil(packs * lanes * pack);
        let blocks = inputs.extent.rows.div_ceil(Kernel::THREADS / lanes) * strips;
        let (dloss, dloss_stride) = (call.dloss.address(), call.dloss.strides()[0]);
        self.launch(
            kernel,
            blocks,
            &Arguments { inputs, dx: Rows::of(&call.dx), dloss, weight: call.weight.pointer(), dloss_stride },
        )
    }
}
