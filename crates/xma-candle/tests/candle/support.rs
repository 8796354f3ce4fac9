//! The device under test, inputs, and the measure of error.

use std::ops::Deref;
use std::sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};

use candle_core::{DType, Device, Result, Tensor};

/// A CUDA device has one report of bad values, which any thread may be given.
static REPORT: RwLock<()> = RwLock::new(());

pub struct Held<Guard>(Device, Guard);

impl<Guard> Deref for Held<Guard> {
    type Target = Device;

    fn deref(&self) -> &Device {
        &self.0
    }
}

fn open() -> Result<Device> {
    if cfg!(feature = "cuda") { Device::new_cuda(0) } else { Ok(Device::Cpu) }
}

pub fn device() -> Result<Held<RwLockReadGuard<'static, ()>>> {
    let guard = REPORT.read().unwrap_or_else(PoisonError::into_inner);
    Ok(Held(open()?, guard))
}

/// For tests that pass bad labels or offsets, or that other tests' work would disturb.
pub fn device_alone() -> Result<Held<RwLockWriteGuard<'static, ()>>> {
    let guard = REPORT.write().unwrap_or_else(PoisonError::into_inner);
    Ok(Held(open()?, guard))
}

/// f32 values from -1 to 1. candle cannot seed its generator on the CPU.
pub fn random(seed: usize, shape: &[usize], device: &Device) -> Result<Tensor> {
    let mut state = seed as u64;
    let next = |_| {
        state = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (state ^ (state >> 31)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 29)).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed >> 40) as f32 / (1 << 23) as f32 - 1.0
    };
    Tensor::from_vec((0..shape.iter().product()).map(next).collect(), shape, device)
}

/// An exact copy in f64 on the CPU, outside any graph.
pub fn widened(tensor: &Tensor) -> Result<Tensor> {
    tensor.detach().to_device(&Device::Cpu)?.to_dtype(DType::F64)
}

pub fn values(tensor: &Tensor) -> Result<Vec<f64>> {
    widened(tensor)?.flatten_all()?.to_vec1()
}

/// Holds ‖given − expected‖ / ‖expected‖ to the library's bound for inputs of `dtype`.
pub fn assert_close(what: &str, given: &Tensor, expected: &Tensor, dtype: DType) -> Result<()> {
    assert_eq!(given.dims(), expected.dims(), "{what}");
    let bound = match dtype {
        DType::F16 => 3e-3,
        DType::BF16 => 2e-2,
        _ => 2e-5,
    };
    let (given, expected) = (values(given)?, values(expected)?);
    let error = given.iter().zip(&expected).map(|(a, b)| (a - b).powi(2)).sum::<f64>().sqrt();
    let norm = expected.iter().map(|b| b * b).sum::<f64>().sqrt();
    assert!(error <= bound * norm, "{what}: an error of {error:e} on a norm of {norm:e}");
    Ok(())
}
