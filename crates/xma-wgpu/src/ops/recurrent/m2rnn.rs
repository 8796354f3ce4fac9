use super::bands::{Bands, gradient_limit};
use crate::ops::prelude::*;

const INTERVAL: usize = M2RnnShape::CHECKPOINT_INTERVAL;
/// The widest state whose backward pass takes a whole interval in one dispatch.
const WIDEST: usize = 512;
/// For m2rnn_blocks.wgsl: each padded value size, the rows of its band, and the workgroup memory that it needs.
const BLOCKED: [[usize; 3]; 4] = [[16, 32, 0], [32, 32, 20 << 10], [64, 32, 44 << 10], [64, 16, 32 << 10]];
/// Its steps in a dispatch, which bound the scratch for their parts.
const BLOCKED_STEPS: usize = 256;

struct Plan<'a> {
    gpu: &'a Wgpu,
    op: M2Rnn<'a>,
    shape: M2RnnShape,
    sequences: Sequences,
    bands: Bands,
    is_blocked: bool,
    /// The bands of a head.
    count: usize,
    /// The steps of a dispatch: whole intervals.
    steps: usize,
    step_iterations: usize,
}

impl<'a> Plan<'a> {
    fn new(gpu: &'a Wgpu, stream: &Stream, op: M2Rnn<'a>) -> Result<Self> {
        let shape = op.shape()?;
        // With few rows, most of a band and of its scratch would be padding.
        let suits = |&[side, _, bytes]: &[usize; 3]| shape.value <= side && bytes <= gpu.device.workgroup_bytes();
        let blocked = BLOCKED.into_iter().find(suits).filter(|_| shape.key > 8);
        let (is_blocked, bands) = match blocked {
            Some([side, rows, _]) => (true, Bands::of_one_weight(rows, side)),
            None => (false, Bands::new(stream, shape.key, shape.value, WIDEST, 1)?),
        };
        let step_iterations = 12 * bands.quads + bands.rows + 32;
        let steps =
            if is_blocked { BLOCKED_STEPS } else { (LOOP_BUDGET / step_iterations / INTERVAL).max(1) * INTERVAL };
        let sequences = Sequences::new(gpu, stream, op.q, op.cu_seqlens)?;
        Ok(Self {
            gpu,
            op,
            shape,
            sequences,
            bands,
            is_blocked,
            count: shape.key.div_ceil(bands.rows),
            steps,
            step_iterations,
        })
    }

    fn groups(&self) -> usize {
        self.sequences.count * self.shape.heads * self.count
    }

    fn state_shape(&self) -> [usize; 4] {
        [self.sequences.count, self.shape.heads, self.shape.key, self.shape.value]
    }

    /// For `width` numbers from each head at each step of a segment.
    fn parts_shape(&self, width: usize) -> [usize; 3] {
        [self.sequences.slots(self.steps), self.shape.heads, width]
    }

    /// Lays the weights out, and starts `carry` from `state`.
    fn begin(
        &self,
        kernel: &'static str,
        weights: View<'a>,
        carry: View<'a>,
        state: Option<View<'a>>,
    ) -> Result<Launch<'a>> {
        let (gpu, op, input) = (self.gpu, &self.op, |x| Operand::tokens(x, self.shape.heads));
        self.bands.lay_out(gpu, &[op.weight], weights)?;
        gpu.assign(state, carry)?;
        let Bands { rows, quads, .. } = self.bands;
        let launch = match self.is_blocked {
            true => (gpu
                .kernel("recurrent/m2rnn_blocks", kernel)
                .tuned(&["q", "k", "v", "dy", "checkpoints"])
                .threads(self.bands.threads() / 4)
                .reads("weights", weights))
            .constant("IS_ROUGH", (op.q.dtype() != DType::F32).into())
            .constant("IS_PADDED", (self.shape.value < 4 * quads || !self.shape.key.is_multiple_of(rows)).into())
            .constant("QUADS", quads)
            .constant("BLOCK_ROWS", rows / 4)
            .constant("OWNED", (4 * quads / rows).max(1))
            .count("heads", self.shape.heads),
            false => self.bands.describe(gpu, gpu.kernel("recurrent/m2rnn", kernel), weights),
        };
        Ok((launch.constant("INTERVAL", INTERVAL))
            .reads("q", input(op.q))
            .reads("k", input(op.k))
            .reads("v", input(op.v))
            .reads("forget", input(op.forget))
            .writes("carry", carry)
            .count("key", self.shape.key)
            .count("value", self.shape.value)
            .count("bands", self.count))
    }

    /// Runs the segments, and after each sums the parts of the results.
    fn scan(&self, launch: Launch<'_>, is_reverse: bool, results: &[(View<'_>, View<'_>)]) -> Result<()> {
        let mut segments: Vec<_> = self.sequences.segments(self.steps).collect();
        if is_reverse {
            segments.reverse();
        }
        for segment in segments {
            self.sequences.scan(&launch, segment, self.step_iterations, self.groups())?;
            results
                .iter()
                .try_for_each(|&(parts, result)| self.sequences.sum_parts(self.gpu, segment, parts, result))?;
        }
        results.iter().try_for_each(|&(_, result)| self.sequences.fill_tail(self.gpu, result))
    }
}

impl M2RnnKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<M2RnnForward<'_>>) -> Result<()> {
        let plan = Plan::new(self, stream, call.op)?;
        let M2RnnShape { heads, value, .. } = plan.shape;
        let scratch = Scratch::new(
            stream,
            [&plan.bands.weights_shape(heads), &plan.state_shape(), &plan.parts_shape(plan.count * value)],
        )?;
        let [weights, carry, parts] = scratch.views()?;
        let launch = plan.begin("forward", weights, carry, call.op.state)?;
        plan.scan(
            launch.reads("dy", None).writes("checkpoints", &call.checkpoints).writes("y_parts", parts),
            false,
            &[(parts, call.y.view())],
        )?;
        self.assign(carry, view_of(&call.final_state))
    }

    fn backward(&self, stream: &Stream, call: Checked<M2RnnBackward<'_>>) -> Result<()> {
        let plan = Plan::new(self, stream, call.op)?;
        let (M2RnnShape { heads, key, value, .. }, bands) = (plan.shape, plan.bands);
        let shares = (bands.rows / (4 * bands.quads)).max(1);
        let (of_rows, recalled) = (plan.parts_shape(key), plan.sequences.slots(INTERVAL));
        let states = recalled * heads * plan.count * 4 * bands.threads();
        let mut shapes: [&[usize]; 8] = [
            &[states],
            &bands.weights_shape(heads),
            &plan.state_shape(),
            &of_rows,
            &of_rows,
            &plan.parts_shape(if plan.is_blocked { bands.quads * plan.count } else { key }),
            &plan.parts_shape(plan.count * value),
            &[if call.dweight.is_some() { plan.groups() * shares } else { 0 }, value * value],
        ];
        // With wide values it is quicker to keep each step's candidate beside its state than to compute it again.
        let has_room = Scratch::elements(shapes) + states <= self.most_bound_bytes(4) / 4;
        let kept = 1 + usize::from(plan.is_blocked && value > 32 && has_room);
        let history_shape = [kept * states];
        shapes[0] = &history_shape;
        let scratch = Scratch::new(stream, shapes)?;
        let [history, weights, carry, dq, dk, dforget, dv, dweight] = scratch.views()?;
        self.zero(dweight)?;
        let launch = (plan.begin("backward", weights, carry, call.dfinal_state)?.constant("SHARES", shares))
            .constant("KEPT", kept)
            .reads("dy", Operand::strided(call.dy))
            .reads("checkpoints", call.checkpoints)
            .writes("history", history)
            .writes("dq_parts", dq)
            .writes("dk_parts", dk)
            .writes("dv_parts", dv)
            .writes("dforget_parts", dforget)
            .writes("dweight_parts", dweight)
            .flag("history_is_by_tokens", recalled == plan.sequences.tokens)
            .float("limit", gradient_limit(call.op.gradient_clipping));
        let results = [(dq, &call.dq), (dk, &call.dk), (dv, &call.dv), (dforget, &call.dforget)];
        plan.scan(launch, true, &results.map(|(parts, result)| (parts, result.view())))?;
        if let Some(sum) = view_of(&call.dweight) {
            self.add_up(stream, dweight, sum, call.dweight_write)?;
        }
        self.assign(carry, view_of(&call.dstate))
    }
}
