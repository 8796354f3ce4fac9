//! Cutting long chains of steps into segments, and the segments into launches.

use std::ops::{Range, RangeInclusive};

/// Segments that it takes for a rotation to even out the load.
const ROTATING_SEGMENTS: usize = 6;

/// Item `visit · chains + chain` is one segment of one chain. A launch has no two items of the same chain.
///
/// A device with room for 528 chains takes as long over 672 as over 1056. So each launch takes just enough chains to
/// fill it, starting with those that the last one left out.
#[derive(Clone, Copy)]
pub(crate) struct Schedule {
    chains: usize,
    per_launch: usize,
    pub segments: usize,
}

impl Schedule {
    pub fn whole(chains: usize) -> Self {
        Self { chains, per_launch: chains, segments: 1 }
    }

    /// `resident` chains fit on each of the `processors`. Only chains that are `equally_long` gain by a rotation.
    pub fn new(
        chains: usize,
        processors: usize,
        resident: usize,
        equally_long: bool,
        segments: RangeInclusive<usize>,
    ) -> Self {
        let (least, most) = segments.into_inner();
        let round = if chains > resident * processors { resident * processors } else { processors };
        // With few chains on a processor, one more only fills their stalls.
        let is_busy = chains >= resident.min(3) * processors;
        let idles = chains.next_multiple_of(round) > chains + chains / 8;
        match equally_long && is_busy && idles && most >= ROTATING_SEGMENTS {
            true => {
                let (per_launch, fewest) = (chains / round * round, least.clamp(ROTATING_SEGMENTS, most));
                let choices = (fewest..=most.min(2 * fewest)).map(|segments| Self { chains, per_launch, segments });
                choices.min_by(|a, b| a.cost(most).total_cmp(&b.cost(most))).expect("the range has `fewest`")
            }
            false => Self { segments: least.clamp(1, most), ..Self::whole(chains) },
        }
    }

    /// In whole chains' times. A launch that is partly filled takes at least half as long as a full one, and each costs
    /// a sixteenth of the shortest segment, of which a chain has `most`.
    fn cost(self, most: usize) -> f64 {
        let launches = (self.chains * self.segments) as f64 / self.per_launch as f64;
        (launches + launches.ceil()) / 2.0 * (1.0 / self.segments as f64 + 1.0 / (16 * most) as f64)
    }

    /// Each launch's items, and the visit to all chains that it completes, if any.
    pub fn launches(self) -> impl Iterator<Item = (Range<usize>, Option<usize>)> {
        let all = self.chains * self.segments;
        (0..all).step_by(self.per_launch).map(move |first| {
            let (end, visit) = (all.min(first + self.per_launch), first / self.chains);
            (first..end, (end / self.chains > visit).then_some(visit))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rotation_fills_the_device_and_completes_each_visit_once() {
        let launches: Vec<_> = Schedule::new(672, 132, 4, true, 1..=16).launches().collect();
        assert_eq!(launches.len(), 9);
        assert!(launches[..8].iter().all(|(items, _)| items.len() == 528));
        assert!(launches.iter().filter_map(|(_, visit)| *visit).eq(0..7));
    }

    #[test]
    fn an_even_load_takes_one_launch() {
        for chains in [7, 132, 500, 1056] {
            assert!(Schedule::new(chains, 132, 4, true, 1..=16).launches().eq([(0..chains, Some(0))]));
        }
    }
}
