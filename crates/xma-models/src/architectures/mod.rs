//! The networks: Llama, for inference, and the byte-level model that `xma train` trains.

pub(crate) mod byte_model;
pub(crate) mod llama;
