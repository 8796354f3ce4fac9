//! Two views of one shape and any strides, cut into runs of evenly spaced elements.

use crate::ops::prelude::*;

/// The most elements in a run that has gaps.
pub const LONGEST_SPARSE: usize = 128;

#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    strides: [usize; 2],
}

/// `len` elements in each of the two views. Offsets and strides count elements.
#[derive(Clone, Copy)]
pub struct Run {
    pub offsets: [usize; 2],
    pub strides: [usize; 2],
    pub len: usize,
}

/// The axes with more than one entry, merged where both views allow, the target's densest first.
fn merged_axes(source: View<'_>, target: View<'_>) -> Vec<Axis> {
    let axis = |i: usize| Axis { size: target.shape()[i], strides: [source.strides()[i], target.strides()[i]] };
    let mut axes: Vec<_> = (0..target.shape().len()).map(axis).filter(|axis| axis.size > 1).collect();
    axes.sort_by_key(|axis| axis.strides[1]);
    axes.dedup_by(|outer, inner| {
        let merges = outer.strides == inner.strides.map(|stride| stride * inner.size);
        inner.size *= if merges { outer.size } else { 1 };
        merges
    });
    axes
}

/// Calls `work` on runs that between them hold each element once.
pub fn for_each(source: View<'_>, target: View<'_>, work: &(dyn Fn(Run) + Sync)) {
    let mut axes = merged_axes(source, target);
    let inner = if axes.is_empty() { Axis { size: 1, strides: [1, 1] } } else { axes.remove(0) };
    let longest = if inner.strides == [1, 1] { parallel::GRAIN } else { LONGEST_SPARSE };
    // In a transposition, runs that are neighbours in the source follow each other and share its cache lines.
    axes.sort_by_key(|axis| axis.strides[0]);
    let place = axes.partition_point(|axis| axis.strides[0] < inner.strides[0]);
    axes.insert(place, Axis { size: inner.size.div_ceil(longest), strides: inner.strides.map(|s| s * longest) });
    parallel::items(axes.iter().map(|axis| axis.size).product(), inner.size.min(longest), |mut item| {
        let mut run = Run { offsets: [0, 0], strides: inner.strides, len: 0 };
        for (position, axis) in axes.iter().enumerate() {
            let index = item % axis.size;
            item /= axis.size;
            run.offsets = [0, 1].map(|view| run.offsets[view] + index * axis.strides[view]);
            if position == place {
                run.len = piece(index, longest, inner.size).len();
            }
        }
        work(run);
    });
}

/// Copies `len` elements of `size` bytes, bit for bit. Each side is an address and a stride in elements.
///
/// # Safety
/// The source's elements must be readable and the target's writable, both aligned, and none may be in both.
pub unsafe fn move_bits(size: usize, len: usize, source: (usize, usize), target: (usize, usize)) {
    unsafe fn typed<T: Copy>(len: usize, source: (usize, usize), target: (usize, usize)) {
        let (from, to) = (source.0 as *const T, target.0 as *mut T);
        // SAFETY: the caller's promise.
        unsafe {
            match (source.1, target.1) {
                (1, 1) => std::ptr::copy(from, to, len),
                (0, 1) => std::slice::from_raw_parts_mut(to, len).fill(*from),
                (gap, step) => (0..len).for_each(|i| *to.add(i * step) = *from.add(i * gap)),
            }
        }
    }
    // SAFETY: the caller's promise, for elements of this size.
    unsafe {
        match size {
            1 => typed::<u8>(len, source, target),
            2 => typed::<u16>(len, source, target),
            4 => typed::<u32>(len, source, target),
            _ => typed::<u64>(len, source, target),
        }
    }
}

/// Copies bytes without first reading the target into the cache, which pays when far more is written than that holds.
///
/// # Safety
/// As for [`move_bits`].
pub unsafe fn move_past_cache(bytes: usize, source: usize, target: usize) {
    const LINE: usize = 64;
    let start = if cfg!(target_arch = "x86_64") { (target.next_multiple_of(LINE) - target).min(bytes) } else { bytes };
    let end = bytes - (bytes - start) % LINE;
    // SAFETY: the caller's promise. The streamed lines are aligned, and are fenced before anything else can read them.
    unsafe {
        move_bits(1, start, (source, 1), (target, 1));
        move_bits(1, bytes - end, (source + end, 1), (target + end, 1));
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{__m128i, _mm_loadu_si128, _mm_sfence, _mm_stream_si128};
            for at in (start..end).step_by(size_of::<__m128i>()) {
                _mm_stream_si128((target + at) as _, _mm_loadu_si128((source + at) as _));
            }
            _mm_sfence();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_past_the_cache_takes_any_alignment_and_length() {
        let source: Vec<u8> = (1..=255).collect();
        for (start, len) in (0..65).flat_map(|start| (0..200).map(move |len| (start, len))) {
            let (mut target, mut expected) = (vec![0; 300], vec![0; 300]);
            // SAFETY: both have the bytes.
            unsafe { move_past_cache(len, source[3..].as_ptr() as usize, target[start..].as_mut_ptr() as usize) };
            expected[start..][..len].copy_from_slice(&source[3..][..len]);
            assert_eq!(target, expected);
        }
    }
}
