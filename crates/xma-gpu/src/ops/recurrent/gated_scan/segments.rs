//! How a gated scan with few heads is cut into segments, and where their summaries lie.

use super::scan_tiles::ScanPlan;
use super::tiles::{TILE, Tiles};
use super::{GatedKernels, OUTPUTS, SEGMENT_GRAIN, Setup};
use crate::ops::prelude::*;

/// Segments scan every token two or three times, so fewer than this gain nothing.
pub(super) const LEAST_SEGMENTS: usize = 4;

/// All the scans of one call share these.
pub(super) struct Segments<'a> {
    pub count: usize,
    /// At any length.
    pub may_be_several: bool,
    /// The elements of all the segments' states, which their transitions follow.
    states_len: usize,
    /// Forward's states and transitions, if they are kept for backward.
    saved: Option<View<'a>>,
    /// Whichever of those are not kept, and the reverse scan's states.
    scratch: Option<Tensor>,
}

impl<'a> Segments<'a> {
    /// `saved` is the call's `summaries`.
    pub fn new(tiles: &Tiles<'_>, saved: Option<View<'a>>, is_backward: bool) -> Result<Self> {
        let &Tiles { setup: setup @ &Setup { gpu, stream, scan, .. }, depth, .. } = tiles;
        let ScanShape { sequences, tokens, heads, value, .. } = scan.shape;
        // The passes' strides may call for different kernels, and they must still agree on what is saved.
        let usual = Tiles::for_any_strides(setup);
        let room = ScanPlan::choose(&usual, OUTPUTS, TILE)?.room_for_segments();
        let count = room.min(tokens / (sequences * 4 * SEGMENT_GRAIN));
        let count = if count < LEAST_SEGMENTS { 1 } else { count };
        let each = [value.next_multiple_of(TILE), if scan.is_delta { depth } else { 1 }];
        let [states, transitions] = each.map(|each| sequences * count * heads * depth * each);
        let saved = saved.filter(|saved| usual.depth == gpu.depth(scan) && saved.len() >= states + transitions);
        let scratch = match saved {
            Some(_) => is_backward.then_some(states),
            None => Some(states + transitions),
        };
        let scratch = scratch.filter(|_| count > 1).map(|len| Tensor::empty(stream, DType::F32, &[len])).transpose()?;
        Ok(Self { count, may_be_several: room >= LEAST_SEGMENTS, states_len: states, saved, scratch })
    }

    pub fn are_saved(&self) -> bool {
        self.saved.is_some()
    }

    /// Each segment's state and its transition, if there are several.
    pub fn summaries(&self, is_reverse: bool) -> Result<Option<[View<'_>; 2]>> {
        let scratch = self.scratch.as_ref().map(Tensor::view);
        let Some(forward) = self.saved.or(scratch).filter(|_| self.count > 1) else { return Ok(None) };
        let (states, transitions) = forward.reshape(&[forward.len()])?.split(0, self.states_len)?;
        Ok(Some([scratch.filter(|_| is_reverse).unwrap_or(states), transitions]))
    }
}
