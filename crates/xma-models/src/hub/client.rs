//! Requests to the Hub, through `hf-hub`. It neither resumes a download nor checks a hash, so we do both.

use std::collections::BTreeSet;
use std::error::Error as _;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::Path;
use std::time::Duration;

use futures_util::StreamExt;
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use reqwest::{StatusCode, Url, header, redirect};
use sha2::Digest;
use tokio::runtime::Runtime;

use super::cache::{hf_home, is_commit, is_hex, is_on, path_variable, variable};
use crate::Error;

const MOST_REDIRECTS: usize = 10;
const DEFAULT_TIMEOUT_SECONDS: u32 = 30;
const NEEDS_TOKEN: &str = "there is no such model, or it needs a token in HF_TOKEN or from `hf auth login`";

pub(super) enum Failure {
    /// Another attempt may succeed.
    Passing(String),
    Lasting(String),
    /// This machine's own disk failed.
    Local(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Local(error)
    }
}

impl From<reqwest::Error> for Failure {
    fn from(error: reqwest::Error) -> Self {
        // The URL of a redirect may hold a signature.
        let error = error.without_url();
        let root = std::iter::successors(error.source(), |&cause| cause.source()).last();
        let cause = root.map_or(error.to_string(), ToString::to_string);
        Self::Passing(match error.status() {
            Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN) => return Self::Lasting(NEEDS_TOKEN.into()),
            Some(status) => format!("the Hub answered {status}"),
            None if error.is_connect() => format!("the Hub is out of reach ({cause})"),
            None => format!("the Hub's answer broke off or could not be read ({cause})"),
        })
    }
}

impl From<HFError> for Failure {
    fn from(error: HFError) -> Self {
        match error {
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => Self::Lasting(NEEDS_TOKEN.into()),
            HFError::Request { source, .. } => source.into(),
            HFError::RevisionNotFound { revision, .. } => {
                Self::Passing(format!("the Hub has no such model, or no revision {revision} of it"))
            }
            HFError::EntryNotFound { .. } => Self::Passing(format!("the Hub answered {}", StatusCode::NOT_FOUND)),
            HFError::Http { context } => Self::Passing(format!("the Hub answered {}", context.status)),
            other => Self::Passing(other.to_string()),
        }
    }
}

/// The repository at one moment.
pub(super) struct Commit {
    pub id: String,
    pub files: BTreeSet<String>,
}

/// What the Hub says that a file holds.
pub(super) struct Blob {
    /// SHA-256 for a large file, and Git's SHA-1 for a small one.
    pub hash: String,
    pub size: u64,
}

impl Blob {
    pub fn matches(&self, file: &mut File) -> io::Result<bool> {
        fn digest(mut hasher: impl Digest + Write, file: &mut File) -> io::Result<String> {
            io::copy(file, &mut hasher)?;
            Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
        }
        file.rewind()?;
        let found = match self.hash.len() {
            64 => digest(sha2::Sha256::new(), file)?,
            _ => digest(sha1::Sha1::new_with_prefix(format!("blob {}\0", self.size)), file)?,
        };
        Ok(found == self.hash)
    }
}

fn token() -> Option<String> {
    let stored = || {
        let path = path_variable("HF_TOKEN_PATH").or_else(|| Some(hf_home()?.join("token")))?;
        Some(super::json::read_text(&path).ok()?.trim().to_owned()).filter(|token| !token.is_empty())
    };
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(stored);
    token.filter(|_| !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

pub(super) struct Client {
    runtime: Runtime,
    repository: HFRepository<RepoTypeModel>,
    /// Follows no redirect.
    direct: reqwest::Client,
    /// The model's page.
    url: Url,
    token: Option<String>,
}

impl Client {
    pub fn new(name: &str) -> Result<Self, Failure> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let url = Url::parse(&format!("{}/{name}", endpoint.trim_end_matches('/')));
        let url = url.ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let url = url.ok_or_else(|| Failure::Lasting(format!("HF_ENDPOINT is {endpoint:?}, which is no HTTP URL")))?;
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse().ok());
        let http = |policy| {
            reqwest::Client::builder()
                .user_agent(concat!("xma/", env!("CARGO_PKG_VERSION")))
                .connect_timeout(Duration::from_secs(10))
                .read_timeout(Duration::from_secs(seconds.unwrap_or(DEFAULT_TIMEOUT_SECONDS).into()))
                .redirect(policy)
                .build()
        };
        // reqwest drops the token for good once a redirect changes the scheme, host or port. The caller retries.
        let following = http(redirect::Policy::limited(MOST_REDIRECTS))?;
        let mut hub = HFClient::builder().endpoint(endpoint).client(following).retry_max_attempts(0);
        let token = token();
        if let Some(token) = &token {
            if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
                return Err(Failure::Lasting("the Hugging Face token has a space or a character beyond ASCII".into()));
            }
            hub = hub.token(token);
        }
        let (owner, model) = hf_hub::split_id(name);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        Ok(Self {
            runtime: runtime.map_err(|cause| Failure::Lasting(cause.to_string()))?,
            repository: hub.build()?.model(owner, model),
            direct: http(redirect::Policy::none())?,
            url,
            token,
        })
    }

    pub fn commit(&self, revision: &str) -> Result<Commit, Failure> {
        let info = self.runtime.block_on(self.repository.info().revision(revision).send())?;
        let (Some(id), Some(files)) = (info.sha.filter(|id| is_commit(id)), info.siblings) else {
            return Err(Failure::Passing("the Hub named no commit, or none of its files".into()));
        };
        if is_commit(revision) && id != revision {
            return Err(Failure::Lasting(format!("the Hub answered with commit {id}")));
        }
        Ok(Commit { id, files: files.into_iter().map(|file| file.rfilename).collect() })
    }

    /// A large file's hash is on the redirect to its store, which `hf-hub` follows without looking.
    pub fn blob(&self, commit: &str, file: &str) -> Result<Blob, Failure> {
        let mut url = self.url.clone();
        url.path_segments_mut().expect("an HTTP URL has a path").extend(["resolve", commit]).extend(file.split('/'));
        for _ in 0..MOST_REDIRECTS {
            let mut request = self.direct.head(url.clone());
            if let Some(token) = self.token.as_ref().filter(|_| url.origin() == self.url.origin()) {
                request = request.bearer_auth(token);
            }
            let response = self.runtime.block_on(async { request.send().await })?.error_for_status()?;
            let get = |name: &str| response.headers().get(name).and_then(|value| value.to_str().ok());
            if let Some(other) = get("x-repo-commit").filter(|&other| other != commit) {
                return Err(Failure::Passing(format!("the Hub answered from commit {other}, not {commit}")));
            }
            let next = get(header::LOCATION.as_str()).and_then(|location| url.join(location).ok());
            if let Some(next) = next.filter(|_| response.status().is_redirection() && get("x-linked-size").is_none()) {
                url = next;
                continue;
            }
            let hash = get("x-linked-etag").or(get("etag")).map(|tag| tag.trim_start_matches("W/").trim_matches('"'));
            let size = get("x-linked-size").or(get("content-length")).and_then(|size| size.parse().ok());
            return match (hash.filter(|hash| is_hex(hash, 40) || is_hex(hash, 64)), size) {
                (Some(hash), Some(size)) => Ok(Blob { hash: hash.to_owned(), size }),
                _ => Err(Failure::Passing("the Hub did not give the file's hash and size".into())),
            };
        }
        Err(Failure::Passing("the Hub redirects without end".into()))
    }

    /// Extends `target` to the file's `size`, and tells `on_bytes` each length that it reaches.
    pub fn receive(
        &self,
        (commit, file, size): (&str, &str, u64),
        (target, path): (&mut File, &Path),
        on_bytes: &mut dyn FnMut(u64),
    ) -> Result<(), Failure> {
        let mut done = target.seek(SeekFrom::End(0)).map_err(Error::file("read", path))?;
        if done >= size {
            return Ok(());
        }
        let request = self.repository.download_file_stream().filename(file).revision(commit);
        let (length, mut chunks) =
            self.runtime.block_on(request.maybe_range((done > 0).then_some(done..size)).send())?;
        match length {
            // This server does not send parts of a file.
            Some(length) if done > 0 && length == size => {
                target.set_len(0).map_err(Error::file("write", path))?;
                drop(chunks);
                return self.receive((commit, file, size), (target, path), on_bytes);
            }
            Some(length) if length != size - done => {
                return Err(Failure::Passing(format!("the Hub sent {length} bytes in place of {}", size - done)));
            }
            _ => on_bytes(done),
        }
        while done < size {
            let chunk = self.runtime.block_on(chunks.next());
            let chunk = chunk.ok_or_else(|| Failure::Passing(format!("it ended after {done} of {size} bytes")))??;
            target.write_all(&chunk).map_err(Error::file("write", path))?;
            done += chunk.len() as u64;
            on_bytes(done.min(size));
        }
        Ok(())
    }
}
