use super::cross_entropy::{LossGradient, LossRows, loss_setters, need_for_dloss, per_row, reduced};
use crate::ops::basic::linear::{check_projection, flat, flat_mut, need_for_flat};
use crate::ops::fusions::{LinearLoss, fusions_for};
use crate::ops::prelude::*;
use crate::ops::{CopyInto, CrossEntropy, LossOptions, Matmul, Reduction, write_empty_sum};

const CHECK: Check = Check("fused_linear_cross_entropy");

/// [`CrossEntropy`] of `x weightᵀ`, a few rows at a time, so that the logits never exist all at once.
///
/// The logits are never rounded. With a mean or a sum, forward makes the gradients too, unrounded, if it is given
/// [`saved`](FusedLinearCrossEntropyForward::saved), and backward only scales them. Otherwise backward makes the logits
/// again. `x` and `weight` share a dtype.
///
/// ```
/// # use xma::{DType, Tensor, ops::*};
/// # let stream = xma::open("cpu")?;
/// let x = Tensor::full(&stream, DType::F32, &[1, 8], 1.0)?;
/// let weight = Tensor::full(&stream, DType::F32, &[4, 8], 0.0)?;
/// let labels = Tensor::from_slice(&stream, &[1], &[2])?;
/// let op = FusedLinearCrossEntropy::new(x.view(), weight.view(), labels.view());
/// let out = xma::fused_linear_cross_entropy(&stream, op)?;
/// assert!((out.loss.to_f32_vec()?[0] - 4f32.ln()).abs() < 1e-5);
///
/// let dloss = Tensor::full(&stream, DType::F32, &[], 1.0)?;
/// let mut dweight = Tensor::zeros(&stream, DType::F32, &[4, 8])?;
/// op.backward(dloss.view()).saved(out.saved.view()).dweight(dweight.view_mut(), Write::Add).run(&stream)?;
/// assert!((dweight.to_f32_vec()?[0] - 0.25).abs() < 1e-5);
/// # Ok::<(), xma::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[must_use]
pub struct FusedLinearCrossEntropy<'a> {
    /// `[..., width]`.
    pub x: View<'a>,
    /// `[classes, width]`.
    pub weight: View<'a>,
    /// i32 or i64, `[...]`.
    pub labels: View<'a>,
    /// The options.
    pub options: LossOptions,
    /// The most bytes that logits and their gradients take at once, or one row's if that is more. 1 GiB by default.
    pub scratch_budget: usize,
    /// Whether f32 operands may be rounded to TF32 where that is faster.
    pub allow_tf32: bool,
    /// Whether `x` needs no gradient.
    pub frozen_x: bool,
    /// Whether the weight needs no gradient.
    pub frozen_weight: bool,
}

/// [`FusedLinearCrossEntropy`] with its outputs.
#[derive(Debug)]
#[must_use]
pub struct FusedLinearCrossEntropyForward<'a> {
    op: FusedLinearCrossEntropy<'a>,
    loss: ViewMut<'a>,
    saved: Option<ViewMut<'a>>,
}

/// [`FusedLinearCrossEntropy`] with its gradients. Only those that are given a buffer are written.
#[derive(Debug)]
#[must_use]
pub struct FusedLinearCrossEntropyBackward<'a> {
    op: FusedLinearCrossEntropy<'a>,
    dloss: View<'a>,
    saved: Option<View<'a>>,
    dx: Option<ViewMut<'a>>,
    dx_write: Write,
    dweight: Option<ViewMut<'a>>,
    dweight_write: Write,
}

/// Where a pass over the rows puts its f32 gradients.
struct Gradients<'a> {
    /// `[rows]`. The products are scaled by `rescale`.
    dloss: View<'a>,
    rescale: f32,
    dx: Option<ViewMut<'a>>,
    dweight: Option<ViewMut<'a>>,
}

impl<'a> FusedLinearCrossEntropy<'a> {
    /// The mean loss, ignoring labels of -100.
    pub fn new(x: View<'a>, weight: View<'a>, labels: View<'a>) -> Self {
        Self {
            x,
            weight,
            labels,
            options: LossOptions::default(),
            scratch_budget: 1 << 30,
            allow_tf32: false,
            frozen_x: false,
            frozen_weight: false,
        }
    }

    loss_setters!();

    setters! {
        /// Limits the bytes that logits and their gradients take at once.
        scratch_budget: usize;
        /// Lets f32 operands be rounded to TF32.
        allow_tf32: bool;
        /// Spares forward the time and the room for the gradient of `x`, which backward then cannot give.
        frozen_x: bool;
        /// Spares forward the time and the room for the weight's gradient, which backward then cannot give.
        frozen_weight: bool;
    }

    /// Validates the inputs and returns the shape of the loss: `[]`, or that of the labels with [`Reduction::None`].
    pub fn output_shape(&self) -> Result<&[usize]> {
        let (leading, classes) = check_projection(CHECK, &self.x, "weight", &self.weight)?;
        if classes == 0 {
            return Err(CHECK.wrong_shape("weight", self.weight.shape(), "[classes, width] with at least one class"));
        }
        CHECK.index("labels", self.labels)?;
        CHECK.shape("labels", self.labels, leading)?;
        self.options.validate(CHECK)?;
        Ok(self.options.loss_shape(leading))
    }

    /// The length of the opaque f32 vector that forward saves for backward. It is 0 with [`Reduction::None`], and
    /// otherwise the lengths of `x` and `weight`, unless frozen, each rounded up to a multiple of 64, plus 1.
    pub fn saved_len(&self) -> usize {
        if self.options.reduction == Reduction::None { 0 } else { self.saved_parts().iter().sum::<usize>() + 1 }
    }

    /// Padded, so that both gradients start where a fast matrix product can write.
    fn saved_parts(&self) -> [usize; 2] {
        self.gradient_lens().map(|len| len.next_multiple_of(64))
    }

    fn gradient_lens(&self) -> [usize; 2] {
        [(self.x, self.frozen_x), (self.weight, self.frozen_weight)]
            .map(|(of, frozen)| if frozen { 0 } else { of.len() })
    }

    /// Writes the f32 loss.
    pub fn forward(self, loss: ViewMut<'a>) -> FusedLinearCrossEntropyForward<'a> {
        FusedLinearCrossEntropyForward { op: self, loss, saved: None }
    }

    /// Starts the backward pass from the f32 gradient of the loss.
    pub fn backward(self, dloss: View<'a>) -> FusedLinearCrossEntropyBackward<'a> {
        let set = Write::Set;
        FusedLinearCrossEntropyBackward {
            op: self,
            dloss,
            saved: None,
            dx: None,
            dx_write: set,
            dweight: None,
            dweight_write: set,
        }
    }

    fn inputs(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        let need = need_for_flat(self.x.shape());
        visit.input("x", &mut self.x, need)?;
        visit.input("weight", &mut self.weight, Need::Matrix)?;
        visit.input("labels", &mut self.labels, Need::Contiguous)
    }

    fn matmul<'m>(&self, a: View<'m>, b: View<'m>) -> Matmul<'m> {
        Matmul::new(a, b).allow_tf32(self.allow_tf32)
    }

    /// The power of two that lifts small probabilities clear of f16's underflow before the loss's own gradient is
    /// known. Without a z-loss no gradient of a logit exceeds the multiplier.
    fn lift(&self) -> f32 {
        if self.x.dtype() != DType::F16 {
            return 1.0;
        }
        let room: f32 = if self.options.z_loss == 0.0 { 15.0 } else { 8.0 };
        (room - self.options.multiplier.abs().log2().ceil().clamp(-60.0, 60.0)).exp2()
    }

    /// Rows in each chunk: as even as can be, within the budget.
    fn chunk_rows(&self, rows: usize, bytes_per_row: usize) -> usize {
        let most = (self.scratch_budget / bytes_per_row).max(1);
        let even = rows.div_ceil(rows.div_ceil(most).max(1)).max(1);
        let whole_tiles = even.next_multiple_of(128);
        if whole_tiles <= most.min(rows) { whole_tiles } else { even }
    }

    /// One pass over the rows, which sets each row's loss and, if asked, the gradients.
    fn pass(&self, stream: &Stream, mut losses: ViewMut<'_>, mut gradients: Option<Gradients<'_>>) -> Result<()> {
        let (rows, classes) = (self.labels.len(), self.weight.shape()[0]);
        if rows == 0 {
            return write_empty_sum(stream, gradients.and_then(|gradients| gradients.dweight), Write::Set);
        }
        // Rows of an odd vocabulary are padded so that each starts on a vector boundary.
        let (x, padded) = (flat(self.x)?, classes.next_multiple_of(8));
        let gradient_size = if gradients.is_some() { x.dtype().size() } else { 0 };
        let fused = fusions_for(stream, &[x])
            .and_then(|fusions| Some((fusions, fusions.linear_loss_row_bytes(&x, &self.weight, &self.options)?)));
        let row_bytes = fused.map_or(padded * DType::F32.size(), |(_, bytes)| bytes);
        let chunk = self.chunk_rows(rows, row_bytes + padded * gradient_size);
        let mut logits = Tensor::empty(stream, DType::F32, &[if fused.is_some() { 0 } else { chunk }, padded])?;
        let mut dlogits = Tensor::empty(stream, x.dtype(), &[if gradients.is_some() { chunk } else { 0 }, padded])?;
        for start in (0..rows).step_by(chunk) {
            let len = chunk.min(rows - start);
            let (x, labels) = (x.narrow(0, start, len)?, self.labels.reshape(&[rows])?.narrow(0, start, len)?);
            let (shape, strides) = ([len, classes], [padded, 1]);
            let call = LinearLoss {
                x,
                weight: self.weight,
                labels,
                options: self.options,
                losses: losses.reborrow().narrow(0, start, len)?,
                gradients: match &gradients {
                    Some(to) => Some((to.dloss.narrow(0, start, len)?, dlogits.strided_mut(0, &shape, &strides)?)),
                    None => None,
                },
            };
            match fused {
                Some((fusions, _)) => fusions.linear_loss(stream, Checked(call))?,
                None => self.through_logits(stream, call, logits.strided_mut(0, &shape, &strides)?)?,
            }

            let Some(Gradients { rescale, dx, dweight, .. }) = &mut gradients else { continue };
            let dlogits = dlogits.strided(0, &shape, &strides)?;
            if let Some(dx) = dx {
                let dx = dx.reborrow().narrow(0, start, len)?;
                self.matmul(dlogits, self.weight).scale(*rescale).forward(dx).run(stream)?;
            }
            if let Some(dweight) = dweight {
                let product = self.matmul(dlogits.transpose(0, 1)?, x).scale(*rescale);
                product
                    .forward(dweight.reborrow())
                    .write(if start == 0 { Write::Set } else { Write::Add })
                    .run(stream)?;
            }
        }
        Ok(())
    }

    /// One chunk, by way of its f32 logits.
    fn through_logits(&self, stream: &Stream, call: LinearLoss<'_>, mut logits: ViewMut<'_>) -> Result<()> {
        let kernels = stream.kernels(Backend::cross_entropy)?;
        self.matmul(call.x, call.weight.transpose(0, 1)?).forward(logits.reborrow()).run(stream)?;
        let op = CrossEntropy { x: logits.view(), labels: call.labels, options: call.options };
        let mut statistics = Tensor::empty(stream, DType::F32, &[2 * call.labels.len()])?;
        kernels.rows(stream, Checked(LossRows { op, losses: call.losses, statistics: statistics.view_mut() }))?;
        let Some((dloss, dx)) = call.gradients else { return Ok(()) };
        kernels.gradient(stream, Checked(LossGradient { op, statistics: statistics.view(), dloss, weight: None, dx }))
    }

    /// Sets a mean or summed `loss`, and `saved`: the gradients of the sum, then the reduction's weight.
    fn pass_saving(&self, stream: &Stream, loss: ViewMut<'_>, saved: ViewMut<'_>) -> Result<()> {
        let ([x_len, weight_len], [x_part, weight_part]) = (self.gradient_lens(), self.saved_parts());
        let (dx, rest) = saved.split(0, x_part)?;
        let (dweight, weight) = rest.split(0, weight_part)?;
        let (dx, dx_padding) = dx.split(0, x_len)?;
        let (dweight, dweight_padding) = dweight.split(0, weight_len)?;
        for padding in [dx_padding, dweight_padding] {
            write_empty_sum(stream, Some(padding), Write::Set)?;
        }
        let lift = Tensor::full(stream, DType::F32, &[], self.lift().into())?;
        let gradients = Gradients {
            dloss: per_row(lift.view(), self.labels.len())?,
            rescale: self.lift().recip(),
            dx: (!self.frozen_x).then(|| flat_mut(dx.reshape(self.x.shape())?)).transpose()?,
            dweight: (!self.frozen_weight).then(|| dweight.reshape(self.weight.shape())).transpose()?,
        };
        reduced(stream, self.options, self.labels, loss, weight.select(0, 0)?, |losses| {
            self.pass(stream, losses, Some(gradients))
        })
    }
}

impl<'a> FusedLinearCrossEntropyForward<'a> {
    setters! {
        /// Also writes what makes backward cheap: f32 `[saved_len]`.
        saved: Some(ViewMut<'a>);
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.exactly("loss", &call.loss, DType::F32, call.op.output_shape()?)?;
        CHECK.exactly("saved", &call.saved, DType::F32, &[call.op.saved_len()])?;
        let stream = &call.begin(CHECK.0, stream)?;
        call.dispatch(stream, &stand_ins, |Checked(FusedLinearCrossEntropyForward { op, loss, saved })| match saved {
            Some(saved) if !saved.is_empty() => op.pass_saving(stream, loss, saved),
            _ => {
                let mut weight = Tensor::empty(stream, DType::F32, &[])?;
                reduced(stream, op.options, op.labels, loss, weight.view_mut(), |losses| op.pass(stream, losses, None))
            }
        })
    }
}

impl<'a> FusedLinearCrossEntropyBackward<'a> {
    setters! {
        /// Uses what forward saved, in place of making the logits again.
        saved: Some(View<'a>);
        /// Writes the gradient of `x`.
        dx: ViewMut<'a>, dx_write;
        /// Writes the gradient of the weight.
        dweight: ViewMut<'a>, dweight_write;
    }

    /// Validates the arguments and queues the work.
    pub fn run(self, stream: &Stream) -> Result<()> {
        let (stand_ins, mut call) = (StandIns::default(), self);
        CHECK.exactly("dloss", call.dloss, DType::F32, call.op.output_shape()?)?;
        CHECK.exactly("saved", call.saved, DType::F32, &[call.op.saved_len()])?;
        CHECK.floats("dx", &call.dx, call.op.x.shape())?;
        CHECK.floats("dweight", &call.dweight, call.op.weight.shape())?;
        CHECK.value("frozen_x", true, !call.op.frozen_x || call.dx.is_none(), "false, since `dx` is wanted")?;
        let is_possible = !call.op.frozen_weight || call.dweight.is_none();
        CHECK.value("frozen_weight", true, is_possible, "false, since `dweight` is wanted")?;
        let stream = &call.begin(CHECK.0, stream)?;
        call.dispatch(stream, &stand_ins, |Checked(mut call)| match (call.op.options.reduction, call.saved) {
            (Reduction::None, _) => call.per_row(stream),
            (_, Some(saved)) => call.scale_saved(stream, saved),
            (_, None) => {
                (call.op.frozen_x, call.op.frozen_weight) = (call.dx.is_none(), call.dweight.is_none());
                let mut loss = Tensor::empty(stream, DType::F32, &[])?;
                let mut saved = Tensor::empty(stream, DType::F32, &[call.op.saved_len()])?;
                call.op.pass_saving(stream, loss.view_mut(), saved.view_mut())?;
                call.scale_saved(stream, saved.view())
            }
        })
    }

    fn scale_saved(self, stream: &Stream, saved: View<'_>) -> Result<()> {
        let ([x_len, weight_len], [x_part, weight_part]) = (self.op.gradient_lens(), self.op.saved_parts());
        let mut factor = Tensor::empty(stream, DType::F32, &[])?;
        CopyInto::new(self.dloss, factor.view_mut()).scale_by(saved.select(0, x_part + weight_part)?).run(stream)?;
        let sums = [saved.narrow(0, 0, x_len)?, saved.narrow(0, x_part, weight_len)?];
        self.write_results(stream, sums, Some(factor.view()))
    }

    fn per_row(self, stream: &Stream) -> Result<()> {
        let (op, rows) = (self.op, self.op.labels.len());
        let room = |wanted: bool, shape: &[usize]| Tensor::empty(stream, DType::F32, if wanted { shape } else { &[0] });
        let (mut dx, mut dweight) =
            (room(self.dx.is_some(), op.x.shape())?, room(self.dweight.is_some(), op.weight.shape())?);
        let gradients = Gradients {
            dloss: per_row(self.dloss, rows)?,
            rescale: 1.0,
            dx: self.dx.is_some().then_some(flat_mut(dx.view_mut())?),
            dweight: self.dweight.is_some().then_some(dweight.view_mut()),
        };
        op.pass(stream, room(true, &[rows])?.view_mut(), Some(gradients))?;
        self.write_results(stream, [dx.view(), dweight.view()], None)
    }

    fn write_results(self, stream: &Stream, sums: [View<'_>; 2], factor: Option<View<'_>>) -> Result<()> {
        for (sum, (output, write)) in
            sums.into_iter().zip([(self.dx, self.dx_write), (self.dweight, self.dweight_write)])
        {
            if let Some(output) = output {
                CopyInto::new(sum.reshape(output.shape())?, output).scale_by(factor).write(write).run(stream)?;
            }
        }
        Ok(())
    }
}

impl<'a> Call<'a> for FusedLinearCrossEntropyForward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        visit.output("loss", &mut self.loss, Need::Contiguous)?;
        visit.output("saved", &mut self.saved, Need::Contiguous)
    }
}

impl<'a> Call<'a> for FusedLinearCrossEntropyBackward<'a> {
    fn operands(&mut self, visit: &mut Visit<'_, 'a>) -> Result<()> {
        self.op.inputs(visit)?;
        let need = need_for_dloss(&self.dloss);
        visit.input("dloss", &mut self.dloss, need)?;
        visit.input("saved", &mut self.saved, Need::Contiguous)?;
        visit.output("dx", &mut self.dx, Need::Any)?;
        visit.output("dweight", &mut self.dweight, Need::Any)
    }
}
