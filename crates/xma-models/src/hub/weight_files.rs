//! A checkpoint's safetensors files. Tensors are read as they are needed, so the host never holds the whole model.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::path::{Component, Path, PathBuf};

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};
use xma::{DType, Stream, Tensor};

use crate::hub::json::Object;
use crate::{Error, Result};

pub(crate) const SINGLE: &str = "model.safetensors";
pub(crate) const INDEX: &str = "model.safetensors.index.json";
/// The format's own limit.
const LONGEST_HEADER: u64 = 100_000_000;

struct Entry {
    path: PathBuf,
    /// Where the file's tensors start.
    base: u64,
    info: TensorInfo,
}

impl Entry {
    fn read(&self) -> Result<Vec<u8>> {
        let ((start, end), mut bytes) = (self.info.data_offsets, Vec::new());
        bytes.try_reserve_exact(end - start).map_err(|_| xma::Error::out_of_memory("host", end - start))?;
        let read = |mut file: File| {
            file.seek(SeekFrom::Start(self.base + start as u64))?;
            file.take((end - start) as u64).read_to_end(&mut bytes)
        };
        File::open(&self.path).and_then(read).map_err(Error::file("read", &self.path))?;
        Ok(bytes)
    }
}

/// The tensors that have not been taken yet.
pub(crate) struct WeightFiles {
    folder: PathBuf,
    entries: BTreeMap<String, Entry>,
}

/// The files that an index names. Each is in the index's own folder.
pub(crate) fn shard_names(index: &Path) -> Result<BTreeSet<String>> {
    let index = Object::read(index)?;
    let map = index.object("weight_map")?.ok_or_else(|| index.refuse("weight_map", "expected each tensor's file"))?;
    let is_plain = |name: &&str| matches!(Vec::from_iter(Path::new(name).components())[..], [Component::Normal(_)]);
    let file_of =
        |key| map.text(key)?.filter(is_plain).ok_or_else(|| map.refuse(key, "expected a file's name, with no folder"));
    map.keys().map(|key| file_of(key).map(str::to_owned)).collect()
}

fn read_header(path: &Path) -> Result<(u64, Metadata)> {
    let mut file = File::open(path).map_err(Error::file("read", path))?;
    let (size, mut length) = (file.metadata().map_err(Error::file("read", path))?.len(), [0; 8]);
    let cut_short = |needed: u64| Error::model(path, format!("is truncated: it has {size} bytes of {needed} or more"));
    if size < 8 {
        return Err(cut_short(8));
    }
    file.read_exact(&mut length).map_err(Error::file("read", path))?;
    let base = match u64::from_le_bytes(length) {
        _ if length == *b"version " => {
            Err(Error::model(path, "is a Git LFS pointer, not the weights: run `git lfs pull`"))?
        }
        LONGEST_HEADER.. => Err(Error::model(path, "is not a safetensors file"))?,
        length if 8 + length > size => Err(cut_short(8 + length))?,
        length => 8 + length,
    };
    let mut header = vec![0; base as usize - 8];
    file.read_exact(&mut header).map_err(Error::file("read", path))?;
    let metadata: Metadata = serde_json::from_slice(&header)
        .map_err(|cause| Error::model(path, format!("has a damaged header: {cause}")))?;
    match base.saturating_add(metadata.data_len() as u64) {
        end if end > size => Err(cut_short(end)),
        end if end < size => {
            Err(Error::model(path, format!("is damaged: {} bytes follow its last tensor", size - end)))
        }
        _ => Ok((base, metadata)),
    }
}

impl WeightFiles {
    pub fn open(folder: &Path) -> Result<Self> {
        let names = match (folder.join(SINGLE).exists(), folder.join(INDEX).exists()) {
            (true, _) => BTreeSet::from([SINGLE.to_owned()]),
            (_, true) => shard_names(&folder.join(INDEX))?,
            _ => {
                return Err(Error::model(folder, format!("has neither {SINGLE} nor {INDEX}; no other format is read")));
            }
        };
        let mut entries = BTreeMap::new();
        for path in names.into_iter().map(|name| folder.join(name)) {
            let (base, metadata) = read_header(&path)?;
            for (name, info) in metadata.tensors() {
                if let Some(other) =
                    entries.insert(name.clone(), Entry { path: path.clone(), base, info: info.clone() })
                {
                    return Err(Error::model(&path, format!("has `{name}`, and so has {}", other.path.display())));
                }
            }
        }
        Ok(Self { folder: folder.to_owned(), entries })
    }

    /// Checks that a tensor is there with this shape, and returns its dtype.
    pub fn dtype(&self, name: &str, shape: &[usize]) -> Result<DType> {
        let Entry { path, info, .. } =
            self.entries.get(name).ok_or_else(|| Error::model(&self.folder, format!("lacks the weight `{name}`")))?;
        let refuse = |problem| Err(Error::model(path, format!("has `{name}` {problem}")));
        match info.dtype {
            _ if info.shape != shape => refuse(format!("of shape {:?}; config.json makes it {shape:?}", info.shape)),
            Dtype::F32 => Ok(DType::F32),
            Dtype::F16 => Ok(DType::F16),
            Dtype::BF16 => Ok(DType::BF16),
            other => refuse(format!("of dtype {other}; only F32, F16 and BF16 are implemented")),
        }
    }

    pub fn take(&mut self, stream: &Stream, name: &str, shape: &[usize]) -> Result<Tensor> {
        let dtype = self.dtype(name, shape)?;
        let entry = self.entries.remove(name).expect("it has a dtype");
        Ok(Tensor::from_bytes(stream, dtype, shape, &entry.read()?)?)
    }

    /// Forgets `copy`, which need not be there, if it is the same as `original`.
    pub fn drop_tied(&mut self, copy: &str, original: &str) -> Result<()> {
        let (Some(entry), Some(other)) = (self.entries.remove(copy), self.entries.get(original)) else { return Ok(()) };
        if (entry.info.dtype, &entry.info.shape) == (other.info.dtype, &other.info.shape)
            && entry.read()? == other.read()?
        {
            return Ok(());
        }
        let problem =
            format!("has a `{copy}` that differs from `{original}`, but config.json sets `tie_word_embeddings`");
        Err(Error::model(&entry.path, problem))
    }

    /// A weight that nothing took belongs to some other architecture.
    pub fn check_all_taken(&self, is_redundant: impl Fn(&str) -> bool) -> Result<()> {
        self.entries.iter().find(|(name, _)| !is_redundant(name)).map_or(Ok(()), |(name, entry)| {
            Err(Error::model(&entry.path, format!("has the weight `{name}`, for which config.json has no place")))
        })
    }
}
