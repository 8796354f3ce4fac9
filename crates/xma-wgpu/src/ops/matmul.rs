//! `matmul` and `grouped_linear`.

use super::prelude::*;

const TILE: usize = 64;
/// The terms of a sum that one dispatch takes.
const MOST_TERMS: usize = LOOP_BUDGET / 2 / TILE * TILE;

/// What each expert has a run of.
#[derive(Clone, Copy)]
pub(super) enum Grouping {
    Rows = 1,
    Terms = 2,
}

/// `y = scale · a b + bias`. `a` and `b` have any strides, and `y` has dense rows.
pub(super) struct Product<'a> {
    pub matrices: [View<'a>; 3],
    pub bias: Option<View<'a>>,
    pub scale: f32,
    pub write: Write,
    pub groups: Option<(Grouping, &'a Sequences)>,
}

impl<'a> Product<'a> {
    pub fn new(a: View<'a>, b: View<'a>, y: View<'a>) -> Self {
        Self { matrices: [a, b, y], bias: None, scale: 1.0, write: Write::Set, groups: None }
    }

    pub fn run(self, gpu: &Wgpu, stream: &Stream) -> Result<()> {
        let [a, b, y] = self.matrices;
        let ((lines, columns), (_, terms)) = (rows_and_width(y), rows_and_width(a));
        let rows = y.shape()[y.shape().len() - 2];
        let carry = Tensor::empty(stream, DType::F32, &[if terms > MOST_TERMS { y.len() } else { 0 }])?;
        let launch =
            gpu.kernel("matmul", "multiply").constant("GROUPING", self.groups.map_or(0, |(by, _)| by as usize));
        let (launch, row_tiles) = match self.groups {
            Some((Grouping::Rows, experts)) => (experts.describe(launch), rows / TILE + experts.count),
            Some((Grouping::Terms, experts)) => (experts.describe(launch), rows.div_ceil(TILE)),
            None => (
                launch.reads("offsets", None).flag("is_packed", false).count("sequences", 0).count("longest", 0),
                rows.div_ceil(TILE),
            ),
        };
        let launch = (launch.reads("a", Operand::strided(a)).reads("b", Operand::strided(b)).reads("bias", self.bias))
            .writes("y", Operand::strided(y))
            .writes("carry", carry.view())
            .count("rows", rows)
            .count("columns", columns)
            .count("terms", terms)
            .count("row_tiles", row_tiles)
            .float("scale", self.scale)
            .adds(self.write);
        (0..terms.max(1)).step_by(MOST_TERMS).try_for_each(|first| {
            let launch = launch.clone().count("first_term", first).count("end_term", terms.min(first + MOST_TERMS));
            launch.run(lines / rows.max(1) * row_tiles * columns.div_ceil(TILE))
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
