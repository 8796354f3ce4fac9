use std::ops::{Add, Div, Mul, Sub};

use super::{LANES, Register};

/// [`LANES`] floats. Wherever a second vector is taken, an f32 stands for itself in every lane.
#[derive(Clone, Copy)]
pub struct Vector<R>(pub R);

impl<R: Register> From<f32> for Vector<R> {
    #[inline(always)]
    fn from(value: f32) -> Self {
        Self::splat(value)
    }
}

macro_rules! operators {
    ($($operator:ident::$method:ident),*) => {$(
        impl<R: Register> $operator for Vector<R> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self(self.0.$method(other.0))
            }
        }

        impl<R: Register> $operator<f32> for Vector<R> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: f32) -> Self {
                Self(self.0.$method(R::splat(other)))
            }
        }
    )*};
}

operators!(Add::add, Sub::sub, Mul::mul, Div::div);

/// Lanewise methods that [`Register`] defines.
macro_rules! lanewise {
    ($($method:ident($($argument:ident),*);)*) => {$(
        #[inline(always)]
        pub fn $method(self $(, $argument: impl Into<Self>)*) -> Self {
            Self(self.0.$method($($argument.into().0),*))
        }
    )*};
}

impl<R: Register> Vector<R> {
    #[inline(always)]
    pub fn splat(value: f32) -> Self {
        const { assert!(R::WIDTH == LANES) };
        Self(R::splat(value))
    }

    #[inline(always)]
    pub fn zero() -> Self {
        Self::splat(0.0)
    }

    #[inline(always)]
    pub fn load(values: &[f32], at: usize) -> Self {
        // SAFETY: the slice has a whole vector.
        Self(unsafe { R::load(values[at..at + LANES].as_ptr()) })
    }

    #[inline(always)]
    pub fn store(self, values: &mut [f32], at: usize) {
        // SAFETY: the slice has a whole vector.
        unsafe { self.0.store(values[at..at + LANES].as_mut_ptr()) }
    }

    #[inline(always)]
    pub fn add_to(self, values: &mut [f32], at: usize) {
        (self + Self::load(values, at)).store(values, at);
    }

    lanewise! {
        mul_add(factor, term);
        sqrt();
        abs();
        at_least(bound);
        at_most(bound);
        if_less(other, then, otherwise);
        if_equal(other, then, otherwise);
        low_bits_to_exponent();
    }

    /// Limits the magnitude. NaN stays NaN.
    #[inline(always)]
    pub fn within(self, limit: f32) -> Self {
        self.at_least(-limit).at_most(limit)
    }

    /// Each lane's own number.
    #[inline(always)]
    pub fn indices() -> Self {
        const INDICES: [f32; LANES] = [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        Self::load(&INDICES, 0)
    }

    /// Replaces the lanes from `count` on.
    #[inline(always)]
    pub fn first(self, count: usize, filler: f32) -> Self {
        if count >= LANES { self } else { Self::indices().if_less(count as f32, self, filler) }
    }

    #[inline(always)]
    pub fn zip(self, other: Self) -> (Self, Self) {
        let (low, high) = self.0.zip(other.0);
        (Self(low), Self(high))
    }

    #[inline(always)]
    pub fn unzip(self, other: Self) -> (Self, Self) {
        let (even, odd) = self.0.unzip(other.0);
        (Self(even), Self(odd))
    }

    #[inline(always)]
    pub fn sum(self) -> f32 {
        self.0.sum()
    }

    /// The largest lane, ignoring NaN.
    #[inline(always)]
    pub fn largest(self) -> f32 {
        let mut lanes = [0.0; LANES];
        self.store(&mut lanes, 0);
        lanes.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    /// Lane `i` is the sum of `vectors[i]`.
    #[inline(always)]
    pub fn sums(mut vectors: [Self; LANES]) -> Self {
        for round in 1..=LANES.ilog2() {
            for i in 0..LANES >> round {
                let (even, odd) = vectors[2 * i].unzip(vectors[2 * i + 1]);
                vectors[i] = even + odd;
            }
        }
        vectors[0]
    }

    #[inline(always)]
    pub fn transpose(mut vectors: [Self; LANES]) -> [Self; LANES] {
        for _ in 0..LANES.ilog2() {
            let old = vectors;
            for i in 0..LANES / 2 {
                (vectors[2 * i], vectors[2 * i + 1]) = old[i].zip(old[i + LANES / 2]);
            }
        }
        vectors
    }
}
