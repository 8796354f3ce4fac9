use crate::kernel::Parameter;
use crate::ops::basic::sum_rows::sum_rows;
use crate::ops::prelude::*;
use crate::rows::RowPlan;

use_kernel!("norm/rmsnorm.cuh": RmsNormInputs, IN_GROUPS, LESS_MEAN, SILU_GATE, SIGMOID_GATE, GATE_BEFORE_NORM);
use_kernel!("norm/rmsnorm.cuh": F32_BIAS, F16_BIAS, BF16_BIAS);
use_kernel!("norm/rmsnorm.cu": RmsNormForwardArguments, RmsNormBackwardArguments);

/// What both passes' plans share. A kernel's row is one group of the op's.
struct Norm<'o, 'a> {
    gpu: &'o Gpu,
    op: &'o RmsNorm<'a>,
    groups: usize,
    width: usize,
}

impl<'o, 'a> Norm<'o, 'a> {
    fn new(gpu: &'o Gpu, op: &'o RmsNorm<'a>) -> Self {
        let (groups, width) = op.groups();
        Self { gpu, op, groups, width }
    }

    /// The columns of the first group. If those are regular, so are the others.
    fn first_group<'v>(&self, view: View<'v>) -> Result<View<'v>> {
        if self.groups == 1 { Ok(view) } else { view.narrow(view.shape().len() - 1, 0, self.width) }
    }

    /// Plans for `x` and the operands, of which `gates` need aligned rows but not evenly spaced ones.
    fn plan(
        &self,
        operands: &[&dyn Operand],
        gates: [&dyn Operand; 2],
        plan: impl FnOnce(&View<'_>, &[&dyn Operand]) -> (RowPlan, usize),
    ) -> Result<(RowPlan, usize)> {
        let x = self.first_group(self.op.x)?;
        let gate = gates[0].get().map(first_of_aligned_rows).transpose()?;
        let dgate = gates[1].get().map(first_of_aligned_rows).transpose()?;
        let others: [&dyn Operand; 3] = [&x, &gate, &dgate];
        Ok(plan(&x, &[operands, &others].concat()))
    }

    fn is_plain(&self) -> bool {
        self.op.gate.is_none() && self.op.bias.is_none() && !self.op.centered
    }

    /// The template arguments after the plan's own: the options, and then the operands' types.
    fn parameters(&self, operands: &[&dyn Operand]) -> Vec<Parameter> {
        let (op, bias) = (self.op, self.op.bias.element());
        let options = [
            (IN_GROUPS, self.groups > 1),
            (LESS_MEAN, op.centered),
            (SILU_GATE, op.gate.is_some() && op.activation == Activation::Silu),
            (SIGMOID_GATE, op.gate.is_some() && op.activation == Activation::Sigmoid),
            (GATE_BEFORE_NORM, op.gates_first()),
            (F32_BIAS, bias == Some(DType::F32)),
            (F16_BIAS, bias == Some(DType::F16)),
            (BF16_BIAS, bias == Some(DType::BF16)),
        ];
        let options: usize = options.into_iter().filter_map(|(bit, is_set)| is_set.then_some(bit)).sum();
        let inputs: [&dyn Operand; 3] = [&op.x, &op.gate.or(op.residual), &op.weight];
        let types = inputs.iter().chain(operands).map(|operand| operand.element().into());
        std::iter::once(options.into()).chain(types).collect()
    }

    /// The groups of one launch, and the most blocks, or clusters, that each of them can have.
    fn grid(&self, plan: &RowPlan) -> (usize, usize) {
        let most = self.gpu.limits.blocks / plan.cluster;
        let launched = self.groups.min(most);
        (launched, plan.groups(self.gpu).min(most / launched))
    }

    /// Gives each group `seats` blocks or clusters. It takes several launches only if the grid cannot hold the groups.
    fn launch<A: KernelStruct>(
        &self,
        plan: &RowPlan,
        kernel: Kernel,
        seats: usize,
        rstd: &dyn Operand,
        arguments: impl Fn(RmsNormInputs) -> A,
    ) -> Result<()> {
        let (op, (at_once, _)) = (self.op, self.grid(plan));
        (0..self.groups).step_by(at_once).try_for_each(|first_group| {
            let launched_groups = at_once.min(self.groups - first_group);
            let inputs = RmsNormInputs {
                extent: plan.extent,
                x: Rows::of(&op.x),
                residual: Rows::of(&op.residual),
                gate: Rows::of(&op.gate),
                weight: op.weight.pointer(),
                bias: op.bias.pointer(),
                rstd: rstd.pointer(),
                groups: self.groups,
                first_group,
                launched_groups,
                eps: op.eps,
                multiplier: op.multiplier,
                weight_offset: op.weight_offset,
                x_multiplier: op.multiplier,
            };
            self.gpu.launch(kernel, seats * launched_groups, &arguments(inputs))
        })
    }
}

/// The first row stands for all, if each starts a whole number of packs after it.
fn first_of_aligned_rows(view: View<'_>) -> Result<View<'_>> {
    const LONGEST_PACK: usize = 8;
    let leading = view.shape().len() - 1;
    if (0..leading).any(|axis| view.shape()[axis] > 1 && !view.strides()[axis].is_multiple_of(LONGEST_PACK)) {
        return Ok(view);
    }
    (0..leading).try_fold(view, |view, _| view.select(0, 0))
}

impl RmsNormKernels for Gpu {
    fn forward(&self, _: &Stream, call: Checked<RmsNormForward<'_>>) -> Result<()> {
        let (op, norm) = (&call.op, Norm::new(self, &call.op));
        let operands: [&dyn Operand; 6] = [&op.x, &op.residual, &op.weight, &op.bias, &call.y, &call.sum];
        let (plan, resident_threads) = norm.plan(&operands, [&op.gate, &ABSENT], |x, operands| {
            let has_one_input = op.residual.is_none() && op.gate.is_none();
            // Only where that saves a cluster, or halves it: shorter rows gain nothing.
            let many = RowPlan::holding_many(self, x, operands, 8 * Kernel::THREADS);
            if let Some(plan) = many.filter(|_| has_one_input && norm.is_plain()) {
                return (plan, 1024);
            }
            let held = if has_one_input { RowPlan::usual_held(x) } else { 2 };
            let plan = RowPlan::holding(self, x, operands, held);
            let has_narrow_weight = op.weight.is_none_or(|weight| weight.dtype().size() <= op.x.dtype().size());
            let only_gates_last = op.bias.is_none() && !op.centered && !op.gates_first() && has_narrow_weight;
            let fits_48_registers = plan.held < 4 && (norm.is_plain() || only_gates_last);
            (plan, if fits_48_registers { 1280 } else { 1024 })
        })?;
        let parameters = norm.parameters(&[&call.y, &call.sum]);
        let kernel = plan.kernel(self, "norm/rmsnorm.cu", "rmsnorm_forward", &parameters, resident_threads);
        let kernel = kernel.overlapping().with_own_carveout(true);
        let (y, sum, (_, seats)) = (Rows::of(&call.y), Rows::of(&call.sum), norm.grid(&plan));
        norm.launch(&plan, kernel, seats, &call.rstd, |inputs| RmsNormForwardArguments { inputs, y, sum })
    }

    fn backward(&self, stream: &Stream, call: Checked<RmsNormBackward<'_>>) -> Result<()> {
        const MOST_ROWS_EACH: usize = 512;
        let (op, norm) = (&call.op, Norm::new(self, &call.op));
        let operands: [&dyn Operand; 8] =
            [&op.x, &op.residual, &op.weight, &op.bias, &call.dy, &call.dsum, &call.dx, &call.dresidual];
        let (plan, resident_threads) = norm.plan(&operands, [&op.gate, &call.dgate], |x, operands| {
            let two = RowPlan::holding(self, x, operands, 2);
            let three = two.holding_up_to(self, 3);
            // Between two powers of two, a third pack halves a block that would be up to half idle.
            let is_tighter = three.lanes < two.lanes && three.rows_at_once(self) == 1 && two.cluster == 1;
            let has_two_inputs = op.residual.is_none() && call.dsum.is_none() && norm.is_plain();
            let plan = if is_tighter && has_two_inputs { three } else { two };
            // More threads than these only scatter the accesses to memory, or leave a gate too few registers.
            let resident_threads = match (plan.rows_at_once(self), plan.cluster) {
                (2.., _) => 512,
                _ if op.gate.is_some() => 512,
                (_, cluster) if has_two_inputs && (cluster > 1 || plan.lanes == 512) => 1024,
                _ => 768,
            };
            (plan, resident_threads)
        })?;
        let parameters = norm.parameters(&[&call.dy, &call.dsum, &call.dx, &call.dresidual]);
        let kernel = plan.kernel(self, "norm/rmsnorm.cu", "rmsnorm_backward", &parameters, resident_threads);
        // Only a short call gains by an early start, and long rows lose by it.
        let is_short = plan.cluster == 1 && op.x.len() <= 1 << 22;
        let kernel = if is_short { kernel.overlapping().with_own_carveout(true) } else { kernel };

        // Each block sums dweight over its rows, so the grid is only what fills the device, unless that makes a long sum.
        // A cluster must lie within one group of multiprocessors, which leaves some places empty.
        let places = self.limits.processors * (resident_threads / plan.threads(self)).max(1);
        let (launched, mut seats) = norm.grid(&plan);
        let filling = (if plan.cluster > 1 { places * 7 / 8 / plan.cluster } else { places } / launched).max(1);
        let sums = [(&call.dweight, call.dweight_write), (&call.dbias, call.dbias_write)];
        if sums.iter().any(|(sum, _)| sum.is_some()) {
            seats = seats.min(filling * seats.div_ceil(filling * MOST_ROWS_EACH));
        }
        let parts_of = |sum: &dyn Operand| sum.get().map(|sum| Tensor::empty(stream, DType::F32, &[seats, sum.len()]));
        let parts = [parts_of(&call.dweight).transpose()?, parts_of(&call.dbias).transpose()?];
        let [dweight_parts, dbias_parts] = parts.each_ref().map(|parts| parts.as_ref().map(Tensor::view).pointer());
        norm.launch(&plan, kernel, seats, &call.rstd, |inputs| RmsNormBackwardArguments {
            inputs: RmsNormInputs { x_multiplier: if call.x_is_sum { 1.0 } else { op.multiplier }, ..inputs },
            dy: Rows::of(&call.dy),
            dsum: Rows::of(&call.dsum),
            dx: Rows::of(&call.dx),
            dresidual: Rows::of(&call.dresidual),
            dgate: Rows::of(&call.dgate),
            dweight_parts,
            dbias_parts,
        })?;
        for (parts, (sum, write)) in parts.iter().zip(sums) {
            if let Some((parts, sum)) = parts.as_ref().zip(sum.get()) {
                sum_rows(self, stream, parts.view(), sum, write)?;
            }
        }
        Ok(())
    }
}
