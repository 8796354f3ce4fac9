//! Each thread counts a part of the values into tables of its own, which are then added up.

use crate::ops::prelude::*;

/// Neighbouring values go to different tables, so that equal ones do not wait for each other's increments.
const TABLES: usize = 4;
/// With more bins, several tables would leave the cache.
const FEW_BINS: usize = 2048;

impl ContinuousCountKernels for Cpu {
    fn forward(&self, stream: &Stream, call: Checked<ContinuousCountForward<'_>>) -> Result<()> {
        let call = call.into_inner();
        let (x, mut counts) = (Row::of(call.op.x), RowMut::of(call.counts));
        // Each table has one more entry, for the values outside the bins.
        let (entries, tables) = (counts.len() + 1, if counts.len() <= FEW_BINS { TABLES } else { 1 });
        let parts = (x.len() / entries.max(parallel::GRAIN)).clamp(1, crate::team::size());
        let (size, room) = (x.len().div_ceil(parts), padded(tables * entries));
        let mut partial = Tensor::zeros(stream, DType::I64, &[parts, room])?;
        let targets = RowsMut::new(partial.view_mut());
        parallel::tasks(parts, |part| {
            // SAFETY: each task has its own row.
            let (x, target) = (x.slice(piece(part, size, x.len())), unsafe { targets.row(part) }.into_elements());
            match x.dtype() {
                DType::I32 => count::<i32>(x.elements(), &mut target[..tables * entries], entries),
                _ => count::<i64>(x.elements(), &mut target[..tables * entries], entries),
            }
        });
        let partial: &[i64] = Row::of(partial.view()).elements();
        for bin in 0..counts.len() {
            let starts = (0..parts).flat_map(|part| (0..tables).map(move |table| part * room + table * entries));
            counts.set_index(bin, starts.map(|start| partial[start + bin]).sum());
        }
        Ok(())
    }
}

fn count<T: Copy + Into<i64>>(values: &[T], tables: &mut [i64], entries: usize) {
    let bin = |value: T| (value.into() as u64).min(entries as u64 - 1) as usize;
    let stride = if tables.len() > entries { entries } else { 0 };
    let (groups, rest) = values.as_chunks::<TABLES>();
    for group in groups {
        group.iter().enumerate().for_each(|(table, &value)| tables[table * stride + bin(value)] += 1);
    }
    rest.iter().for_each(|&value| tables[bin(value)] += 1);
}
