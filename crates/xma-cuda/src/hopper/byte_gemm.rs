//! Products of many rows with an 8-bit weight: kernels/project/byte_gemm.cu.

use xma_core::quantized::{BLOCK, TILE, WeightFormat};

use super::prelude::*;

use_kernel!("project/byte_gemm.cu": ByteGemmArguments, HALF_TILES);
use_kernel!("project/round_rows.cu": RoundRowsArguments);
use_kernel!("project/rounded_x.cuh": RoundedX, TOKEN_SCALES_BYTES, BYTE_TOKENS, ROUNDED_COLUMNS);

/// With fewer, products that unpack the weight are as fast, and do not round `x`.
const LEAST_ROWS: usize = 65;
const CLUSTER: usize = 2;

/// The weight, if the tensor cores can take its codes as they are, with one scale for each step.
pub(super) fn in_bytes(weight: Weight<'_>) -> Option<Quantized<'_>> {
    let Weight::Quantized(weight) = weight else { return None };
    let suits = [WeightFormat::Fp8, WeightFormat::Int8].contains(&weight.format)
        && (weight.group >= weight.inputs || weight.group.is_multiple_of(ROUNDED_COLUMNS))
        && weight.order.is_none()
        && weight.inputs < 1 << 24
        && weight.outputs < 1 << 22
        && weight.tiles.address().is_multiple_of(16);
    suits.then_some(weight)
}

pub(super) fn suits(ProjectForward { op, output, .. }: &ProjectForward<'_>) -> bool {
    let [rows, inputs] = [0, 1].map(|axis| op.x.shape()[axis]);
    let has_epilogue = match output {
        Projected::Plain { .. } => true,
        Projected::Gated { .. } => has_tiled_epilogue(output),
        // By a product and `split_heads`.
        _ => false,
    };
    let is_whole = |rounded: View<'_>| rounded.len() * rounded.dtype().size() == RoundedX::bytes(rows, inputs);
    op.quantize_x
        && rows >= LEAST_ROWS
        && has_epilogue
        && in_bytes(op.weight).is_some()
        && op.rounded_x.is_none_or(is_whole)
}

impl RoundedX {
    /// The codes come first, and then the scales of whole pairs of token tiles.
    fn code_bytes(tokens: usize, inputs: usize) -> usize {
        tokens * inputs.next_multiple_of(ROUNDED_COLUMNS)
    }

    fn bytes(tokens: usize, inputs: usize) -> usize {
        let scales = tokens.div_ceil(CLUSTER * BYTE_TOKENS) * CLUSTER * inputs.div_ceil(ROUNDED_COLUMNS);
        Self::code_bytes(tokens, inputs) + scales * TOKEN_SCALES_BYTES
    }

    fn allocate(stream: &Stream, tokens: usize, inputs: usize) -> Result<Tensor> {
        Tensor::empty(stream, DType::U8, &[Self::bytes(tokens, inputs)])
    }

    fn within(storage: View<'_>, tokens: usize, inputs: usize) -> Self {
        let codes = storage.address();
        Self { codes, scales: codes + Self::code_bytes(tokens, inputs) as u64, steps: inputs.div_ceil(ROUNDED_COLUMNS) }
    }
}

fn round_rows(
    hopper: &Hopper,
    stream: &Stream,
    op: &Project<'_>,
    project: ProjectArguments,
    format: usize,
) -> Result<Tensor> {
    let storage = RoundedX::allocate(stream, project.tokens, project.inputs)?;
    let rounded = RoundedX::within(storage.view(), project.tokens, project.inputs);
    let kernel = kernel!("project/round_rows.cu", "round_rows", format, op.x.dtype(), op.norm_weight.element());
    hopper.launch(kernel.with_regular(true), project.tokens, &RoundRowsArguments { project, rounded })?;
    Ok(storage)
}

/// With `down`, a gate's result is returned in the bytes that a product with that weight reads.
pub(super) fn run(
    hopper: &Hopper,
    stream: &Stream,
    ProjectForward { op, output, .. }: &ProjectForward<'_>,
    setup: ProjectSetup,
    down: Option<Quantized<'_>>,
) -> Result<Option<Tensor>> {
    let (Some(weight), Projected::Plain { y, .. } | Projected::Gated { y, .. }) = (in_bytes(op.weight), output) else {
        return Err(stream.unsupported("this product in bytes"));
    };
    let project @ ProjectArguments { tokens, inputs, outputs, .. } = setup.arguments;
    let (format, mut own) = (format_code(stream, weight.format)?, None);
    let storage = match op.rounded_x {
        Some(rounded) => rounded,
        None => own.insert(round_rows(hopper, stream, op, project, format)?).view(),
    };
    let x = RoundedX::within(storage, tokens, inputs);
    let gated = down.map(|_| RoundedX::allocate(stream, tokens, outputs / 2)).transpose()?;

    let (quantized, width) = (QuantizedWeight::new(&weight)?, x.steps * ROUNDED_COLUMNS);
    // A tile's codes are lines of 128 bytes, four for each block.
    let lines = Axis { size: TILE * BLOCK / 128 * quantized.blocks, stride: 128 };
    let tiles = Axis { size: quantized.tile_count, stride: quantized.bytes };
    let rows = Axis { size: tokens, stride: width };
    let arguments = ByteGemmArguments {
        weight_map: hopper.map_of_panels(quantized.tiles, 1, 128, [lines, tiles, Axis::NONE], [TILE, HALF_TILES])?,
        x_map: hopper.map(x.codes, 1, width, [rows, Axis::NONE, Axis::NONE], BYTE_TOKENS)?,
        project,
        weight: quantized,
        x,
        gated: gated.as_ref().map(|gated| RoundedX::within(gated.view(), tokens, outputs / 2)).unwrap_or_default(),
    };
    let x_is_grouped = weight.format == WeightFormat::Int8 || op.rounded_x.is_some();
    let next = down.map_or(Ok(format), |down| format_code(stream, down.format))?;
    let kernel = kernel!(
        "project/byte_gemm.cu",
        "byte_gemm",
        format,
        weight.group < inputs,
        x_is_grouped,
        setup.output,
        setup.activation,
        down.is_some(),
        next,
        y.dtype()
    );
    let kernel = kernel.with_regular(have_whole_packs([y.view()], 2)).with_threads(384).with_cluster(CLUSTER);
    let jobs = outputs.div_ceil(2 * HALF_TILES * TILE) * tokens.div_ceil(CLUSTER * BYTE_TOKENS);
    hopper.launch(kernel, jobs.min(hopper.gpu.limits().processors / CLUSTER), &arguments)?;
    Ok(gated)
}
