//! Language models on an [`xma::Stream`]. A [`Generator`] continues texts with a [`LanguageModel`], and a [`Decoder`] is its
//! batch of sequences. A [`Trainer`] trains the byte-level [`Model`]:
//!
//! ```
//! use xma_models::{Preset, Text, Trainer};
//!
//! # fn main() -> xma_models::Result<()> {
//! let stream = xma::open("auto")?;
//! let text = Text::new("a rhyme", "the rain in Spain stays mainly in the plain. ".repeat(20).into_bytes())?;
//! let mut settings = Preset::Tiny.settings(stream.device());
//! (settings.batch, settings.steps) = (2, 10);
//!
//! let mut trainer = Trainer::new(&stream, text, settings)?;
//! let before = trainer.validation_loss()?;
//! while !trainer.is_finished() {
//!     trainer.step()?;
//! }
//! assert!(trainer.validation_loss()? < before);
//! # Ok(())
//! # }
//! ```

#[cfg(all(doctest, feature = "hub"))]
#[doc = include_str!("../../../docs/decoding.md")]
mod decoding_page {}

mod architectures;
mod decode;
mod error;
mod files;
mod gguf;
mod hub;
mod model;
#[cfg(test)]
mod tests;
mod text;
mod train;

pub use decode::generator::{Continuation, Finish, GenerateOptions, Generated, Generator, OpenOptions, Piece};
pub use decode::perplexity::{Perplexity, PerplexityOptions};
pub use decode::{BlockAllocator, BlockTable, Decoder, DecoderOptions, Sampling, SequenceId};
pub use error::{Error, Result};
pub use hub::Download;
pub use model::description::ModelConfig;
pub use model::{LanguageModel, Llama};
pub use text::Conversation;
pub use train::checkpoint::Checkpoint;
pub use train::model::Model;
pub use train::model::mixers::{MixerKind, Mixers};
pub use train::settings::{ModelSize, Preset, Settings};
pub use train::text::Text;
pub use train::trainer::Trainer;

/// What the `xma` command needs, and users do not.
#[doc(hidden)]
pub mod internal {
    pub use crate::files::replace_file;
}
