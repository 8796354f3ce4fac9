use super::activation::Function;
use crate::ops::prelude::*;

impl SwigluKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<SwigluForward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let function = Function::of(stream, call.op.activation)?;
        parallel::elementwise([call.op.gate, call.op.up], [call.y], |[gate, up], [y]| {
            forward(function, gate, Some(up), y);
        });
        Ok(())
    }

    fn backward(&self, stream: &Stream, call: Checked<SwigluBackward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let function = Function::of(stream, call.op.activation)?;
        let inputs = [call.op.gate, call.op.up, call.dy];
        parallel::elementwise(inputs, [call.dgate, call.dup], |[gate, up, dy], [dgate, dup]| {
            backward(function, (gate, Some(up)), dy, (dgate, Some(dup)));
        });
        Ok(())
    }

    fn interleaved_forward(&self, stream: &Stream, call: Checked<SwigluPackedForward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let function = Function::of(stream, call.op.activation)?;
        parallel::elementwise([call.op.x], [call.y], |[x], [y]| forward(function, x, None, y));
        Ok(())
    }

    fn interleaved_backward(&self, stream: &Stream, call: Checked<SwigluPackedBackward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let function = Function::of(stream, call.op.activation)?;
        parallel::elementwise([call.op.x, call.dy], [call.dx], |[x, dy], [dx]| {
            backward(function, (x, None), dy, (dx, None));
        });
        Ok(())
    }
}

/// Without a second row, the first alternates gate and up.
#[inline(always)]
fn gate_and_up<R: Register>(first: Row<'_>, second: Option<Row<'_>>, at: At) -> (Vector<R>, Vector<R>) {
    match second {
        Some(up) => (first.load(at), up.load(at)),
        None => first.load(at.moved_to(2 * at.index)).unzip(first.load(at.moved_to(2 * at.index + LANES))),
    }
}

fn forward(function: Function, first: Row<'_>, second: Option<Row<'_>>, y: RowMut<'_>) {
    #[inline(always)]
    fn kernel<R: Register>(function: Function, first: Row<'_>, second: Option<Row<'_>>, mut y: RowMut<'_>) {
        sweep!(0..y.len(), [first, second, y], |at| {
            let (gate, up) = gate_and_up::<R>(first, second, at);
            y.store(at, function.value_and_slope(gate).0 * up);
        });
    }
    vectorized!(kernel(function, first, second, y));
}

type Halves<T> = (T, Option<T>);

fn backward(function: Function, x: Halves<Row<'_>>, dy: Row<'_>, dx: Halves<RowMut<'_>>) {
    #[inline(always)]
    fn kernel<R: Register>(function: Function, x: Halves<Row<'_>>, dy: Row<'_>, mut dx: Halves<RowMut<'_>>) {
        sweep!(0..dy.len(), [x.0, x.1, dy, dx.0, dx.1], |at| {
            let ((gate, up), dy) = (gate_and_up::<R>(x.0, x.1, at), dy.load(at));
            let (value, slope) = function.value_and_slope(gate);
            // The slope goes first: where it is 0, `up · dy` may overflow.
            let (dgate, dup) = (slope * up * dy, value * dy);
            if let Some(second) = &mut dx.1 {
                dx.0.store(at, dgate);
                second.store(at, dup);
            } else {
                let (low, high) = dgate.zip(dup);
                dx.0.store(at.moved_to(2 * at.index), low);
                dx.0.store(at.moved_to(2 * at.index + LANES), high);
            }
        });
    }
    vectorized!(kernel(function, x, dy, dx));
}
