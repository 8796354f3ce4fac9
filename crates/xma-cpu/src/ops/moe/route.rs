use crate::ops::norm::softmax::{gradient, softmax};
use crate::ops::prelude::*;

impl RouteKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<RouteForward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let (logits, top_k) = (Rows::new(call.op.logits), call.op.top_k);
        let (experts, weights) = (RowsMut::new(call.experts), RowsMut::new(call.weights));
        let lengths = [padded(logits.width()), padded(top_k), padded(top_k)];
        parallel::items_with_scratch(stream, logits.count(), logits.width(), lengths.iter().sum(), |token, scratch| {
            // SAFETY: each item has its own rows.
            let ([all, best, scratch], (experts, weights)) =
                (split(scratch, lengths), unsafe { (experts.row(token), weights.row(token)) });
            RowMut::from(&mut *all).assign(logits.row(token), Write::Set);
            choose(&all[..logits.width()], &mut best[..top_k], experts.into_elements());
            softmax(Row::from(&best[..top_k]), 1.0, scratch, weights);
        })
    }

    fn backward(&self, stream: &Stream, call: Checked<RouteBackward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let ([logits, experts, dweights], top_k) =
            ([call.op.logits, call.experts, call.dweights].map(Rows::new), call.op.top_k);
        let (dlogits, lengths) = (RowsMut::new(call.dlogits), [padded(top_k); 3]);
        parallel::items_with_scratch(stream, logits.count(), logits.width(), lengths.iter().sum(), |token, scratch| {
            // SAFETY: each item has its own row.
            let ([best, weights, scratch], mut dlogits) = (split(scratch, lengths), unsafe { dlogits.row(token) });
            let chosen = || (0..top_k).map(|choice| experts.row(token).index_below(choice, logits.width()));
            if chosen().any(|expert| expert.is_none()) {
                self.raise(Route::fault(stream));
                return dlogits.fill(f32::NAN);
            }
            chosen().flatten().zip(&mut *best).for_each(|(expert, logit)| *logit = logits.row(token).get(expert));
            softmax(Row::from(&best[..top_k]), 1.0, scratch, RowMut::from(&mut weights[..top_k]));
            gradient(Row::from(&weights[..top_k]), dweights.row(token), 1.0, RowMut::from(&mut best[..top_k]));
            dlogits.fill(0.0);
            chosen().flatten().zip(best).for_each(|(expert, gradient)| dlogits.set(expert, *gradient));
        })
    }
}

/// Keeps the best so far in order. A logit passes only those that it beats, so ties go to the lower index.
fn choose(logits: &[f32], best: &mut [f32], experts: &mut [i32]) {
    for (expert, &logit) in logits.iter().enumerate() {
        let mut place = expert.min(best.len());
        while place > 0 && (logit > best[place - 1] || (logit.is_nan() && !best[place - 1].is_nan())) {
            if place < best.len() {
                (best[place], experts[place]) = (best[place - 1], experts[place - 1]);
            }
            place -= 1;
        }
        if place < best.len() {
            (best[place], experts[place]) = (logit, expert as i32);
        }
    }
}
