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

mod block;
mod checkpoint;
mod decode;
mod dropout;
mod error;
mod generate;
mod llama;
mod loss_log;
mod mixers;
mod model;
mod ranks;
mod sample;
mod settings;
mod step_graph;
#[cfg(test)]
mod tests;
mod text;
mod trainer;

pub use checkpoint::Checkpoint;
pub use decode::{BlockAllocator, BlockTable, Decoder, DecoderOptions, Sampling, SequenceId};
pub use error::{Error, Result};
pub use generate::{Continuation, Finish, GenerateOptions, Generated, Generator, Piece};
pub use llama::{Llama, LlamaConfig};
pub use mixers::{MixerKind, Mixers};
pub use model::Model;
pub use settings::{ModelSize, Preset, Settings};
pub use text::Text;
pub use trainer::Trainer;
