//! The fused loss: kernels/gemm/gemm_logits.cu.

use super::gemm::{self, Bias, Extras, Lines, Matrix, Operands, TILE_ROWS, count_tiles, launch};
use super::long_sum;
use super::prelude::*;

use_kernel!("gemm/gemm_logits.cu": TileSums, RowFactors, LogitsArguments, MergeArguments, LOGITS_WIDTH);

const FILE: &str = "gemm/gemm_logits.cu";

/// The operands and the number of tiles, if the kernel takes them.
fn operands(x: &View<'_>, weight: &View<'_>, options: &LossOptions) -> Option<(Lines, Lines, usize)> {
    // Smoothing under a cap would need each logit's slope apart from its exponential.
    let suits = options.multiplier > 0.0 && (options.softcap.is_none() || options.label_smoothing == 0.0);
    let tiles = count_tiles(None, 1, x.shape()[0], weight.shape()[0].div_ceil(LOGITS_WIDTH)).filter(|_| suits)?;
    Some((Lines::packs_of(*x)?, Lines::rows_of(*weight)?, tiles))
}

/// The largest logit and the sum; and the sum of the logits for smoothing, or two more for a summary.
fn floats_per_tile(options: &LossOptions, summarizes: bool) -> usize {
    if summarizes { 4 } else { 2 + usize::from(options.label_smoothing > 0.0) }
}

pub(super) fn row_bytes(x: &View<'_>, weight: &View<'_>, options: &LossOptions, summarizes: bool) -> Option<usize> {
    operands(x, weight, options)
        .map(|_| 4 * (floats_per_tile(options, summarizes) * weight.shape()[0].div_ceil(LOGITS_WIDTH) + 1))
}

pub(super) fn run(hopper: &Hopper, stream: &Stream, call: &LinearLoss<'_>) -> Result<()> {
    let unsupported = || stream.unsupported("these operands");
    let (x, weight, all_tiles) = operands(&call.x, &call.weight, &call.options).ok_or_else(unsupported)?;
    let (rows, classes, options) = (x.layout.rows, weight.layout.rows, &call.options);
    let (tiles, summarizes) = (classes.div_ceil(LOGITS_WIDTH), call.summaries.is_some());
    let scratch = Tensor::empty(stream, DType::F32, &[floats_per_tile(options, summarizes) * tiles + 1, rows])?;
    let at = |line: usize| scratch.view().address() + (line * rows * size_of::<f32>()) as u64;
    let mut sums = TileSums {
        exponentials: at(0),
        sums_of_u: if options.label_smoothing > 0.0 { at(2 * tiles + 1) } else { 0 },
        tops: if summarizes { at(2 * tiles + 1) } else { 0 },
        weighted_gaps: at(3 * tiles + 1),
        chosen: at(2 * tiles),
        terms: Matrix::default(),
        tiles,
    };
    let mut loss = LossArguments::of_rows(&hopper.gpu, stream, classes, call.labels, options);
    loss.losses = call.losses.address();
    if let Some((dloss, dlogits)) = &call.gradients {
        sums.terms = Lines::rows_of(dlogits.view()).ok_or_else(unsupported)?.matrix();
        (loss.dloss, loss.dloss_stride) = (dloss.address(), dloss.strides()[0]);
    }
    let (logits, dtype) = (Logits::new(options.multiplier, options.softcap), call.x.dtype());
    let maps = (x.map(hopper, TILE_ROWS)?, [weight.map(hopper, LOGITS_WIDTH / 2)?; 2]);
    // SAFETY: xma-core has made the offsets, which are contiguous.
    let live = unsafe { check_offsets(&hopper.gpu, stream, call.offsets, rows, GroupedLinear::fault(stream))? };
    let operands = Operands::new(maps.0, maps.1, 1, [rows, classes, x.layout.columns]);
    let product = Operands { offsets: live.argument().offsets, ..operands };
    let arguments =
        LogitsArguments { product, sums, bias: Bias::of(call.bias), labels: Indices::of(&call.labels), logits };
    let kernel = kernel!(FILE, "gemm_logits", logits.kind(), call.bias.is_some(), summarizes, dtype);
    let merge = kernel!(FILE, "merge_logits", logits.kind(), dtype);
    if call.gradients.is_some() {
        // The number of rows decides how the weight's gradient is written.
        let own = [gemm::on_pairs(kernel).taking::<LogitsArguments>(), merge.taking::<MergeArguments>()];
        let of_dx = (call.dx.is_some() && classes >= long_sum::LEAST_LENGTH).then(|| long_sum::kernels(dtype));
        hopper.gpu.compile(
            own.into_iter().chain(of_dx.into_iter().flatten()).chain(gemm::grouped_sums(x.layout.columns, dtype)),
        );
    }
    launch(hopper, kernel, all_tiles, &arguments)?;
    let summaries = Summaries::of(call.order, call.summaries.as_ref());
    let scaled_x = call.scaled_x.as_ref().map(|to| Lines::packs_of(to.view()).ok_or_else(unsupported)).transpose()?;
    let factors = RowFactors {
        factors: call.factors.pointer(),
        x: x.matrix(),
        scaled_x: scaled_x.map(|to| to.matrix()).unwrap_or_default(),
        width: x.layout.columns,
    };
    let dx = call.dx.as_ref().map(|dx| Lines::of(dx.view()).ok_or_else(unsupported)).transpose()?;
    let (offsets, dx) = (product.offsets, dx.map(|dx| dx.matrix()).unwrap_or_default());
    hopper.launch(merge, rows, &MergeArguments { loss, sums, summaries, rows: factors, offsets, dx })?;
    let (Some((_, dlogits)), Some(dx)) = (&call.gradients, &call.dx) else { return Ok(()) };
    let matrices = [dlogits.view(), call.weight, dx.view()];
    // SAFETY: the call is checked, and so are its offsets.
    let dx = unsafe { Product::grouped(stream, matrices, Write::Set, (Grouping::Rows, &live)) };
    gemm::product(hopper, &dx, Extras::default())?.then_some(()).ok_or_else(unsupported)
}
