//! A row's statistics are the largest of its unscaled [`Logits`] and the logarithm of the sum of the gaps' exponentials.

use super::logits::{Logits, MASKED};
use crate::ops::prelude::*;

enum Label {
    Class(usize),
    Ignored,
    Bad,
}

impl Cpu {
    /// A bad label raises the fault.
    fn label(&self, stream: &Stream, label: i64, classes: usize, options: LossOptions) -> Label {
        match usize::try_from(label) {
            _ if label == options.ignore_index => Label::Ignored,
            Ok(class) if class < classes => Label::Class(class),
            _ => {
                self.raise(LossOptions::fault(stream));
                Label::Bad
            }
        }
    }
}

impl CrossEntropyKernels for Cpu {
    fn rows(&self, stream: &Stream, call: Checked<LossRows<'_>>) -> Result<()> {
        let call = call.into_inner();
        let (x, labels, options) = (Rows::new(call.op.x), Row::of(call.op.labels), call.op.options);
        let (losses, saved) = (RowsMut::flat(call.losses), RowsMut::flat(call.statistics));
        parallel::items(x.count(), x.width(), |row| {
            let (loss, statistics) = match self.label(stream, labels.index(row), x.width(), options) {
                Label::Class(class) => loss(x.row(row), class, options, None),
                Label::Ignored => (0.0, [0.0; 2]),
                Label::Bad => (f32::NAN, [0.0; 2]),
            };
            // SAFETY: each item has its own elements.
            unsafe {
                losses.part(row..row + 1).set(0, loss);
                saved.part(2 * row..2 * row + 2).into_elements().copy_from_slice(&statistics);
            }
        });
        Ok(())
    }

    fn reduce(&self, _: &Stream, call: Checked<LossReduce<'_>>) -> Result<()> {
        let call = call.into_inner();
        let (losses, labels) = (Row::of(call.losses), Row::of(call.labels));
        let sum = (0..losses.len()).fold(0.0, |sum, row| sum + f64::from(losses.get(row)));
        let live = || (0..labels.len()).filter(|&row| labels.index(row) != call.options.ignore_index).count();
        let weight = if call.options.reduction == Reduction::Mean { 1.0 / live().max(1) as f64 } else { 1.0 };
        RowMut::of(call.loss).set(0, (sum * weight) as f32);
        RowMut::of(call.weight).set(0, weight as f32);
        Ok(())
    }

    fn gradient(&self, stream: &Stream, call: Checked<LossGradient<'_>>) -> Result<()> {
        let call = call.into_inner();
        let (x, labels, options) = (Rows::new(call.op.x), Row::of(call.op.labels), call.op.options);
        let (saved, dloss) = (Row::of(call.statistics), Rows::new(call.dloss.reshape(&[x.count(), 1])?));
        let (weight, dx) = (call.weight.map_or(1.0, |weight| Row::of(weight).get(0)), RowsMut::new(call.dx));
        parallel::items(x.count(), x.width(), |row| {
            // SAFETY: each item has its own row.
            let mut dx = unsafe { dx.row(row) };
            let (statistics, dloss) = ([saved.get(2 * row), saved.get(2 * row + 1)], dloss.row(row).get(0) * weight);
            match self.label(stream, labels.index(row), x.width(), options) {
                Label::Class(class) => gradient(x.row(row), class, options, (statistics, None), dloss, dx),
                Label::Ignored => dx.fill(0.0),
                Label::Bad => dx.fill(f32::NAN),
            }
        });
        Ok(())
    }

    /// Keeps a row's exponentials between its loss and its gradient.
    fn one_pass(&self, stream: &Stream, call: Checked<LossOnePass<'_>>) -> Result<()> {
        let call = call.into_inner();
        let (x, labels, options) = (Rows::new(call.op.x), Row::of(call.op.labels), call.op.options);
        let (losses, dx, dloss) =
            (RowsMut::flat(call.losses), RowsMut::new(call.dx), call.gradient_scale * Row::of(call.weight).get(0));
        parallel::items_with_scratch(stream, x.count(), x.width(), x.width(), |row, exps| {
            // SAFETY: each item has its own elements. Where `dx` is `x`, each is read before it is replaced.
            let (mut losses, mut dx) = unsafe { (losses.part(row..row + 1), dx.row(row)) };
            let throughout = match self.label(stream, labels.index(row), x.width(), options) {
                Label::Class(class) => {
                    let (loss, statistics) = loss(x.row(row), class, options, Some(exps));
                    losses.set(0, loss);
                    return gradient(x.row(row), class, options, (statistics, Some(exps)), dloss, dx);
                }
                Label::Ignored => 0.0,
                Label::Bad => f32::NAN,
            };
            losses.set(0, throughout);
            dx.fill(throughout);
        })
    }
}

/// A row's statistics, and the exponentials of its gaps if they were kept.
type Known<'a> = ([f32; 2], Option<&'a [f32]>);

/// The row's loss and statistics.
fn loss(x: Row<'_>, class: usize, options: LossOptions, kept: Option<&mut [f32]>) -> (f32, [f32; 2]) {
    vectorized!(loss_kernel(x, class, options, kept))
}

fn gradient(x: Row<'_>, class: usize, options: LossOptions, known: Known<'_>, dloss: f32, dx: RowMut<'_>) {
    vectorized!(gradient_kernel(x, class, options, known, dloss, dx));
}

#[inline(always)]
fn loss_kernel<R: Register>(
    x: Row<'_>,
    class: usize,
    options: LossOptions,
    mut kept: Option<&mut [f32]>,
) -> (f32, [f32; 2]) {
    let (logits, smoothing) = (Logits::new(options.multiplier, options.softcap), f64::from(options.label_smoothing));
    let largest = logits.largest::<R>(x);

    // The largest entries are counted apart, so that a confident row's small loss is not lost beside their 1.
    let (mut peaks, mut others, mut mean_gap) = (0.0, 0.0, 0.0);
    let share = 1.0 / x.len() as f32;
    for piece in sum::short_pieces(x.len()) {
        let [mut count, mut exps, mut gaps] = [Vector::<R>::zero(); 3];
        sweep!(piece, [x], |at| {
            let u = logits.unscaled(x, at).1;
            let gap = logits.gap(u, largest);
            count = count + gap.if_equal(0.0, 1.0, 0.0);
            let exp = gap.exp_of_negative();
            exps = exps + gap.if_equal(0.0, 0.0, exp);
            x.prefetch_next(at);
            if let Some(kept) = &mut kept {
                exp.store(kept, at.index);
            }
            if smoothing > 0.0 {
                let half_gap = u.mul_add(0.5, -0.5 * largest).first(x.len() - at.index, 0.0);
                gaps = half_gap.mul_add(share, gaps);
            }
        });
        peaks += f64::from(count.sum());
        others += f64::from(exps.sum());
        mean_gap += 2.0 * logits.scaled(gaps.sum());
    }
    let log_sum = (peaks - 1.0 + others).ln_1p();
    let statistics = [largest, log_sum as f32];
    let target_gap = (1.0 - smoothing) * logits.gap_at::<R>(x, class, largest) + smoothing * mean_gap;
    let z_loss = f64::from(options.z_loss) * (logits.scaled(largest) + log_sum).powi(2);
    ((log_sum - target_gap + z_loss) as f32, statistics)
}

/// `∂loss/∂z = p · (1 + 2 · z_loss · lse) − (1 − smoothing) · [class] − smoothing / classes`.
#[inline(always)]
fn gradient_kernel<R: Register>(
    row: Row<'_>,
    class: usize,
    options: LossOptions,
    (statistics, exps): Known<'_>,
    dloss: f32,
    mut dx: RowMut<'_>,
) {
    let (logits, [largest, log_sum]) = (Logits::new(options.multiplier, options.softcap), statistics);
    let (smoothing, factor) = (f64::from(options.label_smoothing), dloss * options.multiplier);
    let growth = 2.0 * f64::from(options.z_loss) * (logits.scaled(largest) + f64::from(log_sum));
    let (gain, spread) = (((1.0 + growth) * f64::from(-log_sum).exp()) as f32, smoothing / row.len() as f64);
    // Read first, since `dx` may be the row itself.
    let (x, log_p) = (row.get(class), logits.gap_at::<R>(row, class, largest) - f64::from(log_sum));
    sweep!(0..row.len(), [row, dx], |at| {
        let (x, u) = logits.unscaled::<R>(row, at);
        let exp = match exps {
            Some(exps) => Vector::load(exps, at.index),
            None => logits.gap(u, largest).exp_of_negative(),
        };
        let mut dz = exp.mul_add(gain, -spread as f32);
        if logits.capped {
            dz = dz * (x * logits.inner).tanh_slope();
        }
        dx.store(at, x.if_equal(MASKED, 0.0, dz * factor));
    });
    if x != MASKED {
        // `p − 1` is formed without cancellation.
        let dz = log_p.exp_m1() + log_p.exp() * growth + smoothing - spread;
        let slope = if logits.capped { (f64::from(x) * f64::from(logits.inner)).cosh().powi(-2) } else { 1.0 };
        dx.set(class, (dz * slope * f64::from(factor)) as f32);
    }
}
