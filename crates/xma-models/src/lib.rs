//! Language models on an [`xma::Stream`]. A [`Generator`] continues texts with a Llama checkpoint or a trained [`Model`],
//! and a [`Decoder`] is its batch of sequences over a paged cache. A [`Trainer`] trains the byte-level [`Model`]:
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

mod architectures;
mod decode;
mod error;
mod files;
mod hub;
mod text;
mod train;

pub use architectures::byte_model::Model;
pub use architectures::byte_model::mixers::{MixerKind, Mixers};
pub use architectures::llama::{Llama, LlamaConfig};
pub use decode::generator::{Continuation, Finish, GenerateOptions, Generated, Generator, OpenOptions, Piece};
pub use decode::{BlockAllocator, BlockTable, Decoder, DecoderOptions, Sampling, SequenceId};
pub use error::{Error, Result};
pub use hub::Download;
pub use train::checkpoint::Checkpoint;
pub use train::settings::{ModelSize, Preset, Settings};
pub use train::text::Text;
pub use train::trainer::Trainer;

/// What the `xma` command needs, and users do not.
#[doc(hidden)]
pub mod internal {
    pub use crate::files::replace_file;
}
