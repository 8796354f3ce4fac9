//! Finds an output that shares memory with another operand. Rust's borrows rule that out for our own tensors, but not
//! for memory that another library lends.

use smallvec::SmallVec;

use crate::layout::MAX_RANK;
use crate::{Error, Result, View};

/// The first and last byte of a view, if another buffer may have them too.
fn span(view: &View<'_>) -> Option<(u64, u64)> {
    if !view.buffer().is_borrowed() || view.is_empty() {
        return None;
    }
    let reach: usize = view.strides().iter().zip(view.shape()).map(|(stride, len)| stride * (len - 1)).sum();
    let first = view.address();
    Some((first, first + ((reach + 1) * view.dtype().size()) as u64 - 1))
}

/// The span of each operand, and whether it is written. That is enough to tell the operands of most calls apart.
#[derive(Default)]
pub(crate) struct Spans(SmallVec<[(u64, u64, bool); 24]>);

impl Spans {
    pub fn add(&mut self, view: &View<'_>, is_written: bool) {
        if let Some((first, last)) = span(view) {
            self.0.push((first, last, is_written));
        }
    }

    /// Whether a span that is written has a byte in common with another.
    pub fn may_meet(&mut self) -> bool {
        self.0.sort_unstable_by_key(|&(first, ..)| first);
        self.0.iter().enumerate().any(|(index, &(_, last, is_written))| {
            let mut within = self.0[index + 1..].iter().take_while(|&&(first, ..)| first <= last);
            within.any(|&(.., other_is_written)| is_written || other_is_written)
        })
    }
}

/// The bytes of one operand.
struct Footprint {
    name: &'static str,
    is_written: bool,
    first: u64,
    last: u64,
    /// The stride in bytes and the last index of each axis, an element's own bytes among them.
    steps: SmallVec<[(u64, u64); MAX_RANK + 1]>,
}

#[derive(Default)]
pub(crate) struct Footprints(SmallVec<[Footprint; 8]>);

impl Footprints {
    pub fn add(&mut self, name: &'static str, view: &View<'_>, is_written: bool) {
        let Some((first, last)) = span(view) else { return };
        let size = view.dtype().size() as u64;
        let axes =
            view.strides().iter().zip(view.shape()).map(|(&stride, &len)| (stride as u64 * size, len as u64 - 1));
        let steps: SmallVec<_> = axes.chain([(1, size - 1)]).filter(|&(stride, last)| stride * last > 0).collect();
        self.0.push(Footprint { name, is_written, first, last, steps });
    }

    pub fn check_apart(&self, op: &'static str) -> Result<()> {
        let mut sorted: SmallVec<[&Footprint; 24]> = self.0.iter().collect();
        sorted.sort_unstable_by_key(|footprint| footprint.first);
        for (index, a) in sorted.iter().enumerate() {
            let within_range = sorted[index + 1..].iter().take_while(|b| b.first <= a.last);
            if let Some(b) = within_range.filter(|b| a.is_written || b.is_written).find(|b| a.meets(b)) {
                let (output, other) = if b.is_written { (b, a) } else { (a, b) };
                let another = if other.name == output.name { "another " } else { "" };
                let given = format!("memory that overlaps {another}`{}`", other.name);
                return Err(Error::invalid_argument(op, output.name, given, "memory of its own, since it is written"));
            }
        }
        Ok(())
    }
}

/// The same for a list of views, each with whether it is written.
pub(crate) fn check_apart<'a>(
    op: &'static str,
    name: &'static str,
    views: impl Iterator<Item = (View<'a>, bool)>,
) -> Result<()> {
    let mut footprints = Footprints::default();
    views.for_each(|(view, is_written)| footprints.add(name, &view, is_written));
    footprints.check_apart(op)
}

impl Footprint {
    /// Views may interleave without meeting, as the keys and the values of one cache do. They meet if steps forward from
    /// this one's first byte and steps back from the other's last add up to the distance between those two.
    fn meets(&self, other: &Self) -> bool {
        let mut steps: Vec<_> = self.steps.iter().chain(&other.steps).copied().collect();
        steps.sort_unstable_by_key(|&(stride, _)| std::cmp::Reverse(stride));
        steps.dedup_by(|later, earlier| {
            let is_same_stride = later.0 == earlier.0;
            earlier.1 += if is_same_stride { later.1 } else { 0 };
            is_same_stride
        });
        can_add_up(&steps, other.last - self.first, &mut (1 << 20))
    }
}

/// Whether `Σ stride · index` can be `target`. Slices of one tensor take a few tries for each axis. Strides that use up
/// all the `tries` count as meeting.
fn can_add_up(steps: &[(u64, u64)], target: u64, tries: &mut u32) -> bool {
    let [(stride, last), smaller @ ..] = steps else { return target == 0 };
    let Some(left) = tries.checked_sub(1) else { return true };
    *tries = left;
    // Only steps of one byte can make up a remainder of the others' common divisor.
    let bytes = steps.iter().find(|(stride, _)| *stride == 1).map_or(0, |(_, last)| *last);
    let divisor = steps.iter().filter(|(stride, _)| *stride > 1).fold(0, |divisor, (stride, _)| gcd(divisor, *stride));
    if divisor > 0 && target % divisor > bytes {
        return false;
    }
    let reach: u64 = smaller.iter().map(|(stride, last)| stride * last).sum();
    let mut indices = target.saturating_sub(reach).div_ceil(*stride)..=(target / stride).min(*last);
    indices.any(|index| can_add_up(smaller, target - index * stride, tries))
}

fn gcd(a: u64, b: u64) -> u64 {
    if b == 0 { a } else { gcd(b, a % b) }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use proptest::prelude::*;

    use super::*;

    fn footprint(first: u64, steps: &[(u64, u64)]) -> Footprint {
        let last = first + steps.iter().map(|(stride, last)| stride * last).sum::<u64>();
        Footprint { name: "x", is_written: true, first, last, steps: steps.into() }
    }

    fn bytes(Footprint { first, steps, .. }: &Footprint) -> HashSet<u64> {
        steps.iter().fold([*first].into(), |starts, &(stride, last)| {
            starts.iter().flat_map(|start| (0..=last).map(move |index| start + index * stride)).collect()
        })
    }

    proptest! {
        #[test]
        fn views_are_refused_exactly_when_they_share_a_byte(
            firsts in [0..40u64, 0..40u64],
            steps in [prop::collection::vec((1..24u64, 1..4u64), 0..4), prop::collection::vec((1..24u64, 1..4u64), 0..4)],
        ) {
            let both = Footprints([0, 1].into_iter().map(|which| footprint(firsts[which], &steps[which])).collect());
            let mut spans = Spans(both.0.iter().map(|one| (one.first, one.last, one.is_written)).collect());
            prop_assert!(spans.may_meet() || both.check_apart("op").is_ok());
            prop_assert_eq!(both.check_apart("op").is_ok(), bytes(&both.0[0]).is_disjoint(&bytes(&both.0[1])));
        }
    }

    #[test]
    fn large_interleaved_views_are_told_apart() {
        let half = |first| footprint(first, &[(1 << 20, 100_000), (512, 1023), (2, 127), (1, 1)]);
        assert!(!half(0).meets(&half(256)) && !half(0).meets(&half(1 << 19)) && half(0).meets(&half(512)));
        assert!(!footprint(0, &[(8, 1 << 30), (1, 3)]).meets(&footprint(4, &[(16, 1 << 29), (1, 3)])));
    }
}
