use crate::ops::prelude::*;

impl DispatchTokensKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<DispatchTokensForward<'_>>) -> Result<()> {
        let DispatchTokensForward { op, y, .. } = call.into_inner();
        let (x, order, weights, y) = (Rows::new(op.x), Row::of(op.order), op.weights.map(Row::of), RowsMut::new(y));
        parallel::items(order.len(), x.width(), |place| {
            // SAFETY: each item has its own row.
            let mut y = unsafe { y.row(place) };
            let Some(choice) = order.index_below(place, order.len()) else {
                self.raise(DispatchTokens::fault(stream));
                return y.fill(f32::NAN);
            };
            y.assign_scaled(x.row(choice / op.top_k), weights.map_or(1.0, |weights| weights.get(choice)), Write::Set);
        });
        Ok(())
    }
}
