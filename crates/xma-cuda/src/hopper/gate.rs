//! The gated MLP's products: kernels/gemm/gemm_gate.cu and gemm_gate_gradient.cu.

use super::gemm::{Bias, Gathered, Lines, Matrix, Operands, TILE_ROWS, count_tiles, launch, tile_width};
use super::prelude::*;

use_kernel!("gemm/gemm_gate.cu": GateArguments);
use_kernel!("gemm/gemm_gate_gradient.cu": GateGradientArguments, RouterGradientArguments);

const GRADIENT_FILE: &str = "gemm/gemm_gate_gradient.cu";

/// The left operand, which is gathered if there are choices.
struct Left<'a> {
    lines: Lines,
    choices: Option<Choices<'a>>,
    tiles: usize,
}

impl<'a> Left<'a> {
    fn of(tokens: View<'_>, choices: Option<Choices<'a>>, experts: usize, across: usize) -> Option<Self> {
        let lines =
            Lines::rows_of(tokens).filter(|_| choices.is_none_or(|choices| Gathered::takes(tokens, choices)))?;
        let rows = choices.map_or(lines.layout.rows, |choices| choices.order.len());
        Some(Self { lines, choices, tiles: count_tiles(None, experts, rows, across)? })
    }

    /// The second result holds the checked offsets, and must outlive the launch.
    fn operands(
        &self,
        hopper: &Hopper,
        stream: &Stream,
        b: [TensorMap; 2],
        [experts, rows, inner]: [usize; 3],
    ) -> Result<(Operands, Option<Gathered>)> {
        let sizes = [rows, inner, self.lines.layout.columns];
        let Some(choices) = self.choices else {
            return Ok((Operands::new(self.lines.map(hopper, TILE_ROWS)?, b, experts, sizes), None));
        };
        let gathered = Gathered::new(hopper, stream, self.lines, choices)?;
        Ok((Operands::new(TensorMap::BLANK, b, experts, sizes).gathering(&gathered), Some(gathered)))
    }
}

fn is_interleaved(stream: &Stream, layout: GateLayout) -> Result<bool> {
    match layout {
        GateLayout::Interleaved => Ok(true),
        GateLayout::Halves => Ok(false),
        other => Err(stream.unsupported(format_args!("the layout {}", other.name()))),
    }
}

pub(super) fn forward(hopper: &Hopper, stream: &Stream, call: &Gate<'_>) -> Result<bool> {
    let (experts, rows, inner) = (call.weights[0].shape()[0], call.y.shape()[0], call.y.shape()[1]);
    let width = tile_width(2 * inner);
    let hidden = call.hidden.get().map_or(Some(Matrix::default()), |hidden| Some(Lines::packs_of(hidden)?.matrix()));
    let (Some(x), [Some(gate), Some(up)], Some(y), Some(hidden)) = (
        Left::of(call.x, call.choices, experts, inner.div_ceil(width / 2)),
        call.weights.map(Lines::rows_of),
        Lines::packs_of(call.y.view()),
        hidden,
    ) else {
        return Ok(false);
    };
    let (activation, interleaved) = (activation_code(stream, call.activation)?, is_interleaved(stream, call.layout)?);
    let weights = [gate.map(hopper, width / 2)?, up.map(hopper, width / 2)?];
    let (operands, _gathered) = x.operands(hopper, stream, weights, [experts, rows, inner])?;
    let kernel = kernel!(
        "gemm/gemm_gate.cu",
        "gemm_gate",
        width,
        call.choices.is_some(),
        activation,
        interleaved,
        call.x.dtype()
    );
    let arguments = GateArguments { product: operands, y: y.matrix(), hidden, biases: call.biases.map(Bias::of) };
    launch(hopper, kernel, x.tiles, &arguments).map(|()| true)
}

pub(super) fn backward(hopper: &Hopper, stream: &Stream, call: &GateGradient<'_>) -> Result<bool> {
    let (experts, rows, inner) = (call.weight.shape()[0], call.activated.shape()[0], call.activated.shape()[1]);
    let (width, (choices, router_weights)) = (tile_width(inner), call.choices.unzip());
    let by_choice = [router_weights, call.drouter_weights.get(), choices.map(|choices| choices.places)];
    let (Some(dy), Some(weight), [Some(y), Some(hidden), Some(dhidden)], true) = (
        Left::of(call.dy, choices, experts, inner.div_ceil(width)),
        Lines::rows_of(call.weight),
        [call.activated.view(), call.hidden, call.dhidden.view()].map(Lines::packs_of),
        by_choice.iter().flatten().all(|view| view.is_contiguous()),
    ) else {
        return Ok(false);
    };
    let (activation, interleaved) = (activation_code(stream, call.activation)?, is_interleaved(stream, call.layout)?);
    let parts = match choices {
        Some(_) => Some([inner.div_ceil(64), rows]),
        None => call.dbias.as_ref().map(|_| [rows.div_ceil(16), 2 * inner]),
    };
    let parts = parts.map(|shape| Tensor::empty(stream, DType::F32, &shape)).transpose()?;
    let parts = parts.as_ref().map(Tensor::view);
    let (operands, gathered) = dy.operands(hopper, stream, [weight.map(hopper, 64)?; 2], [experts, rows, inner])?;
    let kernel = kernel!(
        GRADIENT_FILE,
        "gemm_gate_gradient",
        width,
        choices.is_some(),
        activation,
        interleaved,
        call.dy.dtype()
    );
    let [y, hidden, dhidden] = [y, hidden, dhidden].map(|lines| lines.matrix());
    let arguments = GateGradientArguments {
        product: operands,
        y,
        hidden,
        dhidden,
        router_weights: AnyFloats::of(&router_weights),
        parts: parts.pointer(),
    };
    launch(hopper, kernel, dy.tiles, &arguments)?;

    match (parts, gathered.zip(choices), call.drouter_weights.get(), call.dbias.get()) {
        (Some(parts), Some((gathered, choices)), Some(dweights), _) => {
            let end = gathered.groups.argument().offsets + (experts * size_of::<i64>()) as u64;
            sum_router_gradient(hopper, parts, choices.places, end, dweights)?;
        }
        // SAFETY: the parts are contiguous f32 scratch, and `dbias` is promised to be one such row.
        (Some(parts), None, _, Some(dbias)) => unsafe { sum_rows(&hopper.gpu, stream, parts, dbias, Write::Set)? },
        _ => {}
    }
    Ok(true)
}

fn sum_router_gradient(hopper: &Hopper, parts: View<'_>, places: View<'_>, end: u64, dweights: View<'_>) -> Result<()> {
    let (choices, count, dweights) = (places.len(), parts.shape()[0], AnyFloats::of(&dweights));
    let arguments =
        RouterGradientArguments { parts: parts.address(), places: Indices::of(&places), end, dweights, choices, count };
    hopper.launch(kernel!(GRADIENT_FILE, "sum_router_gradient"), choices.div_ceil(Kernel::THREADS), &arguments)
}
