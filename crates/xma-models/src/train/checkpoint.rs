//! The checkpoint file: safetensors with f32 tensors, a JSON header in its metadata, and a checksum of both.

use std::collections::{BTreeMap, HashMap};
use std::fmt::Display;
use std::fs;
use std::path::{Path, PathBuf};

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use sha2::{Digest, Sha256};
use xma::{DType, Stream, Tensor};

use crate::files::replace_file;
use crate::{Error, Result, Settings, Text};

/// Rises when the layout or the model changes. Earlier versions must still open: see the files in `checkpoints/`.
pub(crate) const VERSION: u64 = 2;
/// The only metadata key. Several would be written in no fixed order.
const HEADER_KEY: &str = "xma";
const CHECKSUM: &str = "sha256";

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Header {
    version: u64,
    step: usize,
    settings: Settings,
    text_bytes: usize,
    text_sha256: String,
}

impl Header {
    pub fn new(text: &Text, settings: Settings, step: usize) -> Self {
        let text_bytes = text.training().len() + text.held_out().len();
        Self { version: VERSION, step, settings, text_bytes, text_sha256: text.sha256().to_owned() }
    }
}

/// Each tensor's shape and little-endian f32 values, by name.
type Tensors = BTreeMap<String, (Vec<usize>, Vec<u8>)>;

fn checksum(header: &str, tensors: &Tensors) -> Vec<u8> {
    let mut hasher = Sha256::new_with_prefix(header);
    for (name, (shape, bytes)) in tensors {
        hasher.update(name);
        shape.iter().for_each(|&size| hasher.update((size as u64).to_le_bytes()));
        hasher.update(bytes);
    }
    hasher.finalize().to_vec()
}

pub(crate) fn write(path: &Path, header: &Header, tensors: Vec<(String, Vec<usize>, Vec<f32>)>) -> Result<()> {
    let little_endian = |values: Vec<f32>| values.into_iter().flat_map(f32::to_le_bytes).collect();
    let tensors = tensors.into_iter().map(|(name, shape, values)| (name, (shape, little_endian(values)))).collect();
    let bytes = encode(header, &tensors).map_err(std::io::Error::other);
    replace_file(path, &[&bytes.map_err(Error::file("write", path))?])
}

fn encode(header: &Header, tensors: &Tensors) -> Result<Vec<u8>, safetensors::SafeTensorError> {
    let header = serde_json::to_string(header)?;
    let checksum = checksum(&header, tensors);
    let mut views = vec![(CHECKSUM, TensorView::new(Dtype::U8, vec![checksum.len()], &checksum)?)];
    for (name, (shape, bytes)) in tensors {
        views.push((name, TensorView::new(Dtype::F32, shape.clone(), bytes)?));
    }
    safetensors::serialize(views, Some(HashMap::from([(HEADER_KEY.to_owned(), header)])))
}

/// A saved run that has been read and found intact.
pub struct Checkpoint {
    path: PathBuf,
    header: Header,
    tensors: Tensors,
}

fn damaged(cause: impl Display) -> String {
    format!("is damaged: {cause}")
}

fn decode(file: &[u8]) -> Result<(Header, Tensors), String> {
    let unreadable = |cause| damaged(format_args!("it is not a whole safetensors file ({cause})"));
    let (_, metadata) = SafeTensors::read_metadata(file).map_err(unreadable)?;
    let header = metadata.metadata().as_ref().and_then(|entries| entries.get(HEADER_KEY));
    let header = header.ok_or("has no XMA header: it is damaged, or another program wrote it")?;
    let version = &serde_json::from_str::<Value>(header).map_err(damaged)?["version"];
    if version != VERSION {
        return Err(format!("has format version {version}; this build reads version {VERSION}"));
    }
    let (mut tensors, mut recorded) = (Tensors::new(), None);
    for (name, tensor) in SafeTensors::deserialize(file).map_err(unreadable)?.iter() {
        match (name, tensor.dtype()) {
            (CHECKSUM, Dtype::U8) => recorded = Some(tensor.data().to_vec()),
            (_, Dtype::F32) => drop(tensors.insert(name.to_owned(), (tensor.shape().to_vec(), tensor.data().to_vec()))),
            (_, dtype) => return Err(damaged(format_args!("`{name}` has dtype {dtype}"))),
        }
    }
    if recorded != Some(checksum(header, &tensors)) {
        return Err(damaged("its contents do not match their checksum"));
    }
    Ok((serde_json::from_str(header).map_err(damaged)?, tensors))
}

impl Checkpoint {
    /// Reads a file, and refuses one that is damaged or of another format version.
    pub fn read(path: &Path) -> Result<Self> {
        let file = fs::read(path).map_err(Error::file("read", path))?;
        let (header, tensors) =
            decode(&file).map_err(|problem| Error::Checkpoint { path: path.to_owned(), problem })?;
        Ok(Self { path: path.to_owned(), header, tensors })
    }

    /// The run's settings.
    pub fn settings(&self) -> &Settings {
        &self.header.settings
    }

    /// The steps that had been taken.
    pub fn step(&self) -> usize {
        self.header.step
    }

    /// Whether the run was trained on this text.
    pub fn is_of(&self, text: &Text) -> bool {
        self.header.text_sha256 == text.sha256()
    }

    fn refuse(&self, problem: String) -> Error {
        Error::Checkpoint { path: self.path.clone(), problem }
    }

    pub(crate) fn check_same_run(&self, text: &Text, settings: &Settings) -> Result<()> {
        let (saved, given) = (&self.header, Header::new(text, *settings, self.step()));
        if !self.is_of(text) {
            let describe = |header: &Header| format!("{} bytes, SHA-256 {:.12}", header.text_bytes, header.text_sha256);
            let (saved, given, name) = (describe(saved), describe(&given), text.name());
            return Err(self.refuse(format!("was trained on another text ({saved}) than {name} ({given})")));
        }
        if saved.settings != *settings {
            let changes = differences("", &serde_json::json!(saved.settings), &serde_json::json!(settings));
            return Err(self.refuse(format!("was trained with other settings: {}", changes.join("; "))));
        }
        Ok(())
    }

    pub(crate) fn bytes(&self, name: &str, shape: &[usize]) -> Result<&[u8]> {
        let found = self.tensors.get(name).filter(|(saved, _)| saved == shape).map(|(_, bytes)| &bytes[..]);
        found.ok_or_else(|| self.refuse(damaged(format_args!("it has no `{name}` of shape {shape:?}"))))
    }

    pub(crate) fn tensor(&self, stream: &Stream, name: &str, shape: &[usize]) -> Result<Tensor> {
        Ok(Tensor::from_bytes(stream, DType::F32, shape, self.bytes(name, shape)?)?)
    }
}

fn differences(name: &str, saved: &Value, given: &Value) -> Vec<String> {
    // Shares are f32, whose widened digits would only confuse.
    let show = |value: &Value| match value.as_f64() {
        Some(number) if value.is_f64() && f64::from(number as f32) == number => (number as f32).to_string(),
        _ => value.to_string(),
    };
    match saved.as_object() {
        Some(fields) => fields.iter().flat_map(|(name, saved)| differences(name, saved, &given[name])).collect(),
        None if saved == given => Vec::new(),
        None => vec![format!("`{name}` was {}, not {}", show(saved), show(given))],
    }
}

impl std::fmt::Debug for Checkpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "Checkpoint({}, step {})", self.path.display(), self.step())
    }
}
