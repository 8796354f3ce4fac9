use crate::ops::prelude::*;
use crate::ops::write_empty_sum;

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
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct Clip<'a> {
    /// The [`GlobalNorm`]: f32, of shape `[]`.
    pub norm: View<'a>,
    /// The largest norm that is left alone.
    pub max_norm: f32,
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
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, check) = (StandIns::default(), Check("global_norm"));
        let mut call = self;
        call.op.tensors.iter().try_for_each(|tensor| check.float("tensors", tensor))?;
        check.exactly("norm", &call.norm, DType::F32, &[])?;
        let stream = &call.begin(check.0, stream)?;
        call.op.tensors.retain(|tensor| !tensor.is_empty());
        if call.op.tensors.is_empty() {
            return write_empty_sum(stream, Some(call.norm), Write::Set);
        }
        let kernels = stream.kernels(Backend::clip)?;
        call.dispatch(stream, &stand_ins, |call| kernels.global_norm(stream, call))
    }
}

impl<'a> Clip<'a> {
    /// Added to the norm before dividing by it.
    pub const EPS: f32 = 1e-6;

    /// Limits tensors whose norm is `norm` to `max_norm`.
    pub fn new(norm: View<'a>, max_norm: f32) -> Self {
        Self { norm, max_norm }
    }

    /// Scales `tensors` in place.
    pub fn apply(self, tensors: impl IntoIterator<Item = ViewMut<'a>>) -> ClipApply<'a> {
        ClipApply { op: self, tensors: tensors.into_iter().collect() }
    }

    pub(crate) fn validate(&self, check: Check) -> Result<()> {
        check.exactly("norm", self.norm, DType::F32, &[])?;
        check.value("max_norm", self.max_norm, self.max_norm >= 0.0, "a number that is not negative")
    }
}

impl ClipApply<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, check) = (StandIns::default(), Check("clip"));
        let mut call = self;
        call.op.validate(check)?;
        call.tensors.iter().try_for_each(|tensor| check.float("tensors", tensor))?;
        let stream = &call.begin(check.0, stream)?;
        call.tensors.retain(|tensor| !tensor.is_empty());
        if call.tensors.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::clip)?;
        call.dispatch(stream, &stand_ins, |call| kernels.apply(stream, call))
    }
}

impl<'a> Call<'a> for GlobalNormForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.tensors.iter_mut().try_for_each(|tensor| visit.input("tensors", tensor, Need::Contiguous))?;
        visit.output("norm", &mut self.norm, Need::Any)
    }
}

impl<'a> Call<'a> for ClipApply<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("norm", &mut self.op.norm, Need::Any)?;
        self.tensors.iter_mut().try_for_each(|tensor| visit.written("tensors", tensor, Need::Contiguous, Write::Add))
    }
}
