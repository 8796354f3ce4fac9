//! A continuation's text, a token at a time. A token may end within a character, and its text may depend on the tokens
//! before it, as a leading space does.

use super::vocabulary::Vocabulary;
use crate::Result;

/// What `clean_up_tokenization_spaces` takes the spaces out of, in order.
const UNTIDY: [&str; 10] = [" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're"];

pub(crate) struct Characters<'a> {
    vocabulary: &'a Vocabulary,
    /// The tokens of the latest text that was given out, and then those that are held back.
    tokens: Vec<u32>,
    shown: usize,
    /// If the text is tidied, the part that later tokens may still change.
    untidied: Option<String>,
}

impl<'a> Characters<'a> {
    pub fn new(vocabulary: &'a Vocabulary, prompt: &[u32], tidies: bool) -> Self {
        Self { vocabulary, tokens: prompt.to_vec(), shown: prompt.len(), untidied: tidies.then(String::new) }
    }

    /// The characters that `token` completes. At the end, an unfinished one becomes U+FFFD.
    pub fn push(&mut self, token: Option<u32>, is_last: bool) -> Result<String> {
        let text = self.decode(token, is_last)?;
        let Some(untidied) = &mut self.untidied else { return Ok(text) };
        *untidied += &text;
        if !is_last && untidied.chars().rev().take(3).any(|letter| letter == ' ') {
            return Ok(String::new());
        }
        Ok(UNTIDY.iter().fold(std::mem::take(untidied), |text, spaced| text.replace(spaced, spaced.trim())))
    }

    fn decode(&mut self, token: Option<u32>, is_last: bool) -> Result<String> {
        self.tokens.extend(token);
        let (before, all) =
            (self.vocabulary.decode(&self.tokens[..self.shown])?, self.vocabulary.decode(&self.tokens)?);
        if all == before || all.ends_with(char::REPLACEMENT_CHARACTER) && !is_last {
            return Ok(String::new());
        }
        // Some decoders replace a whole run of bytes if any of it is not UTF-8.
        let text = match all.strip_prefix(&before) {
            Some(added) => added.to_owned(),
            None => self.vocabulary.decode(&self.tokens[self.shown..])?,
        };
        self.tokens.drain(..self.shown);
        self.shown = self.tokens.len();
        Ok(text)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pieces(vocabulary: &Vocabulary, prompt: &[u32], tokens: &[u32]) -> Vec<String> {
        let mut characters = vocabulary.characters_after(prompt);
        tokens
            .iter()
            .enumerate()
            .map(|(at, &token)| characters.push(Some(token), at + 1 == tokens.len()).unwrap())
            .collect()
    }

    #[test]
    fn characters_come_whole() {
        let bytes = Vec::from_iter("é😀".bytes().chain([0xff, b'a', 0xc3]).map(u32::from));
        assert_eq!(pieces(&Vocabulary::Bytes, &[65], &bytes), ["", "é", "", "", "", "😀", "", "\u{fffd}a", "\u{fffd}"]);
    }

    /// The decoder of Llama 2, which drops the space that starts a text.
    #[test]
    fn spaces_survive_a_sentencepiece_decoder() {
        let tokenizer = r#"{"version": "1.0", "added_tokens": [{"id": 4, "content": "<s>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false}],
            "decoder": {"type": "Sequence", "decoders": [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
                {"type": "ByteFallback"}, {"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]},
            "model": {"type": "BPE", "vocab": {"▁a": 0, "▁b": 1, "<0xC3>": 2, "<0xA9>": 3, "<s>": 4}, "merges": []}}"#;
        let folder = tempfile::tempdir().unwrap();
        std::fs::write(folder.path().join("tokenizer.json"), tokenizer).unwrap();
        let vocabulary = Vocabulary::read(folder.path()).unwrap();
        assert_eq!(
            pieces(&vocabulary, &[0], &[1, 4, 0, 2, 3, 2, 3, 2]),
            [" b", "", " a", "", "é", "", "é", "\u{fffd}"]
        );
    }
}
