use std::ops::Range;

/// Which tokens of a long sequence each rank holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Sharding {
    /// One run each, in the order of the ranks. Under a causal mask the last rank has twice the mean work.
    Contiguous,
    /// Of `2 · ranks` equal runs, rank `r` holds the `r`th and then the `r`th from the end. Under a causal mask all ranks
    /// have the same work.
    Balanced,
}

impl Sharding {
    /// The positions of the `length` tokens that `rank` holds, in the order in which it holds them. `None` if there is
    /// no such rank, or the tokens do not divide into equal runs.
    pub fn runs(self, rank: usize, ranks: usize, length: usize) -> Option<Vec<Range<usize>>> {
        let (later, total) = (ranks.checked_sub(rank)?.checked_sub(1)?, ranks.checked_mul(length)?);
        let half = length / 2;
        match self {
            Self::Contiguous => Some(Vec::from_iter(std::iter::once(rank * length..total - later * length))),
            Self::Balanced => length
                .is_multiple_of(2)
                .then(|| vec![rank * half..(rank + 1) * half, total - (rank + 1) * half..total - rank * half]),
        }
    }
}
