//! The first program of docs/decoding.md. It downloads 270 MB.

use std::ops::ControlFlow;
use xma_models::{GenerateOptions, Generator};

fn main() -> xma_models::Result<()> {
    let generator = Generator::open(&xma::open("auto")?, "HuggingFaceTB/SmolLM2-135M-Instruct", None)?;
    let mut options = GenerateOptions::default();
    options.max_tokens = 20;
    generator.generate(&["Once upon a time"], &options, |piece| {
        print!("{}", piece.text);
        ControlFlow::Continue(())
    })?;
    Ok(())
}
