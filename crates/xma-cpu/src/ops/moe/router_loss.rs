use crate::ops::norm::softmax::softmax;
use crate::ops::prelude::*;

impl RouterLossKernels for Cpu {
    fn mark(&self, _: &Stream, call: Checked<RouterLossMarks<'_>>) -> Result<()> {
        let RouterLossMarks { choices, experts, is_routed, .. } = call.into_inner();
        let (choices, is_routed) = (Rows::new(choices), RowsMut::new(is_routed));
        // SAFETY: nothing else takes the one row.
        let marks: &mut [i32] = unsafe { is_routed.row(0) }.into_elements();
        for (token, mark) in marks.iter_mut().enumerate() {
            let row = choices.row(token);
            *mark = (0..choices.width()).any(|choice| row.index_below(choice, experts).is_some()).into();
        }
        Ok(())
    }

    fn rows(&self, stream: &Stream, call: Checked<RouterLossRows<'_>>) -> Result<()> {
        let call = call.into_inner();
        let (logits, counts, out) =
            (Rows::new(call.logits), Row::of(call.counts).elements::<i64>(), RowsMut::new(call.out));
        let is_routed = Row::of(call.is_routed).elements::<i32>();
        let z_scale = (Row::of(call.routed).elements::<i64>()[0] as f64).recip();
        let balance_scale = z_scale * counts.len() as f64 / counts.iter().sum::<i64>() as f64;
        let lengths = [padded(counts.len()); 2];
        let dlosses = call.dlosses.map(|dlosses| [0, 1].map(|loss| f64::from(Row::of(dlosses).get(loss))));
        parallel::items_with_scratch(stream, logits.count(), counts.len(), lengths.iter().sum(), |token, scratch| {
            // SAFETY: each item has its own row.
            let ([shares, scratch], mut out) = (split(scratch, lengths), unsafe { out.row(token) });
            if is_routed[token] == 0 {
                return out.fill(0.0);
            }
            let log_sum = softmax(logits.row(token), 1.0, scratch, RowMut::from(&mut shares[..counts.len()]));
            let total: f64 = shares[..counts.len()].iter().copied().map(f64::from).sum();
            // Dividing by the rounded shares' own sum keeps their rounding out of the differences below.
            let load = counts.iter().zip(&*shares).map(|(&count, &share)| count as f64 * f64::from(share)).sum::<f64>()
                / total.max(f64::MIN_POSITIVE);
            let Some([dbalance, dz]) = dlosses else {
                return out
                    .assign(&[(balance_scale * load) as f32, (z_scale * log_sum * log_sum) as f32][..], Write::Set);
            };
            for (share, &count) in shares.iter_mut().zip(counts) {
                let slope = dbalance * balance_scale * (count as f64 - load) + dz * z_scale * 2.0 * log_sum;
                *share = (f64::from(*share) * slope) as f32;
            }
            out.assign(&shares[..counts.len()], Write::Set);
        })
    }
}
