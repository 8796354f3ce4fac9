use super::cross_entropy::{LossGradient, LossRows, loss_setters, per_row, reduced};
use crate::ops::basic::linear::{flat, flat_mut};
use crate::ops::fused_products::{LinearLoss, fused_kernels};
use crate::ops::prelude::*;
use crate::ops::{CopyInto, CrossEntropy, Fill, LossOptions, Matmul, Reduction};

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
#[op("fused_linear_cross_entropy")]
pub struct FusedLinearCrossEntropy<'a> {
    #[input([.., width?], Flat)]
    x: View<'a>,
    #[input([classes, width?], dtype = x, Matrix)]
    weight: View<'a>,
    #[input([..], dtype = index, Contiguous)]
    labels: View<'a>,
    /// All the options of the loss at once.
    #[flatten(default)]
    options: LossOptions,
    /// The most bytes that logits and their gradients take at once, or one row's if that is more. 1 GiB by default.
    #[option(default = 1 << 30)]
    scratch_budget: usize,
    /// Lets f32 operands be rounded to TF32 where that is faster.
    #[option(default = false)]
    allow_tf32: bool,
    /// Spares forward the time and the room for the gradient of `x`, which backward then cannot give.
    #[option(default = false)]
    frozen_x: bool,
    /// The same for the weight.
    #[option(default = false)]
    frozen_weight: bool,
}

#[forward(composite, own_output_shape)]
pub struct FusedLinearCrossEntropyForward<'a> {
    op: FusedLinearCrossEntropy<'a>,
    /// A scalar, or one for each label.
    #[output(if reduction == Reduction::None { [..] } else { [] }, dtype = f32, Contiguous)]
    loss: ViewMut<'a>,
    /// What makes backward cheap: an opaque vector of [`saved_len`](FusedLinearCrossEntropy::saved_len) elements.
    #[saved(
        if reduction == Reduction::None {
            [0]
        } else {
            [(1 - frozen_x) * (tokens * width).next_multiple_of(Self::ALIGNMENT)
                + (1 - frozen_weight) * (classes * width).next_multiple_of(Self::ALIGNMENT)
                + 1]
        },
        dtype = f32,
        Contiguous
    )]
    saved: Option<ViewMut<'a>>,
}

/// Only those that are given a buffer are written.
#[backward(composite, rules)]
pub struct FusedLinearCrossEntropyBackward<'a> {
    op: FusedLinearCrossEntropy<'a>,
    #[gradient(Vector)]
    dloss: View<'a>,
    /// Without it the logits are made again.
    #[saved]
    saved: Option<View<'a>>,
    #[gradient(adds, Any)]
    dx: Option<ViewMut<'a>>,
    #[gradient(adds, dtype = float, Any)]
    dweight: Option<ViewMut<'a>>,
}

/// Where a pass over the rows puts its f32 gradients.
struct Gradients<'a> {
    /// `[rows]`. The products are scaled by `rescale`.
    dloss: View<'a>,
    rescale: f32,
    dx: Option<ViewMut<'a>>,
    dweight: Option<ViewMut<'a>>,
}

impl FusedLinearCrossEntropy<'_> {
    loss_setters!();

    /// Validates the inputs and returns the shape of the loss: `[]`, or that of the labels with [`Reduction::None`].
    pub fn output_shape(&self) -> Result<&[usize]> {
        self.sizes().map(|_| self.options.loss_shape(self.labels.shape()))
    }

    /// The length of the opaque f32 vector that forward saves for backward. It is 0 with [`Reduction::None`] or invalid
    /// inputs, and otherwise the lengths of `x` and `weight`, unless frozen, each rounded up to a multiple of 64, plus 1.
    pub fn saved_len(&self) -> usize {
        const SAVED: Field = Field::find(FusedLinearCrossEntropyForward::FIELDS, "saved");
        self.sizes().map_or(0, |sizes| sizes.shape(&SAVED)[0])
    }

    fn saved_parts(&self) -> [usize; 2] {
        self.gradient_lens().map(|len| len.next_multiple_of(FusedLinearCrossEntropyForward::ALIGNMENT))
    }

    fn gradient_lens(&self) -> [usize; 2] {
        [(self.x, self.frozen_x), (self.weight, self.frozen_weight)]
            .map(|(of, frozen)| if frozen { 0 } else { of.len() })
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
            let dweight = gradients.and_then(|gradients| gradients.dweight);
            return dweight.map_or(Ok(()), |dweight| Fill::new(dweight, 0.0).run(stream));
        }
        // Rows of an odd vocabulary are padded so that each starts on a vector boundary.
        let (x, padded) = (flat(self.x)?, classes.next_multiple_of(8));
        let gradient_size = if gradients.is_some() { x.dtype().size() } else { 0 };
        let fused = fused_kernels(stream, &[x])
            .and_then(|kernels| Some((kernels, kernels.linear_loss_row_bytes(&x, &self.weight, &self.options)?)));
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
                Some((kernels, _)) => kernels.linear_loss(stream, Checked(call))?,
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
            Fill::new(padding, 0.0).run(stream)?;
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

impl FusedLinearCrossEntropyForward<'_> {
    /// Both saved gradients start where a fast matrix product can write.
    const ALIGNMENT: usize = 64;

    fn queue(self, stream: &Stream) -> Result<()> {
        let Self { op, loss, saved } = self;
        if let Some(saved) = saved.filter(|saved| !saved.is_empty()) {
            return op.pass_saving(stream, loss, saved);
        }
        let mut weight = Tensor::empty(stream, DType::F32, &[])?;
        reduced(stream, op.options, op.labels, loss, weight.view_mut(), |losses| op.pass(stream, losses, None))
    }
}

impl FusedLinearCrossEntropyBackward<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        let (check, FusedLinearCrossEntropy { frozen_x, frozen_weight, .. }) = (sizes.check(), self.op);
        check.value("frozen_x", true, !frozen_x || self.dx.is_none(), "false, since `dx` is wanted")?;
        check.value("frozen_weight", true, !frozen_weight || self.dweight.is_none(), "false, since `dweight` is wanted")
    }

    fn queue(mut self, stream: &Stream) -> Result<()> {
        match (self.op.options.reduction, self.saved) {
            (Reduction::None, _) => self.per_row(stream),
            (_, Some(saved)) => self.scale_saved(stream, saved),
            (_, None) => {
                (self.op.frozen_x, self.op.frozen_weight) = (self.dx.is_none(), self.dweight.is_none());
                let [mut loss, mut saved] = self.op.allocate(stream)?;
                self.op.pass_saving(stream, loss.view_mut(), saved.view_mut())?;
                self.scale_saved(stream, saved.view())
            }
        }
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
