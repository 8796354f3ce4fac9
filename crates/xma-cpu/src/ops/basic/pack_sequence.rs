use super::runs::{move_bits, move_past_cache};
use crate::ops::prelude::*;

/// Tokens of this many bytes in all would not stay in the cache beside their source.
const PAST_CACHE: usize = 16 << 20;
/// Shorter rows do not pay for a fence each.
const LONG_ROW: usize = 4096;

/// The rows of `[batch, length, width]`, or of `[tokens, width]` as a batch of one.
struct Tokens {
    address: usize,
    /// In bytes.
    strides: [usize; 2],
}

impl Tokens {
    fn new(view: View<'_>) -> Self {
        let strides = if let [outer, inner, _] = *view.strides() { [outer, inner] } else { [0, view.strides()[0]] };
        Self { address: view.address() as usize, strides: strides.map(|stride| stride * view.dtype().size()) }
    }

    fn at(&self, sequence: usize, row: usize) -> usize {
        self.address + sequence * self.strides[0] + row * self.strides[1]
    }
}

impl PackSequenceKernels for Cpu {
    /// Each item is a few rows of one sequence of the padded tensor.
    fn run(&self, stream: &Stream, call: Checked<PackSequence<'_>>) -> Result<()> {
        let PackSequence { x, y, cu_seqlens, padding_side, unpacks, .. } = call.into_inner();
        let [padded, packed] = if unpacks { [y.view(), x] } else { [x, y.view()] };
        let ([batch, length, width], size) = ([0, 1, 2].map(|axis| padded.shape()[axis]), x.dtype().size());
        let sequences = Segments::new(Some(cu_seqlens), batch, packed.shape()[0]).at_most(length);
        let (sequences, [padded, packed]) =
            (sequences.checked(self, PackSequence::fault(stream)), [padded, packed].map(Tokens::new));
        let (rows, zero) = (parallel::GRAIN.div_ceil(width).min(length), 0u64);
        let (pieces, zeros) = (length.div_ceil(rows), (&raw const zero as usize, 0));
        let (unused, bytes) = (sequences.unused().0, width * size);
        let is_large = bytes >= LONG_ROW && unused.start * bytes >= PAST_CACHE;
        parallel::items(batch * pieces, rows * width, |item| {
            let (sequence, tokens) = (item / pieces, sequences.range(item / pieces));
            let first = if padding_side == PaddingSide::Left { length - tokens.len() } else { 0 };
            for row in piece(item % pieces, rows, length) {
                let is_token = (first..first + tokens.len()).contains(&row);
                let (own, token) =
                    (padded.at(sequence, row), is_token.then(|| packed.at(0, tokens.start + row - first)));
                // SAFETY: both rows are in their views, and no other item has the one that is written.
                unsafe {
                    match token.map(|token| if unpacks { (token, own) } else { (own, token) }) {
                        Some((from, to)) if is_large => move_past_cache(bytes, from, to),
                        Some((from, to)) => move_bits(size, width, (from, 1), (to, 1)),
                        None if unpacks => move_bits(size, width, zeros, (own, 1)),
                        None => {}
                    }
                }
            }
        });
        parallel::items(if unpacks { 0 } else { unused.len() }, width, |row| {
            // SAFETY: each item has its own row of the packed view.
            unsafe { move_bits(size, width, zeros, (packed.at(0, unused.start + row), 1)) };
        });
        Ok(())
    }
}
