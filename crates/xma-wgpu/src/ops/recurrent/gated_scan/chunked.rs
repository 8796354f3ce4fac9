//! What the gated scans share, on cooperative matrices and on registers. Mirrors prelude/gated.wgsl.

use super::{Problem, strided};
use crate::ops::prelude::*;
use crate::ops::recurrent::strips::Strips;

/// A scan that is cut into chunks, each of which has a record for each head.
pub(super) struct Chunked<'a> {
    pub problem: Problem<'a>,
    pub steps: usize,
    /// The entries of a triangle in a unit of 16 bytes.
    pub unit_entries: usize,
    pub is_backward: bool,
}

/// What a scan reads, and writes, beside the queries and keys.
struct Flow<'a> {
    is_reverse: bool,
    x: View<'a>,
    out: Option<View<'a>>,
    kept: Kept<'a>,
}

/// What a scan of backward leaves for the keys' gradients.
#[derive(Clone, Copy, Default)]
pub(super) struct Kept<'a> {
    /// `z`, or `dw`.
    pub solution: Option<View<'a>>,
    /// The state that each chunk reads.
    pub states: Option<View<'a>>,
}

/// Gives a kernel of scans.wgsl its library, its queries and keys and its records, and runs it.
pub(super) type RunScan<'a> = &'a dyn Fn(Launch<'_>) -> Result<()>;

impl<'a> Chunked<'a> {
    /// The chunks of `steps` in all sequences, with the gaps between packed ones.
    pub fn count_of(&self, steps: usize) -> usize {
        let Problem { scan, sequences, .. } = self.problem;
        match scan.cu_seqlens {
            Some(_) => scan.shape.tokens / steps + sequences.count,
            None => sequences.count * sequences.longest.div_ceil(steps),
        }
    }

    pub fn count(&self) -> usize {
        self.count_of(self.steps)
    }

    fn triangles(&self) -> usize {
        if self.problem.scan.is_delta { 2 + usize::from(self.is_backward) } else { 1 }
    }

    fn triangle_units(&self) -> usize {
        self.steps * self.steps / self.unit_entries
    }

    /// The units of 16 bytes in all a record's triangles.
    pub fn solved_units(&self) -> usize {
        self.triangles() * self.triangle_units()
    }

    /// In f32.
    pub fn records_shape(&self) -> [usize; 3] {
        let scan = self.problem.scan;
        let totals = if scan.is_per_channel() { scan.shape.key.next_multiple_of(8) } else { 0 };
        [self.count(), scan.shape.heads, 4 * (self.steps + self.solved_units()) + totals]
    }

    pub fn launch(&self, file: &'static str, function: &'static str) -> Launch<'a> {
        let Problem { gpu, scan, .. } = self.problem;
        (gpu.kernel(file, function).constant("IS_DELTA", scan.is_delta.into()))
            .constant("IS_PER_CHANNEL", scan.is_per_channel().into())
            .constant("CHUNK", self.steps)
            .constant("TRIANGLES", self.triangles())
            .constant("TRIANGLE_UNITS", self.triangle_units())
            .count("record_units", self.records_shape()[2] / 4)
            .count("key_heads", scan.shape.key_heads)
            .count("key", scan.shape.key)
            .count("value", scan.shape.value)
            .float("scale", scan.scale)
    }

    pub fn with_keys<'b>(&self, launch: Launch<'b>) -> Launch<'b>
    where
        'a: 'b,
    {
        let (scan, heads) = (self.problem.scan, self.problem.scan.shape.heads);
        launch.reads("q", Operand::tokens(scan.q, heads)).reads("k", Operand::tokens(scan.k, heads))
    }

    /// The decay goes by one of two names, since only one for each channel is read in packs.
    pub fn with_decay<'b>(&self, launch: Launch<'b>) -> Launch<'b>
    where
        'a: 'b,
    {
        let scan = self.problem.scan;
        (launch.reads("log_decay", strided(scan.log_decay.filter(|_| !scan.is_per_channel()))))
            .reads("channel_decay", strided(scan.log_decay.filter(|_| scan.is_per_channel())))
    }

    /// The kernel of `file` that sets the records.
    pub fn preparing<'b>(&self, file: &'static str, records: View<'b>) -> Launch<'b>
    where
        'a: 'b,
    {
        let Problem { scan, sequences, .. } = self.problem;
        let launch = self.with_decay(self.with_keys(self.launch(file, "prepare")));
        (sequences.describe(launch).with_library("recurrent/gated/solve").reads("strength", strided(scan.strength)))
            .writes("records", records)
            .constant("CHUNK_QUADS", self.steps / 4)
            .constant("IS_BACKWARD", self.is_backward.into())
            .count("heads", scan.shape.heads)
            .flag("normalize_qk", scan.normalize_qk)
            .float("eps", QK_NORM_EPS)
    }

    /// Room for the running states, for a copy of the skip and for its terms, which share a binding.
    pub fn carried(&self) -> Result<Scratch<3>> {
        let Problem { gpu, stream, scan, .. } = self.problem;
        let ScanShape { sequences, heads, key, value, .. } = scan.shape;
        let state = if scan.value_major { [sequences, heads, value, key] } else { [sequences, heads, key, value] };
        let skip = scan.skip.as_ref().map_or(&[0][..], View::shape);
        let scratch = Scratch::new(stream, [&state, skip, &[sequences, heads, value]])?;
        gpu.assign(scan.skip, scan.skip.and(Some(scratch.views()?[1])))?;
        Ok(scratch)
    }

    /// Goes on from the states in `carried`, and leaves the last there.
    fn scan(&self, flow: Flow<'_>, carried: &Scratch<3>, run: RunScan<'_>) -> Result<()> {
        let (scan, [carry, skip, skip_terms]) = (self.problem.scan, carried.views()?);
        let launch = self.launch("recurrent/gated/scans", if flow.is_reverse { "reverse" } else { "forward" });
        run((launch.constant("IS_REVERSE", flow.is_reverse.into()).reads("x", Operand::strided(flow.x)))
            .reads("v", strided(scan.skip.and(Some(scan.v))))
            .reads("skip", skip)
            .writes("out", strided(flow.out))
            .writes("kept", flow.kept.solution)
            .writes("states", flow.kept.states)
            .writes("carry", carry)
            .writes("skip_terms", skip_terms)
            .count("skip_width", scan.skip.map_or(1, |skip| skip.shape()[1])))
    }

    pub fn forward(&self, call: &ScanForward<'_>, run: RunScan<'_>) -> Result<()> {
        let (Problem { gpu, stream, scan, .. }, carried) = (self.problem, self.carried()?);
        let (carry, y) = (carried.views()?[0], call.y.view());
        match &call.pool {
            Some(pool) => gpu.gather_states(stream, pool, carry)?,
            None => gpu.assign(scan.state, carry)?,
        }
        self.scan(Flow { is_reverse: false, x: scan.v, out: Some(y), kept: Kept::default() }, &carried, run)?;
        match &call.pool {
            Some(pool) => gpu.scatter_states(pool, carry, y),
            None => gpu.assign(carry, view_of(&call.final_state)),
        }
    }

    /// Scans forward if anything of that is kept, and then in reverse, which sets the gradients of the values, of the
    /// initial states and of the skip.
    pub fn scan_both_ways(&self, call: &ScanBackward<'_>, kept: [Kept<'_>; 2], run: RunScan<'_>) -> Result<()> {
        let (Problem { gpu, scan, .. }, carried) = (self.problem, self.carried()?);
        let [carry, _, skip_terms] = carried.views()?;
        if kept[0].solution.or(kept[0].states).is_some() {
            gpu.assign(scan.state, carry)?;
            self.scan(Flow { is_reverse: false, x: scan.v, out: None, kept: kept[0] }, &carried, run)?;
        }
        gpu.assign(None, scan.skip.and(Some(skip_terms)))?;
        gpu.assign(call.dfinal_state, carry)?;
        self.scan(Flow { is_reverse: true, x: call.dy, out: Some(call.dv.view()), kept: kept[1] }, &carried, run)?;
        gpu.assign(carry, view_of(&call.dstate))?;
        gpu.assign(skip_terms, view_of(&call.skip_terms))
    }
}

impl Problem<'_> {
    /// Those of scans.wgsl.
    pub fn strips(&self) -> Strips {
        let ScanShape { heads, key, value, .. } = self.scan.shape;
        Strips { heads, depth: key, width: value, is_transposed: self.scan.value_major }
    }
}
