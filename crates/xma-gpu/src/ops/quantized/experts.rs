//! A few tokens through quantised experts. Each choice of an expert is a product with one row.

use xma_core::quantized::TILE;

use super::vector::{ChoicesArguments, RESIDENT_BLOCKS, VectorPart, has_whole_blocks, threads_and_kept};
use super::{QuantizedWeight, format_code};
use crate::ops::attention::append_kv::have_whole_packs;
use crate::ops::basic::project::{GATED, PLAIN, Setup, is_small};
use crate::ops::gate::activation::activation_code;
use crate::ops::moe::moe_step::are_few;
use crate::ops::prelude::*;

use_kernel!("quantized/add_choices.cu": AddChoicesArguments);

/// Row `i` of `y` comes from expert `experts[i]`. Neighbouring choices share a row of `x`.
fn multiply(
    gpu: &Gpu,
    stream: &Stream,
    [x, experts, y]: [View<'_>; 3],
    weight: Quantized<'_>,
    activation: Option<usize>,
) -> Result<()> {
    let project = Setup::plain(&Project::new(x, weight), weight.outputs, y, Write::Set).arguments;
    let (threads, kept) = threads_and_kept(gpu, weight.inputs, 1);
    let slots = RESIDENT_BLOCKS * gpu.limits.processors * (Kernel::THREADS / threads);
    let items = weight.outputs.div_ceil(2 * TILE);
    let blocks = (slots / experts.len()).clamp(1, items);
    let arguments = ChoicesArguments {
        project,
        part: VectorPart { weight: QuantizedWeight::new(&weight)?, first_row: 0, items, blocks },
        experts: experts.address(),
        choices: experts.len(),
        sharing: experts.len() / x.shape()[0],
    };
    let (format, output) = (format_code(stream, weight.format)?, if activation.is_some() { GATED } else { PLAIN });
    let activation = activation.unwrap_or(0);
    let kernel = kernel!("quantized/vector.cu", "quantized_choices", format, kept, output, activation, x.dtype());
    let kernel = kernel.with_regular(true).with_threads(threads).with_resident_blocks(RESIDENT_BLOCKS);
    gpu.launch(kernel.overlapping(), blocks * experts.len(), &arguments)
}

/// Returns false if the tokens should be sorted instead.
pub fn launch(
    gpu: &Gpu,
    stream: &Stream,
    RoutedStep { moe, experts, weights, y, .. }: &RoutedStep<'_, QuantizedMoeStep<'_>>,
) -> Result<bool> {
    let (Weight::Quantized(up), Weight::Quantized(down)) = (moe.up, moe.down) else { return Ok(false) };
    let (tokens, width) = (y.shape()[0], y.shape()[1]);
    let suits = are_few(tokens, moe.top_k, moe.gate.shape()[0])
        && moe.glu == GateLayout::Halves
        && moe.x.dtype() != DType::F32
        && has_whole_blocks([moe.x])
        && is_small(&[up.outputs, width, experts.len()])
        && [up.tiles, down.tiles].iter().all(|tiles| tiles.is_contiguous() && have_whole_packs([*tiles], 16));
    if !suits {
        return Ok(false);
    }
    let hidden = Tensor::empty(stream, moe.x.dtype(), &[experts.len(), down.inputs])?;
    let products = Tensor::empty(stream, DType::F32, &[experts.len(), width])?;
    multiply(gpu, stream, [moe.x, *experts, hidden.view()], up, Some(activation_code(stream, moe.activation)?))?;
    multiply(gpu, stream, [hidden.view(), *experts, products.view()], down, None)?;
    let arguments = AddChoicesArguments {
        products: products.view().address(),
        weights: weights.address(),
        y: Rows::of(&y.view()),
        tokens,
        top_k: moe.top_k,
        width,
    };
    let kernel = kernel!("quantized/add_choices.cu", "add_choices", y.dtype()).overlapping();
    gpu.launch(kernel, (tokens * width).div_ceil(Kernel::THREADS), &arguments).map(|()| true)
}
