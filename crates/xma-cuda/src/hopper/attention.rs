//! Attention: kernels/attention/flash.cuh and its passes.

use std::sync::atomic::Ordering;

use super::prelude::*;

use_kernel!("attention/flash_jobs.cuh": Flash, RESIDENT_ROWS);
use_kernel!("attention/flash_forward.cu": FlashForwardArguments);
use_kernel!("attention/flash_fp8.cu": FlashFp8Arguments);

/// A producer warpgroup and two consumers.
pub(super) const THREADS: usize = 384;

/// What the jobs of a section may read between them, to find it in the L2 cache.
const SECTION_BYTES: usize = 24 << 20;

/// How a pass is cut into jobs.
#[derive(Clone, Copy)]
pub(super) struct Pass {
    pub by_keys: bool,
    pub chunk: usize,
}

/// The axes of `[batch, length, heads, size]` beside the last, the tokens' first.
pub(super) fn axes(view: &View<'_>) -> [Axis; 3] {
    [1, 2, 0].map(|axis| Axis { size: view.shape()[axis], stride: view.strides()[axis] })
}

pub(super) fn is_mappable(view: &View<'_>) -> bool {
    view.address().is_multiple_of(16) && axes(view).iter().all(|axis| axis.is_mappable(view.dtype().size()))
}

/// Whether jobs can be numbered in 32 bits.
fn has_few_jobs(problem: &AttentionProblem<'_>) -> bool {
    let AttentionShape { sequences, queries, keys, heads, .. } = problem.shape;
    let batch = problem.op.q.shape()[0];
    (batch * queries.max(keys).div_ceil(RESIDENT_ROWS) + sequences).saturating_mul(heads) < 1 << 30
}

/// One axis that passes through the tokens of every entry of the batch, and how far apart the entries lie on it.
fn ragged_axis(view: &View<'_>) -> Option<(Axis, usize)> {
    let [tokens, _, batch] = axes(view);
    if batch.size == 1 {
        return Some((tokens, 0));
    }
    let step = batch.stride.checked_div(tokens.stride)?;
    let axis = Axis { size: (batch.size - 1) * step + tokens.size, ..tokens };
    (step > 0 && step * tokens.stride == batch.stride && axis.is_mappable(view.dtype().size())).then_some((axis, step))
}

/// Ranges of keys are read through ragged maps, and one coordinate serves `k` and `v`.
fn can_map_key_ranges(op: &Attention<'_>) -> bool {
    let step = |view| ragged_axis(view).map(|(_, step)| step);
    op.key_ranges.is_none() || (step(&op.k).is_some() && step(&op.k) == step(&op.v))
}

/// Whether the 16-bit passes take the heads and the scale. A softcap and ALiBi are divided by the scale.
pub(super) fn suits_heads(dtype: DType, [key, value]: [usize; 2], scale: f32, adjusts: bool) -> bool {
    dtype.size() == 2
        && (key | value).is_multiple_of(8)
        && key.max(value) > 32
        && scale >= if adjusts { 1e-6 } else { 1e-30 }
}

pub(super) fn adjusts(op: &Attention<'_>) -> bool {
    op.softcap.is_some() || op.alibi_slopes.is_some()
}

/// The sizes that keys and values are padded to, if the 16-bit passes take the problem.
pub(super) fn padded_sizes(problem: &AttentionProblem<'_>, others: &[View<'_>]) -> Option<[usize; 2]> {
    let (op, AttentionShape { key, value, .. }) = (&problem.op, problem.shape);
    let suits = suits_heads(op.q.dtype(), [key, value], op.score_scale(), adjusts(op))
        && op.softcap.is_none_or(|cap| cap < 1e30)
        && can_map_key_ranges(op)
        && [op.q, op.k, op.v].iter().chain(others).all(is_mappable)
        && has_few_jobs(problem);
    suits.then(|| [key, value].map(|size| size.next_multiple_of(64)))
}

/// The chunk of a pass with one resident tensor and one sum of values.
pub(super) fn forward_chunk([key, value]: [usize; 2]) -> usize {
    if key <= 192 && value <= 128 { 128 } else { 64 }
}

/// How many heads a section has. It has jobs for a few rounds, so that the last are short and the blocks end together.
pub(super) fn section(
    hopper: &Hopper,
    batch_heads: usize,
    row_tiles: usize,
    streamed_bytes: usize,
    by_keys: bool,
) -> u32 {
    // A job of resident keys takes a whole group of heads, so the longest are longer.
    let rounds = (if by_keys { 6 } else { 3 } * hopper.gpu.limits().processors).div_ceil(row_tiles);
    let widest = (SECTION_BYTES / streamed_bytes.max(1)).max(rounds);
    batch_heads.div_ceil(batch_heads.div_ceil(widest)) as u32
}

impl Pass {
    /// The ragged axis of a streamed tensor, if its sequences may end before their entries do.
    fn ragged(self, op: &Attention<'_>, streamed: &View<'_>) -> Option<(Axis, usize)> {
        let ends_early = op.cu_seqlens_q.is_some() || (op.key_ranges.is_some() && !self.by_keys);
        ragged_axis(streamed).filter(|_| ends_early)
    }

    /// Maps of the resident tensors, of which there may be one, and of the streamed ones.
    pub fn maps(
        self,
        hopper: &Hopper,
        problem: &AttentionProblem<'_>,
        resident: &[View<'_>],
        streamed: &[View<'_>],
    ) -> Result<[TensorMap; 4]> {
        let mut maps = [TensorMap::BLANK; 4];
        let plain =
            |view: &View<'_>, rows| hopper.map(view.address(), view.dtype().size(), view.shape()[3], axes(view), rows);
        for (map, view) in maps.iter_mut().zip(resident) {
            *map = plain(view, RESIDENT_ROWS)?;
        }
        for (map, view) in maps[2..].iter_mut().zip(streamed) {
            let [_, heads, _] = axes(view);
            *map = match self.ragged(&problem.op, view) {
                Some((tokens, _)) => hopper.ragged_map(view.address(), view.shape()[3], [tokens, heads], self.chunk)?,
                None => plain(view, self.chunk)?,
            };
        }
        Ok(maps)
    }

    /// What the whole pass is launched with, but for its counter.
    pub fn flash(self, hopper: &Hopper, problem: &AttentionProblem<'_>, maps: [TensorMap; 4]) -> Flash {
        let (op, shape) = (&problem.op, problem.shape);
        let group = shape.heads / shape.kv_heads;
        let mut sides = [(&problem.queries, shape.queries, shape.heads), (&problem.keys, shape.keys, shape.kv_heads)];
        sides.rotate_left(self.by_keys.into());
        let [(resident, length, heads), (streamed, streamed_length, streamed_heads)] = sides;
        let (batch_heads, row_tiles) = match op.cu_seqlens_q {
            Some(_) => (heads, length / RESIDENT_ROWS + shape.sequences),
            None => (heads * shape.sequences, length.div_ceil(RESIDENT_ROWS)),
        };
        let streamed_bytes =
            (streamed_length * (shape.key + shape.value) * op.q.dtype().size() * streamed_heads).div_ceil(heads);
        let (youngest, oldest) = op.visible_ages().into_inner();
        let ragged = self.ragged(op, if self.by_keys { &op.q } else { &op.k });
        Flash {
            resident_maps: [maps[0], maps[1]],
            streamed_maps: [maps[2], maps[3]],
            resident: resident.argument(),
            streamed: streamed.argument(),
            sinks: AnyFloats::of(&op.sinks),
            slopes: AnyFloats::of(&op.alibi_slopes),
            key_ranges: problem.key_ranges(),
            is_ragged: ragged.is_some().into(),
            ragged_batch_step: ragged.map_or(0, |(_, step)| step as u32),
            dropout: problem.dropout(),
            youngest,
            oldest,
            first_age: op.first_age(0, 0),
            is_placed: op.position_offsets.is_some().into(),
            heads: heads as u32,
            group: group as u32,
            splits: 1,
            batch_heads: batch_heads as u32,
            section: section(hopper, batch_heads, row_tiles, streamed_bytes, self.by_keys),
            row_tiles: row_tiles as u32,
            key: shape.key as u32,
            value: shape.value as u32,
            scale: op.score_scale(),
            softcap: op.softcap.unwrap_or(0.0),
            streamed_end: i32::MAX,
            ..Flash::default()
        }
    }
}

impl Flash {
    fn jobs(&self) -> usize {
        self.batch_heads as usize * self.row_tiles as usize
    }

    /// Whether a block may have more than two jobs, and so needs a counter.
    fn draws(&self, hopper: &Hopper) -> bool {
        self.jobs() > 2 * hopper.gpu.limits().processors
    }
}

/// The counters from which launches draw their jobs.
pub(super) struct Counters<'a> {
    stream: &'a Stream,
    /// Made when the first is needed, since that takes a launch.
    zeros: Option<Tensor>,
    left: usize,
}

impl<'a> Counters<'a> {
    pub fn new(stream: &'a Stream, launches: usize) -> Self {
        Self { stream, zeros: None, left: launches }
    }

    fn zeros(&mut self) -> Result<&Tensor> {
        let zeros = self.zeros.take().map_or_else(|| Tensor::zeros(self.stream, DType::I32, &[self.left]), Ok)?;
        Ok(self.zeros.insert(zeros))
    }

    fn next(&mut self) -> Result<u64> {
        let place = self.left - 1;
        let address = self.zeros()?.view().select(0, place)?.address();
        self.left = place;
        Ok(address)
    }

    /// Clears the counters now if any of these launches will draw, so that nothing is launched between them.
    pub fn prepare(&mut self, hopper: &Hopper, launches: &[Flash]) -> Result<()> {
        if launches.iter().any(|flash| flash.draws(hopper)) {
            self.zeros()?;
        }
        Ok(())
    }

    /// `arguments` adds what only this pass has.
    pub fn launch<A: KernelStruct>(
        &mut self,
        hopper: &Hopper,
        kernel: Kernel,
        flash: Flash,
        arguments: impl FnOnce(Flash) -> A,
    ) -> Result<()> {
        // The first call draws however small it is, so that a longer one has no kernel to compile.
        let draws = !hopper.has_drawn.swap(true, Ordering::Relaxed) || flash.draws(hopper);
        // A launch that clears the counters must be awaited.
        let is_independent = if draws && self.zeros.is_none() { 0 } else { flash.is_independent };
        let drawn = if draws { self.next()? } else { 0 };
        let blocks = flash.jobs().min(hopper.gpu.limits().processors);
        hopper.launch(kernel.with_threads(THREADS), blocks, &arguments(Flash { drawn, is_independent, ..flash }))
    }
}

pub(super) fn forward(
    hopper: &Hopper,
    problem: &AttentionProblem<'_>,
    y: View<'_>,
    lse: Option<View<'_>>,
) -> Result<bool> {
    let (Some(sizes @ [key, value]), op) = (padded_sizes(problem, &[y]), &problem.op) else { return Ok(false) };
    let (pass, drops) = (Pass { by_keys: false, chunk: forward_chunk(sizes) }, op.seeded_dropout().is_some());
    let kernel =
        kernel!("attention/flash_forward.cu", "flash_forward", key, value, pass.chunk, adjusts(op), drops, y.dtype());
    let maps = pass.maps(hopper, problem, &[op.q], &[op.k, op.v])?;
    let arguments = |flash| FlashForwardArguments { flash, y: problem.tokens(y), lse: problem.tokens(lse) };
    Counters::new(problem.stream, 1).launch(hopper, kernel, pass.flash(hopper, problem, maps), arguments).map(|()| true)
}

impl AttentionFp8Kernels for Hopper {
    fn forward(&self, stream: &Stream, call: Checked<AttentionFp8Forward<'_>>) -> Result<()> {
        let (op, shape, y) = (call.op, call.op.shape()?, call.y.view());
        let AttentionShape { key, value, .. } = shape;
        if key != value || key > 128 || !key.is_multiple_of(16) {
            let heads = format_args!("FP8 heads of {key} and {value}; they must be equal multiples of 16, up to 128");
            return Err(stream.unsupported(heads));
        }
        // Contiguous tensors lack only an aligned start, which a copy has.
        let aligned = |view: View<'_>| (!view.address().is_multiple_of(16)).then(|| view.to_tensor()).transpose();
        let inputs = [op.q.values, op.k.values, op.v.values];
        let [q, k, v, mut out] = [aligned(inputs[0])?, aligned(inputs[1])?, aligned(inputs[2])?, aligned(y)?];
        let [q, k, v] = [(&q, 0), (&k, 1), (&v, 2)].map(|(copy, at)| copy.as_ref().map_or(inputs[at], Tensor::view));
        let problem = &AttentionProblem::dense(&self.gpu, stream, op.unscaled()?, shape);
        if !has_few_jobs(problem) || ![q, k].iter().all(is_mappable) {
            return Err(stream.unsupported("FP8 attention over 2^30 tokens or more"));
        }

        let (pass, size) = (Pass { by_keys: false, chunk: 128 }, key.next_multiple_of(64));
        let mut maps = pass.maps(self, problem, &[q], &[k])?;
        let across = [2, 1, 0].map(|axis| Axis { size: v.shape()[axis], stride: v.strides()[axis] });
        maps[3] = self.map(v.address(), 1, shape.keys, across, size)?;
        let arguments = |flash| FlashFp8Arguments {
            flash,
            y: problem.tokens(out.as_ref().map_or(y, Tensor::view)),
            lse: problem.tokens(call.lse.get()),
            q_scales: op.q.scales.address(),
            k_scales: op.k.scales.address(),
            v_scales: op.v.scales.address(),
        };
        let kernel = kernel!("attention/flash_fp8.cu", "flash_fp8", size, y.dtype());
        Counters::new(stream, 1).launch(self, kernel, pass.flash(self, problem, maps), arguments)?;
        out.take().map_or(Ok(()), |out| CopyInto::new(out.view(), call.into_inner().y).run(stream))
    }
}
