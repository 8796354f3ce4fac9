use xma_core::f8e4m3;

use crate::ops::prelude::*;

impl AppendKvKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<AppendKvForward<'_>>) -> Result<()> {
        let AppendKvForward { op, cache, .. } = call.into_inner();
        let (shape, slots) = (cache.k_cache.shape(), Row::of(op.slots));
        let (capacity, heads, dim) = (shape[0] * shape[1], shape[2], shape[3]);
        if (0..slots.len()).any(|token| slots.index(token) >= capacity as i64) {
            self.raise(AppendKv::fault(stream));
        }
        for (x, cache, scales) in [(op.k, cache.k_cache, cache.k_scale), (op.v, cache.v_cache, cache.v_scale)] {
            let (x, cache) = (Rows::new(x), RowsMut::new(cache));
            // Tokens are not shared out, since two may name one slot.
            parallel::items(heads, slots.len() * dim, |head| {
                let scale = scales.map_or(1.0, |scales| Row::of(scales).get(head));
                for token in 0..slots.len() {
                    let Some(slot) = slots.index_below(token, capacity) else { continue };
                    // SAFETY: each item has its own head of every slot.
                    store(x.row(token * heads + head), scale, unsafe { cache.row(slot * heads + head) });
                }
            });
        }
        Ok(())
    }
}

fn store(x: Row<'_>, scale: f32, mut target: RowMut<'_>) {
    if target.as_row().dtype() == DType::F8E4M3 {
        let elements = target.into_elements().iter_mut().enumerate();
        elements.for_each(|(at, element)| *element = f8e4m3::from_f32(x.get(at) / scale));
    } else {
        target.assign_scaled(x, scale.recip(), Write::Set);
    }
}
