//! The scans over one chunk of one head, a token at a time. Each goes down a strip of the state that is one vector
//! wide, which stays in the cache for the whole chunk.
//!
//! The outputs, the residuals `z = v − kᵀ state` and their gradients `dw` come from strips of values. The gradients of
//! the queries, keys and decays come from strips of keys, of the transposed states.

use std::ops::Range;

use super::super::sequences::PerToken;
use crate::ops::prelude::*;

pub const CHUNK: usize = 32;

/// The distance between a state's rows. An odd number of cache lines spreads a strip over all the cache's sets.
pub fn stride(width: usize) -> usize {
    padded(width) | LANES
}

/// One head's tokens in f32, with rows padded to whole vectors.
pub struct Chunk<'s> {
    pub tokens: usize,
    pub key: usize,
    pub value: usize,
    pub is_delta: bool,
    /// Normalised, and the queries scaled.
    pub q: &'s mut [f32],
    pub k: &'s mut [f32],
    /// For each channel.
    decay: &'s mut [f32],
    decayed_q: &'s mut [f32],
    decayed_k: &'s mut [f32],
    pub beta: [f32; CHUNK],
    /// What the queries and the keys were divided by.
    pub norms: [[f32; CHUNK]; 2],
    /// `q · k`
    scores: [f32; CHUNK],
}

/// The inputs that a [`Chunk`] holds.
pub struct Inputs<'a> {
    scan: &'a Scan<'a>,
    q: PerToken<'a>,
    k: PerToken<'a>,
    log_decay: Option<PerToken<'a>>,
    strength: Option<PerToken<'a>>,
}

impl<'a> Inputs<'a> {
    pub fn new(scan: &'a Scan<'a>) -> Self {
        let of = |view| PerToken::new(view, scan.shape.heads);
        Self { scan, q: of(scan.q), k: of(scan.k), log_decay: scan.log_decay.map(of), strength: scan.strength.map(of) }
    }
}

impl<'s> Chunk<'s> {
    pub fn room(scan: &Scan<'_>) -> usize {
        5 * CHUNK * padded(scan.shape.key)
    }

    pub fn new(scan: &Scan<'_>, scratch: &'s mut [f32]) -> Self {
        let (ScanShape { key, value, .. }, is_delta) = (scan.shape, scan.is_delta);
        let [q, k, decay, decayed_q, decayed_k] = split(scratch, [CHUNK * padded(key); 5]);
        let (beta, norms, scores) = ([1.0; CHUNK], [[1.0; CHUNK]; 2], [0.0; CHUNK]);
        Self { tokens: 0, key, value, is_delta, q, k, decay, decayed_q, decayed_k, beta, norms, scores }
    }

    pub fn load(&mut self, inputs: &Inputs<'_>, tokens: Range<usize>, head: usize) {
        let (scan, width) = (inputs.scan, padded(self.key));
        self.tokens = tokens.len();
        inputs.q.gather(tokens.clone(), head, self.q, width);
        inputs.k.gather(tokens.clone(), head, self.k, width);
        if let Some(strength) = &inputs.strength {
            strength.gather(tokens.clone(), head, &mut self.beta, 1);
        }
        let log_decay = inputs.log_decay.as_ref().map(|log_decay| log_decay.read(tokens, head));
        for (t, decay) in self.decay.chunks_mut(width).take(self.tokens).enumerate() {
            match log_decay.map(|log_decay| log_decay.row(t)) {
                Some(row) if row.len() > 1 => vectorized!(exponentials(row, decay)),
                whole => decay.fill(whole.map_or(1.0, |row| row.get(0).exp())),
            }
        }
        vectorized!(prepare(self, scan));
    }

    fn keys(&self, t: usize) -> Range<usize> {
        t * padded(self.key)..t * padded(self.key) + self.key
    }

    fn values(&self, t: usize) -> Range<usize> {
        t * padded(self.value)..t * padded(self.value) + self.value
    }
}

#[inline(always)]
fn exponentials<R: Register>(x: Row<'_>, y: &mut [f32]) {
    for at in steps(0..x.len()) {
        let x = x.load::<R>(at);
        let small = (Vector::zero() - x.abs()).exp_of_negative();
        x.if_less(0.0, small, Vector::splat(1.0) / small).store(y, at);
    }
}

#[inline(always)]
pub fn dot<R: Register>(x: &[f32], y: &[f32]) -> f32 {
    let mut sum = Vector::<R>::zero();
    for at in steps(0..x.len()) {
        sum = Vector::load(x, at).mul_add(Vector::load(y, at), sum);
    }
    sum.sum()
}

#[inline(always)]
fn prepare<R: Register>(chunk: &mut Chunk<'_>, scan: &Scan<'_>) {
    let width = padded(chunk.key);
    for t in 0..chunk.tokens {
        let row = t * width..(t + 1) * width;
        let sides = [(&mut *chunk.q, &mut *chunk.decayed_q, scan.scale), (&mut *chunk.k, &mut *chunk.decayed_k, 1.0)];
        for ((x, decayed, scale), norms) in sides.into_iter().zip(&mut chunk.norms) {
            if scan.normalize_qk {
                norms[t] = (dot::<R>(&x[row.clone()], &x[row.clone()]) + QK_NORM_EPS).sqrt();
            }
            for at in steps(row.clone()) {
                let scaled = Vector::<R>::load(x, at) * (scale / norms[t]);
                scaled.store(x, at);
                (scaled * Vector::load(chunk.decay, at)).store(decayed, at);
            }
        }
        chunk.scores[t] = dot::<R>(&chunk.q[row.clone()], &chunk.k[row]);
    }
}

/// One vector of each row of a state.
struct Strip<'s> {
    state: &'s mut [f32],
    stride: usize,
    depth: usize,
}

impl<'s> Strip<'s> {
    #[inline(always)]
    fn new(state: &'s mut [f32], [depth, width]: [usize; 2], left: usize) -> Self {
        let state = &mut state[left..(depth - 1) * stride(width) + left + LANES];
        Self { state, stride: stride(width), depth }
    }

    #[inline(always)]
    fn get<R: Register>(&self, row: usize) -> Vector<R> {
        assert!(row < self.depth);
        // SAFETY: `new` checked that the last row is there.
        Vector(unsafe { R::load(self.state.as_ptr().add(row * self.stride)) })
    }

    /// `xᵀ strip` for each `x`. Two sums for each hide the latency of an addition.
    #[inline(always)]
    #[allow(clippy::needless_range_loop, reason = "`row` indexes each `x`")]
    fn read<R: Register, const N: usize>(&self, x: [&[f32]; N]) -> [Vector<R>; N] {
        let (x, mut even, mut odd) = (x.map(|x| &x[..self.depth]), [Vector::zero(); N], [Vector::zero(); N]);
        for row in 0..self.depth {
            let elements = self.get::<R>(row);
            for i in 0..N {
                (even[i], odd[i]) = (odd[i], elements.mul_add(x[i][row], even[i]));
            }
        }
        for i in 0..N {
            even[i] = even[i] + odd[i];
        }
        even
    }

    /// `strip = decay · strip + Σ x yᵀ`.
    #[inline(always)]
    fn write<R: Register, const N: usize>(&mut self, decay: Decay<'_, R>, terms: [(&[f32], Vector<R>); N]) {
        let terms = terms.map(|(x, y)| (&x[..self.depth], y));
        for row in 0..self.depth {
            let mut elements = match decay {
                Decay::OfRows(decay) => self.get::<R>(row) * decay[row],
                Decay::OfLanes(decay) => self.get::<R>(row) * decay,
            };
            for (x, y) in terms {
                elements = y.mul_add(x[row], elements);
            }
            elements.store(self.state, row * self.stride);
        }
    }
}

#[derive(Clone, Copy)]
enum Decay<'a, R> {
    OfRows(&'a [f32]),
    OfLanes(Vector<R>),
}

/// Moves `state` on, replaces the values in `x` by their residuals, and sets `y`, without the skip, if it is given.
#[inline(always)]
pub fn forward<R: Register>(c: &Chunk<'_>, state: &mut [f32], x: &mut [f32], mut y: Option<&mut [f32]>) {
    for left in steps(0..c.value) {
        let mut strip = Strip::new(state, [c.key, c.value], left);
        for t in 0..c.tokens {
            let (q, k, at) = (&c.decayed_q[c.keys(t)], &c.decayed_k[c.keys(t)], c.values(t).start + left);
            let [by_query, by_key] = match (y.is_some(), c.is_delta) {
                (true, true) => strip.read::<R, 2>([q, k]),
                (true, false) => [strip.read::<R, 1>([q])[0], Vector::zero()],
                (false, true) => [Vector::zero(), strip.read::<R, 1>([k])[0]],
                (false, false) => [Vector::zero(); 2],
            };
            let z = Vector::load(x, at) - by_key;
            z.store(x, at);
            let written = z * c.beta[t];
            strip.write(Decay::OfRows(&c.decay[c.keys(t)]), [(&c.k[c.keys(t)], written)]);
            if let Some(y) = &mut y {
                written.mul_add(c.scores[t], by_query).store(y, at);
            }
        }
    }
}

/// Moves `dstate` back, and sets `dw`, the gradient of what each token writes.
#[inline(always)]
pub fn reverse<R: Register>(c: &Chunk<'_>, dstate: &mut [f32], dy: &[f32], dw: &mut [f32]) {
    for left in steps(0..c.value) {
        let mut strip = Strip::new(dstate, [c.key, c.value], left);
        for t in (0..c.tokens).rev() {
            let (q, k, at) = (&c.decayed_q[c.keys(t)], &c.decayed_k[c.keys(t)], c.values(t).start + left);
            let (dy, decay) = (Vector::<R>::load(dy, at), Decay::OfRows(&c.decay[c.keys(t)]));
            let gradient = dy.mul_add(c.scores[t], strip.read::<R, 1>([&c.k[c.keys(t)]])[0]);
            gradient.store(dw, at);
            if c.is_delta {
                strip.write(decay, [(q, dy), (k, gradient * -c.beta[t])]);
            } else {
                strip.write(decay, [(q, dy)]);
            }
        }
    }
}

/// Sets the gradients of the chunk's own `q` and `k`, and of each channel's log-decay. It takes the state before the
/// chunk and the gradient of the one after it, both transposed, and uses them up.
///
/// `dg[t] = dg[t + 1] +` what token `t` reads `−` what it writes for later tokens. Rounding would build up along that
/// sum, so each chunk starts it afresh from `state · dstate`.
#[inline(always)]
pub fn key_gradients<R: Register>(
    c: &Chunk<'_>,
    [state, dstate]: [&mut [f32]; 2],
    [dy, z, dw]: [&[f32]; 3],
    [dq, dk, dg]: [&mut [f32]; 3],
) {
    let mut scores = [0.0; CHUNK];
    for (t, score) in scores.iter_mut().enumerate().take(c.tokens) {
        let row = c.values(t).start..c.values(t + 1).start;
        *score = dot::<R>(&dy[row.clone()], &z[row]);
    }
    for left in steps(0..c.key) {
        let mut strip = Strip::new(state, [c.value, c.key], left);
        for (t, &score) in scores.iter().enumerate().take(c.tokens) {
            let (at, values) = (c.keys(t).start + left, c.values(t));
            let (q, k) = (Vector::<R>::load(c.q, at), Vector::load(c.k, at) * c.beta[t]);
            let [by_dy, by_dw] = match c.is_delta {
                true => strip.read::<R, 2>([&dy[values.clone()], &dw[values.clone()]]),
                false => [strip.read::<R, 1>([&dy[values.clone()]])[0], Vector::zero()],
            };
            let decay = Vector::load(c.decay, at);
            let (by_dy, by_dw) = (by_dy * decay, by_dw * decay);
            strip.write(Decay::OfLanes(decay), [(&z[values], k)]);
            k.mul_add(score, by_dy).store(dq, at);
            (by_dw * -c.beta[t]).store(dk, at);
            (q * by_dy - k * by_dw).store(dg, at);
        }

        let (mut dstrip, mut sum) = (Strip::new(dstate, [c.value, c.key], left), Vector::<R>::zero());
        for row in 0..c.value {
            sum = strip.get::<R>(row).mul_add(dstrip.get(row), sum);
        }
        for t in (0..c.tokens).rev() {
            let (at, values) = (c.keys(t).start + left, c.values(t));
            let [by_z] = dstrip.read::<R, 1>([&z[values.clone()]]);
            let (decay, q) = (Decay::OfLanes(Vector::<R>::load(c.decay, at)), Vector::<R>::load(c.decayed_q, at));
            if c.is_delta {
                let k = Vector::load(c.decayed_k, at) * -c.beta[t];
                dstrip.write(decay, [(&dy[values.clone()], q), (&dw[values], k)]);
            } else {
                dstrip.write(decay, [(&dy[values], q)]);
            }
            (Vector::<R>::load(c.q, at).mul_add(scores[t], by_z) * c.beta[t]).add_to(dk, at);
            sum = sum + (Vector::load(dg, at) - Vector::<R>::load(c.k, at) * by_z * c.beta[t]);
            sum.store(dg, at);
        }
    }
}
