use crate::ops::prelude::*;

/// Rotary position embedding: turns each pair `(a, b)` of a head by `position · frequency`.
///
/// ```text
/// frequency[i] = theta ^ (-2i / rotary_dim)
/// y            = (a · cos - b · sin, a · sin + b · cos)
/// ```
///
/// Pair `i` is elements `(i, i + rotary_dim / 2)`, or `(2i, 2i + 1)` if interleaved. Elements from `rotary_dim` on are
/// copied. Whole turns are taken out of an angle before it is rounded to f32, so late positions lose nothing.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::from_slice(&stream, &[1, 1, 2], &[1.0f32, 0.0])?;
/// let positions = Tensor::from_slice(&stream, &[1], &[2])?;
/// let y = xma::rope(&stream, Rope::new(x.view(), Rotary::new(positions.view())))?;
/// assert!((y.to_f32_vec()?[1] - 2f32.sin()).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("rope", rules)]
pub struct Rope<'a> {
    /// Backward uses only its shape.
    #[input([.., heads?, dim?])]
    x: View<'a>,
    /// The positions, and how they turn a head, as in `Rotary::new(positions).theta(5e5)`.
    #[flatten]
    rotary: Rotary<'a>,
}

/// The positions and options of a [`Rope`], which ops that include one take too.
#[op]
pub struct Rotary<'a> {
    /// One for each token. Any value is valid.
    #[input([..], dtype = index, Contiguous)]
    positions: View<'a>,
    /// The base of the frequencies: at least 1, and 10000 by default.
    #[option(default = 10000.0, Rule(|theta| theta >= 1.0 && theta.is_finite(), "a finite number from 1 up"))]
    theta: f64,
    /// Each pair's frequency in radians for each position, in place of `theta`, as scaled forms such as Llama 3's need.
    /// They get no gradient.
    #[input([pairs?], dtype = f32, Contiguous)]
    frequencies: Option<View<'a>>,
    /// How many elements of a head turn. By default twice the number of `frequencies`, or else all.
    rotary_dim: Option<usize>,
    /// Pairs neighbours, in place of halves.
    #[option(default = false)]
    interleaved: bool,
}

#[forward(kernel = rope)]
pub struct RopeForward<'a> {
    op: Rope<'a>,
    #[output([.., heads?, dim?])]
    y: ViewMut<'a>,
}

#[backward(kernel = rope, x = dy)]
pub struct RopeBackward<'a> {
    op: Rope<'a>,
    #[gradient]
    dy: View<'a>,
    /// It is `dy` turned back.
    #[gradient]
    dx: ViewMut<'a>,
}

/// Kernels for [`Rope`]. There is at least one head of one token. `positions` and `frequencies` are contiguous, and the
/// other views that are read or written have [`rows`](View::rows).
pub trait RopeKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<RopeForward<'_>>) -> Result<()>;
    /// Sets `dx`.
    fn backward(&self, stream: &Stream, call: Checked<RopeBackward<'_>>) -> Result<()>;
}

impl Rotary<'_> {
    /// How many pairs turn in a head of `dim` elements.
    pub fn pairs(&self, dim: usize) -> usize {
        self.rotary_dim.map(|size| size / 2).or(self.frequencies.map(|given| given.len())).unwrap_or(dim / 2)
    }

    /// For backends: each pair's frequency over that of the pair before, without `frequencies`.
    pub fn ratio(&self, dim: usize) -> f64 {
        self.theta.powf(-1.0 / self.pairs(dim) as f64)
    }

    /// Checks that the pairs fit a head of `dim` elements.
    pub(crate) fn check_pairs(&self, sizes: &Sizes<'_>, dim: usize) -> Result<()> {
        let (check, pairs) = (sizes.check(), self.pairs(dim));
        let fits = |size: usize| size.is_multiple_of(2) && (2..=dim).contains(&size);
        if let (None, Some(given)) = (self.rotary_dim, self.frequencies) {
            return check.shape_is(
                "frequencies",
                given,
                fits(2 * pairs),
                format_args!("[pairs], from 1 to {}", dim / 2),
            );
        }
        let size = self.rotary_dim.unwrap_or(dim);
        check.value("rotary_dim", size, fits(size), "an even number from 2 to the size of a head")?;
        self.frequencies.map_or(Ok(()), |given| check.shape("frequencies", given, &[pairs]))
    }
}

impl Rope<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        self.rotary.check_pairs(sizes, sizes.size("dim"))
    }
}
