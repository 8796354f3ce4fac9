//! A counting sort on one thread: there are few choices beside the rows that they move.

use crate::ops::prelude::*;

impl SortByExpertKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<SortByExpertForward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let experts = Row::of(call.op.experts);
        let [order, places, offsets] =
            [call.order, call.places, call.offsets].map(|view| RowMut::of(view).into_elements::<i32>());
        let count = offsets.len() - 1;
        let key = |choice| experts.index_below(choice, count).unwrap_or(count);
        offsets.fill(0);
        (0..experts.len()).for_each(|choice| offsets[key(choice)] += 1);
        if offsets[count] > 0 {
            self.raise(Route::fault(stream));
        }
        (1..=count).for_each(|expert| offsets[expert] += offsets[expert - 1]);
        // Each run fills from its end, which leaves its offset at its start.
        for choice in (0..experts.len()).rev() {
            let next = &mut offsets[key(choice)];
            *next -= 1;
            (order[*next as usize], places[choice]) = (choice as i32, *next);
        }
        Ok(())
    }
}
