use crate::ops::prelude::*;

const CHECK: Check = Check("rope");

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
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Rope<'a> {
    /// `[..., heads, dim]`.
    pub x: View<'a>,
    /// The positions, `[...]`, and how they turn a head.
    pub rotary: Rotary<'a>,
}

/// The positions and options of a [`Rope`], which ops that include one take too.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Rotary<'a> {
    /// i32 or i64, one for each token. Any value is valid.
    pub positions: View<'a>,
    /// The base of the frequencies, at least 1.
    pub theta: f64,
    /// f32, `[rotary_dim / 2]`, in radians for each position. They take the place of `theta`.
    pub frequencies: Option<View<'a>>,
    /// How many elements of a head turn. By default twice the number of `frequencies`, or else all.
    pub rotary_dim: Option<usize>,
    /// Whether neighbours make a pair.
    pub interleaved: bool,
}

/// [`Rope`] with its output.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct RopeForward<'a> {
    /// The inputs.
    pub op: Rope<'a>,
    /// Of the shape of `x`.
    pub y: ViewMut<'a>,
}

/// [`Rope`] with its gradients. The frequencies get none.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct RopeBackward<'a> {
    /// The inputs. Only the shape of `x` is used.
    pub op: Rope<'a>,
    /// The incoming gradient.
    pub dy: View<'a>,
    /// The gradient of `x`: `dy` turned back.
    pub dx: ViewMut<'a>,
}

/// Kernels for [`Rope`]. There is at least one head of one token. `positions` and `frequencies` are contiguous, and the
/// other views that are read or written have [`rows`](View::rows).
pub trait RopeKernels {
    /// Sets `y`.
    fn forward(&self, stream: &Stream, call: Checked<RopeForward<'_>>) -> Result<()>;
    /// Sets `dx`.
    fn backward(&self, stream: &Stream, call: Checked<RopeBackward<'_>>) -> Result<()>;
}

impl<'a> Rotary<'a> {
    /// Whole heads, paired by halves, with a `theta` of 10000.
    pub fn new(positions: View<'a>) -> Self {
        Self { positions, theta: 10000.0, frequencies: None, rotary_dim: None, interleaved: false }
    }

    setters! {
        /// Sets the base of the frequencies.
        theta: f64;
        /// Gives each pair's frequency, as scaled forms such as Llama 3's need.
        frequencies: Some(View<'a>);
        /// Turns only this many elements of a head.
        rotary_dim: Some(usize);
        /// Pairs neighbours, in place of halves.
        interleaved: bool;
    }

    /// How many pairs turn in a head of `dim` elements.
    pub fn pairs(&self, dim: usize) -> usize {
        self.rotary_dim.map(|size| size / 2).or(self.frequencies.map(|given| given.len())).unwrap_or(dim / 2)
    }

    /// For backends: each pair's frequency over that of the pair before, without `frequencies`.
    pub fn ratio(&self, dim: usize) -> f64 {
        self.theta.powf(-1.0 / self.pairs(dim) as f64)
    }

    pub(crate) fn validate(&self, check: Check, tokens: &[usize], dim: usize) -> Result<()> {
        check.index("positions", self.positions)?;
        check.shape("positions", self.positions, tokens)?;
        check.value("theta", self.theta, (1.0..f64::INFINITY).contains(&self.theta), "a finite number from 1 up")?;
        let (pairs, fits) = (self.pairs(dim), |size: usize| size.is_multiple_of(2) && (2..=dim).contains(&size));
        match (self.rotary_dim, self.frequencies) {
            (None, Some(given)) if !fits(2 * pairs) => {
                Err(check.wrong_shape("frequencies", given.shape(), format!("[pairs], from 1 to {}", dim / 2)))
            }
            (None, Some(_)) => Ok(()),
            (size, _) => {
                let size = size.unwrap_or(dim);
                check.value("rotary_dim", size, fits(size), "an even number from 2 to the size of a head")
            }
        }?;
        check.exactly("frequencies", self.frequencies, DType::F32, &[pairs])
    }

    pub(crate) fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("positions", &mut self.positions, Need::Contiguous)?;
        visit.input("frequencies", &mut self.frequencies, Need::Contiguous)
    }
}

impl<'a> Rope<'a> {
    /// Turns the heads of `x`, as in `Rope::new(x, Rotary::new(positions).theta(5e5))`.
    pub fn new(x: View<'a>, rotary: Rotary<'a>) -> Self {
        Self { x, rotary }
    }

    /// Writes the result to `y`.
    pub fn forward(self, y: ViewMut<'a>) -> RopeForward<'a> {
        RopeForward { op: self, y }
    }

    /// Writes the gradient of `x` to `dx`.
    pub fn backward(self, dy: View<'a>, dx: ViewMut<'a>) -> RopeBackward<'a> {
        RopeBackward { op: self, dy, dx }
    }

    fn validate(&self) -> Result<()> {
        CHECK.float("x", self.x)?;
        match self.x.shape() {
            [tokens @ .., _, dim] => self.rotary.validate(CHECK, tokens, *dim),
            shape => Err(CHECK.wrong_shape("x", shape, "[..., heads, dim]")),
        }
    }
}

impl RopeForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        call.op.validate()?;
        CHECK.floats("y", &call.y, call.op.x.shape())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.y.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::rope)?;
        call.dispatch(stream, &stand_ins, |call| kernels.forward(stream, call))
    }
}

impl RopeBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        call.op.validate()?;
        CHECK.floats("dy", call.dy, call.op.x.shape())?;
        CHECK.floats("dx", &call.dx, call.op.x.shape())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.dx.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::rope)?;
        call.dispatch(stream, &stand_ins, |call| kernels.backward(stream, call))
    }
}

impl<'a> Call<'a> for RopeForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.op.x, Need::Rows)?;
        self.op.rotary.inputs(visit)?;
        visit.output("y", &mut self.y, Need::Rows)
    }
}

impl<'a> Call<'a> for RopeBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.op.x, Need::Any)?;
        self.op.rotary.inputs(visit)?;
        visit.input("dy", &mut self.dy, Need::Rows)?;
        visit.output("dx", &mut self.dx, Need::Rows)
    }
}
