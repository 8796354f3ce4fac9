//! `project`, and the product of a quantised weight with a few rows.

use xma_core::quantized::{BLOCK, TILE};

use super::matmul::Product;
use crate::ops::attention::rope::with_frequencies;
use crate::ops::gate::elementwise::activated;
use crate::ops::prelude::*;
use crate::ops::quantized::{all_tiles, with_tiles};

const FILE: &str = "basic/project";
/// More rows than this fill enough of the matrix product's tile.
const FEW_ROWS: usize = 16;
/// The rows of `x` that share one reading of the weight, if there are several.
const TOKENS: usize = 4;
/// A thread's loops stay within the budget.
const MOST_INPUTS: usize = 64 * LOOP_BUDGET / (2 * TOKENS + 1);

/// The `RUN` of the shader.
fn run_length(weight: &Weight<'_>) -> usize {
    if weight.dense().is_some() { 2 } else { TILE / 2 }
}

pub(crate) fn are_few_rows(x: View<'_>) -> bool {
    let (rows, inputs) = rows_and_width(x);
    rows <= FEW_ROWS && inputs <= MOST_INPUTS
}

/// Each matrix of a weight, and its number of outputs.
fn parts_of<'a>(weight: Weight<'a>) -> Vec<(Weight<'a>, usize)> {
    match weight {
        Weight::Dense(matrix) => vec![(weight, matrix.shape()[0])],
        Weight::Quantized(matrix) => vec![(weight, matrix.outputs)],
        Weight::Stacked(parts) => parts.iter().flat_map(|part| parts_of(part.view())).collect(),
        _ => Vec::new(),
    }
}

/// What holds a matrix's values, with its rows or tiles first. A kernel cannot take columns in another order.
fn stored<'a>(weight: &Weight<'a>) -> Option<View<'a>> {
    match weight {
        Weight::Quantized(matrix) if matrix.order.is_none() => all_tiles(matrix).ok(),
        _ => weight.dense(),
    }
}

/// Gives `write_head` what it reads and writes, or nothing if the output is of another kind.
fn with_heads<'a>(launch: Launch<'a>, output: Option<&'a Projected<'_>>) -> Launch<'a> {
    let Some(Projected::Heads { q, rotary, slots, cache, .. }) = output else {
        let tensors = ["positions", "frequencies", "slots", "k_scale", "v_scale", "k_cache", "v_cache"];
        let numbers = ["low", "high", "dim", "pairs", "interleaved", "heads", "kv_heads", "capacity"];
        let launch = tensors.into_iter().fold(launch, |launch, name| launch.reads(name, None));
        return numbers.into_iter().fold(launch, |launch, name| launch.count(name, 0));
    };
    let (heads, dim, shape) = (q.shape()[1], q.shape()[2], cache.k_cache.shape());
    with_frequencies(launch.constant("OUTPUT", 2).constant("ACTIVATION", 0), rotary, dim)
        .reads("positions", rotary.positions)
        .reads("slots", *slots)
        .reads("k_scale", cache.k_scale)
        .reads("v_scale", cache.v_scale)
        .writes("y", Operand::by_tokens(q.view()))
        .writes("k_cache", Operand::strided(cache.k_cache.view()))
        .writes("v_cache", Operand::strided(cache.v_cache.view()))
        .count("dim", dim)
        .count("pairs", rotary.pairs(dim))
        .flag("interleaved", rotary.interleaved)
        .count("heads", heads)
        .count("kv_heads", shape[2])
        .count("capacity", shape[0] * shape[1])
        .adds(Write::Set)
        .contended()
}

/// Whether `write_head` can write the heads, in runs of `run` outputs.
fn suits_heads(gpu: &Wgpu, output: &Projected<'_>, run: usize) -> bool {
    let Projected::Heads { q, rotary, cache, .. } = output else { return false };
    let dim = q.shape()[2];
    dim.is_multiple_of(2 * run)
        && (rotary.interleaved || rotary.pairs(dim).is_multiple_of(run))
        && gpu.is_one_piece([(cache.k_cache.view(), "b..."), (cache.v_cache.view(), "b...")])
}

/// The product of a few rows with one matrix, or with each token's own among the experts that `offsets` mark out.
#[derive(Clone, Copy)]
pub(crate) struct FewRows<'a> {
    pub op: Project<'a>,
    pub offsets: Option<View<'a>>,
}

impl<'a> FewRows<'a> {
    /// Plain outputs may be in any number of pieces, and so may the weight.
    pub fn run_plain(mut self, gpu: &'a Wgpu, y: View<'a>, write: Write) -> Result<()> {
        // The offsets count all the rows.
        let rows = if self.offsets.is_some() { ".." } else { "m." };
        gpu.in_pieces([(self.op.x, rows), (y, rows)], [], |[x, y], [], _| {
            self.op.x = x;
            self.run_rows(gpu, y, write)
        })
    }

    fn run_rows(self, gpu: &'a Wgpu, y: View<'a>, write: Write) -> Result<()> {
        let start = |y| {
            let launch = with_heads(gpu.kernel(FILE, self.function()), None).writes("y", y).adds(write);
            launch.constant("OUTPUT", 0).constant("ACTIVATION", 0).count("first_output", 0)
        };
        match self.op.weight {
            Weight::Quantized(weight) => gpu.in_pieces([(all_tiles(&weight)?, "t.")], [], |[tiles], [], origin| {
                self.run(start(y), tiles, origin.of(b't'))
            }),
            weight => {
                let views = [(weight.dense().expect("a stack is taken part by part"), "n."), (y, "n")];
                gpu.in_pieces(views, [(self.op.bias, "n")], |[weight, y], [bias], _| {
                    self.of_part(weight.into(), bias).run(start(y), weight, 0)
                })
            }
        }
    }

    fn of_part(mut self, weight: Weight<'a>, bias: Option<View<'a>>) -> Self {
        (self.op.weight, self.op.bias) = (weight, bias);
        self
    }

    fn function(&self) -> &'static str {
        if self.op.weight.dense().is_some() { "dense" } else { "quantized" }
    }

    fn with_inputs(&self, launch: Launch<'a>) -> Launch<'a> {
        launch.reads("x", self.op.x).reads("norm_weight", self.op.norm_weight).reads("bias", self.op.bias)
    }

    /// `stored` has the weight's rows, or its tiles from `first_tile` on.
    fn run(&self, launch: Launch<'a>, stored: View<'a>, first_tile: usize) -> Result<()> {
        let ((tokens, inputs), run) = (rows_and_width(self.op.x), run_length(&self.op.weight));
        let together = if tokens > 1 && self.offsets.is_none() { TOKENS } else { 1 };
        let launch = self.with_inputs(launch).constant("TOKENS", together).constant("RUN", run);
        let launch = launch.constant("IS_ONE_TOKEN", (tokens == 1).into());
        let launch = launch.count("tokens", tokens).count("width", inputs).float("eps", self.op.eps);
        let (launch, jobs, shares) = match &self.op.weight {
            Weight::Quantized(weight) => {
                // Only the device knows which matrix a token takes, so with several each tile gets a workgroup.
                let (skipped, jobs) = match weight.tiles.shape()[0] {
                    1 => (first_tile, stored.shape()[0]),
                    _ => (0, weight.tiles.shape()[1]),
                };
                let launch = (with_tiles(launch, weight, stored, first_tile)?.reads("offsets", self.offsets))
                    .flag("is_packed", true)
                    .count("sequences", weight.tiles.shape()[0])
                    .count("longest", tokens)
                    .count("skipped_jobs", skipped);
                (launch.in_packs(&["x", "norm_weight", "tiles"]), jobs, 4 * inputs / BLOCK)
            }
            _ => {
                let outputs = stored.shape()[0];
                let launch = launch.reads("weight", stored).count("outputs", outputs).count("skipped_jobs", 0);
                let launch = launch.in_packs(&["x", "norm_weight", "weight"]);
                let held = if together == 1 { 2 } else { 1 };
                let shares = inputs.div_ceil(held * launch.pack());
                (launch.constant("HELD", held), outputs.div_ceil(2 * run), shares)
            }
        };
        // With few workgroups, large ones keep more loads in flight. With many, small ones spend less on their sums.
        let wanted = (1 << 17) / jobs;
        let most = launch.device().most_threads.min(2 * THREADS);
        let threads = shares.min(wanted).next_power_of_two().clamp(64, most);
        let iterations = 4 * together * shares.div_ceil(threads);
        launch.threads(threads).iterations(iterations).run(tokens.div_ceil(together) * jobs)
    }
}

/// The kernels read any dtype, so a few rows of `x` stay in f32 whatever the weight's is.
impl ProjectKernels for Wgpu {
    fn takes(&self, call: &ProjectForward<'_>) -> bool {
        let (op, parts) = (&call.op, parts_of(call.op.weight));
        let is_stack = matches!(op.weight, Weight::Stacked(_));
        if let Projected::Plain { .. } = call.output {
            let is_bare =
                op.norm_weight.is_none() && op.weight.dense().is_some_and(|it| !self.is_rounded_for(op.x, it));
            return is_bare || (are_few_rows(op.x) && stored(&op.weight).is_some());
        }
        let suits = |&(weight, outputs): &(Weight<'_>, usize)| {
            let Some(stored) = stored(&weight).filter(|&stored| self.is_one_piece([(stored, "n.")])) else {
                return false;
            };
            let Projected::Heads { q, options, .. } = &call.output else {
                return !is_stack && (weight.dense().is_some() || outputs.is_multiple_of(TILE));
            };
            let launch = FewRows { op: *op, offsets: None }.with_inputs(self.kernel(FILE, "")).reads("weight", stored);
            options.norm_weights.is_none()
                && options.gates.is_none()
                && outputs.is_multiple_of(q.shape()[2])
                && suits_heads(self, &call.output, run_length(&weight))
                && with_heads(launch, Some(&call.output)).can_bind_with_flags()
        };
        are_few_rows(op.x) && !parts.is_empty() && parts.iter().all(suits)
    }

    /// Only cooperative matrices gain from rounding `x`.
    fn operand_dtype(&self, weight: DType) -> DType {
        self.device.matrices_for(&[weight]).map_or(DType::F32, |_| weight)
    }

    fn forward(&self, stream: &Stream, call: Checked<ProjectForward<'_>>) -> Result<()> {
        let (op, few) = (call.op, FewRows { op: call.op, offsets: None });
        if let Projected::Plain { y, write, .. } = &call.output {
            let Some(weight) = op.weight.dense().filter(|_| !are_few_rows(op.x)) else {
                return few.run_plain(self, y.view(), *write);
            };
            let product = Product::new(op.x, weight.transpose(0, 1)?, y.view());
            return Product { bias: op.bias, write: *write, ..product }.run(self, stream);
        }
        let mut first = 0;
        for (weight, outputs) in parts_of(op.weight) {
            let part = few.of_part(weight, op.bias.map(|bias| bias.narrow(0, first, outputs)).transpose()?);
            let launch = with_heads(self.kernel(FILE, part.function()), Some(&call.output));
            let launch = match &call.output {
                Projected::Gated { y, activation, .. } => {
                    activated(launch, stream, *activation)?.constant("OUTPUT", 1).writes("y", y).adds(Write::Set)
                }
                _ => launch.fault(AppendKv::fault(stream)),
            };
            let stored = stored(&weight).ok_or_else(|| stream.unsupported("this weight in one kernel"))?;
            part.run(launch.count("first_output", first), stored, 0)?;
            first += outputs;
        }
        Ok(())
    }

    fn split_heads(&self, stream: &Stream, h: Checked<View<'_>>, call: &Checked<ProjectForward<'_>>) -> Result<bool> {
        let Projected::Heads { q, options, .. } = &call.output else { return Ok(false) };
        let ([q_weight, k_weight], gates) =
            (options.norm_weights.map_or([None; 2], |both| both.map(Some)), view_of(&options.gates));
        let launch = (with_heads(self.kernel(FILE, "split_heads"), Some(&call.output)).reads("h", *h))
            .reads("q_weight", q_weight)
            .reads("k_weight", k_weight)
            .writes("gates", gates.map(Operand::by_tokens).unwrap_or_default())
            .float("eps", options.eps)
            .iterations(q_weight.map_or(0, |weight| weight.len() / 4));
        if !suits_heads(self, &call.output, 2) || !launch.can_bind_with_flags() {
            return Ok(false);
        }
        let (rows, width) = rows_and_width(*h);
        launch
            .fault(AppendKv::fault(stream))
            .run_pairs(rows, width - gates.map_or(0, |_| q.len() / rows))
            .map(|()| true)
    }
}

impl Wgpu {
    /// Whether a product of many rows is better made with `x` in the weight's dtype.
    fn is_rounded_for(&self, x: View<'_>, weight: View<'_>) -> bool {
        self.operand_dtype(weight.dtype()) == weight.dtype() && x.dtype() != weight.dtype()
    }
}
