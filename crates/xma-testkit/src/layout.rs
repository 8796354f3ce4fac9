//! The ways in which a case lays a tensor out in memory.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    Dense,
    /// Dense, from element 1.
    Unaligned,
    /// The second part of wider rows, as `split` gives it. Aligned rows stay aligned.
    Split,
    /// One spare element after every row, plane and so on, so that no two axes merge.
    Padded,
    /// The leading axes in reverse order.
    Permuted,
    /// The last two axes swapped.
    Transposed,
    /// The second and third of four axes swapped, as in a cache of `[blocks, kv_heads, block_size, dim]`.
    HeadsFirst,
    /// Every second element.
    Spaced,
    /// One entry of the first axis, repeated.
    Broadcast,
    /// One element, repeated: the gradient of a sum.
    Constant,
}

/// Where a tensor's elements are in its buffer.
pub(crate) struct Placement {
    pub offset: usize,
    pub strides: Vec<usize>,
    /// The position of each element, in row-major order.
    pub positions: Vec<usize>,
    pub capacity: usize,
}

impl Layout {
    /// The layouts that an output can have too.
    pub const WRITABLE: [Self; 7] =
        [Self::Dense, Self::Unaligned, Self::Split, Self::Padded, Self::Permuted, Self::Transposed, Self::Spaced];

    /// Spare elements on each side. A multiple of every vector size, so that dense tensors take the fast paths.
    const GUARD: usize = 128;

    pub fn place(self, shape: &[usize]) -> Placement {
        let rank = shape.len();
        let mut innermost_first: Vec<_> = (0..rank).rev().collect();
        match self {
            Self::Permuted if rank > 2 => innermost_first[1..].reverse(),
            Self::HeadsFirst => innermost_first.swap(1, 2),
            Self::Transposed if rank > 1 => innermost_first.swap(0, 1),
            _ => {}
        }
        let (mut strides, mut stride) = (vec![0; rank], if self == Self::Spaced { 2 } else { 1 });
        for axis in innermost_first {
            strides[axis] = stride;
            stride *= shape[axis].max(1);
            match self {
                Self::Split if axis + 1 == rank => stride = 2 * stride + 8,
                Self::Padded => stride += 1,
                _ => {}
            }
        }
        match self {
            Self::Broadcast if rank > 1 => strides[0] = 0,
            Self::Constant => strides.fill(0),
            _ => {}
        }
        let offset = Self::GUARD
            + match self {
                Self::Unaligned => 1,
                Self::Split => shape.last().copied().unwrap_or(1),
                _ => 0,
            };
        let mut positions = vec![offset];
        for (&size, &stride) in shape.iter().zip(&strides) {
            positions = positions.iter().flat_map(|&start| (0..size).map(move |step| start + step * stride)).collect();
        }
        let capacity = positions.last().unwrap_or(&offset) + 1 + Self::GUARD;
        Placement { offset, strides, positions, capacity }
    }
}
