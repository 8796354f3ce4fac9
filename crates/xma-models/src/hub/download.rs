//! Downloads from the Hugging Face Hub. `HF_ENDPOINT` and `HF_TOKEN` mean what they do to its own clients.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::Duration;

use ureq::tls::{RootCerts, TlsConfig};

use crate::hub::weight_files::{INDEX, SINGLE, shard_names};
use crate::{Error, LlamaConfig, Result};

/// Written last, so that a folder that has it is whole.
const COMPLETE: &str = ".complete";
/// Held while a file is written, so that processes take turns, and can overwrite what a killed one left.
const LOCK: &str = ".lock";

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn cache() -> Option<PathBuf> {
    let of_user = || {
        variable("XDG_CACHE_HOME")
            .or(variable("LOCALAPPDATA"))
            .map(PathBuf::from)
            .or(env::home_dir().map(|home| home.join(".cache")))
    };
    variable("XMA_MODEL_DIR").map(PathBuf::from).or_else(|| Some(of_user()?.join("xma-models")))
}

fn is_unreachable(error: &ureq::Error) -> bool {
    use std::io::ErrorKind::{ConnectionRefused, HostUnreachable, NetworkUnreachable};
    match error {
        ureq::Error::HostNotFound | ureq::Error::ConnectionFailed | ureq::Error::ConnectProxyFailed(_) => true,
        ureq::Error::Timeout(stage) => matches!(stage, ureq::Timeout::Resolve | ureq::Timeout::Connect),
        // A name that cannot be looked up has no kind of its own.
        ureq::Error::Io(cause) => {
            matches!(cause.kind(), ConnectionRefused | HostUnreachable | NetworkUnreachable)
                || cause.to_string().contains("failed to lookup")
        }
        _ => false,
    }
}

struct Repository<'a> {
    agent: ureq::Agent,
    name: &'a str,
    folder: &'a Path,
}

impl Repository<'_> {
    /// Returns whether the repository has the file.
    fn fetch(&self, file: &str) -> Result<bool> {
        let path = self.folder.join(file);
        if path.exists() {
            return Ok(true);
        }
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let url = format!("{}/{}/resolve/main/{file}", endpoint.trim_end_matches('/'), self.name);
        let failed = |cause: &dyn std::fmt::Display| {
            Error::model(Path::new(self.name), format!("is no local path, and {url} could not be downloaded: {cause}"))
        };
        let mut request = self.agent.get(&url);
        if let Some(token) = variable("HF_TOKEN") {
            request = request.header("Authorization", format!("Bearer {token}"));
        }
        let body = match request.call() {
            Ok(response) => response.into_body(),
            Err(ureq::Error::StatusCode(404)) => return Ok(false),
            Err(ureq::Error::StatusCode(401 | 403)) => {
                Err(failed(&"there is no such model, or it needs a token in HF_TOKEN"))?
            }
            Err(cause) if is_unreachable(&cause) => Err(failed(&format_args!("the Hub is out of reach ({cause})")))?,
            Err(cause) => Err(failed(&cause))?,
        };
        fs::create_dir_all(self.folder).map_err(Error::file("create", self.folder))?;
        let lock = File::create(self.folder.join(LOCK)).and_then(|lock| lock.lock().map(|()| lock));
        let _lock = lock.map_err(Error::file("lock", self.folder))?;
        if path.exists() {
            return Ok(true);
        }
        let partial = self.folder.join(format!("{file}.partial"));
        let mut target = File::create(&partial).map_err(Error::file("write", &partial))?;
        let saved = std::io::copy(&mut body.into_reader(), &mut target).and_then(|_| target.sync_all());
        drop(target);
        saved
            .and_then(|()| fs::rename(&partial, &path))
            .inspect_err(|_| drop(fs::remove_file(&partial)))
            .map_err(|cause| failed(&cause))?;
        Ok(true)
    }

    fn require(&self, file: &str) -> Result<()> {
        let missing = || {
            Error::model(Path::new(self.name), format!("is no local path, and the Hub has no {file} under that name"))
        };
        self.fetch(file)?.then_some(()).ok_or_else(missing)
    }
}

/// Returns the model's folder. Once that is whole, the network is not used.
pub(super) fn download(name: &str) -> Result<PathBuf> {
    let homeless = || Error::model(Path::new(name), "has nowhere to be downloaded to: set XMA_MODEL_DIR");
    let folder = cache().ok_or_else(homeless)?.join(name);
    if folder.join(COMPLETE).exists() {
        return Ok(folder);
    }
    #[allow(deprecated, reason = "ring lacks only post-quantum key exchange")]
    let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    let config = ureq::Agent::config_builder()
        .tls_config(tls.root_certs(RootCerts::PlatformVerifier).build())
        .timeout_connect(Some(Duration::from_secs(30)))
        .timeout_per_read(Some(Duration::from_secs(300)));
    let repository = Repository { agent: config.build().into(), name, folder: &folder };
    // A model that would be refused is refused before its weights are fetched.
    repository.require("config.json")?;
    LlamaConfig::read(&folder.join("config.json"))?;
    repository.require("tokenizer.json")?;
    for optional in ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"] {
        repository.fetch(optional)?;
    }
    if repository.fetch(INDEX)? {
        shard_names(&folder.join(INDEX))?.iter().try_for_each(|shard| repository.require(shard))?;
    } else {
        repository.require(SINGLE)?;
    }
    fs::write(folder.join(COMPLETE), "").map_err(Error::file("write", &folder))?;
    Ok(folder)
}
