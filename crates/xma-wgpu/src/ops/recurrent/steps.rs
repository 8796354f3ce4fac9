//! A step copies its entries' states out of the pool, runs the scan on them, and copies the final states back.

use crate::ops::prelude::*;

const FILE: &str = "recurrent/steps";

/// `[slots, rows, width]`, with any strides. It is null if it is empty.
fn by_rows<'a>(pool: &'a Pool<'_>) -> Result<View<'a>> {
    let (states, shape) = (pool.states.view(), pool.states.shape());
    if shape.len() == 3 { Ok(states) } else { states.reshape(&[shape[0], shape[1], shape[2..].iter().product()]) }
}

impl Wgpu {
    fn over_pool<'a>(&'a self, function: &'static str, pool: &Pool<'a>, states: View<'_>) -> Launch<'a> {
        let launch = self.kernel(FILE, function).reads("slots", pool.slots).count("pool", states.shape()[0]);
        launch.count("entry_len", states.shape()[1] * states.shape()[2])
    }

    /// Sets f32 `carry` to each entry's state: zeros if it is new or has no slot.
    pub(crate) fn gather_states(&self, stream: &Stream, pool: &Pool<'_>, carry: View<'_>) -> Result<()> {
        let states = by_rows(pool)?;
        (self.over_pool("gather_states", pool, states).reads("is_new", pool.is_new))
            .reads("states", Operand::strided(states))
            .writes("carry", carry)
            .run_items(carry.len())?;
        // Apart, since a state may have no elements.
        self.over_pool("check_slots", pool, states).fault(slots_fault(stream)).run_items(pool.entries)
    }

    /// The reverse. It also zeroes the outputs `y`, `[batch, length, heads, width]`, of the entries that have no slot.
    pub(crate) fn scatter_states(&self, pool: &Pool<'_>, carry: View<'_>, y: View<'_>) -> Result<()> {
        let states = by_rows(pool)?;
        (self.over_pool("scatter_states", pool, states).reads("carry", carry))
            .writes("states", Operand::strided(states))
            .run_items(carry.len())?;
        (self.over_pool("clear_padding", pool, states).writes("y", Operand::strided(y)))
            .count("entry_rows", y.shape()[1] * y.shape()[2])
            .run_pairs_of(y)
    }

    /// `scan` takes the initial states, and sets `y` and the final states.
    fn step(
        &self,
        stream: &Stream,
        pool: &Pool<'_>,
        mut y: ViewMut<'_>,
        scan: impl FnOnce(View<'_>, ViewMut<'_>, ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let shape = [&[pool.entries], &pool.states.shape()[1..]].concat();
        let (before, mut after) =
            (Tensor::empty(stream, DType::F32, &shape)?, Tensor::empty(stream, DType::F32, &shape)?);
        self.gather_states(stream, pool, before.view())?;
        scan(before.view(), y.reborrow(), after.view_mut())?;
        let (y, shape) = (y.view(), y.shape());
        let with_heads = if shape.len() == 3 { y.reshape(&[shape[0], shape[1], 1, shape[2]])? } else { y };
        self.scatter_states(pool, after.view(), with_heads)
    }
}

impl StepKernels for Wgpu {
    fn causal_conv1d(&self, stream: &Stream, call: Checked<CausalConv1dStepForward<'_>>) -> Result<()> {
        let (op, pool, y) = call.into_inner().into_parts();
        let (kept, read, length) = (pool.states.shape()[2], op.weight.shape()[1] - 1, op.x.shape()[1]);
        self.step(stream, &pool, y, |before, y, after| {
            op.state(before.narrow(2, kept - read, read)?).forward(y).run(stream)?;
            let fresh = length.min(kept);
            let (old, new) = after.split(2, kept - fresh)?;
            CopyInto::new(before.narrow(2, fresh, kept - fresh)?, old).run(stream)?;
            CopyInto::new(op.x.narrow(1, length - fresh, fresh)?.transpose(1, 2)?, new).run(stream)
        })
    }

    fn rnn(&self, stream: &Stream, call: Checked<RnnStepForward<'_>>) -> Result<()> {
        let (op, pool, y) = call.into_inner().into_parts();
        self.step(stream, &pool, y, |before, y, after| op.state(before).forward(y).final_state(after).run(stream))
    }

    fn gru(&self, stream: &Stream, call: Checked<GruStepForward<'_>>) -> Result<()> {
        let (op, pool, y) = call.into_inner().into_parts();
        self.step(stream, &pool, y, |before, y, after| op.state(before).forward(y).final_state(after).run(stream))
    }

    fn m2rnn(&self, stream: &Stream, call: Checked<M2RnnStepForward<'_>>) -> Result<()> {
        let (op, pool, y) = call.into_inner().into_parts();
        self.step(stream, &pool, y, |before, y, after| op.state(before).forward(y).final_state(after).run(stream))
    }
}
