//! What every recurrence shares: its sequences, and results that are sums of parts.

use xma_core::backend::{Fault, offsets_fault};
use xma_core::ops::CopyInto;
use xma_core::{DType, Result, Stream, Tensor, View, Write};

use crate::arguments::{AnyFloats, Divisor, Extent, Indices, Operand};
use crate::backend::Gpu;
use crate::faults::FaultFlag;
use crate::kernel::kernel;
use crate::{Kernel, use_kernel};

use_kernel!("recurrent/sequences.cuh": GivenOffsets, Sequences, Segment, GRAIN, Tokens);
use_kernel!("recurrent/sequences.cu": OffsetsArguments, PairArguments, TokenRows, SumPartsArguments, TailArguments);

/// The loads that a thread of `sum_parts` has in flight. Many parts mean few rows, whose threads must each load many at
/// once. With few parts that would only take registers, and so leave room for fewer threads.
const MANY_PARTS: usize = 16;
const FEW_PARTS: usize = 4;

/// The sequences of one call, with their offsets checked on the device if they are packed.
pub struct CheckedSequences {
    checked: Option<Tensor>,
    count: usize,
    length: usize,
}

impl GivenOffsets {
    pub fn of(gpu: &Gpu, offsets: View<'_>, [tokens, longest]: [usize; 2], fault: Fault) -> Self {
        Self { given: Indices::of(&offsets), count: offsets.len(), tokens, longest, fault: gpu.fault_flag(fault) }
    }
}

impl Segment {
    pub const WHOLE: Self = Self { index: 0, count: 1, odd_start: 0 };

    /// The first of `count`.
    pub fn first_of(count: usize, tokens: usize, sequences: usize) -> Self {
        Self { index: 0, count, odd_start: tokens / count + 2 * GRAIN * sequences }
    }

    pub fn at(self, index: usize) -> Self {
        Self { index, ..self }
    }

    /// The most segments that leave each a run of steps worth a launch.
    pub fn most(tokens: usize, sequences: usize) -> usize {
        (tokens / (sequences * 256)).max(1)
    }
}

/// Whether the rows of every per-token tensor are made of whole, aligned pieces of 16 bytes, and near enough for the
/// 32-bit offsets of `Tokens::step`, also in the parts that `entries` heads or bands would write.
pub(crate) fn are_regular<'a>(views: impl IntoIterator<Item = View<'a>>, entries: usize) -> bool {
    views.into_iter().all(|view| {
        let is_near = view.strides()[1].max(entries * view.shape()[3]) < 1 << 24;
        let strides = (0..3).filter(|&axis| view.shape()[axis] > 1).map(|axis| view.strides()[axis]);
        is_near
            && view.address().is_multiple_of(16)
            && strides.chain([view.shape()[3]]).all(|length| (length * view.dtype().size()).is_multiple_of(16))
    })
}

impl Tokens {
    /// A tensor whose entries are shared out among `heads` readers. It is null if absent.
    pub fn of(operand: &dyn Operand, heads: usize) -> Self {
        let Some(view) = operand.get() else { return Self::default() };
        let [batch_stride, token_stride, head_stride] = [0, 1, 2].map(|axis| view.strides()[axis]);
        let (data, readers) = (AnyFloats::of(&view), heads / view.shape()[2]);
        Self { data, batch_stride, token_stride, head_stride, readers, by_readers: Divisor::of(readers) }
    }
}

impl TokenRows {
    fn of(view: &View<'_>) -> Self {
        let shape = view.shape();
        let (length, heads, width) = (shape[1], shape[2], shape.get(3).copied().unwrap_or(1));
        Self { out: Tokens::of(view, heads), length, tokens: shape[0] * length, heads, width }
    }
}

/// A per-token result that a kernel writes as a number of entries for each token. Where that is more than the result
/// has, the kernel writes f32 parts, which are added up afterwards.
pub(crate) struct Summed<'a> {
    result: View<'a>,
    parts: Option<Tensor>,
}

impl<'a> Summed<'a> {
    pub fn new(stream: &Stream, result: View<'a>, entries: usize) -> Result<Self> {
        Self::in_segments(stream, result, entries, Segment::WHOLE)
    }

    /// With parts for only two segments at a time.
    pub fn in_segments(stream: &Stream, result: View<'a>, entries: usize, segment: Segment) -> Result<Self> {
        let mut shape = result.shape().to_vec();
        if segment.count > 1 {
            (shape[0], shape[1]) = (1, 2 * segment.odd_start);
        }
        let is_sum = std::mem::replace(&mut shape[2], entries) != entries;
        Ok(Self { result, parts: is_sum.then(|| Tensor::empty(stream, DType::F32, &shape)).transpose()? })
    }

    /// The bytes of all the parts.
    pub fn parts_bytes(result: &View<'_>, entries: usize) -> usize {
        if result.shape()[2] == entries { 0 } else { result.len() / result.shape()[2] * entries * 4 }
    }

    pub fn has_parts(&self) -> bool {
        self.parts.is_some()
    }

    fn written(&self) -> View<'_> {
        self.parts.as_ref().map_or(self.result, Tensor::view)
    }

    pub fn argument(&self) -> Tokens {
        Tokens::of(&self.written(), self.written().shape()[2])
    }
}

impl CheckedSequences {
    /// Those that check the offsets and fill the tail. They have named their arguments.
    pub(crate) fn kernels() -> [Kernel; 2] {
        [
            kernel!("recurrent/sequences.cu", "check_offsets").taking::<OffsetsArguments>(),
            kernel!("recurrent/sequences.cu", "fill_tail").taking::<TailArguments>(),
        ]
    }

    /// A recurrence's. `length` is that of a batch's entries, or the number of packed tokens.
    pub(crate) fn new(
        gpu: &Gpu,
        stream: &Stream,
        count: usize,
        length: usize,
        offsets: Option<View<'_>>,
    ) -> Result<Self> {
        match offsets {
            Some(offsets) => Self::checked(gpu, stream, offsets, length, length, offsets_fault(stream)),
            None => Ok(Self::even(count, length)),
        }
    }

    /// Runs of at most `longest` among `tokens`. If any offset is bad, all the runs are empty.
    pub(crate) fn checked(
        gpu: &Gpu,
        stream: &Stream,
        offsets: View<'_>,
        tokens: usize,
        longest: usize,
        fault: Fault,
    ) -> Result<Self> {
        let (sequences, arguments) = Self::unchecked(gpu, stream, offsets, [tokens, longest], fault)?;
        gpu.launch(Self::kernels()[0], 1, &arguments).map(|()| sequences)
    }

    /// A batch whose entries are each one sequence.
    pub fn even(count: usize, length: usize) -> Self {
        Self { checked: None, count, length }
    }

    /// Two lists of runs that go together. If any offset of either is bad, all the runs of both are empty.
    pub(crate) fn pair(
        gpu: &Gpu,
        stream: &Stream,
        offsets: [View<'_>; 2],
        tokens: [usize; 2],
        faults: [Fault; 2],
    ) -> Result<[Self; 2]> {
        let [first, second] = [0, 1].map(|i| Self::unchecked(gpu, stream, offsets[i], [tokens[i]; 2], faults[i]));
        let (first, second) = (first?, second?);
        let arguments = PairArguments { runs: [first.1, second.1] };
        gpu.launch(kernel!("recurrent/sequences.cu", "check_offset_pair"), 1, &arguments)?;
        Ok([first.0, second.0])
    }

    /// Runs that are ready once a kernel has checked them with these arguments.
    fn unchecked(
        gpu: &Gpu,
        stream: &Stream,
        offsets: View<'_>,
        [tokens, longest]: [usize; 2],
        fault: Fault,
    ) -> Result<(Self, OffsetsArguments)> {
        let checked = Tensor::empty(stream, DType::I64, &[offsets.len() + 1])?;
        let given = GivenOffsets::of(gpu, offsets, [tokens, longest], fault);
        let arguments = OffsetsArguments { offsets: given, checked: checked.view().address() };
        Ok((Self { checked: Some(checked), count: offsets.len() - 1, length: longest }, arguments))
    }

    pub fn argument(&self) -> Sequences {
        let offsets = self.checked.as_ref().map_or(0, |checked| checked.view().address());
        Sequences { offsets, count: self.count, length: self.length }
    }

    /// Adds up the parts of a result, and fills the tokens that belong to no sequence.
    pub(crate) fn finish(&self, gpu: &Gpu, summed: Summed<'_>) -> Result<()> {
        self.finish_segment(gpu, &summed, Segment::WHOLE)
    }

    /// The same for one segment. The first comes last, as in a backward pass.
    pub(crate) fn finish_segment(&self, gpu: &Gpu, summed: &Summed<'_>, segment: Segment) -> Result<()> {
        if let Some(parts) = &summed.parts {
            let count = parts.shape()[2] / summed.result.shape()[2];
            sum_parts(gpu, parts, MANY_PARTS, count, &summed.result, Write::Set, (self.argument(), segment))?;
        }
        if segment.index == 0 { self.fill_tail(gpu, &summed.result) } else { Ok(()) }
    }

    /// Sets the tokens that belong to no sequence to zero, or to NaN after bad offsets.
    pub(crate) fn fill_tail(&self, gpu: &Gpu, result: &View<'_>) -> Result<()> {
        self.fill_tail_with(gpu, result, 0.0)
    }

    pub(crate) fn fill_tail_with(&self, gpu: &Gpu, result: &View<'_>, filler: f32) -> Result<()> {
        let Some(checked) = &self.checked else { return Ok(()) };
        let arguments =
            TailArguments { rows: TokenRows::of(result), end: checked.view().select(0, self.count)?.address(), filler };
        // The tail is usually empty, so a small grid will do.
        let blocks = result.len().div_ceil(Kernel::THREADS).min(4 * gpu.limits.processors);
        gpu.launch(Self::kernels()[1], blocks, &arguments)
    }
}

/// Square weights in f32 as `[head, 2, size, size]`: each one, and then, if `transposes`, its transpose.
pub(crate) fn both_ways(stream: &Stream, weight: View<'_>, transposes: bool) -> Result<Tensor> {
    let mut both = Tensor::empty(stream, DType::F32, &[weight.shape()[0], 2, weight.shape()[1], weight.shape()[2]])?;
    CopyInto::new(weight, both.view_mut().select(1, 0)?).run(stream)?;
    if transposes {
        CopyInto::new(weight.transpose(1, 2)?, both.view_mut().select(1, 1)?).run(stream)?;
    }
    Ok(both)
}

/// Writes to each square of `dweight` the sum of its share of the squares of `parts`, which are neighbours.
pub(crate) fn sum_weight_parts(gpu: &Gpu, parts: &Tensor, dweight: View<'_>, write: Write) -> Result<()> {
    let as_one_token = dweight.reshape(&[1, 1, dweight.shape()[0], dweight.len() / dweight.shape()[0]])?;
    sum_parts(
        gpu,
        parts,
        MANY_PARTS,
        parts.view().len() / dweight.len(),
        &as_one_token,
        write,
        (Sequences::default(), Segment::WHOLE),
    )
}

/// Sets each head of `result`, `[batch, length, heads, width]`, to the sum of its share of the heads of the f32 `parts`.
pub(crate) fn sum_heads(gpu: &Gpu, parts: &Tensor, result: View<'_>) -> Result<()> {
    let count = parts.shape()[2] / result.shape()[2];
    sum_parts(gpu, parts, FEW_PARTS, count, &result, Write::Set, (Sequences::default(), Segment::WHOLE))
}

fn parts_pack(width: usize) -> usize {
    if width.is_multiple_of(4) { 4 } else { 1 }
}

/// The kernel that `sum_heads` launches for rows of this width.
pub(crate) fn sum_heads_kernel(width: usize) -> Kernel {
    sum_parts_kernel(width, FEW_PARTS)
}

fn sum_parts_kernel(width: usize, batch: usize) -> Kernel {
    kernel!("recurrent/sequences.cu", "sum_parts", parts_pack(width), batch)
        .with_threads(128)
        .taking::<SumPartsArguments>()
}

/// Writes to each row of `result` the sum of `count` rows of `parts`.
fn sum_parts(
    gpu: &Gpu,
    parts: &Tensor,
    batch: usize,
    count: usize,
    result: &View<'_>,
    write: Write,
    (sequences, segment): (Sequences, Segment),
) -> Result<()> {
    let (rows, parts) = (TokenRows::of(result), parts.view());
    let arguments = SumPartsArguments {
        rows,
        parts: parts.address(),
        count,
        sequences,
        segment,
        add: (write == Write::Add).into(),
    };
    let tokens = if segment.count > 1 { segment.odd_start } else { rows.tokens };
    let extent = Extent { rows: tokens * rows.heads, width: rows.width };
    gpu.launch_packs(sum_parts_kernel(rows.width, batch), extent, parts_pack(rows.width), &arguments)
}
