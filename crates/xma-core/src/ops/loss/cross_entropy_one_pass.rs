use super::cross_entropy::{LossGradient, LossReduce, LossRows, loss_setters, per_row, reduced};
use crate::ops::basic::linear::{flat, flat_mut};
use crate::ops::prelude::*;
use crate::ops::{CopyInto, CrossEntropy, LossOptions, Reduction};

/// [`CrossEntropy`] and its gradient in one pass over the logits, which the gradient may replace.
///
/// The gradient is that of the loss, or with [`Reduction::None`] of the sum of the losses, times
/// [`gradient_scale`](Self::gradient_scale). It is rounded once, so give f16 its loss scale here.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let mut x = Tensor::zeros(&stream, DType::F32, &[1, 4])?;
/// let labels = Tensor::from_slice(&stream, &[1], &[2])?;
/// let mut loss = Tensor::zeros(&stream, DType::F32, &[])?;
/// CrossEntropyOnePass::in_place(x.view_mut(), labels.view(), loss.view_mut()).run(&stream)?;
/// assert!((x.to_f32_vec()?[0] - 0.25).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Debug)]
#[must_use]
pub struct CrossEntropyOnePass<'a> {
    /// `None` where `dx` holds the logits.
    x: Option<View<'a>>,
    labels: View<'a>,
    options: LossOptions,
    loss: ViewMut<'a>,
    dx: ViewMut<'a>,
    gradient_scale: f32,
}

/// [`CrossEntropyOnePass`] with the gradient in a tensor of its own.
#[op("cross_entropy", composite)]
pub struct OnePass<'a> {
    #[input([.., classes], FlatRows)]
    x: View<'a>,
    #[input([..], dtype = index, Contiguous)]
    labels: View<'a>,
    #[flatten]
    options: LossOptions,
    #[option(FINITE)]
    gradient_scale: f32,
    #[output(if reduction == Reduction::None { [..] } else { [] }, dtype = f32, Contiguous)]
    loss: ViewMut<'a>,
    #[output([.., classes], FlatRows)]
    dx: ViewMut<'a>,
}

/// [`CrossEntropyOnePass`] with the gradient in place of the logits.
#[op("cross_entropy", composite)]
pub struct OnePassInPlace<'a> {
    #[updated([.., classes], FlatRows)]
    x: ViewMut<'a>,
    #[input([..], dtype = index, Contiguous)]
    labels: View<'a>,
    #[flatten]
    options: LossOptions,
    #[option(FINITE)]
    gradient_scale: f32,
    #[output(if reduction == Reduction::None { [..] } else { [] }, dtype = f32, Contiguous)]
    loss: ViewMut<'a>,
}

/// The pass that sets each row's loss, and `dx = gradient_scale · weight · ∂loss[row]/∂x`.
#[derive(Debug)]
#[non_exhaustive]
pub struct LossOnePass<'a> {
    /// The inputs, with `x` as `[rows, classes]`. `x` and `dx` are the very same elements, or share none.
    pub op: CrossEntropy<'a>,
    /// f32, one for each row.
    pub losses: ViewMut<'a>,
    /// An f32 scalar.
    pub weight: View<'a>,
    /// A factor known on the host.
    pub gradient_scale: f32,
    /// The gradient of the logits.
    pub dx: ViewMut<'a>,
}

impl<'a> CrossEntropy<'a> {
    /// Writes the f32 loss and its gradient together.
    pub fn one_pass(self, loss: ViewMut<'a>, dx: ViewMut<'a>) -> CrossEntropyOnePass<'a> {
        CrossEntropyOnePass {
            x: Some(self.x),
            options: self.options,
            ..CrossEntropyOnePass::in_place(dx, self.labels, loss)
        }
    }
}

impl<'a> CrossEntropyOnePass<'a> {
    /// Writes the f32 loss, and replaces the logits `x` by their gradient.
    pub fn in_place(x: ViewMut<'a>, labels: View<'a>, loss: ViewMut<'a>) -> Self {
        Self { x: None, labels, options: LossOptions::default(), loss, dx: x, gradient_scale: 1.0 }
    }

    loss_setters!();

    /// Replaces all the options at once.
    pub fn options(self, options: LossOptions) -> Self {
        Self { options, ..self }
    }

    /// Scales the gradient before it is rounded.
    pub fn gradient_scale(self, gradient_scale: f32) -> Self {
        Self { gradient_scale, ..self }
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let Self { x, labels, options, loss, dx, gradient_scale } = self;
        match x {
            Some(x) => OnePass::new(x, labels, options, gradient_scale, loss, dx).run(stream),
            None => OnePassInPlace::new(dx, labels, options, gradient_scale, loss).run(stream),
        }
    }
}

impl OnePassInPlace<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        OnePass::new(self.x.alias(), self.labels, self.options, self.gradient_scale, self.loss, self.x).queue(stream)
    }
}

impl OnePass<'_> {
    fn queue(self, stream: &Stream) -> Result<()> {
        let (kernels, rows, options) = (stream.kernels(Backend::cross_entropy)?, self.labels.len(), self.options);
        let labels = self.labels.reshape(&[rows])?;
        let mut weight = Tensor::full(stream, DType::F32, &[], 1.0)?;
        let mut unused = Tensor::empty(stream, DType::F32, &[])?;
        if options.reduction == Reduction::Mean {
            // The gradient needs the number of labels that count before any loss is known.
            let zeros = Tensor::zeros(stream, DType::F32, &[rows])?;
            let (loss, weight) = (unused.view_mut(), weight.view_mut());
            kernels.reduce(stream, Checked(LossReduce { losses: zeros.view(), labels, options, loss, weight }))?;
        }
        let op = CrossEntropy { x: flat(self.x)?, labels, options };
        let (weight, gradient_scale, dx) = (weight.view(), self.gradient_scale, flat_mut(self.dx)?);
        reduced(stream, options, labels, self.loss, unused.view_mut(), |losses| match rows {
            0 => Ok(()),
            _ => kernels.one_pass(stream, Checked(LossOnePass { op, losses, weight, gradient_scale, dx })),
        })
    }
}

impl LossOnePass<'_> {
    /// Rows go a few megabytes at a time, so that the second pass finds them in the cache. In place, they are copied first.
    pub(crate) fn in_two_passes(mut self, stream: &Stream) -> Result<()> {
        let (kernels, rows, x) = (stream.kernels(Backend::cross_entropy)?, self.losses.len(), self.op.x);
        let in_place = std::ptr::eq(x.buffer(), self.dx.view().buffer()) && x.offset() == self.dx.offset();
        let chunk = ((2 << 20) / x.shape()[1]).max(16).min(rows);
        let mut copy = Tensor::empty(stream, x.dtype(), &[if in_place { chunk } else { 0 }, x.shape()[1]])?;
        let mut statistics = Tensor::empty(stream, DType::F32, &[2 * chunk])?;
        let scale = Tensor::full(stream, DType::F32, &[], self.gradient_scale.into())?;
        for start in (0..rows).step_by(chunk) {
            let len = chunk.min(rows - start);
            let mut x = x.narrow(0, start, len)?;
            if in_place {
                CopyInto::new(x, copy.view_mut().narrow(0, 0, len)?).run(stream)?;
                x = copy.view().narrow(0, 0, len)?;
            }
            let op = CrossEntropy { x, labels: self.op.labels.narrow(0, start, len)?, ..self.op };
            let (mut statistics, losses) =
                (statistics.view_mut().narrow(0, 0, 2 * len)?, self.losses.reborrow().narrow(0, start, len)?);
            kernels.rows(stream, Checked(LossRows { op, losses, statistics: statistics.reborrow() }))?;
            let (dloss, dx) = (per_row(scale.view(), len)?, self.dx.reborrow().narrow(0, start, len)?);
            kernels.gradient(
                stream,
                Checked(LossGradient { op, statistics: statistics.view(), dloss, weight: Some(self.weight), dx }),
            )?;
        }
        Ok(())
    }
}
