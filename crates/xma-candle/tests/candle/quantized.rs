use candle_core::{DType, Result, Tensor};
use xma_candle::QuantizedWeight;
use xma_candle::ops::{Quantize, QuantizedLinear};

use crate::compare::compare;
use crate::support::{device, random, values, widened};

#[test]
fn quantized_linear() -> Result<()> {
    for &mode in Quantize::ALL {
        let floats = random(7, &[21, 96], &*device()?)?;
        let tiles = QuantizedWeight::quantize(&floats, mode)?.tiles().clone();
        let weight = QuantizedWeight::from_tiles(tiles, mode, [21, 96]).to_device(floats.device())?;
        let exact = widened(&weight.dequantize(DType::F32)?)?;
        assert!(values(&(&exact - widened(&floats)?)?)?.iter().all(|error| error.abs() < 0.2), "{mode:?}");
        let op = |t: &[Tensor]| QuantizedLinear::new(&t[0], weight.view()).bias(&t[1]);
        let plain = |t: &[Tensor]| Ok(vec![t[0].broadcast_matmul(&exact.t()?)?.broadcast_add(&t[1])?]);
        compare(&[&[2, 3, 96], &[21]], &|t| Ok(vec![xma_candle::quantized_linear(op(t))?]), &plain)?;
    }
    Ok(())
}

#[test]
fn errors_name_the_cause() -> Result<()> {
    let device = device()?;
    let ragged = QuantizedWeight::quantize(&random(0, &[4, 48], &device)?, Quantize::Int4);
    assert!(ragged.unwrap_err().to_string().contains("a multiple of 32"));
    let x = random(0, &[4, 64], &device)?;
    let tiles = QuantizedWeight::quantize(&x, Quantize::Int8)?.tiles().clone();
    for (tiles, mode) in [(tiles.to_dtype(DType::F32)?, Quantize::Int8), (tiles, Quantize::Fp8)] {
        let weight = QuantizedWeight::from_tiles(tiles, mode, [4, 64]);
        let error = xma_candle::quantized_linear(QuantizedLinear::new(&x, weight.view())).unwrap_err();
        assert!(error.to_string().contains("`tiles`"), "{error}");
    }
    Ok(())
}
