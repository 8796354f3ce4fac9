use crate::ops::prelude::*;

impl AddKernels for Cpu {
    fn forward(&self, _: &Stream, call: Checked<AddForward<'_>>) -> Result<()> {
        let call = call.into_inner();
        parallel::elementwise([call.op.a, call.op.b], [call.y], |[a, b], [y]| vectorized!(add(a, b, y)));
        Ok(())
    }
}

#[inline(always)]
fn add<R: Register>(a: Row<'_>, b: Row<'_>, mut y: RowMut<'_>) {
    for at in steps(0..y.len()) {
        y.store(at, a.load::<R>(at) + b.load(at));
    }
}
