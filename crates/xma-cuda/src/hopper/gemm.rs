//! Products on kernels/gemm/gemm.cuh, and the plain epilogue of kernels/gemm/gemm.cu.

use super::long_sum;
use super::prelude::*;

use_kernel!("gemm/gemm_tiles.cuh": Operands, TILE_ROWS, DEPTH);
use_kernel!("gemm/epilogue.cuh": Matrix, Bias);
use_kernel!("gemm/gemm.cu": Condition, GemmArguments, StandInArguments, WARP_ROWS);

/// A matrix, or one for each group, whose dense lines start on 16 bytes.
#[derive(Clone, Copy)]
pub(super) struct Lines {
    address: u64,
    pub layout: MatrixLayout,
}

impl Lines {
    pub fn of(view: View<'_>) -> Option<Self> {
        let lines = Self { address: view.address(), layout: MatrixLayout::of(&view)? };
        let is_aligned = lines.address.is_multiple_of(16)
            && lines.axes().iter().all(|axis| axis.is_mappable(view.dtype().size()))
            && lines.dense() < 1 << 30;
        is_aligned.then_some(lines)
    }

    /// For a 16-bit matrix whose lines are its rows.
    pub fn rows_of(view: View<'_>) -> Option<Self> {
        Self::of(view).filter(|lines| !lines.layout.transposed && view.dtype().size() == 2)
    }

    /// The same, if threads can take its rows 8 elements at a time.
    pub fn packs_of(view: View<'_>) -> Option<Self> {
        Self::rows_of(view).filter(|lines| lines.dense().is_multiple_of(8))
    }

    fn dense(&self) -> usize {
        if self.layout.transposed { self.layout.rows } else { self.layout.columns }
    }

    fn axes(&self) -> [Axis; 2] {
        let MatrixLayout { batch, rows, columns, transposed, stride, batch_stride, .. } = self.layout;
        [Axis { size: if transposed { columns } else { rows }, stride }, Axis { size: batch, stride: batch_stride }]
    }

    pub fn matrix(&self) -> Matrix {
        Matrix { address: self.address, stride: self.layout.stride, group_stride: self.layout.batch_stride }
    }

    pub fn map(&self, hopper: &Hopper, lines: usize) -> Result<TensorMap> {
        let [line, group] = self.axes();
        hopper.map(self.address, 2, self.dense(), [line, group, Axis::NONE], lines)
    }

    fn ragged_map(&self, hopper: &Hopper) -> Result<TensorMap> {
        hopper.ragged_map(self.address, self.dense(), [self.axes()[0], Axis::NONE], DEPTH)
    }
}

/// Rows of tokens that the kernel gathers into the order of the experts.
pub(super) struct Gathered {
    tokens: Lines,
    order: u64,
    choices: usize,
    top_k: usize,
    bad_order: FaultFlag,
    pub groups: CheckedSequences,
}

impl Gathered {
    pub fn takes(tokens: View<'_>, Choices { order, offsets, .. }: Choices<'_>) -> bool {
        Lines::packs_of(tokens).is_some_and(|tokens| u32::try_from(tokens.layout.stride).is_ok())
            && (order.dtype() == DType::I32 && order.is_contiguous() && order.len() < 1 << 30)
            && offsets.is_contiguous()
    }

    /// Queues the check of the offsets.
    pub fn new(hopper: &Hopper, stream: &Stream, tokens: Lines, choices: Choices<'_>) -> Result<Self> {
        let (gpu, rows) = (&hopper.gpu, choices.order.len());
        // SAFETY: the offsets are those of a checked call, and `takes` has seen that they are contiguous.
        let groups = unsafe { check_offsets(gpu, stream, choices.offsets, rows, GroupedLinear::fault(stream))? };
        Ok(Self {
            tokens,
            order: choices.order.address(),
            choices: rows,
            top_k: rows / tokens.layout.rows,
            bad_order: gpu.fault_flag(DispatchTokens::fault(stream)),
            groups,
        })
    }
}

impl Operands {
    /// `sizes` are m, n and k.
    pub fn new(a: TensorMap, b: [TensorMap; 2], groups: usize, sizes: [usize; 3]) -> Self {
        let [m, n, k] = sizes.map(|size| size as i32);
        Self { a, b, groups: groups as i32, m, n, k, ..Self::default() }
    }

    pub fn gathering(self, a: &Gathered) -> Self {
        Self {
            tokens: a.tokens.address,
            order: a.order,
            offsets: a.groups.argument().offsets,
            bad_order: a.bad_order,
            token_stride: a.tokens.layout.stride as u32,
            choices: a.choices as u32,
            top_k: a.top_k as u32,
            ..self
        }
    }
}

impl Bias {
    pub fn of(bias: Option<View<'_>>) -> Self {
        let strides = bias.as_ref().map_or(&[][..], |bias| bias.strides());
        let from_last = |axis| strides.iter().rev().nth(axis).copied().unwrap_or(0);
        Self { values: AnyFloats::of(&bias), group_stride: from_last(1), stride: from_last(0) }
    }
}

/// The wide tile reads shared memory less. The narrow one wastes less past the last column, and in the last wave.
/// Only widths decide, so that a new number of tokens compiles nothing.
pub(super) fn tile_width(columns: usize) -> usize {
    let narrow_is_tighter = columns.next_multiple_of(128) * 8 <= columns.next_multiple_of(256) * 7;
    if narrow_is_tighter { 128 } else { 256 }
}

/// At least the number of tiles, if the kernel can count them.
pub(super) fn count_tiles(grouping: Option<Grouping>, groups: usize, rows: usize, across: usize) -> Option<usize> {
    let down = rows.div_ceil(TILE_ROWS);
    let tiles = match grouping {
        Some(Grouping::Sum) => groups.checked_mul(down * across + 1)?,
        _ => (down + groups - 1) * across,
    };
    (tiles < 1 << 30).then_some(tiles)
}

/// A kernel on gemm.cuh, as it is launched.
pub(super) fn on_pairs(kernel: Kernel) -> Kernel {
    kernel.with_threads(384).with_cluster(2)
}

/// As the kernels' `GROUPING` has it.
fn code_of(grouping: Option<Grouping>) -> usize {
    grouping.map_or(0, |grouping| grouping as usize)
}

/// The kernel of [`product`]. `k_major` is of `a` and `b`, and `dtypes` are the operands' and the result's.
fn product_kernel(
    width: usize,
    k_major: [bool; 2],
    grouping: Option<Grouping>,
    adds: bool,
    dtypes: [DType; 2],
) -> Kernel {
    let code = code_of(grouping);
    kernel!("gemm/gemm.cu", "gemm", width, k_major[0], k_major[1], code, false, false, adds, dtypes[0], dtypes[1])
}

/// Those that set or add to an f32 gradient of a weight this wide, and that set a 16-bit one.
pub(super) fn grouped_sums(columns: usize, dtype: DType) -> impl Iterator<Item = Kernel> {
    [(false, DType::F32), (true, DType::F32), (false, dtype)].into_iter().map(move |(adds, y)| {
        let kernel = product_kernel(tile_width(columns), [false; 2], Some(Grouping::Sum), adds, [dtype, y]);
        on_pairs(kernel).taking::<GemmArguments>()
    })
}

pub(super) fn launch(hopper: &Hopper, kernel: Kernel, tiles: usize, arguments: &impl KernelStruct) -> Result<()> {
    // Few tiles are each split between a pair of blocks.
    hopper.launch(on_pairs(kernel), tiles.min(hopper.gpu.limits().processors / 2), arguments)
}

/// A result whose lines are whole packs.
fn result(y: View<'_>) -> Option<Lines> {
    Lines::of(y).filter(|y| y.dense().is_multiple_of(8))
}

/// For the results that the TMA may store.
fn result_map(hopper: &Hopper, grouping: Option<Grouping>, dtype: DType, y: Lines) -> Result<TensorMap> {
    let is_stored = grouping == Some(Grouping::Sum) && dtype.size() == 2 && !y.layout.transposed;
    if is_stored { y.map(hopper, WARP_ROWS) } else { Ok(TensorMap::BLANK) }
}

/// What a [`ScaledSum`] has beyond a [`Product`].
#[derive(Clone, Copy, Default)]
pub(super) struct Extras<'a> {
    factor: Option<View<'a>>,
    only_if: Condition,
}

pub(super) fn product(hopper: &Hopper, product: &Product<'_>, Extras { factor, only_if }: Extras<'_>) -> Result<bool> {
    let ([left, right, y], grouping) = (product.matrices, product.groups.map(|(grouping, _)| grouping));
    let (Some(a), Some(b), Some(out), 2) = (Lines::of(left), Lines::of(right), result(y), left.dtype().size()) else {
        return Ok(false);
    };
    let (a_k_major, b_k_major) = (!a.layout.transposed, b.layout.transposed);
    let (groups, sizes @ [m, n, k]) =
        (b.layout.batch.max(out.layout.batch), [out.layout.rows, out.layout.columns, a.layout.columns]);
    let width = tile_width(n);
    let suits = match grouping {
        None => groups == 1,
        Some(Grouping::Rows) => a_k_major,
        Some(Grouping::Sum) => !a_k_major && !b_k_major,
    };
    let Some(tiles) = count_tiles(grouping, groups, m, n.div_ceil(width)).filter(|_| suits) else { return Ok(false) };
    let is_affine = product.bias.is_some() || factor.is_some() || product.scale != 1.0;
    let sets_plain_sums = y.dtype() == DType::F32 && product.write == Write::Set && !is_affine;
    if sets_plain_sums && groups == 1 && a_k_major && !b_k_major && k >= long_sum::LEAST_LENGTH {
        return long_sum::run(hopper, product, [a, b, out]).map(|()| true);
    }
    let map = |operand: Lines, k_major, lines| match grouping {
        Some(Grouping::Sum) => operand.ragged_map(hopper),
        _ => operand.map(hopper, if k_major { lines } else { DEPTH }),
    };
    let mut operands = Operands::new(map(a, a_k_major, TILE_ROWS)?, [map(b, b_k_major, width / 2)?; 2], groups, sizes);
    operands.offsets = product.groups.map_or(0, |(_, groups)| groups.argument().offsets);
    let adds = product.write == Write::Add;
    operands.skips_empty_sums = (adds && product.bias.is_none()).into();
    let kernel = product_kernel(width, [a_k_major, b_k_major], grouping, adds, [left.dtype(), y.dtype()]);
    let arguments = GemmArguments {
        product: operands,
        y_map: result_map(hopper, grouping, y.dtype(), out)?,
        y: out.matrix(),
        bias: Bias::of(product.bias),
        factor: factor.pointer(),
        scale: product.scale,
        only_if,
    };
    launch(hopper, kernel, tiles, &arguments).map(|()| true)
}

pub(super) fn scaled_sum(hopper: &Hopper, stream: &Stream, call: &ScaledSum<'_>) -> Result<bool> {
    let Some(y) = result(call.y.view()).filter(|y| !y.layout.transposed) else { return Ok(false) };
    let stand_in = kernel!("gemm/gemm.cu", "stand_in", call.y.dtype());
    if call.only_if.is_none() {
        // With more rows, the same sum has a condition.
        hopper.gpu.compile([stand_in.taking::<StandInArguments>()]);
    }
    let rows = call.right.shape()[0];
    // SAFETY: xma-core has made the offsets, which are contiguous.
    let live = unsafe { check_offsets(&hopper.gpu, stream, call.offsets, rows, GroupedLinear::fault(stream))? };
    let matrices = [call.left.transpose(0, 1)?, call.right, call.y.view()];
    // SAFETY: the call is checked, and so are its offsets.
    let sum = unsafe { Product::grouped(stream, matrices, call.write, (Grouping::Sum, &live)) };
    let only_if = call.only_if.map(|(flag, wanted)| Condition { flag: flag.address(), wanted: wanted.into() });
    let extras = Extras { factor: call.factor, only_if: only_if.unwrap_or_default() };
    let is_taken = product(hopper, &sum, extras)?;
    let Some(sums) = call.otherwise.filter(|_| is_taken) else { return Ok(is_taken) };
    let arguments = StandInArguments {
        sums: sums.address(),
        y: y.matrix(),
        rows: y.layout.rows,
        columns: y.layout.columns,
        adds: (call.write == Write::Add).into(),
        factor: call.factor.pointer(),
        only_if: extras.only_if,
    };
    // Blocks that have nothing to do must be few.
    let blocks = sums.len().div_ceil(8 * stand_in.threads()).min(8 * hopper.gpu.limits().processors);
    hopper.launch(stand_in, blocks, &arguments).map(|()| true)
}

pub(super) fn routed_sum(hopper: &Hopper, stream: &Stream, call: &RoutedSum<'_>) -> Result<bool> {
    let (Some(a), Some(b), Some(y)) =
        (Lines::packs_of(call.tokens), Lines::packs_of(call.sorted), result(call.y.view()))
    else {
        return Ok(false);
    };
    let MatrixLayout { batch: groups, rows: m, columns: n, transposed, .. } = y.layout;
    let width = tile_width(n);
    let tiles = count_tiles(Some(Grouping::Sum), groups, m, n.div_ceil(width));
    let Some(tiles) = tiles.filter(|_| Gathered::takes(call.tokens, call.choices)) else { return Ok(false) };
    let a = Gathered::new(hopper, stream, a, call.choices)?;
    let operands = Operands::new(TensorMap::BLANK, [b.ragged_map(hopper)?; 2], groups, [m, n, a.choices]).gathering(&a);
    let (code, adds, dtype) = (Grouping::Sum as usize, call.write == Write::Add, call.tokens.dtype());
    let kernel =
        kernel!("gemm/gemm.cu", "gemm", width, false, false, code, true, transposed, adds, dtype, call.y.dtype());
    let y_map = result_map(hopper, Some(Grouping::Sum), call.y.dtype(), y)?;
    let arguments = GemmArguments { product: operands, y_map, y: y.matrix(), scale: 1.0, ..GemmArguments::default() };
    launch(hopper, kernel, tiles, &arguments).map(|()| true)
}
