//! Prompts to tokens, and tokens to text.

mod characters;
mod chat;
mod vocabulary;

pub(crate) use vocabulary::Vocabulary;
