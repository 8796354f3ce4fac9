//! Attention's gradients: kernels/attention/flash_backward.cu and flash_dq.cu.

use std::ops::Range;

use super::attention::{Counters, Flash, Pass, THREADS, adjusts, forward_chunk, padded_sizes};
use super::prelude::*;
use super::score_tiles::{Mask, Piece, SCORE_TILE, ScoreTiles, TILE_BYTES};

use_kernel!("attention/flash_backward.cu": FlashBackwardArguments);
use_kernel!("attention/flash_dq.cu": FlashDqArguments, DQ_CHUNK);

/// A pass that makes the scores again.
#[derive(Clone, Copy)]
struct Gradients {
    pass: Pass,
    /// Whether it makes dq or dk.
    scored: bool,
    /// Whether it makes dv.
    values: bool,
}

#[derive(Clone, Copy)]
struct Backward<'a> {
    hopper: &'a Hopper,
    problem: &'a AttentionProblem<'a>,
    dy: View<'a>,
    normalisers: View<'a>,
    /// The sizes that keys and values are padded to.
    sizes: [usize; 2],
    /// The jobs of the keys' passes among which a group of heads is shared out.
    splits: usize,
}

impl Flash {
    fn with_splits(self, splits: u32) -> Self {
        let [heads, batch_heads, section] = [self.heads, self.batch_heads, self.section].map(|count| count * splits);
        Self { splits, heads, batch_heads, section, group: self.group / splits, ..self }
    }

    fn narrowed(self, batch_heads: Range<usize>, row_tiles: Range<usize>) -> Self {
        let count = batch_heads.len() as u32;
        Self {
            first_batch_head: batch_heads.start as u32,
            batch_heads: count,
            section: count.div_ceil(count.div_ceil(self.section)),
            first_row_tile: row_tiles.start as u32,
            row_tiles: row_tiles.len() as u32,
            ..self
        }
    }
}

impl Backward<'_> {
    /// The passes of dk and of dq, and that of dv if the registers do not hold it beside dk. The sums leave the scores
    /// less room in the registers.
    fn passes(&self) -> ([Gradients; 2], Option<Gradients>) {
        let [key, value] = self.sizes;
        let pass = |by_keys, scored, values, chunk| Gradients { pass: Pass { by_keys, chunk }, scored, values };
        let is_wide = key + value > 256;
        let has_room = key + value <= 128 && self.problem.op.seeded_dropout().is_none();
        let of_keys = pass(true, true, !is_wide, if has_room { 128 } else { 64 });
        let of_queries = pass(false, true, false, if key.max(value) <= 128 { 128 } else { 64 });
        ([of_keys, of_queries], is_wide.then(|| pass(true, false, true, forward_chunk(self.sizes))))
    }

    fn kernel(&self, Gradients { pass: Pass { by_keys, chunk }, scored, values }: Gradients) -> Kernel {
        let (op, [key, value], file) = (&self.problem.op, self.sizes, "attention/flash_backward.cu");
        let (drops, dtype) = (op.seeded_dropout().is_some(), op.q.dtype());
        kernel!(file, "flash_backward", key, value, chunk, by_keys, scored, values, adjusts(op), drops, dtype)
            .overlapping()
            .with_own_carveout(true)
            .with_threads(THREADS)
            .taking::<FlashBackwardArguments>()
    }

    /// The heads that a job of flash_dq.cu can take together.
    fn most_together(&self) -> usize {
        let group = self.problem.shape.heads / self.problem.shape.kv_heads;
        if group.is_multiple_of(2) && self.sizes[0] <= 192 { 2 } else { 1 }
    }

    fn dq_kernel(&self) -> Kernel {
        kernel!(
            "attention/flash_dq.cu",
            "flash_dq",
            self.sizes[0],
            self.sizes[1],
            self.most_together(),
            self.dy.dtype()
        )
        .with_threads(THREADS)
        .taking::<FlashDqArguments>()
    }

    /// Only the device knows the lengths of packed or padded sequences, and so the room that their scores take. With
    /// narrow heads, two products take less time than the scores' way through memory.
    fn may_store_scores(&self) -> bool {
        let op = &self.problem.op;
        op.cu_seqlens_q.is_none() && op.key_ranges.is_none() && self.sizes.iter().sum::<usize>() > 128
    }

    fn flash(&self, pass: Pass) -> Result<Flash> {
        let op = &self.problem.op;
        let mut sides = [[op.q, self.dy], [op.k, op.v]];
        sides.rotate_left(pass.by_keys.into());
        let flash = pass.flash(self.hopper, self.problem, pass.maps(self.hopper, self.problem, &sides[0], &sides[1])?);
        Ok(if pass.by_keys { flash.with_splits(self.splits as u32) } else { flash })
    }

    fn arguments(&self, flash: Flash, [dscored, dv]: [View<'_>; 2], ds: ScoreTiles) -> FlashBackwardArguments {
        FlashBackwardArguments {
            flash,
            dscored: self.problem.tokens(dscored),
            dv: self.problem.tokens(dv),
            normalisers: self.normalisers.address(),
            tokens: self.normalisers.shape()[1],
            ds,
        }
    }

    /// Whole passes, each with its dq or dk, and dv. None needs another's results, so they run side by side.
    fn run_whole(&self, counters: &mut Counters<'_>, passes: &[(Gradients, [View<'_>; 2])]) -> Result<()> {
        let flashes = passes.iter().map(|(gradients, _)| self.flash(gradients.pass)).collect::<Result<Vec<_>>>()?;
        counters.prepare(self.hopper, &flashes)?;
        for (index, (&(gradients, results), flash)) in passes.iter().zip(flashes).enumerate() {
            let flash = Flash { is_independent: (index > 0).into(), ..flash };
            let arguments = |flash| self.arguments(flash, results, ScoreTiles::default());
            counters.launch(self.hopper, self.kernel(gradients), flash, arguments)?;
        }
        Ok(())
    }

    /// For each piece, the keys' pass stores the gradients of the scores, and flash_dq.cu reads them. Any pass
    /// `of_values` runs beside the first piece.
    fn run_in_pieces(
        &self,
        counters: &mut Counters<'_>,
        of_keys: Gradients,
        of_values: Option<Gradients>,
        (mask, pieces): &(Mask, Vec<Piece>),
        [dq, dk, dv]: [View<'_>; 3],
    ) -> Result<()> {
        let (problem, shape, of_dq) = (self.problem, self.problem.shape, Pass { by_keys: false, chunk: DQ_CHUNK });
        let group = shape.heads / shape.kv_heads;
        let tiles = pieces.iter().map(|piece| piece.kv_heads.len() * group * mask.area(&piece.rows)).max();
        let scratch = Tensor::empty(problem.stream, dq.dtype(), &[tiles.unwrap_or(0), TILE_BYTES / 2])?;
        let keys_flash = Flash { streams_whole_tiles: 1, ..self.flash(of_keys.pass)? };
        let dq_flash = of_dq.flash(self.hopper, problem, of_dq.maps(self.hopper, problem, &[], &[problem.op.k])?);
        self.run_whole(counters, of_values.map(|of_values| (of_values, [dk, dv])).as_slice())?;
        for (index, piece @ Piece { kv_heads, rows }) in pieces.iter().enumerate() {
            let ds = mask.argument(piece, shape, scratch.view().address());
            // Keys that no query sees still get their zeros, unless the gradients are added to.
            let is_added_to = dk.dtype() == DType::F32 && self.splits == 1;
            let columns = if is_added_to { mask.columns(rows) } else { 0..keys_flash.row_tiles as usize };
            let heads = kv_heads.start * self.splits..kv_heads.end * self.splits;
            let [streamed_begin, streamed_end] = [rows.start, rows.end].map(|row| (row * SCORE_TILE) as i32);
            let is_independent = (of_values.is_some() && index == 0).into();
            let flash = Flash { streamed_begin, streamed_end, is_independent, ..keys_flash.narrowed(heads, columns) };
            counters.launch(self.hopper, self.kernel(of_keys), flash, |flash| self.arguments(flash, [dk, dv], ds))?;

            let has_many_jobs = 4 * kv_heads.len() * group * rows.len() >= 3 * self.hopper.gpu.limits().processors;
            let together = if has_many_jobs { self.most_together() } else { 1 };
            let [first, end] = [kv_heads.start, kv_heads.end].map(|head| head * group / together);
            let [heads, group] = [shape.heads, group].map(|heads| (heads / together) as u32);
            let flash = Flash { heads, group, ..dq_flash.narrowed(first..end, rows.clone()) };
            let arguments = |flash| FlashDqArguments { flash, dq: problem.tokens(dq), ds, together: together as i32 };
            counters.launch(self.hopper, self.dq_kernel(), flash, arguments)?;
        }
        Ok(())
    }
}

pub(super) fn run(
    hopper: &Hopper,
    problem: &AttentionProblem<'_>,
    call: &mut AttentionBackward<'_>,
    normalisers: View<'_>,
) -> Result<bool> {
    let (stream, shape, [dq, dk, dv]) =
        (problem.stream, problem.shape, [call.dq.view(), call.dk.view(), call.dv.view()]);
    let Some(sizes) = padded_sizes(problem, &[call.dy, dq, dk, dv]) else { return Ok(false) };
    let backward = Backward { hopper, problem, dy: call.dy, normalisers, sizes, splits: 1 };
    let ([of_keys, of_queries], of_values) = backward.passes();
    let kernels = [of_keys, of_queries].into_iter().chain(of_values).map(|gradients| backward.kernel(gradients));
    hopper.gpu.compile(kernels.chain(backward.may_store_scores().then(|| backward.dq_kernel())));

    let plan = backward.may_store_scores().then(|| Mask::of(&problem.op, shape)).and_then(|mask| {
        let (kv_heads, group) = (shape.sequences * shape.kv_heads, shape.heads / shape.kv_heads);
        let splits = problem.group_splits().last().unwrap_or(1);
        mask.pieces(kv_heads, group, splits, hopper.gpu.limits().processors).map(|pieces| (mask, pieces))
    });
    let counters = &mut Counters::new(stream, 1 + 2 * plan.as_ref().map_or(1, |(_, pieces)| pieces.len()));
    let has_all_rows = |(mask, pieces): &(Mask, Vec<Piece>)| pieces.iter().all(|piece| piece.rows.len() == mask.rows());
    let Some(plan) = plan.as_ref().filter(|plan| !has_all_rows(plan)) else {
        let run = |splits, [dk, dv]: [View<'_>; 2]| {
            let backward = Backward { splits, ..backward };
            if let Some(plan) = &plan {
                return backward.run_in_pieces(counters, of_keys, of_values, plan, [dq, dk, dv]);
            }
            let of_values = of_values.map(|of_values| (of_values, [dk, dv]));
            let passes: Vec<_> = of_values.into_iter().chain([(of_keys, [dk, dv]), (of_queries, [dq, dv])]).collect();
            backward.run_whole(counters, &passes)
        };
        let launches = plan.as_ref().map_or(1, |(_, pieces)| pieces.len());
        // SAFETY: the call is the problem's.
        return unsafe { problem.in_group_splits([dk, dv], launches, run) }.map(|()| true);
    };
    // Several pieces have queries for one key, so its gradients are summed in f32.
    let dk_sum = Tensor::zeros(stream, DType::F32, dk.shape())?;
    let dv_sum = of_keys.values.then(|| Tensor::zeros(stream, DType::F32, dv.shape())).transpose()?;
    let sums = [dq, dk_sum.view(), dv_sum.as_ref().map_or(dv, Tensor::view)];
    backward.run_in_pieces(counters, of_keys, of_values, plan, sums)?;
    if let Some(dv_sum) = dv_sum {
        CopyInto::new(dv_sum.view(), call.dv.reborrow()).run(stream)?;
    }
    CopyInto::new(dk_sum.view(), call.dk.reborrow()).run(stream).map(|()| true)
}
