use xma_core::f8e4m3;

use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::PerToken;

const BLOCK: usize = QuantizeFp8::BLOCK;

impl QuantizeFp8Kernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<QuantizeFp8Forward<'_>>) -> Result<()> {
        let QuantizeFp8Forward { op, values, scales, .. } = call.into_inner();
        let [_, length, heads, size] = [0, 1, 2, 3].map(|axis| op.x.shape()[axis]);
        let (count, blocks, x) = (scales.len(), length.div_ceil(BLOCK), PerToken::new(op.x, heads));
        let (values, scales) = (RowsMut::flat(values), RowsMut::flat(scales));
        parallel::items_with_scratch(stream, count, BLOCK * size, BLOCK * size, |item, held| {
            let (line, tokens) = (item / blocks, piece(item % blocks, BLOCK, length));
            let (first, head) = (line / heads * length + tokens.start, line % heads);
            x.gather(first..first + tokens.len(), head, held, size);
            held[tokens.len() * size..].fill(0.0);
            let largest = held.iter().fold(0f32, |largest, value| largest.max(value.abs()));
            let scale = (largest / f8e4m3::MAX).max(f32::MIN_POSITIVE);
            let write = |start: usize, len: usize, source: &[f32], step: usize| {
                // SAFETY: each item has its own tokens of one head.
                let row: &mut [f8e4m3] = unsafe { values.part(start..start + len) }.into_elements();
                row.iter_mut()
                    .zip(source.iter().step_by(step))
                    .for_each(|(to, x)| *to = f8e4m3::from_f32(x * scale.recip()));
            };
            if op.transposed {
                let start = |column: usize| (line * size + column) * blocks * BLOCK + tokens.start;
                (0..size).for_each(|column| write(start(column), BLOCK, &held[column..], size));
            } else {
                let start = |token: usize| ((first + token) * heads + head) * size;
                (0..tokens.len()).for_each(|token| write(start(token), size, &held[token * size..], 1));
            }
            // SAFETY: each item has its own scale.
            unsafe { scales.part(item..item + 1) }.set(0, scale);
        })
    }
}
