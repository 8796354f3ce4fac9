//! `matmul` and `grouped_linear`.

use super::matmul_cooperative::{Tiling, parts_of_sum};
use crate::ops::prelude::*;

/// The side of the smaller tile of matmul.wgsl.
const SMALL_TILE: usize = 64;
/// The terms of a sum that one dispatch takes.
const MOST_TERMS: usize = LOOP_BUDGET / 2 / SMALL_TILE * SMALL_TILE;

/// What each expert has a run of.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Grouping {
    Rows = 1,
    Terms = 2,
}

/// How an operand is loaded.
struct Runs {
    /// Whether along the terms, and not along its rows or columns.
    along: bool,
    are_aligned: bool,
}

impl Runs {
    /// `operand` has the terms last. An expert's share may start and end anywhere, so no pack lies along that axis.
    fn of(operand: View<'_>, grouping: Option<Grouping>) -> Result<Self> {
        let along = operand.strides().last() == Some(&1) && operand.shape().last() != Some(&1);
        let (dense, cut_by) = if along { (operand, Grouping::Terms) } else { (transposed(operand)?, Grouping::Rows) };
        Ok(Self { along, are_aligned: Operand::from(dense).is_aligned && grouping != Some(cut_by) })
    }
}

fn transposed(matrices: View<'_>) -> Result<View<'_>> {
    matrices.transpose(matrices.shape().len() - 2, matrices.shape().len() - 1)
}

/// `y = scale · a b + bias`. `a` and `b` have any strides, and `y` has dense rows.
#[derive(Clone, Copy)]
pub(crate) struct Product<'a> {
    pub matrices: [View<'a>; 3],
    pub bias: Option<View<'a>>,
    pub scale: f32,
    pub write: Write,
    pub groups: Option<(Grouping, &'a Sequences)>,
}

/// Where a piece of a product starts in the whole.
#[derive(Clone, Copy)]
struct Corner {
    expert: usize,
    row: usize,
    term: usize,
}

impl<'a> Product<'a> {
    pub fn new(a: View<'a>, b: View<'a>, y: View<'a>) -> Self {
        Self { matrices: [a, b, y], bias: None, scale: 1.0, write: Write::Set, groups: None }
    }

    pub fn run(self, gpu: &Wgpu, stream: &Stream) -> Result<()> {
        let [a, b, y] = self.matrices;
        let ((rows, columns), (_, terms)) = (rows_and_width(y), rows_and_width(a));
        let is_plain = self.groups.is_none()
            && self.bias.is_none()
            && y.is_contiguous()
            && y.shape().iter().rev().nth(1) == Some(&rows);
        let matrices = gpu.device.matrices_for(&[a.dtype(), b.dtype()]).filter(|_| is_plain && !y.is_empty());
        let parts = matrices.map_or(1, |matrices| parts_of_sum(matrices, [rows, columns], terms));
        if parts == 1 || 4 * parts * y.len() > gpu.most_bound_bytes(4) {
            return self.run_in_pieces(gpu, stream);
        }
        // Each part of the sum is one product of a batch.
        let sums = Tensor::empty(stream, DType::F32, &[parts, rows, columns])?;
        let a = a.reshape(&[rows, parts, terms / parts])?.transpose(0, 1)?;
        let b = b.reshape(&[parts, terms / parts, columns])?;
        Product { scale: self.scale, ..Product::new(a, b, sums.view()) }.run_in_pieces(gpu, stream)?;
        gpu.add_up(stream, sums.view().reshape(&[parts, y.len()])?, y.reshape(&[y.len()])?, self.write)
    }

    /// The terms are cut last, so that a sum is carried for only one piece of `y` at a time.
    fn run_in_pieces(self, gpu: &Wgpu, stream: &Stream) -> Result<()> {
        let [a, b, y] = self.matrices;
        let (_, terms) = rows_and_width(a);
        gpu.in_pieces([(y, "emn"), (a, "em."), (b, "e.n")], [(self.bias, "en")], |[y, a, b], [bias], outer| {
            let is_cut = terms > MOST_TERMS || !gpu.is_one_piece([(a, "emk"), (b, "ekn")]);
            let carry = is_cut.then(|| Tensor::empty(stream, DType::F32, y.shape())).transpose()?;
            let optional = [(bias, "en"), (carry.as_ref().map(Tensor::view), "emn")];
            gpu.in_pieces([(a, "emk"), (b, "ekn"), (y, "emn")], optional, |matrices, [bias, carry], inner| {
                let [expert, row, term] = b"emk".map(|letter| outer.of(letter) + inner.of(letter));
                Product { matrices, bias, ..self }.run_piece(gpu, carry, Corner { expert, row, term }, terms)
            })
        })
    }

    fn run_piece(self, gpu: &Wgpu, carry: Option<View<'_>>, corner: Corner, all_terms: usize) -> Result<()> {
        let [a, b, y] = self.matrices;
        let ((lines, columns), (_, terms)) = (rows_and_width(y), rows_and_width(a));
        let rows = y.shape()[y.shape().len() - 2];
        let [bias, carry] = [self.bias, carry].map(|view| view.map(Operand::strided).unwrap_or_default());
        let grouping = self.groups.map(|(by, _)| by);
        let (a_runs, b_runs) =
            (Runs::of(a, grouping)?, Runs::of(transposed(b)?, grouping.filter(|&by| by == Grouping::Terms))?);
        let launch = gpu.kernel("basic/matmul", "multiply").constant("GROUPING", grouping.map_or(0, |by| by as usize));
        let launch = match self.groups {
            Some((_, experts)) => experts.describe(launch),
            None => launch.reads("offsets", None).flag("is_packed", false).count("sequences", 0).count("longest", 0),
        };
        let launch = (launch.reads("a", Operand::strided(a).aligned_if(a_runs.are_aligned)).reads("bias", bias))
            .reads("b", Operand::strided(b).aligned_if(b_runs.are_aligned))
            .writes("y", Operand::strided(y))
            .writes("carry", carry)
            .in_packs(&["a", "b"]);
        let matrices = gpu.device.matrices_for(&[a.dtype(), b.dtype()]).filter(|_| launch.is_wide());
        let (launch, [tile, across], term_cost) = match matrices {
            Some(matrices) => {
                let batches = lines / rows.max(1);
                let along = [a_runs.along, b_runs.along];
                let tiling = Tiling::choose(&gpu.device, matrices, [rows, columns], batches, along);
                let with_y = launch.clone().in_packs(&["a", "b", "y"]);
                (tiling.describe(if with_y.is_wide() { with_y } else { launch }, a.dtype()), tiling.tile(), 1)
            }
            None => {
                let span = if rows.min(columns) > SMALL_TILE { 2 } else { 1 };
                (
                    launch.flag("a_along", a_runs.along).flag("b_along", b_runs.along),
                    [span * SMALL_TILE; 2],
                    span * span,
                )
            }
        };
        let row_tiles = match self.groups {
            Some((Grouping::Rows, experts)) => experts.tokens / tile + experts.count,
            _ => rows.div_ceil(tile),
        };
        let launch = (launch.constant("TILE_DOWN", tile).constant("TILE_ACROSS", across))
            .count("rows", rows)
            .count("columns", columns)
            .count("first_expert", corner.expert)
            .count("bound_experts", b.shape()[0])
            .count("first_token", if grouping == Some(Grouping::Rows) { corner.row } else { corner.term })
            .count("row_tiles", row_tiles)
            .float("scale", self.scale)
            .adds(self.write);
        (0..terms.max(1)).step_by(MOST_TERMS).try_for_each(|first| {
            let end = terms.min(first + MOST_TERMS);
            // The experts share the terms out.
            let sharers = self.groups.filter(|&(by, _)| by == Grouping::Terms).map_or(1, |(_, experts)| experts.count);
            let launch = launch.clone().iterations((end - first) * term_cost / sharers.max(1));
            let launch = launch.count("first_term", first).count("end_term", end);
            let launch =
                launch.flag("resumes", corner.term + first > 0).flag("suspends", corner.term + end < all_terms);
            launch.run(lines / rows.max(1) * row_tiles * columns.div_ceil(across))
        })
    }
}

impl MatmulKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<MatmulForward<'_>>) -> Result<()> {
        let Matmul { a, b, bias, scale, .. } = call.op;
        Product { bias, scale, write: call.write, ..Product::new(a, b, call.y.view()) }.run(self, stream)
    }
}

fn experts_of(gpu: &Wgpu, stream: &Stream, op: &GroupedLinear<'_>) -> Result<Sequences> {
    Sequences::checked(gpu, stream, op.offsets, op.x.shape()[0], op.x.shape()[0], GroupedLinear::fault(stream))
}

impl GroupedLinearKernels for Wgpu {
    fn forward(&self, stream: &Stream, call: Checked<GroupedLinearForward<'_>>) -> Result<()> {
        let (op, y, experts) = (&call.op, call.y.view(), experts_of(self, stream, &call.op)?);
        let product = Product::new(op.x, op.weight.transpose(1, 2)?, y);
        Product { bias: op.bias, groups: Some((Grouping::Rows, &experts)), ..product }.run(self, stream)?;
        experts.fill_tail(self, y.reshape(&[1, experts.tokens, 1, y.shape()[1]])?)
    }

    fn backward(&self, stream: &Stream, call: Checked<GroupedLinearBackward<'_>>) -> Result<()> {
        let experts = experts_of(self, stream, &call.op)?;
        let groups = Some((Grouping::Terms, &experts));
        if let Some(dweight) = view_of(&call.dweight) {
            let product = Product::new(call.dy.transpose(0, 1)?, call.op.x, dweight);
            Product { write: call.dweight_write, groups, ..product }.run(self, stream)?;
        }
        let Some(dbias) = view_of(&call.dbias) else { return Ok(()) };
        let one = Tensor::full(stream, DType::F32, &[1, 1], 1.0)?;
        let (ones, sums) =
            (one.view().broadcast_to(&[1, experts.tokens])?, dbias.reshape(&[experts.count, 1, dbias.shape()[1]])?);
        Product { write: call.dbias_write, groups, ..Product::new(ones, call.dy, sums) }.run(self, stream)
    }
}
