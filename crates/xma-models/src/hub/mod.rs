//! What a model's name stands for, and the files of a Hugging Face checkpoint.

#[cfg(feature = "hub")]
mod download;
pub(crate) mod json;
pub(crate) mod weight_files;

use std::path::{Path, PathBuf};

use crate::{Error, Result};

pub(crate) enum Located {
    /// A folder.
    Llama(PathBuf),
    /// A checkpoint file.
    Trained(PathBuf),
}

pub(crate) fn locate(model: &Path) -> Result<Located> {
    let trained = model.join("checkpoint.safetensors");
    match model.to_str().filter(|name| is_hub_name(name)) {
        _ if model.join("config.json").exists() => Ok(Located::Llama(model.to_owned())),
        _ if trained.exists() => Ok(Located::Trained(trained)),
        _ if model.is_dir() => Err(Error::model(model, "has neither config.json nor checkpoint.safetensors")),
        _ if model.exists() && model.with_file_name("config.json").exists() => {
            Err(Error::model(model, "is one file of a Hugging Face checkpoint: name its folder"))
        }
        _ if model.exists() => Ok(Located::Trained(model.to_owned())),
        // A mistyped path such as `runs/7` is not sent to the Hub.
        Some(name) if !model.parent().is_some_and(Path::is_dir) => download(name).map(Located::Llama),
        _ => Err(Error::model(model, "does not exist")),
    }
}

fn is_hub_name(name: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    name.split_once('/').is_some_and(|(owner, model)| is_part(owner) && is_part(model))
}

#[cfg(feature = "hub")]
use download::download;

#[cfg(not(feature = "hub"))]
fn download(name: &str) -> Result<PathBuf> {
    Err(Error::model(Path::new(name), "does not exist, and this build lacks the `hub` feature that would download it"))
}
