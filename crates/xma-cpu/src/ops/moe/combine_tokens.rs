use crate::ops::prelude::*;
use crate::sum::dot;

impl Cpu {
    /// The row that holds a choice. A bad place raises the fault.
    fn chosen_row<'a>(&self, stream: &Stream, x: &Rows<'a>, places: Row<'_>, choice: usize) -> Option<Row<'a>> {
        let place = places.index_below(choice, x.count());
        if place.is_none() {
            self.raise(CombineTokens::fault(stream));
        }
        place.map(|place| x.row(place))
    }
}

impl CombineTokensKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<CombineTokensForward<'_>>) -> Result<()> {
        let CombineTokensForward { op, y, .. } = call.into_inner();
        let (x, places, weights, y) = (Rows::new(op.x), Row::of(op.places), op.weights.map(Row::of), RowsMut::new(y));
        let top_k = op.places.shape()[1];
        parallel::items_with_scratch(stream, places.len() / top_k, top_k * x.width(), x.width(), |token, scratch| {
            let mut sum = RowMut::from(scratch);
            for choice in piece(token, top_k, places.len()) {
                let write = if choice == token * top_k { Write::Set } else { Write::Add };
                match self.chosen_row(stream, &x, places, choice) {
                    Some(row) => sum.assign_scaled(row, weights.map_or(1.0, |weights| weights.get(choice)), write),
                    None => sum.fill(f32::NAN),
                }
            }
            // SAFETY: each item has its own row.
            unsafe { y.row(token) }.assign(sum.as_row(), Write::Set);
        })
    }

    fn backward(&self, stream: &Stream, call: Checked<CombineTokensBackward<'_>>) -> Result<()> {
        let CombineTokensBackward { op, dy, dweights, .. } = call.into_inner();
        let (x, places, dy, top_k) = (Rows::new(op.x), Row::of(op.places), Rows::new(dy), op.places.shape()[1]);
        let dweights = RowsMut::flat(dweights.expect("core promises it"));
        parallel::items(places.len(), x.width(), |choice| {
            let product =
                self.chosen_row(stream, &x, places, choice).map(|row| vectorized!(dot(row, dy.row(choice / top_k))));
            // SAFETY: each item has its own element.
            unsafe { dweights.part(choice..choice + 1) }.set(0, product.unwrap_or(f64::NAN) as f32);
        });
        Ok(())
    }
}
