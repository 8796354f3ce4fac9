//! The gated scans on cooperative matrices, where a head has one decay.

use super::chunked::{Chunked, Kept};
use super::{Problem, backward_through_norm};
use crate::ops::prelude::*;
use crate::ops::recurrent::chunks::{Chunks, SUBGROUPS};

/// The most that a kernel has.
const BINDINGS: usize = 11;

/// A scan whose records have been made.
pub(super) struct OnMatrices<'a> {
    chunked: Chunked<'a>,
    chunks: Chunks,
    records: Tensor,
}

impl<'a> OnMatrices<'a> {
    /// None if the matrices cannot take the scan. `out` is `y`, or with a `dy` it is `dv`.
    pub fn prepare(problem: Problem<'a>, dy: Option<View<'_>>, out: View<'_>) -> Result<Option<Self>> {
        let Problem { gpu, stream, scan, .. } = problem;
        let ScanShape { key_heads, heads, key, value, .. } = scan.shape;
        let inputs = [scan.q, scan.k, scan.v];
        let suits = |view: &View<'_>| Operand::from(*view).is_aligned && view.dtype() == scan.q.dtype();
        let is_possible = !scan.is_per_channel()
            && inputs.iter().chain(&dy).chain([&out]).all(suits)
            && gpu.device.most_bindings() >= BINDINGS;
        let Some(chunks) = Chunks::choose(gpu, inputs, key).filter(|_| is_possible) else { return Ok(None) };
        let chunked = Chunked { problem, steps: chunks.steps(), unit_entries: 8, is_backward: dy.is_some() };
        let (shape, state_bytes) = (chunked.records_shape(), dy.map_or(0, |_| 2 * key * value));
        if chunked.count() * heads * state_bytes.max(4 * shape[2]) > gpu.most_bound_bytes(2) {
            return Ok(None);
        }
        let records = Tensor::empty(stream, DType::F32, &shape)?;
        let launch = chunked.preparing("recurrent/gated/prepare_on_matrices", records.view()).count("depth", key);
        let launch = chunks.describe(launch.in_packs(&["q", "k", "records"]), SUBGROUPS);
        // A gate at the very end of the buffer that holds the keys cannot be read in its units.
        if !launch.is_wide() {
            return Ok(None);
        }
        launch.iterations(chunked.steps * heads / key_heads).run(chunked.count() * key_heads)?;
        Ok(Some(Self { chunked, chunks, records }))
    }

    fn run_scan(&self, launch: Launch<'_>) -> Result<()> {
        let launch = (self.chunked.with_keys(launch).with_library("recurrent/gated/scan_on_matrices"))
            .constant("TRIANGLE_LOADS", self.chunks.loads(2 * self.chunks.steps(), SUBGROUPS))
            .reads("records", self.records.view())
            .in_packs(&["q", "k", "x", "v", "records", "out", "kept", "states"]);
        self.chunks.scan(launch, &self.chunked.problem.strips(), self.chunked.problem.sequences)
    }

    pub fn forward(&self, call: &ScanForward<'_>) -> Result<()> {
        self.chunked.forward(call, &|launch| self.run_scan(launch))
    }

    pub fn backward(&self, call: &ScanBackward<'_>) -> Result<()> {
        let (Problem { gpu, stream, scan, sequences }, count) = (self.chunked.problem, self.chunked.count());
        let ScanShape { key_heads, heads, key, value, .. } = scan.shape;
        let rounded = |shape: &[usize]| Tensor::empty(stream, self.chunks.dtype, shape);
        let [states, dstates] = [(); 2].map(|()| rounded(&[count, heads, key, value]));
        let (states, dstates, dw) = (states?, dstates?, rounded(scan.v.shape())?);
        let residuals = scan.is_delta.then(|| rounded(scan.v.shape())).transpose()?;
        let z = residuals.as_ref().map(Tensor::view);
        let kept = [(z, &states), (Some(dw.view()), &dstates)];
        let kept = kept.map(|(solution, states)| Kept { solution, states: Some(states.view()) });
        self.chunked.scan_both_ways(call, kept, &|launch| self.run_scan(launch))?;

        let gate_results = [view_of(&call.dlog_decay), view_of(&call.dstrength)];
        let of_gates = Scratch::new(stream, gate_results.each_ref().map(|x| x.as_ref().map_or(&[0][..], View::shape)))?;
        let of_keys = Scratch::new(stream, [scan.q.shape(); 2])?;
        let ([dg, dbeta], [dq, dk]) = (of_gates.views()?, of_keys.views()?);
        let subgroups = key.div_ceil(self.chunks.matrices.edge).max(SUBGROUPS);
        let launch = self.chunked.with_keys(self.chunked.launch("recurrent/gated/keys_on_matrices", "key_gradients"));
        (sequences.describe(self.chunks.describe(launch, subgroups)).reads("dy", Operand::strided(call.dy)))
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
            .count("heads", heads)
            .flag("has_state", scan.state.is_some())
            .iterations((value / 4 + 32) * heads / key_heads)
            .run(count * key_heads)?;
        backward_through_norm(gpu, call, [dq, dk])?;
        gate_results.into_iter().zip([dg, dbeta]).try_for_each(|(result, sums)| gpu.assign(sums, result))
    }
}
