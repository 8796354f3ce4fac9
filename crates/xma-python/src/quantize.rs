//! The rounding of float weights, which runs on the host and so has no declared pass.

use pyo3::prelude::*;
use xma::ops::CopyInto;
use xma::quantized::{Quantize, QuantizedTensor, TILE};

use crate::queue::{Queue, raised};
use crate::tensor::TorchTensor;

/// The format and the group that `mode` gives a matrix, and the shape of its tiles.
#[pyfunction]
pub fn quantized_layout(mode: &str, outputs: usize, inputs: usize) -> PyResult<(&'static str, usize, [usize; 3])> {
    let quantization = mode.parse::<Quantize>().map_err(raised)?.quantization(inputs);
    let bytes = quantization.tile_layout(inputs).map_err(raised)?.bytes;
    Ok((quantization.format.name(), quantization.group, [1, outputs.div_ceil(TILE), bytes]))
}

/// Rounds `weight` into `tiles`.
#[pyfunction]
pub fn quantize(py: Python<'_>, weight: &Bound<'_, PyAny>, tiles: &Bound<'_, PyAny>, mode: &str) -> PyResult<()> {
    Queue::with(tiles, "quantize", "tiles", |queue| {
        let weight = TorchTensor::read(weight, queue, "quantize", "weight")?;
        let mut tiles = TorchTensor::read(tiles, queue, "quantize", "tiles")?;
        queue.run(py, |stream| {
            let quantized = QuantizedTensor::quantize(stream, weight.input()?, mode.parse()?)?;
            CopyInto::new(quantized.view().tiles, tiles.output()?).run(stream)
        })
    })
}
