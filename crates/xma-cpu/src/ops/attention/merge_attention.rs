use crate::ops::prelude::*;

impl MergeAttentionKernels for Cpu {
    fn merge(&self, _: &Stream, call: Checked<MergeAttention<'_>>) -> Result<()> {
        let MergeAttention { part_y, part_lse, y, lse, .. } = call.into_inner();
        let (part_y, part_lse, y, lse) = (Rows::new(part_y), Row::of(part_lse), RowsMut::new(y), RowsMut::flat(lse));
        parallel::items(part_y.count(), part_y.width(), |row| {
            // SAFETY: each item has its own row of both.
            let (y, mut lse) = unsafe { (y.row(row), lse.part(row..row + 1)) };
            let both = [lse.as_row().get(0), part_lse.get(row)];
            let largest = both.into_iter().fold(f32::MIN, f32::max);
            let weights = both.map(|lse| (lse - largest).exp());
            let sum = weights[0] + weights[1];
            lse.set(0, largest + sum.ln());
            vectorized!(mix(y, part_y.row(row), weights.map(|weight| if sum == 0.0 { 0.0 } else { weight / sum })));
        });
        Ok(())
    }
}

#[inline(always)]
fn mix<R: Register>(mut y: RowMut<'_>, part: Row<'_>, [kept, added]: [f32; 2]) {
    for at in steps(0..y.len()) {
        let mixed = y.as_row().load::<R>(at).mul_add(kept, part.load::<R>(at) * added);
        y.store(at, mixed);
    }
}
