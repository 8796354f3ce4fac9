use crate::ops::loss::logits::Logits;
use crate::ops::prelude::*;
use crate::rows::RowPlan;

const FILE: &str = "loss/cross_entropy.cu";

#[repr(C)]
pub struct Arguments {
    extent: Extent,
    rows: [Rows; 2],
    labels: Indices,
    ignore_index: i64,
    fault: FaultArgument,
    statistics: u64,
    pub losses: u64,
    pub dloss: u64,
    pub dloss_stride: usize,
    weight: u64,
    gradient_scale: f32,
    smoothing: f32,
    z_loss: f32,
    logits: Logits,
}

impl Arguments {
    fn new(gpu: &Gpu, stream: &Stream, op: &CrossEntropy<'_>, dx: &dyn Operand) -> Self {
        let (extent, rows) = (Extent::of(&op.x), [Rows::of(&op.x), Rows::of(dx)]);
        Self { rows, ..Self::of_rows(gpu, stream, extent.width, op.labels, &op.options) }
    }

    /// With no logits yet.
    pub fn of_rows(gpu: &Gpu, stream: &Stream, classes: usize, labels: View<'_>, options: &LossOptions) -> Self {
        Self {
            extent: Extent { rows: labels.len(), width: classes },
            rows: Default::default(),
            labels: Indices::of(&labels),
            ignore_index: options.ignore_index,
            fault: gpu.driver.faults().argument(LossOptions::fault(stream)),
            statistics: 0,
            losses: 0,
            dloss: 0,
            dloss_stride: 0,
            weight: 0,
            gradient_scale: 1.0,
            smoothing: options.label_smoothing,
            z_loss: options.z_loss,
            logits: Logits::new(options.multiplier, options.softcap),
        }
    }
}

fn kernel_of(gpu: &Gpu, plan: &RowPlan, name: &'static str, op: &CrossEntropy<'_>, dx: Option<DType>) -> Kernel {
    let kind = Logits::new(op.options.multiplier, op.options.softcap).kind();
    plan.kernel(gpu, FILE, name, &[kind.into(), op.x.dtype().into(), dx.into()], if plan.held > 4 { 768 } else { 1024 })
}

impl CrossEntropyKernels for Gpu {
    fn rows(&self, stream: &Stream, call: Checked<LossRows<'_>>) -> Result<()> {
        let (op, plan) = (&call.op, RowPlan::streaming(&call.op.x, &[&call.op.x], 4));
        let (statistics, losses) = (call.statistics.address(), call.losses.address());
        let arguments = Arguments { statistics, losses, ..Arguments::new(self, stream, op, &ABSENT) };
        self.launch(kernel_of(self, &plan, "loss_rows", op, None), plan.groups(self), &arguments)
    }

    fn one_pass(&self, stream: &Stream, call: Checked<LossOnePass<'_>>) -> Result<()> {
        let (op, plan) = (&call.op, RowPlan::holding(self, &call.op.x, &[&call.op.x, &call.dx], 8));
        let (losses, weight, gradient_scale) = (call.losses.address(), call.weight.address(), call.gradient_scale);
        let arguments = Arguments { losses, weight, gradient_scale, ..Arguments::new(self, stream, op, &call.dx) };
        self.launch(kernel_of(self, &plan, "loss_rows", op, call.dx.element()), plan.groups(self), &arguments)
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
        self.launch(kernel!(FILE, "loss_reduce").with_reductions(), 1, &arguments)
    }

    fn gradient(&self, stream: &Stream, call: Checked<LossGradient<'_>>) -> Result<()> {
        let (op, plan) = (&call.op, RowPlan::streaming(&call.op.x, &[&call.op.x, &call.dx], 4));
        let (statistics, weight) = (call.statistics.address(), call.weight.pointer());
        let (dloss, dloss_stride) = (call.dloss.address(), call.dloss.strides()[0]);
        let arguments =
            Arguments { statistics, dloss, dloss_stride, weight, ..Arguments::new(self, stream, op, &call.dx) };
        let parts = plan.packs().div_ceil(plan.held * plan.lanes);
        self.launch(
            kernel_of(self, &plan, "loss_gradient", op, call.dx.element()),
            plan.groups(self) * parts,
            &arguments,
        )
    }
}
