//! The gated scans on the matrix cores.

use super::channels::Channels;
use super::kernels::GatedKernels;
use super::scan_tiles::ScanPlan;
use super::segments::Segments;
use super::{GatedArguments, OUTPUTS, RESIDUALS, REVERSE, Setup, gates, groups, in_parts, spans};
use crate::ops::prelude::*;
use crate::ops::recurrent::sequences::{Summed, Tokens};

pub(super) const TILE: usize = 16;

/// The columns that the kernels' `Panels` store.
pub(super) fn panel_width(columns: usize) -> usize {
    if columns <= 32 { columns } else { columns.next_multiple_of(64) }
}

/// The size of the kernels' `T` for tokens of this dtype: bf16 itself, or else a split number.
pub(super) fn operand_bytes(tokens: DType) -> usize {
    if tokens == DType::BF16 { 2 } else { 4 }
}

/// What a call's kernels have in common.
pub(super) struct Tiles<'a> {
    pub setup: &'a Setup<'a>,
    pub kernels: &'a dyn GatedKernels,
    pub is_overridden: bool,
    /// The key's width as the kernels see it.
    pub depth: usize,
    pub is_regular: bool,
}

impl<'a> Tiles<'a> {
    /// `others` are the pass's own tensors of queries, keys and values, and `gates` any of a decay for each channel.
    pub fn new(setup: &'a Setup<'a>, others: &[View<'_>], gates: Option<View<'_>>) -> Self {
        let ScanShape { key, value, .. } = setup.scan.shape;
        // A piece has eight elements in any dtype.
        let is_regular = setup.is_regular(others.iter().copied().chain(gates)) && (key | value).is_multiple_of(8);
        let tensors = [&[setup.scan.q, setup.scan.k, setup.scan.v], others].concat();
        Self::for_tensors(setup, &tensors, is_regular)
    }

    /// As if no tensor's strides were in the way.
    pub fn for_any_strides(setup: &'a Setup<'a>) -> Self {
        Self::for_tensors(setup, &[], true)
    }

    fn for_tensors(setup: &'a Setup<'a>, tensors: &[View<'_>], is_regular: bool) -> Self {
        let own = setup.gpu.overridden(|overrides| overrides.gated_kernels(&setup.scan.shape, tensors));
        let own = own.filter(|_| is_regular && setup.scan.q.dtype() == DType::BF16);
        let kernels = own.unwrap_or(setup.gpu);
        Self { setup, kernels, is_overridden: own.is_some(), depth: kernels.depth(setup.scan), is_regular }
    }

    pub fn dtype(&self) -> DType {
        self.setup.scan.q.dtype()
    }

    pub fn operand_bytes(&self) -> usize {
        operand_bytes(self.dtype())
    }

    /// The blocks among which to share out the heads of one key, so that `jobs` times as many fill the device.
    pub fn splits(&self, jobs: usize) -> usize {
        let Setup { gpu, scan, .. } = self.setup;
        let sharers = scan.shape.heads / scan.shape.key_heads;
        let is_enough =
            |splits: &usize| sharers.is_multiple_of(*splits) && 4 * jobs * splits >= 3 * gpu.limits.processors;
        (1..sharers).find(is_enough).unwrap_or(sharers)
    }

    pub fn too_large(&self) -> xma_core::Error {
        self.setup
            .stream
            .unsupported(format_args!("keys of {} in this device's shared memory", self.setup.scan.shape.key))
    }
}

pub(super) fn forward(setup: &Setup<'_>, y: View<'_>, summaries: Option<View<'_>>) -> Result<()> {
    let tiles = Tiles::new(setup, &[y], None);
    let segments = Segments::new(&tiles, summaries, false)?;
    let (plan, channels) = (ScanPlan::choose(&tiles, OUTPUTS, TILE)?, Channels::new(&tiles)?);
    setup.gpu.compile(
        plan.kernels(&segments)?.into_iter().chain(channels.as_ref().map(Channels::prepare_kernel).transpose()?),
    );
    let arguments = channels.as_ref().map_or(Ok(setup.arguments), |channels| channels.prepare(&setup.arguments))?;
    plan.run(&segments, &arguments)
}

pub(super) fn backward(setup: &Setup<'_>, call: &ScanBackward<'_>) -> Result<()> {
    let tiles = Tiles::new(setup, &[call.dy, call.dq.view(), call.dk.view(), call.dv.view()], call.ddecay.get());
    match Channels::new(&tiles)? {
        Some(channels) => channels.backward(call),
        None if groups::suits(&tiles) => groups::backward(&tiles, call),
        None => spans::backward(&tiles, call),
    }
}

/// Backward's two scans, which make dv and the strength's gradient, and leave the residuals and the checkpoints.
pub(super) struct BackwardScans<'a> {
    setup: &'a Setup<'a>,
    plans: [ScanPlan<'a>; 2],
    segments: Segments<'a>,
    /// Absent if they are v, or lie in dq and dk.
    residuals: Option<Tensor>,
    checkpoints: Tensor,
    factors: Tensor,
}

impl<'a> BackwardScans<'a> {
    /// `may_borrow` promises that no row of dq or dk is written until its token's residuals have been read.
    pub fn new(tiles: &'a Tiles<'a>, call: &ScanBackward<'a>, span: usize, may_borrow: bool) -> Result<Self> {
        let &Tiles { setup, depth, .. } = tiles;
        let ScanShape { key_heads, heads, key, value, .. } = setup.scan.shape;
        let needs_room = setup.scan.is_delta && !(may_borrow && heads <= 2 * key_heads && value <= key);
        let checkpoints =
            [2, setup.spans(span), heads, value.next_multiple_of(TILE), depth * tiles.operand_bytes() / 4];
        Ok(Self {
            setup,
            plans: [ScanPlan::choose(tiles, RESIDUALS, span)?, ScanPlan::choose(tiles, REVERSE, span)?],
            segments: Segments::new(tiles, call.summaries, true)?,
            residuals: needs_room.then(|| setup.per_token(tiles.dtype(), heads, value)).transpose()?,
            checkpoints: Tensor::empty(setup.stream, DType::F32, &checkpoints)?,
            factors: setup.factors()?,
        })
    }

    pub fn kernels(&self) -> Result<Vec<Kernel>> {
        let [forward, reverse] = self.plans.map(|plan| plan.kernels(&self.segments));
        Ok([forward?, reverse?, vec![gates::backward_kernel()]].concat())
    }

    /// Returns `arguments` with what the scans leave.
    pub fn run(&self, call: &ScanBackward<'_>, arguments: &GatedArguments) -> Result<GatedArguments> {
        let (&Setup { stream, scan, .. }, reverse) = (self.setup, self.plans[1]);
        let ScanShape { sequences, key_heads, heads, value, .. } = scan.shape;
        let dstrength = in_parts(stream, &call.dstrength, reverse.strips())?;
        let segments = &self.segments;
        let skip_parts =
            call.skip_terms.as_ref().filter(|_| segments.count > 1).map(|_| [sequences, segments.count, heads * value]);
        let skip_parts = skip_parts.map(|shape| Tensor::empty(stream, DType::F32, &shape)).transpose()?;
        let residuals = match &self.residuals {
            Some(residuals) => [residuals.view(); 2],
            None if !scan.is_delta => [scan.v; 2],
            None if heads == key_heads => [call.dq.view(); 2],
            None => [call.dq.view(), call.dk.view()],
        };
        let left = GatedArguments {
            z: residuals.map(|residuals| Tokens::of(&residuals, heads)),
            checkpoints: self.checkpoints.view().select(0, 0)?.address(),
            dcheckpoints: self.checkpoints.view().select(0, 1)?.address(),
            factors: self.factors.view().address(),
            ..*arguments
        };
        let arguments = GatedArguments {
            dstrength: dstrength.as_ref().map(Summed::argument).unwrap_or_default(),
            skip_terms: skip_parts.as_ref().map_or(arguments.skip_terms, |parts| parts.view().address()),
            ..left
        };
        self.plans.iter().try_for_each(|plan| plan.run(segments, &arguments))?;
        self.setup.finish_skip(skip_parts, call)?;
        self.setup.finish(dstrength).map(|()| left)
    }
}
