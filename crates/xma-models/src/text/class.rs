//! transformers' tokenizer classes. Most keep only the vocabulary, the merges and the post-processor of
//! `tokenizer.json`, and put their own pipeline around those.

use serde_json::{Value, json};

use super::settings::Settings;
use crate::Result;
use crate::hub::json::JsonFile;

const KEY: &str = "tokenizer_class";
const END_OF_TEXT: &str = "<|endoftext|>";
const QWEN2_WORDS: &str =
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+";

/// In a prompt, the last asks Code Llama to fill a gap.
pub(super) const INFILLING_TOKENS: [(&str, &str); 5] = [
    ("prefix_token", "▁<PRE>"),
    ("middle_token", "▁<MID>"),
    ("suffix_token", "▁<SUF>"),
    ("eot_token", "▁<EOT>"),
    ("fill_token", "<FILL_ME>"),
];

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Class {
    /// `tokenizer.json` as it stands.
    AsStored,
    Llama,
    CodeLlama,
    Gpt2,
    GptNeoX,
    Qwen2,
}

impl Class {
    /// `stored` is the text of `tokenizer.json`.
    pub fn choose(tokenizer_config: &JsonFile, config: &JsonFile, stored: &str) -> Result<Self> {
        let Some(file) = [tokenizer_config, config].into_iter().find(|file| file.is_set(KEY)) else {
            return Ok(Self::AsStored);
        };
        let name = file.field::<&str>(KEY)?.unwrap_or_default();
        Ok(match name.strip_suffix("Fast").unwrap_or(name) {
            // transformers does not know the last of these, which the first Llamas have.
            "PreTrainedTokenizer" | "TokenizersBackend" | "PythonBackend" | "BloomTokenizer" | "LLaMATokenizer" => {
                Self::AsStored
            }
            // Many byte-level tokenizers claim this class, whose pipeline would ruin them.
            "LlamaTokenizer" if stored.contains("\"ByteLevel\"") => Self::AsStored,
            "LlamaTokenizer" => Self::Llama,
            "CodeLlamaTokenizer" => Self::CodeLlama,
            "GPT2Tokenizer" => Self::Gpt2,
            "GPTNeoXTokenizer" => Self::GptNeoX,
            "Qwen2Tokenizer" => Self::Qwen2,
            _ => {
                let why = "that class is not implemented; PreTrainedTokenizerFast reads tokenizer.json as it stands";
                return Err(file.refuse(KEY, why));
            }
        })
    }

    /// The class's token for a key that no file mentions.
    pub fn default_token(self, key: &str) -> Option<&'static str> {
        match (self, key) {
            (Self::Llama | Self::CodeLlama, "bos_token") => Some("<s>"),
            (Self::Llama | Self::CodeLlama, "eos_token") => Some("</s>"),
            (Self::Llama | Self::CodeLlama, "unk_token") => Some("<unk>"),
            (Self::Gpt2 | Self::GptNeoX, "bos_token" | "eos_token" | "unk_token") => Some(END_OF_TEXT),
            (Self::GptNeoX, "pad_token") => Some("<|padding|>"),
            (Self::Qwen2, "eos_token" | "unk_token" | "pad_token") => Some(END_OF_TEXT),
            _ => None,
        }
    }

    /// The class's own tokenizer, in the format of `tokenizer.json`. It has no added tokens yet.
    pub fn rebuild(self, mut stored: Value, settings: &Settings, unknown: Option<&str>) -> Result<Value> {
        let (vocab, merges) = (stored["model"]["vocab"].take(), stored["model"]["merges"].take());
        let mut tokenizer = json!({ "model": { "type": "BPE" } });
        tokenizer["model"]["vocab"] = vocab;
        tokenizer["model"]["merges"] = if merges.is_null() { json!([]) } else { merges };
        tokenizer["post_processor"] = stored["post_processor"].take();
        let prefix_space = settings.flag("add_prefix_space")?;
        match self {
            Self::Llama | Self::CodeLlama => {
                let prefix_space = prefix_space.unwrap_or(true);
                // A legacy tokenizer also puts a space after each special token.
                let scheme = match settings.flag("legacy")? {
                    _ if !prefix_space => "never",
                    Some(true) if self == Self::Llama => "always",
                    _ => "first",
                };
                let mut decoders = vec![
                    json!({ "type": "Replace", "pattern": { "String": "▁" }, "content": " " }),
                    json!({ "type": "ByteFallback" }),
                    json!({ "type": "Fuse" }),
                ];
                if prefix_space || self == Self::CodeLlama {
                    decoders.push(json!({ "type": "Strip", "content": " ", "start": 1, "stop": 0 }));
                }
                tokenizer["model"]["byte_fallback"] = true.into();
                tokenizer["model"]["fuse_unk"] = true.into();
                tokenizer["model"]["unk_token"] = unknown.filter(|_| self == Self::CodeLlama).into();
                tokenizer["pre_tokenizer"] =
                    json!({ "type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": false });
                tokenizer["decoder"] = json!({ "type": "Sequence", "decoders": decoders });
            }
            _ => {
                let bytes = json!({
                    "type": "ByteLevel",
                    "add_prefix_space": prefix_space.unwrap_or(false),
                    "trim_offsets": true,
                    "use_regex": self != Self::Qwen2,
                });
                let words = json!({
                    "type": "Split",
                    "pattern": { "Regex": QWEN2_WORDS },
                    "behavior": "Isolated",
                    "invert": false,
                });
                tokenizer["normalizer"] = (self != Self::Gpt2).then(|| json!({ "type": "NFC" })).into();
                tokenizer["decoder"] = bytes.clone();
                tokenizer["pre_tokenizer"] = match self {
                    Self::Qwen2 => json!({ "type": "Sequence", "pretokenizers": [words, bytes] }),
                    _ => bytes,
                };
            }
        }
        Ok(tokenizer)
    }
}
