use std::str::FromStr;

use super::cross_entropy_one_pass::LossOnePass;
use crate::backend::Fault;
use crate::ops::prelude::*;

pub(crate) const CHECK: Check = Check("cross_entropy");

/// How the rows' losses are combined.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Reduction {
    /// The mean over the labels that are not ignored, and 0 when there are none.
    Mean,
    /// The sum.
    Sum,
    /// One loss for each row.
    None,
}

impl Reduction {
    /// The name that [`str::parse`] takes.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Mean => "mean",
            Self::Sum => "sum",
            Self::None => "none",
        }
    }
}

impl FromStr for Reduction {
    type Err = crate::Error;

    fn from_str(name: &str) -> Result<Self> {
        crate::check::by_name("reduction", name, &[Self::Mean, Self::Sum, Self::None], Self::name)
    }
}

/// The options of both losses; see [`CrossEntropy`] for the formula.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct LossOptions {
    /// [`Reduction::Mean`] by default.
    pub reduction: Reduction,
    /// Scales the logits. 1 by default.
    pub multiplier: f32,
    /// The label of rows that have no loss and no gradient. -100 by default.
    pub ignore_index: i64,
    /// The share of the target that is spread over all classes.
    pub label_smoothing: f32,
    /// The weight of the squared log-sum-exp.
    pub z_loss: f32,
    /// The bound of the scaled logits.
    pub softcap: Option<f32>,
}

impl Default for LossOptions {
    fn default() -> Self {
        Self {
            reduction: Reduction::Mean,
            multiplier: 1.0,
            ignore_index: -100,
            label_smoothing: 0.0,
            z_loss: 0.0,
            softcap: None,
        }
    }
}

impl LossOptions {
    pub(crate) fn validate(&self, check: Check) -> Result<()> {
        check.finite("multiplier", self.multiplier)?;
        check.value(
            "label_smoothing",
            self.label_smoothing,
            (0.0..=1.0).contains(&self.label_smoothing),
            "a number from 0 to 1",
        )?;
        check.finite("z_loss", self.z_loss)?;
        self.softcap
            .map_or(Ok(()), |cap| check.value("softcap", cap, cap > 0.0 && cap.is_finite(), "a finite number above 0"))
    }

    pub(crate) fn loss_shape<'s>(&self, labels: &'s [usize]) -> &'s [usize] {
        if self.reduction == Reduction::None { labels } else { &[] }
    }

    /// For backends: what a bad label raises.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("labels", "labels from 0 to one less than the number of classes, or `ignore_index`")
    }
}

/// The builder methods of an op with a [`LossOptions`] field called `options`.
macro_rules! loss_setters {
    () => {
        loss_setters! {
            /// Chooses how the rows' losses are combined.
            reduction: Reduction;
            /// Scales the logits.
            multiplier: f32;
            /// Sets the label of rows that have no loss and no gradient.
            ignore_index: i64;
            /// Spreads this share of the target over all classes.
            label_smoothing: f32;
            /// Adds this multiple of the squared log-sum-exp.
            z_loss: f32;
        }

        /// Bounds the scaled logits by `softcap · tanh(logit / softcap)`.
        pub fn softcap(mut self, softcap: impl Into<Option<f32>>) -> Self {
            self.options.softcap = softcap.into();
            self
        }

        setters! {
            /// Replaces all the options at once.
            options: LossOptions;
        }
    };
    ($($(#[$doc:meta])* $name:ident: $type:ty;)+) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.options.$name = $name;
            self
        }
    )+};
}
pub(crate) use loss_setters;

/// The cross entropy of logits against labels.
///
/// ```text
/// z    = softcap · tanh(x · multiplier / softcap), or x · multiplier; -inf in x stays -inf
/// lse  = log Σ exp(z)
/// loss = lse − (1 − label_smoothing) · z[label] − label_smoothing · mean(z) + z_loss · lse²
/// ```
///
/// A label out of range makes its row's loss and gradient NaN, and is reported by a later call.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::full(&stream, DType::F32, &[1, 4], 0.0)?;
/// let labels = Tensor::from_slice(&stream, &[1], &[2])?;
/// let op = CrossEntropy::new(x.view(), labels.view());
/// let out = xma::cross_entropy(&stream, op)?;
/// assert!((out.loss.to_f32_vec()?[0] - 4f32.ln()).abs() < 1e-5);
///
/// let dloss = Tensor::full(&stream, DType::F32, &[], 1.0)?;
/// let mut dx = Tensor::zeros(&stream, DType::F32, &[1, 4])?;
/// op.backward(dloss.view(), out.saved.view(), dx.view_mut()).run(&stream)?;
/// assert!((dx.to_f32_vec()?[0] - 0.25).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct CrossEntropy<'a> {
    /// The logits, `[..., classes]`.
    pub x: View<'a>,
    /// i32 or i64, `[...]`.
    pub labels: View<'a>,
    /// The options.
    pub options: LossOptions,
}

/// [`CrossEntropy`] with its outputs.
#[derive(Debug)]
#[must_use]
pub struct CrossEntropyForward<'a> {
    op: CrossEntropy<'a>,
    loss: ViewMut<'a>,
    saved: Option<ViewMut<'a>>,
}

/// [`CrossEntropy`] with its gradients.
#[derive(Debug)]
#[must_use]
pub struct CrossEntropyBackward<'a> {
    op: CrossEntropy<'a>,
    dloss: View<'a>,
    saved: View<'a>,
    dx: ViewMut<'a>,
}

/// The pass that gives each row's loss.
#[derive(Debug)]
#[non_exhaustive]
pub struct LossRows<'a> {
    /// The inputs. The reduction is not this pass's concern.
    pub op: CrossEntropy<'a>,
    /// f32, one for each row: 0 where the label is ignored.
    pub losses: ViewMut<'a>,
    /// f32, two for each row, which the backend defines and reads back in [`LossGradient`]. One would not do: a
    /// log-sum-exp rounded to f32 loses the probabilities of large logits.
    pub statistics: ViewMut<'a>,
}

/// The pass that combines the rows' losses. There may be no rows.
#[derive(Debug)]
#[non_exhaustive]
pub struct LossReduce<'a> {
    /// f32, one for each row.
    pub losses: View<'a>,
    /// One for each row.
    pub labels: View<'a>,
    /// The options, whose reduction is a mean or a sum.
    pub options: LossOptions,
    /// An f32 scalar: `Σ losses · weight`.
    pub loss: ViewMut<'a>,
    /// An f32 scalar: 1 for a sum, and `1 / max(1, labels not ignored)` for a mean.
    pub weight: ViewMut<'a>,
}

/// The pass that sets `dx = dloss[row] · weight · ∂loss[row]/∂x`, rounded once. Ignored rows and masked entries get 0.
#[derive(Debug)]
#[non_exhaustive]
pub struct LossGradient<'a> {
    /// The inputs. The reduction is not this pass's concern.
    pub op: CrossEntropy<'a>,
    /// As [`LossRows`] wrote them.
    pub statistics: View<'a>,
    /// f32 `[rows]`, with any stride: 0 when all rows share one value.
    pub dloss: View<'a>,
    /// An f32 scalar, or `None` for 1.
    pub weight: Option<View<'a>>,
    /// The gradient of the logits.
    pub dx: ViewMut<'a>,
}

/// Kernels for [`CrossEntropy`] and the fused linear loss. `x` and `dx` have [`rows`](View::rows) and are not empty,
/// and the other views are contiguous unless they say otherwise. A bad label raises [`LossOptions::fault`].
pub trait CrossEntropyKernels {
    /// Sets `losses` and `statistics`.
    fn rows(&self, stream: &Stream, call: Checked<LossRows<'_>>) -> Result<()>;
    /// Sets `loss` and `weight`.
    fn reduce(&self, stream: &Stream, call: Checked<LossReduce<'_>>) -> Result<()>;
    /// Sets `dx`.
    fn gradient(&self, stream: &Stream, call: Checked<LossGradient<'_>>) -> Result<()>;
    /// Sets `losses` and `dx`. The default is the two passes, a few rows at a time.
    fn one_pass(&self, stream: &Stream, call: Checked<LossOnePass<'_>>) -> Result<()> {
        call.into_inner().in_two_passes(stream)
    }
}

impl<'a> CrossEntropy<'a> {
    /// The mean loss, ignoring labels of -100.
    pub fn new(x: View<'a>, labels: View<'a>) -> Self {
        Self { x, labels, options: LossOptions::default() }
    }

    loss_setters!();

    /// Validates the inputs and returns the shape of the loss: `[]`, or that of the labels with [`Reduction::None`].
    pub fn output_shape(&self) -> Result<&[usize]> {
        let (leading, _) = CHECK.rows("x", &self.x)?;
        CHECK.index("labels", self.labels)?;
        CHECK.shape("labels", self.labels, leading)?;
        self.options.validate(CHECK)?;
        Ok(self.options.loss_shape(leading))
    }

    /// The length of the opaque f32 vector that forward saves for backward: `2 · rows + 1`.
    pub fn saved_len(&self) -> usize {
        2 * self.labels.len() + 1
    }

    /// Writes the f32 loss.
    pub fn forward(self, loss: ViewMut<'a>) -> CrossEntropyForward<'a> {
        CrossEntropyForward { op: self, loss, saved: None }
    }

    /// Writes the gradient of the logits, given the f32 gradient of the loss and what forward saved.
    pub fn backward(self, dloss: View<'a>, saved: View<'a>, dx: ViewMut<'a>) -> CrossEntropyBackward<'a> {
        CrossEntropyBackward { op: self, dloss, saved, dx }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        visit.input("x", &mut self.x, Need::Rows)?;
        visit.input("labels", &mut self.labels, Need::Contiguous)
    }
}

impl<'a> CrossEntropyForward<'a> {
    setters! {
        /// Also writes what backward needs: f32 `[saved_len]`.
        saved: Some(ViewMut<'a>);
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.exactly("loss", &call.loss, DType::F32, call.op.output_shape()?)?;
        CHECK.exactly("saved", &call.saved, DType::F32, &[call.op.saved_len()])?;
        let stream = &call.begin(CHECK.0, stream)?;
        let kernels = stream.kernels(Backend::cross_entropy)?;
        call.dispatch(stream, &stand_ins, |Checked(CrossEntropyForward { op, loss, saved })| {
            let (rows, mut unsaved) = (op.labels.len(), None);
            let saved = match saved {
                Some(saved) => saved,
                None => unsaved.insert(Tensor::empty(stream, DType::F32, &[op.saved_len()])?).view_mut(),
            };
            let (statistics, weight) = saved.split(0, 2 * rows)?;
            reduced(stream, op.options, op.labels, loss, weight.select(0, 0)?, |losses| {
                if rows == 0 { Ok(()) } else { kernels.rows(stream, Checked(LossRows { op, losses, statistics })) }
            })
        })
    }
}

/// Has `per_row` write `[rows]` losses, and sets `loss` and `weight` from them as [`LossReduce`] says.
pub(crate) fn reduced(
    stream: &Stream,
    options: LossOptions,
    labels: View<'_>,
    loss: ViewMut<'_>,
    weight: ViewMut<'_>,
    per_row: impl FnOnce(ViewMut<'_>) -> Result<()>,
) -> Result<()> {
    if options.reduction == Reduction::None {
        crate::ops::Fill::new(weight, 1.0).run(stream)?;
        return per_row(loss.reshape(&[labels.len()])?);
    }
    let mut losses = Tensor::empty(stream, DType::F32, &[labels.len()])?;
    per_row(losses.view_mut())?;
    let call = LossReduce { losses: losses.view(), labels, options, loss, weight };
    stream.kernels(Backend::cross_entropy)?.reduce(stream, Checked(call))
}

/// The gradient of a reduced or per-row loss as `[rows]`. `dloss` has met [`need_for_dloss`].
pub(crate) fn per_row(dloss: View<'_>, rows: usize) -> Result<View<'_>> {
    dloss.reshape(&[dloss.len()])?.broadcast_to(&[rows])
}

pub(crate) fn need_for_dloss(dloss: &View<'_>) -> Need {
    if dloss.reshape(&[dloss.len()]).is_ok() { Need::Any } else { Need::Contiguous }
}

impl CrossEntropyBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.exactly("dloss", call.dloss, DType::F32, call.op.output_shape()?)?;
        CHECK.exactly("saved", call.saved, DType::F32, &[call.op.saved_len()])?;
        CHECK.floats("dx", &call.dx, call.op.x.shape())?;
        let stream = &call.begin(CHECK.0, stream)?;
        if call.dx.is_empty() {
            return Ok(());
        }
        let kernels = stream.kernels(Backend::cross_entropy)?;
        call.dispatch(stream, &stand_ins, |Checked(CrossEntropyBackward { op, dloss, saved, dx })| {
            let rows = op.labels.len();
            let (statistics, weight) = saved.split(0, 2 * rows)?;
            let (dloss, weight) = (per_row(dloss, rows)?, Some(weight.select(0, 0)?));
            kernels.gradient(stream, Checked(LossGradient { op, statistics, dloss, weight, dx }))
        })
    }
}

impl<'a> Call<'a> for CrossEntropyForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("loss", &mut self.loss, Need::Contiguous)?;
        visit.output("saved", &mut self.saved, Need::Contiguous)
    }
}

impl<'a> Call<'a> for CrossEntropyBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        let need = need_for_dloss(&self.dloss);
        visit.input("dloss", &mut self.dloss, need)?;
        visit.input("saved", &mut self.saved, Need::Contiguous)?;
        visit.output("dx", &mut self.dx, Need::Rows)
    }
}
