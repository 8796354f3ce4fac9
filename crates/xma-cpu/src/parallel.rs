//! How work is shared between threads. Which thread takes a task never changes what the task computes.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use xma_core::{DType, Result, Stream, Tensor, View, ViewMut};

use crate::row::{self, Row, RowMut, Rows, RowsMut};
use crate::simd::LANES;
use crate::team;

/// Elements of simple work that are worth a task.
pub const GRAIN: usize = 1 << 14;

/// Calls `work(worker, task)` once for each task. No two calls at once have the same worker.
fn share(workers: usize, tasks: usize, work: &(dyn Fn(usize, usize) + Sync)) {
    if workers <= 1 {
        return (0..tasks).for_each(|task| work(0, task));
    }
    let (next, arrived) = (AtomicUsize::new(0), AtomicUsize::new(0));
    let drain = |worker| {
        // Neighbouring tasks are claimed together while many are left, so that each thread streams through memory.
        let claim = |first: usize| first + ((tasks - first) / (2 * workers)).max(1);
        let advance = |first| (first < tasks).then(|| claim(first));
        while let Ok(first) = next.fetch_update(Ordering::Relaxed, Ordering::Relaxed, advance) {
            (first..claim(first)).for_each(|task| work(worker, task));
        }
    };
    team::current().run(workers, &|| match arrived.fetch_add(1, Ordering::Relaxed) {
        worker if worker < workers => drain(worker),
        _ => {}
    });
    // Nothing is left, unless the team made no call.
    drain(0);
}

fn workers(tasks: usize) -> usize {
    if tasks <= 1 { tasks } else { team::size().min(tasks) }
}

/// Calls `work` once for each task.
pub fn tasks(count: usize, work: impl Fn(usize) + Sync) {
    share(workers(count), count, &|_, task| work(task));
}

/// Like [`tasks`], with `floats` of aligned scratch whose contents are unspecified.
pub fn tasks_with_scratch(
    stream: &Stream,
    count: usize,
    floats: usize,
    work: impl Fn(usize, &mut [f32]) + Sync,
) -> Result<()> {
    let workers = workers(count);
    let mut scratch = Tensor::empty(stream, DType::F32, &[workers, floats.max(1).next_multiple_of(LANES)])?;
    let scratch = RowsMut::new(scratch.view_mut());
    // SAFETY: each worker has a row to itself and runs one task at a time.
    share(workers, count, &|worker, task| work(task, unsafe { scratch.row(worker) }.into_elements()));
    Ok(())
}

/// The `index`th piece of `0..len` when it is cut every `size`.
#[inline(always)]
pub fn piece(index: usize, size: usize, len: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}

/// Calls `work` once for each of `count` items that cost about `cost` elements each.
pub fn items(count: usize, cost: usize, work: impl Fn(usize) + Sync) {
    let size = GRAIN.div_ceil(cost.max(1));
    tasks(count.div_ceil(size), |task| piece(task, size, count).for_each(&work));
}

/// [`items`] with the scratch of [`tasks_with_scratch`].
pub fn items_with_scratch(
    stream: &Stream,
    count: usize,
    cost: usize,
    floats: usize,
    work: impl Fn(usize, &mut [f32]) + Sync,
) -> Result<()> {
    let size = GRAIN.div_ceil(cost.max(1));
    tasks_with_scratch(stream, count.div_ceil(size), floats, |task, scratch| {
        piece(task, size, count).for_each(|item| work(item, scratch));
    })
}

/// Cuts slices of these lengths from the front of a task's scratch.
pub fn split<const N: usize>(mut scratch: &mut [f32], lengths: [usize; N]) -> [&mut [f32]; N] {
    lengths.map(|len| scratch.split_off_mut(..len).expect("scratch is sized from the same lengths"))
}

/// Calls `kernel` on matching pieces of views that have the same number of rows. A view whose rows are a multiple of
/// the narrowest gets pieces that are longer by that multiple.
pub fn elementwise<const I: usize, const O: usize>(
    inputs: [View<'_>; I],
    outputs: [ViewMut<'_>; O],
    kernel: impl Fn([Row<'_>; I], [RowMut<'_>; O]) + Sync,
) {
    let views = || inputs.iter().copied().chain(outputs.iter().map(ViewMut::view));
    let flat = views().all(|view| view.is_contiguous());
    let sizes = views().map(|view| if flat { (1, view.len()) } else { row::count_and_width(view) });
    let (count, width) = sizes.min().unwrap_or_default();
    let inputs = inputs.map(|view| if flat { Rows::flat(view) } else { Rows::new(view) });
    let outputs = outputs.map(|view| if flat { RowsMut::flat(view) } else { RowsMut::new(view) });
    let (input_ratios, output_ratios) =
        (inputs.each_ref().map(|rows| rows.width() / width), outputs.each_ref().map(|rows| rows.width() / width));
    let pieces = width.div_ceil(GRAIN);
    items(count * pieces, width.min(GRAIN), |item| {
        let (row, range) =
            if pieces == 1 { (item, 0..width) } else { (item / pieces, piece(item % pieces, GRAIN, width)) };
        let scaled = |ratio: usize| range.start * ratio..range.end * ratio;
        kernel(
            std::array::from_fn(|i| inputs[i].row(row).slice(scaled(input_ratios[i]))),
            // SAFETY: each item is a different piece of a row.
            std::array::from_fn(|i| unsafe { outputs[i].row(row) }.into_slice(scaled(output_ratios[i]))),
        );
    });
}

/// Cuts contiguous tensors of these lengths into pieces, each with its tensor's index.
pub fn pieces_of(lengths: impl Iterator<Item = usize>) -> Vec<(usize, Range<usize>)> {
    let pieces = |(tensor, len): (usize, usize)| (0..len.div_ceil(GRAIN)).map(move |i| (tensor, piece(i, GRAIN, len)));
    lengths.enumerate().flat_map(pieces).collect()
}

/// Calls `work` once for each piece of each of a list of contiguous tensors.
pub fn pieces<T: Sync>(tensors: &[T], len: impl Fn(&T) -> usize, work: impl Fn(&T, Range<usize>) + Sync) {
    let pieces = pieces_of(tensors.iter().map(len));
    tasks(pieces.len(), |task| work(&tensors[pieces[task].0], pieces[task].1.clone()));
}
