//! Finds a model: in a folder, in the Hugging Face cache, or on the hub.

mod cache;
mod client;

use std::env;
use std::path::{Path, PathBuf};

use self::cache::Repository;
use self::client::{Client, Listing};
use crate::{Config, Error, Result, files};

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

    /// The folder of a model, given as a folder, a file in one, or `owner/name`, which is downloaded if need be.
    pub fn resolve(&self, model: impl AsRef<Path>) -> Result<PathBuf> {
        self.find(model.as_ref(), true)
    }

    /// The same, but only the config is downloaded.
    pub fn resolve_config(&self, model: impl AsRef<Path>) -> Result<PathBuf> {
        self.find(model.as_ref(), false)
    }

    fn find(&self, model: &Path, is_whole: bool) -> Result<PathBuf> {
        let text = model.to_string_lossy();
        let names_quantisation = text.rsplit_once(':').is_some_and(|(name, _)| is_hub_name(name));
        match model.extension().and_then(|extension| extension.to_str()) {
            _ if model.is_dir() => return Ok(model.to_owned()),
            Some("safetensors" | "json") if model.is_file() => return folder_of(model),
            _ if model.is_file() || text.ends_with(".gguf") || names_quantisation => {
                return Err(Error::file(
                    model,
                    "only safetensors models are supported; give the folder that has config.json",
                ));
            }
            _ if !is_hub_name(&text) => {
                return Err(Error::file(
                    model,
                    "there is no such file or folder, and it is not a hub name such as owner/name",
                ));
            }
            _ => {}
        }
        let repository = Repository::new(&self.cache, &text);
        if self.offline {
            return repository.current().ok_or_else(|| {
                Error::Hub(format!("{text} is neither a folder nor in the cache, and downloads are off"))
            });
        }
        let client = Client::new(self, &text);
        match client.list() {
            Ok(listing) => self.download(&client, &repository, &listing, is_whole),
            Err(error) => repository.current().ok_or(error),
        }
    }

    fn download(&self, client: &Client, repository: &Repository, listing: &Listing, is_whole: bool) -> Result<PathBuf> {
        let folder = repository.snapshot(&listing.commit);
        let has = |name: &str| listing.files.iter().any(|file| file == name);
        let lacks = |name| {
            Error::Hub(format!(
                "{} has no {name}; a model needs config.json, tokenizer.json and safetensors weights",
                client.name
            ))
        };
        let fetch = |name: &str| {
            if has(name) {
                repository.fetch(client, &listing.commit, name, &*self.on_progress)
            } else {
                Err(lacks(name.to_owned()))
            }
        };
        // An unsupported model is refused before its weights are fetched.
        fetch(files::CONFIG)?;
        Config::read(&folder)?;
        if !is_whole {
            return Ok(folder);
        }
        fetch(files::TOKENIZER)?;
        [files::GENERATION_CONFIG, files::TOKENIZER_CONFIG, files::CHAT_TEMPLATE]
            .into_iter()
            .filter(|name| has(name))
            .try_for_each(fetch)?;
        if has(files::WEIGHTS) || !has(files::WEIGHTS_INDEX) {
            fetch(files::WEIGHTS)?;
        } else {
            fetch(files::WEIGHTS_INDEX)?;
            files::shards(&folder)?.iter().flatten().try_for_each(|shard| fetch(shard))?;
        }
        repository.set_current(&listing.commit)?;
        Ok(folder)
    }
}

/// The folder of a file that loading that folder reads.
fn folder_of(file: &Path) -> Result<PathBuf> {
    let folder = file.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    let is_shard =
        !folder.join(files::WEIGHTS).exists() && files::shards(folder)?.is_some_and(|shards| shards.contains(&*name));
    if is_shard || [files::CONFIG, files::WEIGHTS, files::WEIGHTS_INDEX].contains(&&*name) {
        return Ok(folder.to_owned());
    }
    Err(Error::file(
        file,
        format!("a model's weights must be in {} or listed in {}", files::WEIGHTS, files::WEIGHTS_INDEX),
    ))
}

fn is_hub_name(text: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    text.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}
