//! Decodes lists of token ids greedily, and prints a line of JSON for each choice, with its logits.
//!
//! `cargo run --example logits --features xma/cuda -- FOLDER DEVICE DTYPE graph|plain STEPS 5,9,2 [7,1 ...]`

use xma_models::{Decoder, DecoderOptions, Llama};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [folder, device, dtype, launches, steps, prompts @ ..] = &arguments[..] else {
        return Err("expected FOLDER DEVICE DTYPE graph|plain STEPS IDS...".into());
    };
    let model = Llama::load(&xma::open(device)?, folder.as_ref(), Some(dtype.parse()?))?;
    let mut options = DecoderOptions::new(prompts.len(), model.config().context());
    options.graphs = launches == "graph";
    let (mut decoder, mut ids) = (Decoder::new(&model, options)?, Vec::new());
    for prompt in prompts {
        ids.push(decoder.add(&prompt.split(',').map(str::parse).collect::<Result<Vec<_>, _>>()?)?);
    }
    for _ in 0..steps.parse()? {
        for (row, (id, token)) in decoder.step()?.into_iter().enumerate() {
            let (prompt, logits) = (ids.iter().position(|&known| known == id), decoder.logits()?.select(0, row)?);
            println!("{}", serde_json::json!({ "prompt": prompt, "token": token, "logits": logits.to_f32_vec()? }));
        }
    }
    Ok(())
}
