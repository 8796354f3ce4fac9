//! Trains a byte-level GRU language model, and then times its training step beside the same model in plain candle.
//!
//! ```sh
//! cargo run --release -p xma-candle --example train_gru
//! ```

mod model;
mod plain;

use std::time::{Duration, Instant};

use candle_core::{Device, IndexOp, Result, Tensor, Var};
use model::{Kernels, Model};

const TEXT: &[u8] = include_bytes!("model.rs");
const BATCH: usize = 16;
const LENGTH: usize = 128;
const STEPS: usize = 200;
const LEARNING_RATE: f64 = 0.5;
const ROUNDS: usize = 30;

/// `[BATCH, LENGTH + 1]` bytes of the text.
fn batch(step: usize, device: &Device) -> Result<Tensor> {
    let row = |row| TEXT.iter().cycle().skip((step * BATCH + row) * 7919 % TEXT.len()).take(LENGTH + 1);
    Tensor::from_iter((0..BATCH).flat_map(row).map(|&byte| u32::from(byte)), device)?.reshape((BATCH, LENGTH + 1))
}

fn main() -> Result<()> {
    let device = Device::cuda_if_available(0)?;
    let model = Model::new(&device)?;
    for step in 0..=STEPS {
        let loss = model.step(&batch(step, &device)?, Kernels::Xma, LEARNING_RATE)?;
        if step % 50 == 0 {
            println!("step {step:3}: loss {loss:.3}");
        }
    }

    // The weights stay as they are, so the versions should agree on the loss.
    let bytes = batch(0, &device)?;
    let (plain, xma_gru) = (("plain candle", Kernels::Plain), ("XMA's GRU", Kernels::XmaGru));
    println!("\nA training step of {BATCH} × {LENGTH} tokens on {:?}, best of {ROUNDS}:", device.location());
    race(&[plain, xma_gru, ("XMA's GRU, norm and loss", Kernels::Xma)], |kernels| model.step(&bytes, kernels, 0.0))?;

    let [x, forget_x, reset_x] = model.embed(&bytes.narrow(1, 0, LENGTH)?)?.map(|x| Var::from_tensor(&x));
    let (x, forget_x, reset_x) = (x?, forget_x?, reset_x?);
    println!("\nThe GRU alone, forward and backward:");
    race(&[plain, xma_gru], |kernels| {
        let y = model.gru([&x, &forget_x, &reset_x], kernels)?;
        y.backward()?;
        y.i((0, LENGTH - 1, 0, 0))?.to_scalar()
    })
}

/// The versions take turns, so that other work on the machine slows them alike.
fn race(versions: &[(&str, Kernels)], work: impl Fn(Kernels) -> Result<f32>) -> Result<()> {
    let mut best = vec![(Duration::MAX, 0.0); versions.len()];
    for _ in 0..ROUNDS {
        for ((_, kernels), best) in versions.iter().zip(&mut best) {
            let start = Instant::now();
            let result = work(*kernels)?;
            *best = (best.0.min(start.elapsed()), result);
        }
    }
    for ((name, _), (time, result)) in versions.iter().zip(&best) {
        let (milliseconds, speed) = (time.as_secs_f64() * 1e3, best[0].0.div_duration_f64(*time));
        println!("{name:25} {milliseconds:7.1} ms {speed:5.1} ×   gives {result:.5}");
    }
    Ok(())
}
