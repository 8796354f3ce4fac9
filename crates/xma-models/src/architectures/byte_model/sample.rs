use xma::layers::Random;

use crate::{Error, Model, Result};

impl Model {
    /// Draws `len` bytes that continue `prompt`. A temperature below 1 favours the likelier bytes.
    pub fn sample(&self, prompt: &[u8], len: usize, temperature: f32, seed: u64) -> Result<Vec<u8>> {
        Error::unless(!prompt.is_empty(), "prompt", "empty", "at least one byte")?;
        Error::unless(
            temperature > 0.0 && temperature.is_finite(),
            "temperature",
            temperature,
            "a finite number above 0",
        )?;
        let (mut random, mut state, mut text) = (Random::new(seed), Vec::new(), prompt.to_vec());
        for drawn in 0..len {
            let unread = self.reach().unwrap_or(if drawn == 0 { prompt.len() } else { 1 });
            let unread = &text[text.len().saturating_sub(unread)..];
            text.push(draw(&self.next_logits(unread, &mut state)?, temperature, &mut random));
        }
        Ok(text.split_off(prompt.len()))
    }
}

/// The largest logit after Gumbel noise is a draw from the softmax.
fn draw(logits: &[f32], temperature: f32, random: &mut Random) -> u8 {
    let noisy = logits.iter().map(|logit| logit - temperature * (-random.uniform().ln()).ln());
    (0..=u8::MAX).zip(noisy).max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(byte, _)| byte)
}
