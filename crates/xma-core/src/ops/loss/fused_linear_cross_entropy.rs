use super::cross_entropy::{loss_setters, per_row, reduced};
use super::kept_logits::Kept;
use super::linear_loss_pass::{Gradients, LossPass, write_results};
use crate::ops::basic::linear::flat_mut;
use crate::ops::prelude::*;
use crate::ops::{CopyInto, Fill, Linear, LossOptions, Reduction};

/// [`CrossEntropy`](crate::ops::CrossEntropy) of `x weightᵀ + bias`, a few rows at a time, so that the logits never exist
/// all at once. Rows whose labels are ignored are skipped, and may hold anything.
///
/// The logits are never rounded. With a mean or a sum, forward makes the gradients too, unrounded, if it is given
/// [`saved`](FusedLinearCrossEntropyForward::saved), and backward only scales them. (With few rows in 16 bits, it saves
/// the logits' gradients in place of the weight's.) Otherwise backward makes the logits again. `x` and `weight` share a
/// dtype.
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
    /// The most bytes that logits and their gradients take at once, or one row's if that is more, beside the room of the
    /// weight's gradient in f32. 1 GiB by default.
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
    #[input([classes], Contiguous)]
    bias: Option<View<'a>>,
    /// The same for the bias.
    #[option(default = false)]
    frozen_bias: bool,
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
            [{
                let dlogits = tokens * classes.next_multiple_of(8) / 2;
                let dweight = classes * width;
                // 1 or 0, by arithmetic, since a comparison would make a compiler that traces the op guard on it.
                let sums = 1 / (1 + x.is_16_bit() * (dweight + scratch_budget / 8) / dlogits.max(1));
                let factors = x.is_16_bit() * (tokens + 1).next_multiple_of(Self::ALIGNMENT);
                let of_weight = factors + sums * dweight + (1 - sums) * dlogits;
                (1 - frozen_x) * (tokens * width).next_multiple_of(Self::ALIGNMENT)
                    + (1 - frozen_bias) * bias.is_some() * classes.next_multiple_of(Self::ALIGNMENT)
                    + (1 - frozen_weight) * of_weight.next_multiple_of(Self::ALIGNMENT)
                    + 1
            }]
        },
        dtype = f32,
        Aligned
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
    #[gradient(adds, dtype = float, Any)]
    dbias: Option<ViewMut<'a>>,
}

impl<'a> FusedLinearCrossEntropy<'a> {
    loss_setters!();

    /// Validates the inputs and returns the shape of the loss: `[]`, or that of the labels with [`Reduction::None`].
    pub fn output_shape(&self) -> Result<&[usize]> {
        self.sizes().map(|_| self.options.loss_shape(self.labels.shape()))
    }

    /// The length of the opaque f32 vector that forward saves for backward. It is 0 with [`Reduction::None`] or invalid
    /// inputs. Otherwise it has room for the gradient of each input that is not frozen. In 16 bits, the logits' gradients
    /// take the place of the weight's, unless they are larger by over half the scratch budget.
    pub fn saved_len(&self) -> usize {
        const SAVED: Field = Field::find(FusedLinearCrossEntropyForward::FIELDS, "saved");
        self.sizes().map_or(0, |sizes| sizes.shape(&SAVED)[0])
    }

    fn pass(&self) -> LossPass<'a> {
        let Self { x, weight, bias, allow_tf32, labels, options, scratch_budget, .. } = *self;
        LossPass { linear: Linear { x, weight, bias, allow_tf32 }, labels, options, scratch_budget }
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

    fn parts_of<'v>(&self, stream: &Stream, saved: View<'v>) -> Result<Saved<'v>> {
        let (mut rest, reduction_weight) = saved.split(0, saved.len() - 1)?;
        let mut parts = Saved { sums: [None; 3], paddings: [None; 3], kept: None, reduction_weight };
        let inputs =
            [(Some(self.x), self.frozen_x), (Some(self.weight), self.frozen_weight), (self.bias, self.frozen_bias)];
        let lens = inputs.map(|(of, frozen)| of.filter(|_| !frozen).map_or(0, |of| of.len()));
        let rows = self.labels.len();
        // The weight's part is last, since only the length of `saved` tells its size.
        for input in [0, 2, 1].into_iter().filter(|&input| lens[input] > 0) {
            if input == 1 && self.x.dtype() != DType::F32 {
                let (kept, room) = self.kept_in(rest)?;
                let keeps_all = kept.dlogits.shape()[0] == rows;
                let may_keep_few =
                    stream.backend().fused_products().is_some() && self.weight.shape()[1].is_multiple_of(8);
                parts.kept = (keeps_all || may_keep_few).then_some(kept);
                parts.sums[input] = (!keeps_all).then(|| room.narrow(0, 0, lens[input])).transpose()?;
                break;
            }
            let part;
            (part, rest) = rest.split(0, lens[input].next_multiple_of(ALIGNMENT))?;
            let (sum, padding) = part.split(0, lens[input])?;
            (parts.sums[input], parts.paddings[input]) = (Some(sum), Some(padding));
        }
        Ok(parts)
    }

    /// The weight's `part` of what is saved, as the logits' gradients of as many rows as fit, and the room that they take.
    fn kept_in<'v>(&self, part: View<'v>) -> Result<(Kept<View<'v>>, View<'v>)> {
        let [[rows, classes], strides @ [padded, _]] = self.pass().logits_layout(self.labels.len());
        let (head, room) = part.split(0, (rows + 1).next_multiple_of(ALIGNMENT))?;
        let kept = Kept {
            dlogits: room.as_halves(self.x.dtype(), &[rows.min(2 * room.len() / padded), classes], &strides)?,
            factors: head.narrow(0, 0, rows)?.reshape(&[rows, 1])?,
            is_used: head.select(0, rows)?,
        };
        Ok((kept, room))
    }

    /// Sets a mean or summed `loss`, and `saved`.
    fn pass_saving(&self, stream: &Stream, loss: ViewMut<'_>, saved: ViewMut<'_>) -> Result<()> {
        let Saved { sums, paddings, kept, reduction_weight } = self.parts_of(stream, saved.alias())?;
        for padding in paddings.into_iter().flatten() {
            Fill::new(ViewMut::trusted(padding), 0.0).run(stream)?;
        }
        let [dx, dweight, dbias] = sums.map(|sum| sum.map(ViewMut::trusted));
        let lift = Tensor::full(stream, DType::F32, &[], self.lift().into())?;
        let gradients = Gradients {
            dloss: per_row(lift.view(), self.labels.len())?,
            dentropy: None,
            dx: dx.map(|dx| flat_mut(dx.reshape(self.x.shape())?)).transpose()?,
            dweight: dweight.map(|dweight| dweight.reshape(self.weight.shape())).transpose()?,
            dbias,
            kept: kept.map(|Kept { dlogits, factors, is_used }| Kept {
                dlogits: ViewMut::trusted(dlogits),
                factors: ViewMut::trusted(factors),
                is_used: ViewMut::trusted(is_used),
            }),
        };
        let mut pass = self.pass();
        if let Some(kept) = kept {
            let excess = (2 * kept.dlogits.len()).saturating_sub(4 * self.weight.len());
            pass.scratch_budget = pass.scratch_budget.saturating_sub(excess);
        }
        reduced(stream, self.options, self.labels, loss, ViewMut::trusted(reduction_weight.select(0, 0)?), |losses| {
            pass.run(stream, losses, None, Some(gradients))
        })
    }
}

/// Each saved gradient starts where a fast matrix product can write.
const ALIGNMENT: usize = 64;

/// The parts of what forward saves. Layouts have no say in them, since those may change before backward.
struct Saved<'v> {
    /// The lifted f32 gradients of the summed loss: of `x`, the weight and the bias.
    sums: [Option<View<'v>>; 3],
    paddings: [Option<View<'v>>; 3],
    /// These spare the weight's f32 gradient its way through memory. If that is here too, they share its room.
    kept: Option<Kept<View<'v>>>,
    reduction_weight: View<'v>,
}

impl FusedLinearCrossEntropyForward<'_> {
    const ALIGNMENT: usize = ALIGNMENT;

    fn queue(self, stream: &Stream) -> Result<()> {
        let Self { op, loss, saved } = self;
        if let Some(saved) = saved.filter(|saved| !saved.is_empty()) {
            return op.pass_saving(stream, loss, saved);
        }
        let mut weight = Tensor::empty(stream, DType::F32, &[])?;
        reduced(stream, op.options, op.labels, loss, weight.view_mut(), |losses| {
            op.pass().run(stream, losses, None, None)
        })
    }
}

impl FusedLinearCrossEntropyBackward<'_> {
    fn rules(&self, sizes: &Sizes<'_>) -> Result<()> {
        let (check, FusedLinearCrossEntropy { frozen_x, frozen_weight, frozen_bias, .. }) = (sizes.check(), self.op);
        check.value("frozen_x", true, !frozen_x || self.dx.is_none(), "false, since `dx` is wanted")?;
        check.value(
            "frozen_weight",
            true,
            !frozen_weight || self.dweight.is_none(),
            "false, since `dweight` is wanted",
        )?;
        check.value("frozen_bias", true, !frozen_bias || self.dbias.is_none(), "false, since `dbias` is wanted")
    }

    fn queue(self, stream: &Stream) -> Result<()> {
        let mut op = self.op;
        let made;
        let mut results =
            [(self.dx, self.dx_write), (self.dweight, self.dweight_write), (self.dbias, self.dbias_write)];
        let saved = match (op.options.reduction, self.saved) {
            (Reduction::None, _) => {
                return op.pass().backward_by_rows(stream, per_row(self.dloss, op.labels.len())?, None, results);
            }
            (_, Some(saved)) => saved,
            (_, None) => {
                [op.frozen_x, op.frozen_weight, op.frozen_bias] = results.each_ref().map(|(to, _)| to.is_none());
                let [mut loss, mut saved] = op.allocate(stream)?;
                op.pass_saving(stream, loss.view_mut(), saved.view_mut())?;
                made = saved;
                made.view()
            }
        };
        let Saved { sums, kept, reduction_weight, .. } = op.parts_of(stream, saved)?;
        let mut factor = Tensor::empty(stream, DType::F32, &[])?;
        CopyInto::new(self.dloss, factor.view_mut())
            .scale(op.lift().recip())
            .scale_by(reduction_weight.select(0, 0)?)
            .run(stream)?;
        if let Some(kept) = kept
            && let Some(dweight) = results[1].0.take()
        {
            op.pass().weight_gradient(stream, kept, sums[1], factor.view(), (dweight, results[1].1))?;
        }
        write_results(stream, sums, Some(factor.view()), results)
    }
}
