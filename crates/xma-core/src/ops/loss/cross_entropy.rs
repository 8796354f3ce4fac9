use super::cross_entropy_one_pass::LossOnePass;
use crate::backend::Fault;
use crate::ops::prelude::*;

choices! {
    /// How the rows' losses are combined.
    #[non_exhaustive]
    Reduction("reduction") {
        /// The mean over the labels that are not ignored, and 0 when there are none.
        Mean = "mean",
        /// The sum.
        Sum = "sum",
        /// One loss for each row.
        None = "none",
    }
}

/// The options of both losses; see [`CrossEntropy`] for the formula.
#[op]
#[derive(PartialEq)]
pub struct LossOptions {
    /// How the rows' losses are combined: a mean by default.
    #[option(default = Reduction::Mean)]
    reduction: Reduction,
    /// Scales the logits.
    #[option(default = 1.0, FINITE)]
    multiplier: f32,
    /// The label of rows that have no loss and no gradient. -100 by default.
    #[option(default = -100)]
    ignore_index: i64,
    /// The share of the target that is spread over all classes.
    #[option(default = 0.0, Rule(|share| (0.0..=1.0).contains(&share), "a number from 0 to 1"))]
    label_smoothing: f32,
    /// The weight of the squared log-sum-exp.
    #[option(default = 0.0, FINITE)]
    z_loss: f32,
    /// Bounds the scaled logits by `softcap · tanh(logit / softcap)`.
    #[option(POSITIVE)]
    softcap: Option<f32>,
}

impl LossOptions {
    pub(crate) fn loss_shape<'s>(&self, labels: &'s [usize]) -> &'s [usize] {
        if self.reduction == Reduction::None { labels } else { &[] }
    }

    /// For backends: what a bad label raises.
    pub fn fault(stream: &Stream) -> Fault {
        stream.fault("labels", "labels from 0 to one less than the number of classes, or `ignore_index`")
    }
}

/// The setters of [`LossOptions`], for an op that holds them as `options`.
macro_rules! loss_setters {
    () => {
        loss_setters!(reduction: Reduction, multiplier: f32, ignore_index: i64, label_smoothing: f32, z_loss: f32);
        loss_setters!(softcap: impl Into<Option<f32>>);
    };
    ($($name:ident: $type:ty),+) => {$(
        #[doc = concat!("Sets [`LossOptions::", stringify!($name), "`](LossOptions#structfield.", stringify!($name), ").")]
        pub fn $name(self, $name: $type) -> Self {
            Self { options: self.options.$name($name), ..self }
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
#[op("cross_entropy")]
pub struct CrossEntropy<'a> {
    /// The logits.
    #[input([.., classes])]
    x: View<'a>,
    #[input([..], dtype = index, Contiguous)]
    labels: View<'a>,
    /// All the options at once.
    #[flatten(default)]
    options: LossOptions,
}

#[forward(composite, own_output_shape)]
pub struct CrossEntropyForward<'a> {
    op: CrossEntropy<'a>,
    /// A scalar, or one for each label.
    #[output(if reduction == Reduction::None { [..] } else { [] }, dtype = f32, Contiguous)]
    loss: ViewMut<'a>,
    /// What backward needs, which is opaque.
    #[saved([2 * tokens + 1], dtype = f32, Contiguous)]
    saved: Option<ViewMut<'a>>,
}

#[backward]
pub struct CrossEntropyBackward<'a> {
    op: CrossEntropy<'a>,
    #[gradient(Vector)]
    dloss: View<'a>,
    #[saved]
    saved: View<'a>,
    #[gradient]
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

impl CrossEntropy<'_> {
    loss_setters!();

    /// Validates the inputs and returns the shape of the loss: `[]`, or that of the labels with [`Reduction::None`].
    pub fn output_shape(&self) -> Result<&[usize]> {
        self.sizes().map(|_| self.options.loss_shape(self.labels.shape()))
    }

    /// The length of [`saved`](CrossEntropyForward::saved), or 0 if the inputs are not valid.
    pub fn saved_len(&self) -> usize {
        self.sizes().map_or(0, |sizes| sizes.shape(&const { Field::find(CrossEntropyForward::FIELDS, "saved") })[0])
    }
}

impl CrossEntropyForward<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        let (Self { op, loss, saved }, mut unsaved) = (self, None);
        let (kernels, rows) = (stream.kernels(Backend::cross_entropy)?, op.labels.len());
        let saved = match saved {
            Some(saved) => saved,
            None => unsaved.insert(Tensor::empty(stream, DType::F32, &[op.saved_len()])?).view_mut(),
        };
        let (statistics, weight) = saved.split(0, 2 * rows)?;
        reduced(stream, op.options, op.labels, loss, weight.select(0, 0)?, |losses| {
            if rows == 0 { Ok(()) } else { kernels.rows(stream, Checked(LossRows { op, losses, statistics })) }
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

/// The gradient of a reduced or per-row loss as `[rows]`.
pub(crate) fn per_row(dloss: View<'_>, rows: usize) -> Result<View<'_>> {
    dloss.reshape(&[dloss.len()])?.broadcast_to(&[rows])
}

impl CrossEntropyBackward<'_> {
    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        self.run_kernel(
            stream,
            &StandIns::default(),
            |stream, Checked(CrossEntropyBackward { op, dloss, saved, dx })| {
                let rows = op.labels.len();
                let (statistics, weight) = saved.split(0, 2 * rows)?;
                let (dloss, weight) = (per_row(dloss, rows)?, Some(weight.select(0, 0)?));
                let call = LossGradient { op, statistics, dloss, weight, dx };
                stream.kernels(Backend::cross_entropy)?.gradient(stream, Checked(call))
            },
        )
    }
}
