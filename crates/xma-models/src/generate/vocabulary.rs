//! Text to tokens, and back.

use std::path::{Path, PathBuf};

use tokenizers::Tokenizer;

use super::characters::Characters;
use super::{GenerateOptions, chat};
use crate::llama::json::read_text;
use crate::{Error, Result};

const FILE: &str = "tokenizer.json";

pub(super) enum Vocabulary {
    Bytes,
    Tokenizer { tokenizer: Box<Tokenizer>, folder: PathBuf },
}

fn failure(folder: &Path, what: &str) -> impl FnOnce(tokenizers::Error) -> Error {
    move |cause| Error::model(&folder.join(FILE), format!("{what}: {cause}"))
}

impl Vocabulary {
    pub fn read(folder: &Path) -> Result<Self> {
        let mut tokenizer: Tokenizer =
            read_text(&folder.join(FILE))?.parse().map_err(failure(folder, "is not a tokenizer"))?;
        // Either would change a prompt without a word.
        tokenizer.with_padding(None).with_truncation(None).map_err(failure(folder, "is not a tokenizer"))?;
        Ok(Self::Tokenizer { tokenizer: tokenizer.into(), folder: folder.to_owned() })
    }

    pub fn encode(&self, prompt: &str, options: &GenerateOptions) -> Result<Vec<u32>> {
        let Self::Tokenizer { tokenizer, folder } = self else {
            Error::unless(!options.chat, "chat", "on", "it off: a model of `xma train` has no chat template")?;
            return Ok(prompt.bytes().map(u32::from).collect());
        };
        let text = if options.chat { &chat::render(folder, options.system.as_deref(), prompt)? } else { prompt };
        // A template writes its own special tokens.
        let encoding =
            tokenizer.encode_fast(text, !options.chat).map_err(failure(folder, "cannot encode the prompt"))?;
        Ok(encoding.get_ids().to_vec())
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        match self {
            Self::Bytes => Ok(String::from_utf8_lossy(&Vec::from_iter(tokens.iter().map(|&token| token as u8))).into()),
            Self::Tokenizer { tokenizer, folder } => {
                tokenizer.decode(tokens, true).map_err(failure(folder, "cannot decode"))
            }
        }
    }

    pub fn characters_after(&self, prompt: &[u32]) -> Characters<'_> {
        Characters::new(self, prompt)
    }
}
