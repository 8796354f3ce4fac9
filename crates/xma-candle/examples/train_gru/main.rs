//! Trains a byte-level GRU language model, and then times its training step beside the same model in plain candle.
//!
//! ```sh
//! cargo run --release -p xma-candle --example train_gru
//! ```

mod model;
mod plain;

use std::time::{Duration, Instant};

use candle_core::{Device, Result, Tensor};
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

    // The weights stay as they are, so every version should find the same loss.
    let versions =
        [("plain candle", Kernels::Plain), ("XMA's GRU", Kernels::XmaGru), ("XMA's GRU, norm and loss", Kernels::Xma)];
    let (bytes, mut best) = (batch(0, &device)?, [(Duration::MAX, 0.0); 3]);
    for _ in 0..ROUNDS {
        for ((_, kernels), best) in versions.iter().zip(&mut best) {
            let start = Instant::now();
            let loss = model.step(&bytes, *kernels, 0.0)?;
            *best = (best.0.min(start.elapsed()), loss);
        }
    }
    println!("\nA step of {BATCH} × {LENGTH} tokens on {:?}, best of {ROUNDS}:", device.location());
    for ((name, _), (time, loss)) in versions.iter().zip(best) {
        let (milliseconds, speed) = (time.as_secs_f64() * 1e3, best[0].0.div_duration_f64(time));
        println!("{name:25} {milliseconds:7.1} ms {speed:5.1} ×   loss {loss:.5}");
    }
    Ok(())
}
