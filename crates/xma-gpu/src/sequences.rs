//! What every recurrence shares: its sequences, and results that are sums of parts. Mirrors kernels/sequences.cuh
//! and launches kernels/sequences.cu.

use xma_core::backend::Fault;
use xma_core::{DType, Result, Stream, Tensor, View, Write};

use crate::Kernel;
use crate::arguments::{AnyFloats, Extent, Indices};
use crate::backend::Gpu;
use crate::faults::FaultArgument;
use crate::kernel::kernel;

#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct SequencesArgument {
    offsets: u64,
    count: usize,
    length: usize,
}

/// The sequences of one call, with their offsets checked on the device if they are packed.
pub(crate) struct Sequences {
    checked: Option<Tensor>,
    count: usize,
    length: usize,
}

/// `[batch, token, head]`, or that and a dense row.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Tokens {
    data: AnyFloats,
    strides: [usize; 3],
    readers: usize,
}

impl Tokens {
    /// A tensor whose entries are shared out among `heads` readers.
    pub fn of(view: &View<'_>, heads: usize) -> Self {
        Self {
            data: AnyFloats::of(view),
            strides: [0, 1, 2].map(|axis| view.strides()[axis]),
            readers: heads / view.shape()[2],
        }
    }
}

#[derive(Clone, Copy)]
#[repr(C)]
struct TokenRows {
    out: Tokens,
    length: usize,
    tokens: usize,
    heads: usize,
    width: usize,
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
        let mut shape = result.shape().to_vec();
        let is_sum = std::mem::replace(&mut shape[2], entries) != entries;
        Ok(Self { result, parts: is_sum.then(|| Tensor::empty(stream, DType::F32, &shape)).transpose()? })
    }

    fn written(&self) -> View<'_> {
        self.parts.as_ref().map_or(self.result, Tensor::view)
    }

    pub fn argument(&self) -> Tokens {
        Tokens::of(&self.written(), self.written().shape()[2])
    }
}

impl Sequences {
    /// `length` is that of a batch's entries, or the number of packed tokens.
    pub fn new(
        gpu: &Gpu,
        stream: &Stream,
        count: usize,
        length: usize,
        offsets: Option<View<'_>>,
        fault: Fault,
    ) -> Result<Self> {
        #[repr(C)]
        struct Arguments {
            given: Indices,
            count: usize,
            tokens: usize,
            fault: FaultArgument,
            checked: u64,
        }
        let Some(offsets) = offsets else { return Ok(Self { checked: None, count, length }) };
        let checked = Tensor::empty(stream, DType::I64, &[count + 2])?;
        let (given, fault) = (Indices::of(&offsets), gpu.driver.faults().argument(fault));
        let arguments = Arguments { given, count: count + 1, tokens: length, fault, checked: checked.view().address() };
        gpu.launch(kernel!("sequences.cu", "check_offsets").with_reductions(), 1, &arguments)?;
        Ok(Self { checked: Some(checked), count, length })
    }

    pub fn argument(&self) -> SequencesArgument {
        let offsets = self.checked.as_ref().map_or(0, |checked| checked.view().address());
        SequencesArgument { offsets, count: self.count, length: self.length }
    }

    /// Adds up the parts of a result, and fills the tokens that belong to no sequence.
    pub fn finish(&self, gpu: &Gpu, summed: Summed<'_>) -> Result<()> {
        #[repr(C)]
        struct Arguments {
            rows: TokenRows,
            end: u64,
        }
        if let Some(parts) = &summed.parts {
            sum_parts(gpu, parts, &summed.result, Write::Set)?;
        }
        let Some(checked) = &self.checked else { return Ok(()) };
        let arguments =
            Arguments { rows: TokenRows::of(&summed.result), end: checked.view().select(0, self.count)?.address() };
        // The tail is usually empty, so a small grid will do.
        let blocks = summed.result.len().div_ceil(Kernel::THREADS).min(4 * gpu.limits.processors);
        gpu.launch(kernel!("sequences.cu", "fill_tail"), blocks, &arguments)
    }
}

/// Writes to each row of `result` the sum of its share of the rows of `parts`, which are neighbours.
pub(crate) fn sum_parts(gpu: &Gpu, parts: &Tensor, result: &View<'_>, write: Write) -> Result<()> {
    #[repr(C)]
    struct Arguments {
        rows: TokenRows,
        parts: u64,
        count: usize,
        add: usize,
    }
    let (rows, parts) = (TokenRows::of(result), parts.view());
    let pack = if rows.width.is_multiple_of(4) { 4 } else { 1 };
    let arguments = Arguments {
        rows,
        parts: parts.address(),
        count: parts.len() / result.len(),
        add: (write == Write::Add).into(),
    };
    let extent = Extent { rows: rows.tokens * rows.heads, width: rows.width };
    gpu.launch_packs(kernel!("sequences.cu", "sum_parts", pack), extent, pack, &arguments)
}
