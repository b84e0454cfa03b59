//! A model's files, wherever they are.

use std::path::{Path, PathBuf};

use crate::cache::Cache;
use crate::client::{Client, Listing, stays_inside};
use crate::{Error, Hub, Result};

/// A folder, a snapshot in the cache, or a repository on the hub whose files are downloaded as they are asked for.
pub struct Repository<'a> {
    name: String,
    folder: PathBuf,
    file: Option<String>,
    remote: Option<Remote<'a>>,
}

struct Remote<'a> {
    hub: &'a Hub,
    client: Client<'a>,
    cache: Cache,
    listing: Listing,
}

impl Hub {
    /// Opens a folder, a file, `owner/name` or `owner/name/path/file`. If the hub cannot be reached, the cache is used.
    pub fn open(&self, model: impl AsRef<Path>) -> Result<Repository<'_>> {
        let model = model.as_ref();
        let local = |folder: &Path, file| Repository {
            name: folder.display().to_string(),
            folder: folder.to_owned(),
            file,
            remote: None,
        };
        if model.is_dir() {
            return Ok(local(model, None));
        } else if model.is_file() {
            let folder = model.parent().filter(|parent| *parent != Path::new("")).unwrap_or(Path::new("."));
            let name = model.file_name().and_then(|name| name.to_str());
            return Ok(local(folder, Some(name.ok_or_else(|| Error::file(model, "its name is not UTF-8"))?.into())));
        }
        let (name, file) = model.to_str().and_then(split).ok_or_else(|| {
            Error::file(model, "there is no such file or folder, and it is not a hub name such as owner/name")
        })?;
        let (cache, client) = (Cache::new(&self.cache, name), Client::new(self, name));
        let listing = if self.offline {
            Err(Error::Hub(format!("{} is neither a folder nor in the cache, and downloads are off", model.display())))
        } else {
            client.list()
        };
        let (folder, remote) = match listing {
            Ok(listing) => (cache.snapshot(&listing.commit), Some(Remote { hub: self, client, cache, listing })),
            Err(error) => {
                let has_file = |folder: &PathBuf| file.is_none_or(|file| folder.join(file).exists());
                (cache.current().filter(has_file).ok_or(error)?, None)
            }
        };
        Ok(Repository { name: name.into(), folder, file: file.map(str::to_owned), remote })
    }
}

impl Repository<'_> {
    /// Its name on the hub, or its folder's, for messages.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where its files are, or will be once they are fetched.
    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The file that was named, if one was.
    pub fn file(&self) -> Option<&str> {
        self.file.as_deref()
    }

    /// Whether its files come from the hub.
    pub fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// Whether it has this file.
    pub fn has(&self, file: &str) -> bool {
        match &self.remote {
            Some(remote) => remote.listing.files.iter().any(|other| other == file),
            None => self.folder.join(file).is_file(),
        }
    }

    /// Its files, sorted, with `/` after a folder. On this machine only the first level of folders is searched.
    pub fn files(&self) -> Vec<String> {
        let names = |folder: &Path| {
            let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
            entries.filter_map(|entry| entry.file_name().into_string().ok()).filter(|name| !name.starts_with('.'))
        };
        let mut files = match &self.remote {
            Some(remote) => remote.listing.files.clone(),
            None => (names(&self.folder))
                .flat_map(|outer| {
                    let inner: Vec<_> =
                        names(&self.folder.join(&outer)).map(|name| format!("{outer}/{name}")).collect();
                    inner.into_iter().chain([outer])
                })
                .filter(|file| self.has(file))
                .collect(),
        };
        files.sort();
        files
    }

    /// The path of one of its files, which is downloaded if need be.
    pub fn fetch(&self, file: &str) -> Result<PathBuf> {
        if !self.has(file) {
            return Err(Error::Hub(format!("{} has no {file}", self.name)));
        }
        if let Some(Remote { hub, client, cache, listing }) = &self.remote {
            cache.fetch(client, &listing.commit, file, &*hub.on_progress)?;
        }
        Ok(self.folder.join(file))
    }

    /// Says that a whole model has been fetched, so that this snapshot is the one to use without the hub.
    pub fn keep(&self) -> Result<()> {
        self.remote.as_ref().map_or(Ok(()), |remote| remote.cache.set_current(&remote.listing.commit))
    }
}

/// The repository's name and the file's, if this is `owner/name` or `owner/name/path/file`.
pub(crate) fn split(text: &str) -> Option<(&str, Option<&str>)> {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let mut parts = text.splitn(3, '/');
    let (owner, name, file) = (parts.next()?, parts.next()?, parts.next());
    // `models/yolo.onnx` is a file that is missing.
    let is_file = file.is_none() && [".onnx", ".gguf", ".safetensors"].iter().any(|end| name.ends_with(end));
    let is_valid = is_part(owner) && is_part(name) && !is_file && file.is_none_or(stays_inside);
    is_valid.then(|| (&text[..owner.len() + 1 + name.len()], file))
}
