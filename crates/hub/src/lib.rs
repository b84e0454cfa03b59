//! Finds a model: in a folder, in the Hugging Face cache, or on the hub.

mod cache;
mod client;
pub mod files;
pub mod gguf;
mod language;
mod onnx;
mod patient;
mod repository;

use std::env;
use std::path::{Path, PathBuf};

pub use self::repository::Repository;

/// A result whose error is an [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a model's files cannot be had.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// A file that cannot be read or written, or does not hold what it should.
    #[error(transparent)]
    File(tilewright_graph::Error),
    /// A model that cannot be found or fetched.
    #[error("{0}")]
    Hub(String),
}

impl Error {
    pub(crate) fn file(path: impl AsRef<Path>, cause: impl ToString) -> Self {
        Error::File(tilewright_graph::Error::file(path, cause))
    }
}

/// How far a download has come.
#[derive(Clone, Copy, Debug)]
pub struct Progress<'a> {
    /// The file's name.
    pub file: &'a str,
    /// Bytes so far.
    pub done: u64,
    /// Bytes in all.
    pub total: u64,
}

/// Where models come from.
pub struct Hub {
    /// The hub's address.
    pub endpoint: String,
    /// The cache folder, which is shared with Hugging Face's own tools.
    pub cache: PathBuf,
    /// For gated and private models. It is sent to the endpoint's host alone.
    pub token: Option<String>,
    /// Uses only the cache.
    pub offline: bool,
    /// Hears of downloads as they go.
    pub on_progress: Box<dyn Fn(Progress) + Send + Sync>,
}

impl Hub {
    /// Follows `HF_ENDPOINT`, `HF_HOME`, `HF_HUB_CACHE`, `HF_TOKEN` and `HF_HUB_OFFLINE`, as Hugging Face's tools do.
    pub fn from_env() -> Hub {
        let text = |name| env::var(name).ok().filter(|value| !value.is_empty());
        let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
        let user_cache = path("XDG_CACHE_HOME").unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"));
        let home = path("HF_HOME").unwrap_or(user_cache.join("huggingface"));
        let token = text("HF_TOKEN").or_else(|| std::fs::read_to_string(home.join("token")).ok());
        Hub {
            endpoint: text("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            cache: path("HF_HUB_CACHE").unwrap_or(home.join("hub")),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
            offline: text("HF_HUB_OFFLINE")
                .is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase())),
            on_progress: Box::new(|_| ()),
        }
    }
}
