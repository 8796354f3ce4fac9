//! Where each sequence's state comes from, and where it goes: two tensors of a scan, or a slot of a step's pool.

use std::collections::HashSet;

use super::PerTokenMut;
use crate::ops::prelude::*;

/// Each entry's slot, unless it is padding or bad. No two are the same.
pub struct Slots<'a> {
    slots: Vec<Option<usize>>,
    is_new: Option<Row<'a>>,
}

impl<'a> Slots<'a> {
    /// A bad slot raises the fault.
    pub fn new(cpu: &Cpu, stream: &Stream, pool: &Pool<'a>) -> Self {
        let (given, mut taken) = (pool.slots.map(Row::of), HashSet::new());
        let slot = |entry| {
            let Some(given) = given else { return Some(entry) };
            let slot = given.index_below(entry, pool.states.shape()[0]).filter(|&slot| taken.insert(slot));
            if slot.is_none() && given.index(entry) >= 0 {
                cpu.raise(slots_fault(stream));
            }
            slot
        };
        Self { slots: (0..pool.entries).map(slot).collect(), is_new: pool.is_new.map(Row::of) }
    }

    pub fn written(&self, entry: usize) -> Option<usize> {
        self.slots[entry]
    }

    /// `None` if the entry starts from zeros.
    pub fn read(&self, entry: usize) -> Option<usize> {
        self.slots[entry].filter(|_| self.is_new.is_none_or(|is_new| is_new.index(entry) == 0))
    }
}

/// A contiguous tensor of states, and the number of one head's state in it.
type Place<T> = (Option<T>, usize);

pub struct States<'a> {
    initial: Option<Row<'a>>,
    /// The final states, or the pool.
    last: Option<RowsMut<'a>>,
    slots: Option<Slots<'a>>,
    heads: usize,
    /// The elements of one head's state.
    len: usize,
}

impl<'a> States<'a> {
    pub fn of_scan(initial: Option<View<'a>>, last: Option<ViewMut<'a>>, heads: usize) -> Self {
        let len = last.as_ref().map_or(0, |last| last.shape()[2..].iter().product());
        let last = last.filter(|last| !last.is_empty()).map(RowsMut::flat);
        Self { initial: initial.map(Row::of), last, slots: None, heads, len }
    }

    pub fn of_step(cpu: &Cpu, stream: &Stream, pool: Pool<'a>) -> Self {
        let (slots, heads) = (Some(Slots::new(cpu, stream, &pool)), pool.states.shape()[1]);
        Self { slots, ..Self::of_scan(None, Some(pool.states), heads) }
    }

    pub fn is_padding(&self, sequence: usize) -> bool {
        self.slots.as_ref().is_some_and(|slots| slots.written(sequence).is_none())
    }

    /// Shows `load` where a head's initial state is. With no tensor it is zero.
    ///
    /// # Safety
    /// No other task may use this head of this sequence.
    pub unsafe fn load(&self, sequence: usize, head: usize, load: impl FnOnce(Option<Row<'_>>, usize)) {
        let Some(slots) = &self.slots else { return load(self.initial, sequence * self.heads + head) };
        let own = slots.read(sequence).zip(self.last.as_ref()).map(|(slot, pool)| {
            let start = (slot * self.heads + head) * self.len;
            // SAFETY: the caller's promise, and no two entries have the same slot.
            unsafe { pool.part(start..start + self.len) }
        });
        load(own.as_ref().map(RowMut::as_row), 0);
    }

    /// Where a head's final state goes. No two heads of any sequences have the same place.
    pub fn last(&self, sequence: usize, head: usize) -> Place<&RowsMut<'a>> {
        match self.slots.as_ref().map_or(Some(sequence), |slots| slots.written(sequence)) {
            Some(slot) => (self.last.as_ref(), slot * self.heads + head),
            None => (None, 0),
        }
    }

    /// Sets the outputs of padding, and of the tokens that are in no sequence.
    pub fn finish(&self, sequences: &Segments<'_>, y: PerTokenMut<'_>) {
        let entries = 0..self.slots.as_ref().map_or(0, |slots| slots.slots.len());
        let padding = entries.filter(|&entry| self.is_padding(entry)).map(|entry| (sequences.range(entry), 0.0));
        y.fill_all(padding.chain([sequences.unused()]));
    }
}
