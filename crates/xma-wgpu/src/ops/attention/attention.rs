//! `attention` and `merge_attention`.

use std::ops::Range;

use super::flash::{Chunks, FARTHEST, Tiles, check_length};
use crate::bindings::MOST_BINDINGS;
use crate::ops::prelude::*;

const INPUTS: &[&str] = &["resident0", "resident1", "streamed0", "streamed1", "stored"];

/// The most scratch for the gradients of the scores, which saves backward two of its seven products.
const STORED_BYTES: usize = 512 << 20;
/// With fewer in each of several pieces, a large GPU would be left waiting for the longest.
const LEAST_PIECE_GROUPS: usize = 512;
/// For narrower keys, making the gradients again costs less than storing them.
const LEAST_STORED_KEY: usize = 48;

/// What a pass makes of the first streamed tensor, and of the second.
type Results<'a> = [Option<View<'a>>; 2];

/// Slopes, sinks, key ranges, the seed, normalisers and the carry.
type PassScratch = Scratch<6>;

struct Problem<'a> {
    gpu: &'a Wgpu,
    stream: &'a Stream,
    op: Attention<'a>,
    shape: AttentionShape,
    /// Of the queries and of the keys.
    sequences: [Sequences; 2],
    tiles: Tiles,
    /// The heads of the sequences' keys that a pass takes. They are all of them if sequences are packed.
    key_slots: Range<usize>,
}

impl<'a> Problem<'a> {
    fn new(
        gpu: &'a Wgpu,
        stream: &'a Stream,
        op: Attention<'a>,
        dy: Option<View<'_>>,
        outputs: &[View<'_>],
    ) -> Result<Self> {
        let shape = op.shape()?;
        check_length(stream, shape.queries.max(shape.keys))?;
        let sequences = match op.cu_seqlens_q.zip(op.cu_seqlens_k) {
            Some(given) => Sequences::pair(
                gpu,
                stream,
                given.into(),
                [shape.queries, shape.keys],
                attention_offsets_faults(stream),
            )?,
            None => [Sequences::new(gpu, stream, op.q, None)?, Sequences::new(gpu, stream, op.k, None)?],
        };
        let (inputs, widths) = ([op.q, op.k, op.v, dy.unwrap_or(op.q)], [shape.key, shape.value]);
        let tiles = Tiles::choose(gpu, stream, &inputs, outputs, widths, shape.queries.max(shape.keys))?;
        Ok(Self { gpu, stream, op, shape, sequences, tiles, key_slots: 0..shape.sequences * shape.kv_heads })
    }

    /// The resident side's sequences, then the streamed side's.
    fn sides(&self, by_keys: bool) -> [&Sequences; 2] {
        [by_keys, !by_keys].map(|side| &self.sequences[usize::from(side)])
    }

    /// The workgroups of each resident head, and the query heads that it stands for.
    fn lines_and_members(&self, by_keys: bool) -> (usize, usize) {
        let resident = self.sides(by_keys)[0];
        let lines = match self.op.cu_seqlens_q {
            Some(_) => resident.tokens / self.tiles.rows + resident.count,
            None => resident.longest.div_ceil(self.tiles.rows) * resident.count,
        };
        (lines, if by_keys { self.shape.heads / self.shape.kv_heads } else { 1 })
    }

    fn resident_heads(&self, by_keys: bool) -> usize {
        if by_keys { self.shape.kv_heads } else { self.shape.heads }
    }

    /// The heads of the resident sequences that a pass takes.
    fn slots(&self, by_keys: bool) -> Range<usize> {
        let each = self.resident_heads(by_keys) / self.shape.kv_heads;
        self.key_slots.start * each..self.key_slots.end * each
    }

    fn chunks(&self, by_keys: bool, y: Results<'_>) -> Chunks {
        let (lines, members) = self.lines_and_members(by_keys);
        let count = self.sides(by_keys)[1].longest.div_ceil(self.tiles.chunk) * members;
        let groups = (lines * self.slots(by_keys).len()).checked_div(self.shape.sequences).unwrap_or(0);
        Chunks::new(self.tiles, count, groups, y.map(|view| view.is_some()))
    }

    /// The lengths of the keys and of the queries, in whole chunks.
    fn stored_lengths(&self) -> [usize; 2] {
        [self.shape.keys, self.shape.queries].map(|length| length.next_multiple_of(self.tiles.chunk))
    }

    /// Room for the gradients of the scores of some of the keys' slots, if that is worth having.
    fn stored_scores(&self) -> Result<Option<Tensor>> {
        let (op, [keys, queries], slots) = (&self.op, self.stored_lengths(), self.key_slots.len());
        let (dtype, group) = (op.q.dtype(), self.shape.heads / self.shape.kv_heads);
        let suits = self.tiles.can_store()
            && self.shape.key >= LEAST_STORED_KEY
            && op.cu_seqlens_q.is_none()
            && op.key_ranges.is_none()
            && self.gpu.device.most_bindings() > MOST_BINDINGS;
        let room = STORED_BYTES.min(self.gpu.most_bound_bytes(dtype.size())) / dtype.size();
        let most = room.checked_div((keys * queries).saturating_mul(group)).unwrap_or(0).min(slots);
        if !suits || most == 0 {
            return Ok(None);
        }
        let piece = slots.div_ceil(slots.div_ceil(most));
        let fills = piece == slots || piece * keys / self.tiles.rows >= LEAST_PIECE_GROUPS;
        fills.then(|| Tensor::empty(self.stream, dtype, &[piece, group, keys, queries])).transpose()
    }

    /// One buffer for the options' small tensors, `normalisers` and the carry, since a kernel has only eight bindings.
    fn scratch(&self, normalisers: usize, carried: usize) -> Result<PassScratch> {
        let (op, gpu) = (&self.op, self.gpu);
        let [slopes, sinks, ranges] =
            [op.alibi_slopes, op.sinks, op.key_ranges].map(|view| view.map_or(0, |v| v.len()));
        let seed = op.seeded_dropout().map_or(0, |_| 2);
        let scratch = Scratch::new(self.stream, [&[slopes], &[sinks], &[ranges], &[seed], &[normalisers], &[carried]])?;
        let [slopes, sinks, ranges, seed, ..] = scratch.views()?;
        for (given, copy) in [(op.alibi_slopes, slopes), (op.sinks, sinks)] {
            gpu.assign(given, given.map(|_| copy))?;
        }
        let clamp = gpu.kernel("attention/attention", "clamp_ranges").reads("given", op.key_ranges);
        clamp.writes("ranges", ranges).count("keys", self.shape.keys).run_items(ranges.len())?;
        let copy = gpu.kernel("attention/attention", "copy_seed").reads("given", op.seed);
        copy.writes("seed", seed).run_items(seed.len())?;
        Ok(scratch)
    }

    /// Gives a pass the options that are in `scratch`.
    fn with_options<'l>(&self, launch: Launch<'l>, scratch: &'l PassScratch) -> Result<Launch<'l>> {
        let [slopes, sinks, ranges, seed, ..] = scratch.views()?;
        let (dropout, [first_query, first_key]) = (Dropout::new(self.op.dropout), self.op.dropout_origin());
        let launch = launch.reads("slopes", slopes).reads("sinks", sinks).reads("ranges", ranges).reads("seed", seed);
        let launch = launch.count("first_query", first_query).count("first_key", first_key);
        Ok(launch.count("threshold", dropout.threshold as usize).float("boost", dropout.boost))
    }

    /// A pass that sets `y`.
    fn launch<'l>(&'l self, function: &'static str, by_keys: bool, dy: Option<View<'l>>, y: Results<'l>) -> Launch<'l> {
        let (op, [resident, streamed], (lines, members)) =
            (&self.op, self.sides(by_keys), self.lines_and_members(by_keys));
        let mut tensors = [Some(op.q), dy, Some(op.k), Some(op.v)];
        tensors.rotate_left(if by_keys { 2 } else { 0 });
        // Both sides are named by the query head, but for keys that are resident.
        let own = self.resident_heads(by_keys);
        let heads = [own, own, self.shape.heads, self.shape.heads];
        let mut launch = resident.describe(self.gpu.kernel("attention/attention", function));
        for ((name, view), heads) in INPUTS.iter().copied().zip(tensors).zip(heads) {
            launch = launch.reads(name, view.map(|view| Operand::tokens(view, heads)).unwrap_or_default());
        }
        // A streamed place less a resident one: at an age of 0, and the least and most that are visible.
        let ((youngest, oldest), first_age) = (op.visible_ages().into_inner(), op.first_age(0, 0));
        let [level, least, most] = match by_keys {
            true => [-first_age, youngest - first_age, oldest - first_age],
            false => [first_age, first_age - oldest, first_age - youngest],
        };
        let near = |lead: i64| (lead.clamp(-(FARTHEST as i64), FARTHEST as i64) as i32).cast_unsigned() as usize;
        launch
            .reads("streamed_offsets", if op.cu_seqlens_q.is_some() { streamed } else { resident }.offsets())
            .constant("BY_KEYS", by_keys.into())
            .writes("y0", strided(y[0]))
            .writes("y1", strided(y[1]))
            .count("streamed_longest", streamed.longest)
            .count("resident_heads", own)
            .count("first_slot", self.slots(by_keys).start)
            .count("slots", self.slots(by_keys).len())
            .count("stored_key_quads", self.stored_lengths()[0] / 4)
            .count("stored_queries", self.stored_lengths()[1])
            .count("lines", lines)
            .count("members", members)
            .count("heads", self.shape.heads)
            .constant("HAS_DROPOUT", op.seeded_dropout().is_some().into())
            .count("least", near(least))
            .count("most", near(most))
            .flag("is_placed", op.position_offsets.is_some())
            .float("placed_level", level as f32)
            .float("scale", op.score_scale())
            .float("softcap", op.softcap.unwrap_or(0.0))
    }
}

fn strided(view: Option<View<'_>>) -> Operand<'_> {
    view.map(Operand::strided).unwrap_or_default()
}

impl AttentionKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<AttentionForward<'_>>) -> Result<()> {
        let (y, lse) = (call.y.view(), view_of(&call.lse));
        let problem = Problem::new(self, stream, call.op, None, &[&[y], lse.as_slice()].concat())?;
        let chunks = problem.chunks(false, [None, Some(y)]);
        let scratch = problem.scratch(0, chunks.carried())?;
        let [.., carry] = scratch.views()?;
        let launch = problem.with_options(problem.launch("forward", false, None, [None, Some(y)]), &scratch)?;
        chunks.run(launch.writes("lse", strided(lse)).reads("stored", None), INPUTS, carry, [true; 2])?;
        problem.sequences[0].fill_tail(self, y)?;
        lse.map_or(Ok(()), |lse| problem.sequences[0].fill_tail_with(self, lse, f32::NEG_INFINITY))
    }

    fn backward(&self, stream: &Stream, call: Checked<AttentionBackward<'_>>) -> Result<()> {
        let [dq, dk, dv] = [&call.dq, &call.dk, &call.dv].map(ViewMut::view);
        let mut problem = Problem::new(self, stream, call.op, Some(call.dy), &[dq, dk, dv])?;
        let mut passes = match problem.tiles.holds_both() {
            true => vec![(true, [Some(dk), Some(dv)])],
            false => vec![(true, [Some(dk), None]), (true, [None, Some(dv)])],
        };
        passes.push((false, [Some(dq), None]));
        let carried = passes.iter().map(|&(by_keys, y)| problem.chunks(by_keys, y).carried()).max().unwrap_or(0);
        let scratch = problem.scratch(2 * call.lse.len(), carried)?;
        let [_, sinks, .., normalisers, carry] = scratch.views()?;
        let sink_terms =
            call.dsinks.as_ref().map(|_| Tensor::empty(stream, DType::F32, call.lse.shape())).transpose()?;
        (self.kernel("attention/attention", "normalisers").reads("y", Operand::strided(call.y)))
            .reads("dy", Operand::strided(call.dy))
            .reads("lse", Operand::strided(call.lse))
            .reads("dlse", strided(call.dlse))
            .reads("sinks", sinks)
            .writes("normalisers", normalisers)
            .writes("sink_terms", sink_terms.as_ref().map(Tensor::view))
            .count("heads", problem.shape.heads)
            .count("value", problem.shape.value)
            .in_packs(&["y", "dy"])
            .run_items(8 * call.lse.len())?;
        let (stored, slots) = (problem.stored_scores()?, problem.key_slots.len());
        let piece = stored.as_ref().map_or(slots, |stored| stored.shape()[0]);
        for first in (0..slots).step_by(piece.max(1)) {
            problem.key_slots = first..slots.min(first + piece);
            for &(by_keys, y) in &passes {
                let stored = stored.as_ref().map(Tensor::view).filter(|_| y[0].is_some());
                let mut chunks = problem.chunks(by_keys, y);
                chunks.has_stored_weights = stored.is_some() && !by_keys;
                let launch = match chunks.has_stored_weights {
                    true => problem.launch("stored_queries", by_keys, None, y).reads("stored", stored),
                    false => problem.launch("backward", by_keys, Some(call.dy), y).writes("stored", stored),
                };
                let launch = problem.with_options(launch.reads("normalisers", normalisers), &scratch)?;
                chunks.run(launch, INPUTS, carry, [true; 2])?;
            }
        }
        problem.sequences[0].fill_tail(self, dq)?;
        [dk, dv].into_iter().try_for_each(|gradient| problem.sequences[1].fill_tail(self, gradient))?;
        let AttentionBackward { dsinks, dsinks_write, .. } = call.into_inner();
        let Some((terms, dsinks)) = sink_terms.zip(dsinks) else { return Ok(()) };
        SumRows::new(terms.view()).forward(dsinks).write(dsinks_write).run(stream)
    }
}

impl MergeAttentionKernels for Wgpu {
    fn merge(&self, _: &Stream, call: Checked<MergeAttention<'_>>) -> Result<()> {
        let launch =
            self.kernel("attention/attention", "merge").reads("part_y", call.part_y).reads("part_lse", call.part_lse);
        launch.writes("y", &call.y).writes("lse", &call.lse).run_rows_of(call.part_y)
    }
}
