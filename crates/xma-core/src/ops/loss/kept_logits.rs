//! The weight's gradient, made in backward from the logits' gradients that forward has kept.

use super::linear_loss_pass::{Chunk, LossPass, Sorted, clear_ignored};
use crate::ops::basic::linear::flat;
use crate::ops::fused_products::{ScaledSum, fused_kernels, offer};
use crate::ops::prelude::*;
use crate::ops::{CopyInto, DispatchTokens, Fill};

/// The logits' gradients, from which [`LossPass::weight_gradient`] makes the weight's later.
#[derive(Clone, Copy)]
pub(super) struct Kept<V> {
    /// In the dtype of `x` and in sorted order, as [`LossPass::logits_layout`] says, from a multiple of 16 bytes. They
    /// may have room for only some of the rows.
    pub dlogits: V,
    /// Contiguous f32 `[rows, 1]`, in the given order: what each row of those is still to be multiplied by.
    pub factors: V,
    /// One f32, set only where the device chooses: [`FewRows::is_used`].
    pub is_used: V,
}

fn offer_scaled_sum(stream: &Stream, sum: &ScaledSum<'_>) -> Result<bool> {
    let kernels =
        fused_kernels(stream, &[sum.right]).filter(|_| [sum.right.dtype(), DType::F32].contains(&sum.y.dtype()));
    offer(kernels, sum, |kernels, call| kernels.scaled_sum(stream, call))
}

/// For a sum that has a condition, which no other op can make.
pub(super) fn require_scaled_sum(stream: &Stream, sum: &ScaledSum<'_>) -> Result<()> {
    offer_scaled_sum(stream, sum)?.then_some(()).ok_or_else(|| stream.unsupported("a weight's gradient of this size"))
}

impl LossPass<'_> {
    /// Writes `factor` times the weight's gradient, from what a pass has kept. `sums` is its f32 gradient, if the device
    /// chose between the two.
    pub fn weight_gradient(
        &self,
        stream: &Stream,
        kept: Kept<View<'_>>,
        sums: Option<View<'_>>,
        factor: View<'_>,
        (mut dweight, write): (ViewMut<'_>, Write),
    ) -> Result<()> {
        let (given, rows, most) = (flat(self.linear.x)?, self.labels.len(), kept.dlogits.shape()[0]);
        if rows == 0 {
            return if write == Write::Set { Fill::new(dweight, 0.0).run(stream) } else { Ok(()) };
        }
        let Sorted { order, labels, offsets, .. } = self.sort(stream, most, None)?;
        let (order, labels, offsets) = (order.view(), labels.view(), offsets.view().select(0, 0)?);
        let mut x = Tensor::empty(stream, given.dtype(), given.shape())?;
        DispatchTokens::new(given, order, 1).weights(kept.factors).forward(x.view_mut()).run(stream)?;
        let (left, right) = (kept.dlogits, x.view().narrow(0, 0, most)?);
        let (only_if, otherwise) = (sums.map(|_| (kept.is_used, true)), sums);
        let sum =
            ScaledSum { left, right, offsets, factor: Some(factor), y: dweight.reborrow(), write, only_if, otherwise };
        if offer_scaled_sum(stream, &sum)? {
            return Ok(());
        }
        let mut wide = Tensor::empty(stream, DType::F32, dweight.shape())?;
        if only_if.is_some() {
            let (y, write) = (wide.view_mut(), Write::Set);
            let sum = ScaledSum { left, right, offsets, factor: None, y, write, only_if, otherwise };
            require_scaled_sum(stream, &sum)?;
        } else {
            // Fused kernels leave the ignored rows' gradients undefined.
            let may_be_fused = stream.backend().fused_products().is_some();
            let skips = may_be_fused || !stream.kernels(Backend::linear_loss)?.matmul_outruns_groups();
            let mut cleared = Tensor::empty(stream, given.dtype(), if skips { &[0] } else { given.shape() })?;
            if !skips {
                clear_ignored(stream, right, offsets, cleared.view_mut())?;
            }
            let x = if skips { right } else { cleared.view() };
            let chunk = Chunk { x, labels, order, offsets: skips.then_some(offsets) };
            self.add_gradients(stream, &chunk, left, [None, Some(wide.view_mut()), None], Write::Set)?;
        }
        CopyInto::new(wide.view(), dweight).scale_by(factor).write(write).run(stream)
    }
}
