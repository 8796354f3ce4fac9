//! The gated scans on cooperative matrices, where a head has one decay. Mirrors prelude/gated.wgsl.

use super::{backward_through_norm, strided};
use crate::ops::prelude::*;
use crate::ops::recurrent::chunks::{Chunks, SUBGROUPS};
use crate::ops::recurrent::strips::Strips;

/// The most that a kernel has.
const BINDINGS: usize = 11;

/// A scan whose records have been made.
pub(super) struct Chunked<'a> {
    gpu: &'a Wgpu,
    stream: &'a Stream,
    scan: &'a Scan<'a>,
    sequences: &'a Sequences,
    chunks: Chunks,
    /// The chunks of all sequences, with the gaps between packed ones.
    count: usize,
    records: Tensor,
}

/// What a scan reads, and writes, beside the queries and keys.
struct Flow<'a> {
    x: View<'a>,
    out: Option<View<'a>>,
    kept: Option<View<'a>>,
    states: Option<View<'a>>,
}

impl<'a> Chunked<'a> {
    /// None if the scan must go a token at a time. `out` is `y`, or with a `dy` it is `dv`.
    pub fn prepare(
        (gpu, stream): (&'a Wgpu, &'a Stream),
        scan: &'a Scan<'a>,
        sequences: &'a Sequences,
        dy: Option<View<'_>>,
        out: View<'_>,
    ) -> Result<Option<Self>> {
        let ScanShape { tokens, key_heads, heads, key, value, .. } = scan.shape;
        let inputs = [scan.q, scan.k, scan.v];
        let suits = |view: &View<'_>| Operand::from(*view).is_aligned && view.dtype() == scan.q.dtype();
        let is_possible = !scan.is_per_channel()
            && inputs.iter().chain(&dy).chain([&out]).all(suits)
            && gpu.device.most_bindings() >= BINDINGS;
        let Some(chunks) = Chunks::choose(gpu, inputs, key).filter(|_| is_possible) else { return Ok(None) };
        let steps = chunks.steps();
        let count = match scan.cu_seqlens {
            Some(_) => tokens / steps + sequences.count,
            None => sequences.count * sequences.longest.div_ceil(steps),
        };
        let record_bytes = 16 * steps + 6 * steps * steps;
        let state_bytes = dy.map_or(0, |_| 2 * key * value);
        if count * heads * record_bytes.max(state_bytes) > gpu.most_bound_bytes(2) {
            return Ok(None);
        }
        let records = Tensor::empty(stream, DType::F32, &[count, heads, record_bytes / 4])?;
        let chunked = Self { gpu, stream, scan, sequences, chunks, count, records };
        let launch = (chunked.launch("recurrent/gated_prepare", "prepare").reads("log_decay", strided(scan.log_decay)))
            .reads("strength", strided(scan.strength))
            .writes("records", chunked.records.view())
            .in_packs(&["q", "k", "records"])
            .constant("CHUNK_QUADS", steps / 4)
            .constant("IS_BACKWARD", dy.is_some().into())
            .constant("TRIANGLES", if scan.is_delta { 2 + usize::from(dy.is_some()) } else { 1 })
            .count("depth", key)
            .flag("normalize_qk", scan.normalize_qk)
            .float("eps", QK_NORM_EPS);
        // A gate at the very end of the buffer that holds the keys cannot be read in its units.
        if !launch.is_wide() {
            return Ok(None);
        }
        chunked.over_chunks(launch, SUBGROUPS, steps * heads / key_heads)?;
        Ok(Some(chunked))
    }

    fn launch(&self, file: &'static str, function: &'static str) -> Launch<'_> {
        let (scan, ScanShape { key_heads, heads, key, value, .. }) = (self.scan, self.scan.shape);
        (self.gpu.kernel(file, function).constant("IS_DELTA", scan.is_delta.into()))
            .reads("q", Operand::tokens(scan.q, heads))
            .reads("k", Operand::tokens(scan.k, heads))
            .count("key_heads", key_heads)
            .count("key", key)
            .count("value", value)
            .float("scale", scan.scale)
    }

    /// Gives a workgroup to each chunk of each key head.
    fn over_chunks(&self, launch: Launch<'_>, subgroups: usize, iterations: usize) -> Result<()> {
        let launch = self.sequences.describe(self.chunks.describe(launch, subgroups));
        launch.count("heads", self.scan.shape.heads).iterations(iterations).run(self.count * self.scan.shape.key_heads)
    }

    /// Room for the running states, for a copy of the skip and for its terms, which share a binding.
    fn scratch(&self) -> Result<Scratch<3>> {
        let (scan, ScanShape { sequences, heads, key, value, .. }) = (self.scan, self.scan.shape);
        let state = if scan.value_major { [sequences, heads, value, key] } else { [sequences, heads, key, value] };
        let skip = scan.skip.as_ref().map_or(&[0][..], View::shape);
        let scratch = Scratch::new(self.stream, [&state, skip, &[sequences, heads, value]])?;
        self.gpu.assign(scan.skip, scan.skip.and(Some(scratch.views()?[1])))?;
        Ok(scratch)
    }

    /// Runs a kernel of gated_chunks.wgsl from the states `first`, and leaves the last in `scratch`.
    fn run(&self, is_reverse: bool, first: Option<View<'_>>, flow: Flow<'_>, scratch: &Scratch<3>) -> Result<()> {
        let (scan, ScanShape { heads, key, value, .. }) = (self.scan, self.scan.shape);
        let [carry, skip, skip_terms] = scratch.views()?;
        self.gpu.assign(first, carry)?;
        let launch = (self.launch("recurrent/gated_chunks", if is_reverse { "reverse" } else { "forward" }))
            .constant("IS_REVERSE", is_reverse.into())
            .constant("TRIANGLE_LOADS", self.chunks.loads(2 * self.chunks.steps(), SUBGROUPS))
            .reads("x", Operand::strided(flow.x))
            .reads("v", strided(scan.skip.and(Some(scan.v))))
            .reads("records", self.records.view())
            .reads("skip", skip)
            .writes("out", strided(flow.out))
            .writes("kept", flow.kept)
            .writes("states", flow.states)
            .writes("carry", carry)
            .writes("skip_terms", skip_terms)
            .in_packs(&["q", "k", "x", "v", "records", "out", "kept", "states"])
            .count("skip_width", scan.skip.map_or(1, |skip| skip.shape()[1]));
        let strips = Strips { heads, depth: key, width: value, is_transposed: scan.value_major };
        self.chunks.scan(launch, &strips, self.sequences)
    }

    pub fn forward(&self, y: View<'_>, final_state: Option<View<'_>>) -> Result<()> {
        let scratch = self.scratch()?;
        self.run(false, self.scan.state, Flow { x: self.scan.v, out: Some(y), kept: None, states: None }, &scratch)?;
        self.gpu.assign(scratch.views()?[0], final_state)
    }

    pub fn backward(&self, call: &ScanBackward<'_>) -> Result<()> {
        let (gpu, scan, ScanShape { key_heads, heads, key, value, .. }) = (self.gpu, self.scan, self.scan.shape);
        let rounded = |shape: &[usize]| Tensor::empty(self.stream, self.chunks.dtype, shape);
        let [states, dstates] = [(); 2].map(|()| rounded(&[self.count, heads, key, value]));
        let (states, dstates, dw) = (states?, dstates?, rounded(scan.v.shape())?);
        let residuals = scan.is_delta.then(|| rounded(scan.v.shape())).transpose()?;
        let (z, scratch) = (residuals.as_ref().map(Tensor::view), self.scratch()?);
        let [carry, _, skip_terms] = scratch.views()?;

        self.run(false, scan.state, Flow { x: scan.v, out: None, kept: z, states: Some(states.view()) }, &scratch)?;
        gpu.assign(None, skip_terms)?;
        let flow = Flow { x: call.dy, out: Some(call.dv.view()), kept: Some(dw.view()), states: Some(dstates.view()) };
        self.run(true, call.dfinal_state, flow, &scratch)?;
        gpu.assign(carry, view_of(&call.dstate))?;
        gpu.assign(skip_terms, view_of(&call.skip_terms))?;

        let gate_results = [view_of(&call.dlog_decay), view_of(&call.dstrength)];
        let of_gates =
            Scratch::new(self.stream, gate_results.each_ref().map(|x| x.as_ref().map_or(&[0][..], View::shape)))?;
        let of_keys = Scratch::new(self.stream, [scan.q.shape(); 2])?;
        let ([dg, dbeta], [dq, dk]) = (of_gates.views()?, of_keys.views()?);
        let subgroups = key.div_ceil(self.chunks.matrices.edge).max(SUBGROUPS);
        let launch = (self.launch("recurrent/gated_gradients", "key_gradients").reads("dy", Operand::strided(call.dy)))
            .reads("z", Operand::strided(z.unwrap_or(scan.v)))
            .reads("dw", dw.view())
            .reads("records", self.records.view())
            .reads("states", states.view())
            .reads("dstates", dstates.view())
            .writes("dq", dq)
            .writes("dk", dk)
            .writes("dg", dg)
            .writes("dbeta", dbeta)
            .in_packs(&["q", "k", "dy", "z", "dw", "records", "states", "dstates", "dq", "dk"])
            .constant("SLICE_LOADS", self.chunks.loads(self.chunks.steps(), subgroups))
            .flag("has_state", scan.state.is_some());
        self.over_chunks(launch, subgroups, (value / 4 + 32) * heads / key_heads)?;
        backward_through_norm(gpu, scan, scan.q, dq, call.dq.view())?;
        backward_through_norm(gpu, scan, scan.k, dk, call.dk.view())?;
        gate_results.into_iter().zip([dg, dbeta]).try_for_each(|(result, sums)| gpu.assign(sums, result))
    }
}
