//! The gated scans in f32 multiply-adds, for any dtype, width and kind of decay.

use super::chunked::{Chunked, Kept};
use super::{PASSES, Problem, ROW_THREADS, backward_through_norm};
use crate::ops::prelude::*;
use crate::ops::recurrent::strips::{StripTiling, Strips};

const KEYS: &str = "recurrent/gated/keys_on_registers";
/// Steps between checkpoints.
const SPAN: usize = 64;
const PREPARING_THREADS: usize = 64;
const KEYS_IN_PACKS: &[&str] =
    &["q", "k", "channel_decay", "dy", "z", "dw", "records", "checkpoints", "overlaps", "read", "erased", "written"];

/// One scan's f32 tensors, which share a buffer since a kernel has only eight bindings. What is not needed is empty.
struct Buffers<'a> {
    /// For each head and channel. With a decay for each channel they are first `entered_q`, `entered_k` and
    /// `remaining_k`. In backward they are then `read`, `erased` and `written`.
    by_channel: [View<'a>; 3],
    checkpoints: View<'a>,
    overlaps: View<'a>,
    records: View<'a>,
    dw: View<'a>,
    z: View<'a>,
    /// The gradients of the normalised queries and keys.
    summed: [View<'a>; 2],
}

impl<'a> Buffers<'a> {
    fn scratch(chunked: &Chunked<'_>) -> Result<Scratch<10>> {
        let (Problem { stream, scan, .. }, is_backward) = (chunked.problem, chunked.is_backward);
        let ScanShape { heads, key, value, .. } = scan.shape;
        let (channels, spans) = ([scan.q.shape()[0], scan.q.shape()[1], heads, key], chunked.count_of(SPAN));
        let (has_channels, has_spans) = (is_backward || scan.is_per_channel(), is_backward && scan.log_decay.is_some());
        let shapes: [(&[usize], bool); 10] = [
            (&channels, has_channels),
            (&channels, has_channels && scan.is_delta),
            (&channels, has_channels),
            (&[spans, heads, value, key], has_spans),
            (&[spans, heads, key], has_spans),
            (&chunked.records_shape(), true),
            (scan.v.shape(), is_backward && scan.strength.is_some()),
            (scan.v.shape(), is_backward && scan.is_delta),
            (scan.q.shape(), is_backward),
            (scan.q.shape(), is_backward),
        ];
        Scratch::new(stream, shapes.map(|(shape, is_needed)| if is_needed { shape } else { &[0] }))
    }

    fn new(scratch: &'a Scratch<10>) -> Result<Self> {
        let [read, erased, written, checkpoints, overlaps, records, dw, z, dq, dk] = scratch.views()?;
        Ok(Self { by_channel: [read, erased, written], checkpoints, overlaps, records, dw, z, summed: [dq, dk] })
    }
}

/// A scan whose records have been made.
pub(super) struct OnRegisters<'a> {
    chunked: Chunked<'a>,
    tiling: StripTiling,
    scratch: Scratch<10>,
}

impl<'a> OnRegisters<'a> {
    pub fn prepare(problem: Problem<'a>, is_backward: bool) -> Result<Self> {
        let Problem { gpu, scan, sequences, .. } = problem;
        let ScanShape { key_heads, heads, key, .. } = scan.shape;
        let row_vectors = 2 + usize::from(scan.is_per_channel() && scan.is_delta);
        let tiling = problem.strips().tiling(gpu, sequences, row_vectors, 4);
        let chunked = Chunked { problem, steps: tiling.steps, unit_entries: 4, is_backward };
        let this = Self { scratch: Buffers::scratch(&chunked)?, chunked, tiling };
        let (chunked, Buffers { by_channel, records, .. }) = (&this.chunked, Buffers::new(&this.scratch)?);
        let [entered_q, entered_k, remaining_k] = by_channel.map(|view| scan.is_per_channel().then_some(view));
        let members = if scan.is_per_channel() { 1 } else { heads / key_heads };
        let jobs = chunked.count() * heads / members;
        (chunked.preparing("recurrent/gated/prepare_on_registers", records).writes("entered_q", entered_q))
            .writes("entered_k", entered_k)
            .writes("remaining_k", remaining_k)
            .in_packs(&["q", "k", "channel_decay", "records", "entered_q", "entered_k", "remaining_k"])
            .threads(PREPARING_THREADS)
            .constant("SLICES", chunked.steps)
            .constant("STEPS", chunked.steps)
            .count("jobs", jobs)
            .count("members", members)
            .iterations(key + chunked.steps * members)
            .run(jobs.div_ceil(PREPARING_THREADS / chunked.steps))?;
        Ok(this)
    }

    fn run_scan(&self, launch: Launch<'_>) -> Result<()> {
        let (Problem { scan, sequences, .. }, tiling) = (self.chunked.problem, &self.tiling);
        let Buffers { by_channel: [q, entered_k, k], records, .. } = Buffers::new(&self.scratch)?;
        let launch = match scan.is_per_channel() {
            true => launch.reads("q", Operand::strided(q)).reads("k", Operand::strided(k)),
            false => self.chunked.with_keys(launch),
        };
        let totals = if scan.is_per_channel() && tiling.stages_rows { tiling.depth_quads() } else { 0 };
        let staged_units = self.chunked.solved_units() + totals;
        let launch = (launch.with_library("recurrent/gated/scan_on_registers").reads("records", records))
            .reads("entered_k", scan.is_per_channel().then_some(entered_k))
            .in_packs(&["q", "k", "entered_k", "x", "v", "records", "kept"])
            .constant("QUADS", 1)
            .constant("LANE_UNITS", 1)
            .constant("STAGED_UNITS", staged_units)
            .constant("RECORD_LOADS", staged_units.div_ceil(tiling.threads()));
        tiling.run(sequences, launch)
    }

    pub fn forward(&self, call: &ScanForward<'_>) -> Result<()> {
        self.chunked.forward(call, &|launch| self.run_scan(launch))
    }

    pub fn backward(&self, call: &ScanBackward<'_>) -> Result<()> {
        let (Problem { gpu, scan, .. }, buffers) = (self.chunked.problem, Buffers::new(&self.scratch)?);
        let kept = [buffers.z, buffers.dw];
        let kept = kept.map(|view| Kept { solution: (!view.is_empty()).then_some(view), states: None });
        self.chunked.scan_both_ways(call, kept, &|launch| self.run_scan(launch))?;
        let buffers = Buffers { z: if scan.is_delta { buffers.z } else { scan.v }, ..buffers };
        self.scan_keys(call, &buffers)?;
        self.combine(call, &buffers)?;
        backward_through_norm(gpu, call, buffers.summed)
    }

    /// Sets `read`, `erased`, `written` and the overlaps.
    fn scan_keys(&self, call: &ScanBackward<'_>, buffers: &Buffers<'_>) -> Result<()> {
        let (Problem { gpu, scan, sequences, .. }, chunked) = (self.chunked.problem, &self.chunked);
        let Strips { heads, depth, width, is_transposed } = chunked.problem.strips();
        let strips = Strips { heads, depth: width, width: depth, is_transposed: !is_transposed };
        let tiling = strips.tiling(gpu, sequences, 2 + usize::from(scan.is_delta), 3);
        let (carried, [read, erased, written]) = (chunked.carried()?, buffers.by_channel);
        let carry = carried.views()?[0];
        for (is_reverse, first_states) in [(false, scan.state), (true, call.dfinal_state)] {
            gpu.assign(first_states, carry)?;
            let launch = chunked.launch(KEYS, if is_reverse { "reverse" } else { "forward" });
            let launch = (chunked.with_decay(chunked.with_keys(launch)).constant("SPAN", SPAN))
                .constant("IS_REVERSE", is_reverse.into())
                .reads("dy", Operand::strided(call.dy))
                .reads("z", Operand::strided(buffers.z))
                .reads("dw", scan.is_delta.then_some(buffers.dw))
                .reads("records", buffers.records)
                .writes("carry", carry)
                .writes("checkpoints", buffers.checkpoints);
            let launch = match is_reverse {
                true => launch.writes("written", written).writes("overlaps", buffers.overlaps),
                false => launch.writes("read", read).writes("erased", erased),
            };
            tiling.run(sequences, launch.in_packs(KEYS_IN_PACKS))?;
        }
        Ok(())
    }

    /// Sets the gradients of the normalised queries and keys, and of the gates.
    fn combine(&self, call: &ScanBackward<'_>, buffers: &Buffers<'_>) -> Result<()> {
        let (Problem { gpu, stream, scan, sequences }, chunked) = (self.chunked.problem, &self.chunked);
        let (ScanShape { tokens, key_heads, heads, key, value, .. }, dg) = (scan.shape, view_of(&call.dlog_decay));
        let parts = key.div_ceil(4 * ROW_THREADS);
        let has_parts = dg.is_some() && !scan.is_per_channel();
        let small = Scratch::new(stream, [&[tokens, heads], &[tokens, heads, if has_parts { parts } else { 0 }]])?;
        let [direct, terms] = small.views()?;
        let terms = if has_parts { Some(terms) } else { dg };
        (gpu.kernel(PASSES, "residual_products").reads("z", Operand::strided(buffers.z)).reads("dw", buffers.dw))
            .reads("dy", Operand::strided(call.dy))
            .writes("direct", direct)
            .writes("dbeta", &call.dstrength)
            .in_packs(&["z", "dw", "dy"])
            .count("width", value)
            .iterations(value / 32)
            .run_items(ROW_THREADS * tokens * heads)?;

        let ([read, erased, written], [dq, dk]) = (buffers.by_channel, buffers.summed);
        (sequences.describe(chunked.with_keys(chunked.launch(KEYS, "combine"))).reads("records", buffers.records))
            .reads("read", read)
            .reads("erased", erased)
            .reads("written", written)
            .reads("direct", direct)
            .writes("terms", terms.filter(|_| has_parts))
            .writes("channel_terms", terms.filter(|_| !has_parts))
            .writes("dq", dq)
            .writes("dk", dk)
            .in_packs(&["q", "k", "records", "read", "erased", "written", "channel_terms", "dq", "dk"])
            .count("heads", heads)
            .count("parts", parts)
            .iterations(heads / key_heads)
            .run_items(tokens * key_heads * parts * ROW_THREADS)?;

        let Some(dg) = dg else { return Ok(()) };
        let (width, parts) = if has_parts { (1, parts) } else { (key, 1) };
        (sequences.describe(gpu.kernel(KEYS, "sum_decay_terms")).constant("SPAN", SPAN).reads("terms", terms))
            .reads("overlaps", buffers.overlaps)
            .writes("dg", dg)
            .count("heads", heads)
            .count("key", key)
            .count("width", width)
            .count("parts", parts)
            .flag("has_state", scan.state.is_some())
            .iterations(SPAN)
            .run_items(chunked.count_of(SPAN) * heads * width)
    }
}
