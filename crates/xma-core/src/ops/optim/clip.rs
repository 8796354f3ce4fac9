use crate::check::Check;
use crate::ops::Fill;
use crate::ops::prelude::*;

/// The Euclidean norm of many tensors taken as one vector. It is finite whenever the true norm fits f32.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let a = Tensor::full(&stream, DType::F32, &[9], 1.0)?;
/// let b = Tensor::full(&stream, DType::F32, &[4], 2.0)?;
/// let norm = xma::global_norm(&stream, GlobalNorm::new([a.view(), b.view()]))?;
/// assert_eq!(norm.to_f32_vec()?, [5.0]);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
#[must_use]
pub struct GlobalNorm<'a> {
    /// The tensors, of any shapes.
    pub tensors: Vec<View<'a>>,
}

/// [`GlobalNorm`] with its output.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct GlobalNormForward<'a> {
    /// The inputs.
    pub op: GlobalNorm<'a>,
    /// f32, of shape `[]`.
    pub norm: ViewMut<'a>,
}

/// Scaling by `min(1, max_norm / (norm + 1e-6))`, as `torch.nn.utils.clip_grad_norm_` does. A NaN norm gives NaN.
///
/// [`apply`](Self::apply) scales tensors in place; [`AdamW::clip`](crate::ops::AdamW::clip) saves that pass.
///
/// ```
/// # use xma::{Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let mut gradient = Tensor::from_slice(&stream, &[2], &[3.0f32, 4.0])?;
/// let norm = xma::global_norm(&stream, GlobalNorm::new([gradient.view()]))?;
/// Clip::new(norm.view(), 1.0).apply([gradient.view_mut()]).run(&stream)?;
/// assert!((gradient.to_f32_vec()?[0] - 0.6).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[op("clip")]
pub struct Clip<'a> {
    /// The [`GlobalNorm`].
    #[input([], dtype = f32, Any)]
    norm: View<'a>,
    /// The largest norm that is left alone.
    #[option(Rule(|norm| norm >= 0.0, "a number that is not negative"))]
    max_norm: f32,
}

/// [`Clip`] with the tensors to scale.
#[derive(Debug)]
#[non_exhaustive]
#[must_use]
pub struct ClipApply<'a> {
    /// The norm and its limit.
    pub op: Clip<'a>,
    /// Scaled in place.
    pub tensors: Vec<ViewMut<'a>>,
}

/// Kernels for [`GlobalNorm`] and [`Clip`]. There is at least one tensor, and each is contiguous and not empty.
pub trait ClipKernels {
    /// Sets `norm`.
    fn global_norm(&self, stream: &Stream, call: Checked<GlobalNormForward<'_>>) -> Result<()>;
    /// Scales the tensors.
    fn apply(&self, stream: &Stream, call: Checked<ClipApply<'_>>) -> Result<()>;
}

impl<'a> GlobalNorm<'a> {
    /// The norm of all of `tensors`.
    pub fn new(tensors: impl IntoIterator<Item = View<'a>>) -> Self {
        Self { tensors: tensors.into_iter().collect() }
    }

    /// Writes the norm to an f32 scalar.
    pub fn forward(self, norm: ViewMut<'a>) -> GlobalNormForward<'a> {
        GlobalNormForward { op: self, norm }
    }
}

impl GlobalNormForward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(mut self, stream: &Stream) -> Result<()> {
        let check = Check("global_norm");
        self.op.tensors.iter().try_for_each(|&tensor| check.float("tensors", tensor))?;
        check.exactly("norm", self.norm.view(), DType::F32, &[])?;
        let stream = &self.enter(check.0, stream)?;
        self.op.tensors.retain(|tensor| !tensor.is_empty());
        if self.op.tensors.is_empty() {
            return Fill::new(self.norm, 0.0).run(stream);
        }
        self.dispatch(stream, &StandIns::default(), |call| stream.kernels(Backend::clip)?.global_norm(stream, call))
    }
}

impl<'a> Clip<'a> {
    /// Added to the norm before dividing by it.
    pub const EPS: f32 = 1e-6;

    /// Scales `tensors` in place.
    pub fn apply(self, tensors: impl IntoIterator<Item = ViewMut<'a>>) -> ClipApply<'a> {
        ClipApply { op: self, tensors: tensors.into_iter().collect() }
    }
}

impl ClipApply<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(mut self, stream: &Stream) -> Result<()> {
        let check = self.op.sizes()?.check();
        self.tensors.iter().try_for_each(|tensor| check.float("tensors", tensor.view()))?;
        let stream = &self.enter(check.0, stream)?;
        self.tensors.retain(|tensor| !tensor.is_empty());
        if self.tensors.is_empty() {
            return Ok(());
        }
        self.dispatch(stream, &StandIns::default(), |call| stream.kernels(Backend::clip)?.apply(stream, call))
    }
}

impl<'a> Operands<'a> for GlobalNormForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        const TENSORS: Field = Field::undeclared("tensors", Role::Input, Need::Contiguous);
        self.op.tensors.iter_mut().try_for_each(|tensor| visit.input(&TENSORS, tensor))?;
        visit.output(&Field::undeclared("norm", Role::Output, Need::Any), &mut self.norm, Write::Set)
    }
}

impl<'a> Operands<'a> for ClipApply<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        const TENSORS: Field = Field::undeclared("tensors", Role::Updated, Need::Contiguous);
        self.op.operands(visit)?;
        self.tensors.iter_mut().try_for_each(|tensor| visit.output(&TENSORS, tensor, Write::Set))
    }
}
