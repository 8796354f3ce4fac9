//! Greedy steps of a model, by the host's clock: each uploads its inputs and waits for its tokens.

use std::time::{Duration, Instant};

use xma::layers::Random;
use xma::{DType, Stream};
use xma_models::{Decoder, DecoderOptions, Llama, LlamaConfig};

use super::{CopyRate, DecodeFlags};
use crate::{Result, print};

const LLAMA_1B: &str = r#"{
    "model_type": "llama", "vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192,
    "num_hidden_layers": 16, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": true,
    "max_position_embeddings": 131072, "rms_norm_eps": 1e-5, "rope_theta": 500000
}"#;

pub fn run(stream: &Stream, flags: &DecodeFlags, copy: CopyRate) -> Result<()> {
    let (name, config) = match &flags.config {
        Some(path) => (path.display().to_string(), LlamaConfig::read(path)?),
        None => ("Llama-3.2-1B".to_owned(), LlamaConfig::parse(LLAMA_1B)?),
    };
    let model = Llama::random(stream, config, DType::BF16)?;
    let (DecodeFlags { prompt_tokens, steps, .. }, bytes) = (flags, model.bytes_per_token());
    print(format_args!(
        "\nthe shape of {name} in bf16: {:.3} GB of weights a step, {steps} steps after {prompt_tokens} tokens",
        bytes as f64 / 1e9
    ))?;
    for &batch in &flags.batch {
        for (graphs, how) in [(true, "graph"), (false, "plain launches")] {
            let time = step_time(&model, flags, batch as usize, graphs)?;
            let (microseconds, rate) = (time.as_secs_f64() * 1e6, f64::from(batch) / time.as_secs_f64());
            print(format_args!(
                "  batch {batch:<4} {how:14} {microseconds:9.1} us {rate:8.1} tokens/s {}",
                copy.compare(bytes, time)
            ))?;
        }
    }
    Ok(())
}

/// The mean over the steps, once an untimed one has compiled the kernels and recorded the graph.
fn step_time(model: &Llama, flags: &DecodeFlags, batch: usize, graphs: bool) -> Result<Duration> {
    let mut options = DecoderOptions::new(batch, (flags.prompt_tokens + flags.steps) as usize + 1);
    // All prompts end at the same step.
    (options.graphs, options.chunk) = (graphs, batch * flags.prompt_tokens as usize);
    let (mut decoder, mut random) = (Decoder::new(model, options)?, Random::new(3));
    for _ in 0..batch {
        decoder
            .add(&Vec::from_iter((0..flags.prompt_tokens).map(|_| random.below(model.config().vocabulary()) as u32)))?;
    }
    (0..2).try_for_each(|_| decoder.step().map(drop))?;
    let start = Instant::now();
    (0..flags.steps).try_for_each(|_| decoder.step().map(drop))?;
    Ok(start.elapsed() / flags.steps)
}
