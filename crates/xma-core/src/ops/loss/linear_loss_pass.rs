//! One pass of a loss over `x weightᵀ + bias`, a chunk of rows at a time.
//!
//! Rows whose labels count are gathered to the front, and the products stop at the last of them. Only the device knows
//! how many there are, so each product is a [`GroupedLinear`] with one group.

use super::cross_entropy::{LossGradient, LossRows};
use super::kept_logits::{Kept, require_scaled_sum};
use crate::ops::basic::linear::{flat, flat_mut};
use crate::ops::fused_products::{FusedProductKernels, LinearLoss, ScaledSum, fused_kernels};
use crate::ops::prelude::*;
use crate::ops::{
    CombineTokens, CopyInto, CrossEntropy, DispatchTokens, Fill, GroupedLinear, Linear, LossOptions, PackSequence,
    PaddingSide,
};

/// A stable sort that puts the rows whose labels are ignored last.
#[derive(Debug)]
#[non_exhaustive]
pub struct LossOrder<'a> {
    /// One for each row.
    pub labels: View<'a>,
    /// The label of rows that do not count.
    pub ignore_index: i64,
    /// The rows in a chunk.
    pub chunk: usize,
    /// i32: the row at each sorted place.
    pub order: ViewMut<'a>,
    /// i32: the sorted place of each row.
    pub places: ViewMut<'a>,
    /// i64: the label at each sorted place.
    pub sorted_labels: ViewMut<'a>,
    /// i32 `[chunks, 2]`: 0, and how many of the chunk's rows count.
    pub offsets: ViewMut<'a>,
    /// Given only to a backend that has fused products.
    pub few: Option<FewRows<'a>>,
}

/// A further chunk. If few enough rows count it has them all, and the other chunks have none. Otherwise it has none.
#[derive(Debug)]
#[non_exhaustive]
pub struct FewRows<'a> {
    /// The most rows that it has.
    pub most: usize,
    /// i32: 0, and how many rows it has.
    pub offsets: ViewMut<'a>,
    /// One f32: 1 if few enough rows count, and otherwise 0.
    pub is_used: ViewMut<'a>,
}

/// What [`LinearLogProbs`](crate::ops::LinearLogProbs) tells of a row beside its loss. Row `i` of a chunk has entry
/// `order[i]` of each.
#[derive(Debug)]
#[non_exhaustive]
pub struct RowSummaries<'a> {
    /// f32, and 0 where the label is ignored.
    pub entropy: ViewMut<'a>,
    /// i32: the first class with the largest scaled logit, and −1 where the label is ignored.
    pub top: ViewMut<'a>,
}

/// The pass over the softmax of each row, whose label says only whether the row counts.
#[derive(Debug)]
#[non_exhaustive]
pub struct LossEntropy<'a> {
    /// The inputs, with f32 logits.
    pub op: CrossEntropy<'a>,
    /// i32, one for each row.
    pub order: View<'a>,
    /// Forward's results.
    pub summaries: Option<RowSummaries<'a>>,
    /// The f32 gradients of the entropies, by `order`, and those of the logits, which are added to.
    pub gradients: Option<(View<'a>, ViewMut<'a>)>,
}

/// Kernels for the losses that make their own logits. No view is empty, and all but the logits' are contiguous.
pub trait LinearLossKernels {
    /// Sets all the results.
    fn order(&self, stream: &Stream, call: Checked<LossOrder<'_>>) -> Result<()>;
    /// Exactly one of `summaries` and `gradients` is given.
    fn entropy(&self, stream: &Stream, call: Checked<LossEntropy<'_>>) -> Result<()>;
    /// Whether [`Matmul`](crate::ops::Matmul) is much faster than a [`GroupedLinear`] of one group, as a vendor's library
    /// may be. Ignored rows are then multiplied as zeros.
    fn matmul_outruns_groups(&self) -> bool {
        false
    }
}

/// What a pass is asked for beside the losses. Results are f32, and are set.
pub(super) struct Gradients<'a> {
    /// `[rows]`, with any stride.
    pub dloss: View<'a>,
    pub dentropy: Option<View<'a>>,
    /// `[rows, width]`.
    pub dx: Option<ViewMut<'a>>,
    pub dweight: Option<ViewMut<'a>>,
    pub dbias: Option<ViewMut<'a>>,
    /// In place of `dweight`. If both are given they share their memory, and the device chooses which to write.
    pub kept: Option<Kept<ViewMut<'a>>>,
}

#[derive(Clone, Copy)]
pub(super) struct LossPass<'a> {
    pub linear: Linear<'a>,
    pub labels: View<'a>,
    pub options: LossOptions,
    pub scratch_budget: usize,
}

/// One chunk, in sorted order.
pub(super) struct Chunk<'a> {
    pub x: View<'a>,
    pub labels: View<'a>,
    pub order: View<'a>,
    /// Absent if the products take all the rows.
    pub offsets: Option<View<'a>>,
}

/// The rows in sorted order, as [`LossOrder`] describes them.
pub(super) struct Sorted {
    pub order: Tensor,
    pub places: Tensor,
    pub labels: Tensor,
    pub offsets: Tensor,
}

/// Copies the rows of `x` that count, and sets the others to zero. Zero times a NaN in an ignored row would reach the
/// weight's gradient.
pub(super) fn clear_ignored(stream: &Stream, x: View<'_>, offsets: View<'_>, cleared: ViewMut<'_>) -> Result<()> {
    let cleared = cleared.reshape(&[1, x.shape()[0], x.shape()[1]])?;
    PackSequence::unpack(x, offsets, cleared).padding_side(PaddingSide::Right).run(stream)
}

fn gather(stream: &Stream, x: View<'_>, order: View<'_>, y: ViewMut<'_>) -> Result<()> {
    DispatchTokens::new(x, order, 1).forward(y).run(stream)
}

fn column(vector: View<'_>) -> Result<View<'_>> {
    vector.reshape(&[vector.len(), 1])
}

fn one_group(view: View<'_>) -> Result<View<'_>> {
    view.broadcast_to(&[&[1], view.shape()].concat())
}

fn one_group_mut(view: Option<ViewMut<'_>>) -> Result<Option<ViewMut<'_>>> {
    let Some(view) = view else { return Ok(None) };
    let shape = [&[1], view.shape()].concat();
    view.reshape(&shape).map(Some)
}

impl<'a> LossPass<'a> {
    fn classes(&self) -> usize {
        self.linear.weight.shape()[0]
    }

    /// The shape and strides of this many rows of logits. With an odd vocabulary, each is padded to start on a vector
    /// boundary.
    pub fn logits_layout(&self, rows: usize) -> [[usize; 2]; 2] {
        [[rows, self.classes()], [self.classes().next_multiple_of(8), 1]]
    }

    /// The backend's fused kernels if they take the sorted `x`, and their scratch for each row.
    fn fused<'s>(
        &self,
        stream: &'s Stream,
        x: View<'_>,
        summarizes: bool,
    ) -> Option<(&'s dyn FusedProductKernels, usize)> {
        let kernels = fused_kernels(stream, &[x])?;
        Some((kernels, kernels.linear_loss_row_bytes(&x, &self.linear.weight, &self.options, summarizes)?))
    }

    pub fn sort(&self, stream: &Stream, chunk: usize, few: Option<FewRows<'_>>) -> Result<Sorted> {
        let rows = self.labels.len();
        let mut order = Tensor::empty(stream, DType::I32, &[rows])?;
        let mut places = Tensor::empty(stream, DType::I32, &[rows])?;
        let mut labels = Tensor::empty(stream, DType::I64, &[rows])?;
        let mut offsets = Tensor::empty(stream, DType::I32, &[rows.div_ceil(chunk), 2])?;
        let sort = LossOrder {
            labels: self.labels.reshape(&[rows])?,
            ignore_index: self.options.ignore_index,
            chunk,
            order: order.view_mut(),
            places: places.view_mut(),
            sorted_labels: labels.view_mut(),
            offsets: offsets.view_mut(),
            few,
        };
        stream.kernels(Backend::linear_loss)?.order(stream, Checked(sort))?;
        Ok(Sorted { order, places, labels, offsets })
    }

    /// Rows in each chunk: as even as can be, within the budget.
    fn chunk_rows(&self, bytes_per_row: usize) -> usize {
        let (rows, most) = (self.labels.len(), (self.scratch_budget / bytes_per_row).max(1));
        let even = rows.div_ceil(rows.div_ceil(most));
        let whole_tiles = even.next_multiple_of(128);
        if whole_tiles <= most.min(rows) { whole_tiles } else { even }
    }

    /// Sets each row's loss, and whatever else is given.
    pub fn run(
        &self,
        stream: &Stream,
        losses: ViewMut<'_>,
        mut summaries: Option<RowSummaries<'_>>,
        mut gradients: Option<Gradients<'_>>,
    ) -> Result<()> {
        let (kernels, rows) = (stream.kernels(Backend::linear_loss)?, self.labels.len());
        if rows == 0 {
            let mut sums = gradients.into_iter().flat_map(|to| [to.dweight, to.dbias]).flatten();
            return sums.try_for_each(|sum| Fill::new(sum, 0.0).run(stream));
        }
        let (dtype, width) = (self.linear.x.dtype(), self.linear.weight.shape()[1]);
        let room = |dtype, is_needed: bool, [rows, width]: [usize; 2]| {
            Tensor::empty(stream, dtype, &[if is_needed { rows } else { 0 }, width])
        };
        let mut x = room(dtype, true, [rows, width])?;
        let dentropy = gradients.as_ref().and_then(|to| to.dentropy);
        let fused = self.fused(stream, x.view(), summaries.is_some()).filter(|_| dentropy.is_none());
        let skips = fused.is_some() || !kernels.matmul_outruns_groups();
        let kept = gradients.as_mut().and_then(|to| to.kept.take());
        let (mut kept_dlogits, mut factors, mut is_used) = match kept {
            Some(kept) => (Some(kept.dlogits), Some(kept.factors), Some(kept.is_used)),
            None => (None, None, None),
        };
        let sums_dweight = gradients.as_ref().is_some_and(|to| to.dweight.is_some());
        let has_own_dlogits = gradients.is_some() && (kept_dlogits.is_none() || sums_dweight);
        // The device chooses only where it has both kinds of room, and fused kernels.
        is_used.take_if(|_| !sums_dweight);
        if let Some(never) = is_used.take_if(|_| fused.is_none()) {
            Fill::new(never, 0.0).run(stream)?;
        }
        let [_, [padded, _]] = self.logits_layout(rows);
        let logits_bytes = fused.map_or(padded * DType::F32.size(), |(_, bytes)| bytes);
        let chunk = self.chunk_rows(logits_bytes + if has_own_dlogits { padded * dtype.size() } else { 0 });

        // The bias's gradient has no other operand to take the rows' factors.
        let is_factored =
            fused.is_some() && dtype == DType::BF16 && gradients.as_ref().is_some_and(|to| to.dbias.is_none());
        let mut own_factors = room(DType::F32, is_factored && factors.is_none(), [rows, 1])?;
        if let Some(unused) = factors.take_if(|_| !is_factored) {
            Fill::new(unused, 1.0).run(stream)?;
        }
        let mut factors = is_factored.then(|| factors.unwrap_or_else(|| own_factors.view_mut()));

        let most_kept = kept_dlogits.as_ref().map_or(0, |kept| kept.shape()[0]);
        let mut few_offsets = room(DType::I32, is_used.is_some(), [1, 2])?;
        let few = is_used.as_mut().map(|is_used| FewRows {
            most: most_kept,
            offsets: few_offsets.view_mut(),
            is_used: is_used.reborrow(),
        });
        let Sorted { order, places, labels, offsets } = self.sort(stream, chunk, few)?;
        let is_used = is_used.as_ref().map(ViewMut::view);
        gather(stream, flat(self.linear.x)?, order.view(), x.view_mut())?;
        let given_dloss = gradients.as_ref().map(|to| to.dloss);
        let even_dloss = given_dloss.filter(|dloss| dloss.strides() == [0] && dloss.dtype() == DType::F32);
        let mut sorted_dloss = room(DType::F32, given_dloss.is_some() && even_dloss.is_none(), [rows, 1])?;
        if let (Some(given), None) = (given_dloss, even_dloss) {
            gather(stream, column(given)?, order.view(), sorted_dloss.view_mut())?;
        }
        let dloss = even_dloss.map_or_else(|| sorted_dloss.view().select(1, 0), Ok)?;

        let mut sorted_losses = Tensor::empty(stream, DType::F32, &[rows])?;
        let mut dx = room(DType::F32, gradients.as_ref().is_some_and(|to| to.dx.is_some()), [rows, width])?;
        let mut cleared = room(dtype, !skips, [chunk, width])?;
        let mut scaled_x = room(dtype, is_factored && sums_dweight, [chunk, width])?;
        let mut logits = room(DType::F32, fused.is_none(), [chunk, padded])?;
        let mut own_dlogits = room(dtype, has_own_dlogits, [chunk, padded])?;
        let chunks = (0..rows)
            .step_by(chunk)
            .map(|start| (start, chunk.min(rows - start), offsets.view().select(0, start / chunk), !has_own_dlogits));
        // Whichever of these has no rows costs only its launches.
        let few = is_used.map(|_| (0, most_kept, few_offsets.view().select(0, 0), true));
        for (index, (start, len, offsets, is_kept)) in chunks.chain(few).enumerate() {
            let (offsets, scales_x) = (offsets?, is_factored && sums_dweight && !is_kept);
            let [shape, strides] = self.logits_layout(len);
            let mut dlogits = match kept_dlogits.as_mut().filter(|_| is_kept) {
                Some(kept) => Some(kept.reborrow().narrow(0, start, len)?),
                None => has_own_dlogits.then(|| own_dlogits.strided_mut(0, &shape, &strides)).transpose()?,
            };
            let [x, labels, order] = [&x, &labels, &order].map(|all| all.view().narrow(0, start, len));
            let (x, labels, order) = (x?, labels?, order?);
            let has_dx = !dx.view().is_empty();
            let mut dx = has_dx.then(|| dx.view_mut().narrow(0, start, len)).transpose()?;
            let mut chunk = if skips {
                Chunk { x, labels, order, offsets: Some(offsets) }
            } else {
                clear_ignored(stream, x, offsets, cleared.view_mut().narrow(0, 0, len)?)?;
                Chunk { x: cleared.view().narrow(0, 0, len)?, labels, order, offsets: None }
            };
            let call = LinearLoss {
                x: chunk.x,
                weight: self.linear.weight,
                bias: self.linear.bias,
                labels,
                order,
                offsets,
                options: self.options,
                losses: sorted_losses.view_mut().narrow(0, start, len)?,
                summaries: summaries
                    .as_mut()
                    .map(|to| RowSummaries { entropy: to.entropy.reborrow(), top: to.top.reborrow() }),
                gradients: match &mut dlogits {
                    Some(dlogits) => Some((dloss.narrow(0, start, len)?, dlogits.reborrow())),
                    None => None,
                },
                dx: dx.take_if(|_| fused.is_some()),
                factors: factors.as_mut().map(ViewMut::reborrow),
                scaled_x: scales_x.then(|| scaled_x.view_mut().narrow(0, 0, len)).transpose()?,
            };
            match fused {
                Some((kernels, _)) => kernels.linear_loss(stream, Checked(call))?,
                None => {
                    self.through_logits(stream, &chunk, call, dentropy, logits.strided_mut(0, &shape, &strides)?)?
                }
            }
            let (Some(to), Some(dlogits)) = (&mut gradients, dlogits) else { continue };
            if scales_x {
                chunk.x = scaled_x.view().narrow(0, 0, len)?;
            }
            let [dweight, dbias] = [&mut to.dweight, &mut to.dbias].map(|sum| sum.as_mut().map(ViewMut::reborrow));
            let (mut dweight, write) = (dweight.filter(|_| !is_kept), if index == 0 { Write::Set } else { Write::Add });
            // A sum over no rows would set the room of the kept gradients to zeros.
            if let Some(y) = dweight.take_if(|_| is_used.is_some() && write == Write::Set) {
                let only_if = is_used.map(|is_used| (is_used, false));
                let (left, right) = (dlogits.view(), chunk.x);
                let sum = ScaledSum { left, right, offsets, factor: None, y, write, only_if, otherwise: None };
                require_scaled_sum(stream, &sum)?;
            }
            self.add_gradients(stream, &chunk, dlogits.view(), [dx, dweight, dbias], write)?;
        }

        gather(stream, column(sorted_losses.view())?, places.view(), losses.reshape(&[rows, 1])?)?;
        let Some(result) = gradients.and_then(|to| to.dx) else { return Ok(()) };
        let factors = factors.as_ref().map(ViewMut::view);
        CombineTokens::new(dx.view(), column(places.view())?).weights(factors).forward(result).run(stream)
    }

    fn grouped<'c>(&self, x: View<'c>, offsets: View<'c>) -> Result<GroupedLinear<'c>>
    where
        'a: 'c,
    {
        let bias = self.linear.bias.map(one_group).transpose()?;
        Ok(GroupedLinear::new(x, one_group(self.linear.weight)?, offsets).bias(bias))
    }

    /// One chunk, by way of its f32 logits.
    fn through_logits(
        &self,
        stream: &Stream,
        chunk: &Chunk<'_>,
        call: LinearLoss<'_>,
        dentropy: Option<View<'_>>,
        mut logits: ViewMut<'_>,
    ) -> Result<()> {
        match chunk.offsets {
            Some(offsets) => self.grouped(chunk.x, offsets)?.forward(logits.reborrow()).run(stream)?,
            None => Linear { x: chunk.x, ..self.linear }.forward(logits.reborrow()).run(stream)?,
        }
        let kernels = stream.kernels(Backend::cross_entropy)?;
        let op = CrossEntropy { x: logits.view(), labels: chunk.labels, options: self.options };
        let entropy = |summaries, gradients| {
            let call = LossEntropy { op, order: chunk.order, summaries, gradients };
            stream.kernels(Backend::linear_loss)?.entropy(stream, Checked(call))
        };
        let mut statistics = Tensor::empty(stream, DType::F32, &[2 * chunk.labels.len()])?;
        kernels.rows(stream, Checked(LossRows { op, losses: call.losses, statistics: statistics.view_mut() }))?;
        if call.summaries.is_some() {
            entropy(call.summaries, None)?;
        }
        let Some((dloss, mut dx)) = call.gradients else { return Ok(()) };
        let gradient = LossGradient { op, statistics: statistics.view(), dloss, weight: None, dx: dx.reborrow() };
        kernels.gradient(stream, Checked(gradient))?;
        dentropy.map_or(Ok(()), |dentropy| entropy(None, Some((dentropy, dx))))
    }

    /// Sets the chunk's rows of `dx`, and writes its share of the other gradients.
    pub fn add_gradients(
        &self,
        stream: &Stream,
        chunk: &Chunk<'_>,
        dlogits: View<'_>,
        [dx, dweight, dbias]: [Option<ViewMut<'_>>; 3],
        write: Write,
    ) -> Result<()> {
        match chunk.offsets {
            Some(offsets) => (self.grouped(chunk.x, offsets)?.backward(dlogits).dx(dx, Write::Set))
                .dweight(one_group_mut(dweight)?, write)
                .dbias(one_group_mut(dbias)?, write)
                .run(stream),
            None => (Linear { x: chunk.x, ..self.linear }.backward(dlogits).dx(dx, Write::Set))
                .dweight(dweight, write)
                .dbias(dbias, write)
                .run(stream),
        }
    }

    /// Backward with a gradient for each row's loss, which makes the logits again. `results` are of `x`, the weight
    /// and the bias.
    pub fn backward_by_rows(
        &self,
        stream: &Stream,
        dloss: View<'_>,
        dentropy: Option<View<'_>>,
        results: Results<'_>,
    ) -> Result<()> {
        let room = |result: &(Option<ViewMut<'_>>, Write)| {
            Tensor::empty(stream, DType::F32, result.0.as_ref().map_or(&[0], |view| view.shape()))
        };
        let mut sums = [room(&results[0])?, room(&results[1])?, room(&results[2])?];
        let mut wanted =
            sums.iter_mut().zip(&results).map(|(sum, (result, _))| result.as_ref().map(|_| sum.view_mut()));
        let [dx, dweight, dbias] = std::array::from_fn(|_| wanted.next().flatten());
        let dx = dx.map(flat_mut).transpose()?;
        let mut losses = Tensor::empty(stream, DType::F32, &[self.labels.len()])?;
        self.run(stream, losses.view_mut(), None, Some(Gradients { dloss, dentropy, dx, dweight, dbias, kept: None }))?;
        write_results(stream, sums.each_ref().map(|sum| Some(sum.view())), None, results)
    }
}

/// Where the gradients of `x`, the weight and the bias go, if they are wanted.
pub(super) type Results<'a> = [(Option<ViewMut<'a>>, Write); 3];

/// Rounds the f32 `sums`, times any `factor`.
pub(super) fn write_results(
    stream: &Stream,
    sums: [Option<View<'_>>; 3],
    factor: Option<View<'_>>,
    results: Results<'_>,
) -> Result<()> {
    for (sum, (result, write)) in sums.into_iter().zip(results) {
        if let (Some(sum), Some(result)) = (sum, result) {
            CopyInto::new(sum.reshape(result.shape())?, result).scale_by(factor).write(write).run(stream)?;
        }
    }
    Ok(())
}
