use super::prelude::*;
use super::sum_rows::sum_rows;
use crate::arguments::is_regular;

#[repr(C)]
struct Inputs {
    extent: Extent,
    x: Rows,
    residual: Rows,
    weight: u64,
    rstd: u64,
    eps: f32,
    multiplier: f32,
    weight_offset: f32,
    x_multiplier: f32,
}

#[repr(C)]
struct ForwardArguments {
    inputs: Inputs,
    rows: [Rows; 2],
}

#[repr(C)]
struct BackwardArguments {
    inputs: Inputs,
    rows: [Rows; 4],
    dweight_parts: u64,
}

impl Inputs {
    fn new(op: &RmsNorm<'_>, rstd: &dyn Operand, x_is_sum: bool) -> Self {
        Self {
            extent: Extent::of(&op.x),
            x: Rows::of(&op.x),
            residual: Rows::of(&op.residual),
            weight: op.weight.pointer(),
            rstd: rstd.pointer(),
            eps: op.eps,
            multiplier: op.multiplier,
            weight_offset: op.weight_offset,
            x_multiplier: if x_is_sum { 1.0 } else { op.multiplier },
        }
    }
}

/// `RowPlan` of rmsnorm.cu.
struct RowPlan {
    pack: usize,
    lanes: usize,
    held: usize,
    regular: bool,
    threads: usize,
}

impl RowPlan {
    /// Gives a thread up to `most_held` packs, which is what its registers take, but a row at least 128 bytes at a time.
    fn new(gpu: &Gpu, width: usize, operands: &[&dyn Operand], most_held: usize) -> Self {
        let pack = pack_of(operands);
        let packs = width.div_ceil(pack);
        let lanes = packs.div_ceil(most_held).max(packs.min(8)).next_power_of_two().min(1024);
        let held = Some(packs.div_ceil(lanes)).filter(|&held| held <= most_held).unwrap_or(0);
        let threads = if lanes > gpu.wave() { lanes } else { Kernel::THREADS };
        Self { pack, lanes, held, regular: is_regular(operands, pack), threads }
    }

    fn rows_per_block(&self) -> usize {
        self.threads / self.lanes
    }
}

impl RmsNormKernels for Gpu {
    fn forward(&self, _: &Stream, call: Checked<RmsNormForward<'_>>) -> Result<()> {
        let (op, inputs) = (&call.op, Inputs::new(&call.op, &call.rstd, false));
        let operands: [&dyn Operand; 5] = [&op.x, &op.residual, &op.weight, &call.y, &call.sum];
        let most_held = if op.residual.is_some() { 2 } else { 4 };
        let plan @ RowPlan { pack, lanes, held, regular, threads } =
            RowPlan::new(self, inputs.extent.width, &operands, most_held);
        let [x, residual, weight, y, sum] = operands.map(Operand::element);
        let kernel = kernel!("rmsnorm.cu", "rmsnorm_forward", pack, lanes, held, x, residual, weight, y, sum);
        let blocks = inputs.extent.rows.div_ceil(plan.rows_per_block());
        let arguments = ForwardArguments { inputs, rows: [Rows::of(&call.y), Rows::of(&call.sum)] };
        self.launch(
            kernel.with_regular(regular).with_threads(threads).with_resident_blocks(1024 / threads).with_reductions(),
            blocks,
            &arguments,
        )
    }

    fn backward(&self, stream: &Stream, call: Checked<RmsNormBackward<'_>>) -> Result<()> {
        let (op, inputs) = (&call.op, Inputs::new(&call.op, &call.rstd, call.x_is_sum));
        let operands: [&dyn Operand; 7] =
            [&op.x, &op.residual, &op.weight, &call.dy, &call.dsum, &call.dx, &call.dresidual];
        let Extent { rows, width } = inputs.extent;
        let plan @ RowPlan { pack, lanes, held, regular, threads } = RowPlan::new(self, width, &operands, 2);
        let [x, residual, weight, dy, dsum, dx, dresidual] = operands.map(Operand::element);
        let kernel =
            kernel!("rmsnorm.cu", "rmsnorm_backward", pack, lanes, held, x, residual, weight, dy, dsum, dx, dresidual);
        let resident = (768 / threads).max(1);

        // Each block sums dweight over its rows, so the grid is only what fills the device, unless that makes a long sum.
        let groups = rows.div_ceil(plan.rows_per_block());
        let filling = (self.limits.processors * resident) * groups.div_ceil(self.limits.processors * resident * 512);
        let blocks = if call.dweight.is_some() { groups.min(filling) } else { groups }.min(self.limits.blocks);
        let parts = Tensor::empty(
            stream,
            DType::F32,
            &[if call.dweight.is_some() { blocks * plan.rows_per_block() } else { 0 }, width],
        )?;
        let rows = [3, 4, 5, 6].map(|operand| Rows::of(operands[operand]));
        let arguments = BackwardArguments { inputs, rows, dweight_parts: parts.view().address() };
        self.launch(
            kernel.with_regular(regular).with_threads(threads).with_resident_blocks(resident).with_reductions(),
            blocks,
            &arguments,
        )?;
        call.dweight
            .as_ref()
            .map_or(Ok(()), |dweight| sum_rows(self, stream, parts.view(), dweight.view(), call.dweight_write))
    }
}
