//! Elements as bytes and as f64.

use xma_core::{DType, bf16, f8e4m3, f16};

/// Bytes that are NaN in every float dtype and -1 in every index dtype.
pub(crate) const POISON: u8 = 0xFF;
/// Bytes around memory that is written. Finite, since adding to NaN could leave its bits as they were.
pub(crate) const GUARD: u8 = 0x4B;

pub(crate) fn encode(dtype: DType, value: f64, bytes: &mut [u8]) {
    match dtype {
        DType::F32 => bytes.copy_from_slice(&(value as f32).to_le_bytes()),
        DType::F16 => bytes.copy_from_slice(&f16::from_f32(value as f32).to_le_bytes()),
        DType::BF16 => bytes.copy_from_slice(&bf16::from_f32(value as f32).to_le_bytes()),
        DType::F8E4M3 => bytes[0] = f8e4m3::from_f32(value as f32).to_bits(),
        _ => bytes.copy_from_slice(&(value as i64).to_le_bytes()[..dtype.size()]),
    }
}

pub(crate) fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    match (dtype, bytes) {
        (DType::F32, &[a, b, c, d]) => f32::from_le_bytes([a, b, c, d]).into(),
        (DType::F16, &[a, b]) => f16::from_le_bytes([a, b]).to_f64(),
        (DType::BF16, &[a, b]) => bf16::from_le_bytes([a, b]).to_f64(),
        (DType::I32, &[a, b, c, d]) => i32::from_le_bytes([a, b, c, d]).into(),
        (DType::I64, &[a, b, c, d, e, f, g, h]) => i64::from_le_bytes([a, b, c, d, e, f, g, h]) as f64,
        (DType::U8, &[byte]) => byte.into(),
        (DType::F8E4M3, &[byte]) => f8e4m3::from_bits(byte).to_f32().into(),
        _ => panic!("{} bytes are not one {dtype}", bytes.len()),
    }
}

pub(crate) fn decode_all(dtype: DType, bytes: &[u8]) -> Vec<f64> {
    bytes.chunks(dtype.size()).map(|element| decode(dtype, element)).collect()
}

/// The nearest value that `dtype` holds.
pub(crate) fn rounded(dtype: DType, value: f64) -> f64 {
    let bytes = &mut [0; 8][..dtype.size()];
    encode(dtype, value, bytes);
    decode(dtype, bytes)
}
