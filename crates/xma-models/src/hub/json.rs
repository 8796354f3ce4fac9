//! The JSON files of a checkpoint, with errors that name the file and the key.

use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value};

use crate::{Error, Result};

/// A text file, without the byte-order mark that some editors add.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let text = std::fs::read_to_string(path).map_err(Error::file("read", path))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

/// An object, in which a key that is `null` counts as absent.
pub(crate) struct Object {
    path: PathBuf,
    /// The keys above this object, each with a dot.
    prefix: String,
    entries: Map<String, Value>,
}

impl Object {
    pub fn read(path: &Path) -> Result<Self> {
        Self::parse(path, &read_text(path)?)
    }

    /// An empty object if there is no such file.
    pub fn read_optional(path: &Path) -> Result<Self> {
        if path.exists() { Self::read(path) } else { Self::parse(path, "{}") }
    }

    pub fn parse(path: &Path, text: &str) -> Result<Self> {
        let entries =
            serde_json::from_str(text).map_err(|cause| Error::model(path, format!("is not a JSON object: {cause}")))?;
        Ok(Self { path: path.to_owned(), prefix: String::new(), entries })
    }

    pub fn get(&self, key: &str) -> Option<&Value> {
        self.entries.get(key).filter(|value| !value.is_null())
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.entries.keys().map(String::as_str).filter(|key| self.get(key).is_some())
    }

    /// `why` completes a sentence that gives the key's value, or says that it has none.
    pub fn refuse(&self, key: &str, why: impl Display) -> Error {
        let found = self
            .get(key)
            .map_or(format!("no `{}{key}`", self.prefix), |value| format!("`{}{key}`: {value}", self.prefix));
        Error::model(&self.path, format!("has {found}; {why}"))
    }

    fn typed<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        read: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<Option<T>> {
        self.get(key)
            .map(|value| read(value).ok_or_else(|| self.refuse(key, format!("expected {expected}"))))
            .transpose()
    }

    /// Sizes are small enough that sums of products of two cannot overflow.
    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize> {
        const EXPECTED: &str = "a whole number from 1 to 2^28";
        let read = |value: &Value| value.as_u64().filter(|size| (1..=1 << 28).contains(size)).map(|size| size as usize);
        self.typed(key, EXPECTED, read)?.or(default).ok_or_else(|| self.refuse(key, format!("expected {EXPECTED}")))
    }

    pub fn positive(&self, key: &str, default: Option<f64>) -> Result<f64> {
        const EXPECTED: &str = "a number above 0";
        let read = |value: &Value| value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_normal());
        self.typed(key, EXPECTED, read)?.or(default).ok_or_else(|| self.refuse(key, format!("expected {EXPECTED}")))
    }

    /// False if absent.
    pub fn flag(&self, key: &str) -> Result<bool> {
        Ok(self.typed(key, "true or false", Value::as_bool)?.unwrap_or(false))
    }

    pub fn text(&self, key: &str) -> Result<Option<&str>> {
        self.typed(key, "a string", Value::as_str)
    }

    pub fn object(&self, key: &str) -> Result<Option<Self>> {
        let inner = |entries: &Map<_, _>| Self {
            path: self.path.clone(),
            prefix: format!("{}{key}.", self.prefix),
            entries: entries.clone(),
        };
        Ok(self.typed(key, "an object", Value::as_object)?.map(inner))
    }

    /// One token id, or a list.
    pub fn tokens(&self, key: &str) -> Result<Option<Vec<u32>>> {
        self.typed(key, "a token's id, or a list of them", |value| {
            let list = value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice);
            list.iter().map(|id| id.as_u64()?.try_into().ok()).collect()
        })
    }
}
