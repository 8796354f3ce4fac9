//! The arithmetic, on padded f32 copies. Vectors run along the value axis, and padding stays zero.

use crate::ops::prelude::*;
use crate::simd::product::{Strided, accumulate, add_product};

/// Steps from one checkpoint to the next.
pub const CHUNK: usize = M2RnnShape::CHECKPOINT_INTERVAL;
/// Rows of the state in a block: as many as a vector has lanes for their gradients of `q` and `k`.
pub const BLOCK: usize = LANES;

#[derive(Clone, Copy)]
pub struct Sizes {
    pub key: usize,
    pub value: usize,
    pub padded_key: usize,
    pub padded_value: usize,
}

impl Sizes {
    pub fn new(key: usize, value: usize) -> Self {
        Self { key, value, padded_key: key.next_multiple_of(BLOCK), padded_value: value.next_multiple_of(LANES) }
    }

    pub fn state(self) -> usize {
        self.padded_key * self.padded_value
    }

    pub fn weight(self) -> usize {
        self.padded_value * self.padded_value
    }

    #[inline(always)]
    pub fn block(self) -> usize {
        BLOCK * self.padded_value
    }

    /// The lengths of a [`Chunk`]'s fields.
    pub fn chunk(self) -> [usize; 4] {
        [self.padded_key, self.padded_key, self.padded_value, 1].map(|width| CHUNK * width)
    }

    /// Tells the compiler that a row is one vector, which removes most of the loops and the index arithmetic.
    #[inline(always)]
    fn one_vector_wide(self) -> Self {
        Self { padded_value: LANES, ..self }
    }
}

/// One head's inputs, or their gradients, for a chunk of tokens.
pub struct Chunk<'a> {
    pub q: &'a mut [f32],
    pub k: &'a mut [f32],
    pub v: &'a mut [f32],
    pub forget: &'a mut [f32],
}

impl<'a> Chunk<'a> {
    pub fn new(sizes: Sizes, scratch: &'a mut [f32]) -> Self {
        let [q, k, v, forget] = split(scratch, sizes.chunk());
        Self { q, k, v, forget }
    }
}

/// One block of one head's state over one chunk.
#[derive(Clone, Copy)]
pub struct Scan<'a> {
    pub sizes: Sizes,
    pub weight: &'a [f32],
    pub inputs: &'a Chunk<'a>,
    pub steps: usize,
    /// The block's first row.
    pub first: usize,
}

/// What backward reads, writes and adds to.
pub struct Reverse<'a, 'b> {
    pub transposed_weight: &'a [f32],
    pub dy: &'a [f32],
    pub limit: f32,
    /// `CHUNK + 1` blocks, the first of which holds the checkpoint.
    pub states: &'a mut [f32],
    /// `CHUNK` blocks: each step's `z`, which the gradient of its argument then replaces.
    pub activations: &'a mut [f32],
    /// The gradient of the block, after the chunk on entry and before it on return.
    pub dstate: &'a mut [f32],
    /// The block's part of `q` and `k` is set; `v` and `forget` are added to.
    pub gradients: &'a mut Chunk<'b>,
    pub dweight: &'a mut [f32],
}

impl Scan<'_> {
    /// Advances `state` and adds the block's part of each step's output to `y`. `spare` is another block.
    pub fn forward(self, state: &mut [f32], spare: &mut [f32], y: &mut [f32]) {
        if self.sizes.padded_value == LANES {
            vectorized!(forward(Self { sizes: self.sizes.one_vector_wide(), ..self }, state, spare, y));
        } else {
            vectorized!(forward(self, state, spare, y));
        }
    }

    pub fn backward(self, reverse: Reverse<'_, '_>) {
        if self.sizes.padded_value == LANES {
            vectorized!(backward(Self { sizes: self.sizes.one_vector_wide(), ..self }, reverse));
        } else {
            vectorized!(backward(self, reverse));
        }
    }

    /// The block's entries of one step's `q` or `k`.
    #[inline(always)]
    fn keys<'v>(&self, values: &'v [f32], step: usize) -> &'v [f32] {
        &values[step * self.sizes.padded_key + self.first..][..BLOCK]
    }

    #[inline(always)]
    fn values<'v>(&self, values: &'v [f32], step: usize) -> &'v [f32] {
        &values[step * self.sizes.padded_value..][..self.sizes.padded_value]
    }

    /// `z = tanh(old · weight + k vᵀ)` and `new = forget · old + (1 − forget) · z`.
    #[inline(always)]
    fn advance<R: Register>(&self, step: usize, old: &[f32], new: &mut [f32], z: Option<&mut [f32]>) {
        if R::COUNT >= 32 {
            self.advance_by::<R, 8>(step, old, new, z);
        } else {
            self.advance_by::<R, 4>(step, old, new, z);
        }
    }

    #[inline(always)]
    fn advance_by<R: Register, const ROWS: usize>(
        &self,
        step: usize,
        old: &[f32],
        new: &mut [f32],
        mut z: Option<&mut [f32]>,
    ) {
        let (width, forget) = (self.sizes.padded_value, self.inputs.forget[step]);
        let (k, v) = (self.keys(self.inputs.k, step), self.values(self.inputs.v, step));
        for top in (0..BLOCK / ROWS).map(|group| group * ROWS) {
            let (old, new) = (&old[top * width..][..ROWS * width], &mut new[top * width..][..ROWS * width]);
            for left in steps(0..width) {
                let mut sums = [[Vector::<R>::load(v, left)]; ROWS];
                for row in 0..ROWS {
                    sums[row][0] = sums[row][0] * k[top + row];
                }
                let state = Strided { values: old, down: width, across: 1 };
                let sums = accumulate(sums, state, &self.weight[left..], width, self.sizes.value);
                for (row, [sum]) in sums.iter().enumerate() {
                    let (at, activation) = (row * width + left, sum.quick_tanh());
                    Vector::load(old, at).mul_add(forget, activation * (1.0 - forget)).store(new, at);
                    if let Some(z) = &mut z {
                        activation.store(z, top * width + at);
                    }
                }
            }
        }
    }
}

#[inline(always)]
fn forward<R: Register>(scan: Scan<'_>, state: &mut [f32], spare: &mut [f32], y: &mut [f32]) {
    let (width, block) = (scan.sizes.padded_value, scan.sizes.block());
    let (mut old, mut new) = (&mut state[..block], &mut spare[..block]);
    // An infinite `v` makes the padding NaN, so only true rows reach `y`.
    let rows = BLOCK.min(scan.sizes.key - scan.first);
    for step in 0..scan.steps {
        scan.advance::<R>(step, old, new, None);
        let q = scan.keys(scan.inputs.q, step);
        add_product::<R>(&mut y[step * width..][..width], Strided::rows(q, BLOCK), new, width, rows);
        (old, new) = (new, old);
    }
    if scan.steps % 2 == 1 {
        new.copy_from_slice(old);
    }
}

#[inline(always)]
fn backward<R: Register>(scan: Scan<'_>, reverse: Reverse<'_, '_>) {
    let Reverse { transposed_weight, dy, limit, states, activations, dstate, gradients, dweight } = reverse;
    let (Sizes { value, padded_key, padded_value: width, .. }, block) = (scan.sizes, scan.sizes.block());
    let dstate = &mut dstate[..block];
    for step in 0..scan.steps {
        let (old, new) = states[step * block..][..2 * block].split_at_mut(block);
        scan.advance::<R>(step, old, new, Some(&mut activations[step * block..][..block]));
    }
    for step in (0..scan.steps).rev() {
        let (old, new) = states[step * block..][..2 * block].split_at(block);
        let (z, forget) = (&mut activations[step * block..][..block], scan.inputs.forget[step]);
        let (q, k) = (scan.keys(scan.inputs.q, step), scan.keys(scan.inputs.k, step));
        let (v, dy) = (scan.values(scan.inputs.v, step), scan.values(dy, step));
        let mut dforget = Vector::<R>::zero();
        for left in steps(0..width) {
            let (dy, mut dv) = (Vector::<R>::load(dy, left), Vector::zero());
            for row in 0..BLOCK {
                let at = row * width + left;
                let (dnew, activation) =
                    (dy.mul_add(q[row], Vector::load(dstate, at)).within(limit), Vector::load(z, at));
                let dsum = dnew * (activation * activation).mul_add(forget - 1.0, 1.0 - forget);
                dforget = dnew.mul_add(Vector::load(old, at) - activation, dforget);
                dv = dsum.mul_add(k[row], dv);
                dsum.store(z, at);
                (dnew * forget).store(dstate, at);
            }
            dv.add_to(gradients.v, step * width + left);
        }
        gradients.forget[step] += dforget.sum();
        rows_times_vector::<R>(new, dy).store(gradients.q, step * padded_key + scan.first);
        rows_times_vector::<R>(z, v).store(gradients.k, step * padded_key + scan.first);
        add_product::<R>(dstate, Strided { values: z, down: width, across: 1 }, transposed_weight, width, value);
    }
    let transposed_states = Strided { values: states, down: 1, across: width };
    add_product::<R>(&mut dweight[..width * width], transposed_states, activations, width, scan.steps * BLOCK);
}

/// The dot product of each row of a block with a vector.
#[inline(always)]
fn rows_times_vector<R: Register>(rows: &[f32], vector: &[f32]) -> Vector<R> {
    let mut products = [Vector::load(vector, 0); BLOCK];
    for (row, product) in products.iter_mut().enumerate() {
        *product = *product * Vector::load(rows, row * vector.len());
        for left in steps(LANES..vector.len()) {
            *product = Vector::load(rows, row * vector.len() + left).mul_add(Vector::load(vector, left), *product);
        }
    }
    Vector::sums(products)
}
