//! Text to tokens, and back.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};

use tokenizers::Tokenizer;

use super::characters::Characters;
use super::chat;
use crate::hub::json::read_text;
use crate::{Error, GenerateOptions, Result};

const FILE: &str = "tokenizer.json";

pub(crate) enum Vocabulary {
    Bytes,
    Tokenizer { tokenizer: Box<Tokenizer>, folder: PathBuf },
}

/// The tokenizers crate panics on some files that it does not expect.
fn attempt<T>(folder: &Path, failure: &str, call: impl FnOnce() -> tokenizers::Result<T>) -> Result<T> {
    let outcome = catch_unwind(AssertUnwindSafe(call)).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(message.unwrap_or("the tokenizers library failed").into())
    });
    outcome.map_err(|cause| Error::model(&folder.join(FILE), format!("{failure}: {cause}")))
}

impl Vocabulary {
    pub fn read(folder: &Path) -> Result<Self> {
        let text = read_text(&folder.join(FILE))?;
        let tokenizer = attempt(folder, "is not a tokenizer", || {
            // Bad JSON is among those files, and is common enough to be refused without the noise of a panic.
            serde_json::from_str::<serde::de::IgnoredAny>(&text)?;
            let mut tokenizer: Tokenizer = text.parse()?;
            // Either would change a prompt without a word.
            tokenizer.with_padding(None).with_truncation(None)?;
            Ok(tokenizer)
        })?;
        Ok(Self::Tokenizer { tokenizer: tokenizer.into(), folder: folder.to_owned() })
    }

    pub fn encode(&self, prompt: &str, options: &GenerateOptions) -> Result<Vec<u32>> {
        let Self::Tokenizer { tokenizer, folder } = self else {
            Error::unless(!options.chat, "chat", "on", "it off: a model of `xma train` has no chat template")?;
            return Ok(prompt.bytes().map(u32::from).collect());
        };
        let text = if options.chat { &chat::render(folder, options.system.as_deref(), prompt)? } else { prompt };
        // A template writes its own special tokens.
        let encoding = attempt(folder, "cannot encode the prompt", || tokenizer.encode_fast(text, !options.chat))?;
        Ok(encoding.get_ids().to_vec())
    }

    pub fn decode(&self, tokens: &[u32]) -> Result<String> {
        match self {
            Self::Bytes => Ok(String::from_utf8_lossy(&Vec::from_iter(tokens.iter().map(|&token| token as u8))).into()),
            Self::Tokenizer { tokenizer, folder } => {
                attempt(folder, "cannot decode", || tokenizer.decode(tokens, true))
            }
        }
    }

    pub fn characters_after(&self, prompt: &[u32]) -> Characters<'_> {
        Characters::new(self, prompt)
    }
}
