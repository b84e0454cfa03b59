//! The files that a language model needs.

use std::path::{Path, PathBuf};

use crate::repository::split;
use crate::{Error, Hub, Repository, Result, files, gguf};

impl Hub {
    /// The folder or the GGUF file of a language model, which is downloaded if need be. It is given as a folder, a
    /// file, `owner/name`, `owner/name/path/file`, or `owner/name:Q4_K_M` for the GGUF file of that type.
    pub fn resolve(&self, model: impl AsRef<Path>) -> Result<PathBuf> {
        self.resolve_if(model, |_| Ok(()))
    }

    /// The same, but the download of a folder stops after the config unless `accept` takes the folder that holds it.
    pub fn resolve_if<T, E: From<Error>>(
        &self,
        model: impl AsRef<Path>,
        accept: impl FnOnce(&Path) -> Result<T, E>,
    ) -> Result<PathBuf, E> {
        self.find(model.as_ref(), |repository| {
            accept(repository.folder())?;
            Ok(fetch_rest(repository)?)
        })
    }

    /// The same, but of a folder only the config is downloaded.
    pub fn resolve_config(&self, model: impl AsRef<Path>) -> Result<PathBuf> {
        self.find(model.as_ref(), |_| Ok(()))
    }

    /// `then` goes on with a folder's download once its config is there.
    fn find<E: From<Error>>(
        &self,
        model: &Path,
        then: impl FnOnce(&Repository) -> Result<(), E>,
    ) -> Result<PathBuf, E> {
        let tagged = model.to_str().and_then(|text| text.rsplit_once(':')).filter(|&(name, _)| {
            !model.exists() && (Path::new(name).is_dir() || split(name).is_some_and(|(_, file)| file.is_none()))
        });
        let repository = self.open(tagged.map_or(model, |(name, _)| Path::new(name)))?;
        if let Some(file) = gguf_file(&repository, tagged.map(|(_, tag)| tag))? {
            return Ok(gguf::fetch(&repository, &file)?);
        }
        if repository.is_remote() {
            fetch(&repository, files::CONFIG)?;
            then(&repository)?;
        }
        Ok(repository.folder().to_owned())
    }
}

/// The GGUF file that is meant, or `None` if the folder is.
fn gguf_file(repository: &Repository, tag: Option<&str>) -> Result<Option<String>> {
    let Some(name) = repository.file() else {
        let has_weights = repository.has(files::WEIGHTS) || repository.has(files::WEIGHTS_INDEX);
        let is_gguf = tag.is_some() || !(has_weights || gguf::choices(repository).is_empty());
        return is_gguf.then(|| gguf::choose(repository, tag)).transpose();
    };
    // On this machine a GGUF file may have any name, as in stores that name files by their hash.
    let is_local_gguf = !(repository.is_remote() || name.ends_with(".safetensors") || name.ends_with(".json"));
    if name.ends_with(".gguf") || is_local_gguf {
        return Ok(Some(name.into()));
    }
    let is_shard = !repository.has(files::WEIGHTS)
        && files::shards(repository.folder())?.is_some_and(|shards| shards.contains(name));
    if is_shard || [files::CONFIG, files::WEIGHTS, files::WEIGHTS_INDEX].contains(&name) {
        return Ok(None);
    }
    Err(Error::file(
        Path::new(repository.name()).join(name),
        format!("a model's weights must be a GGUF file, in {} or listed in {}", files::WEIGHTS, files::WEIGHTS_INDEX),
    ))
}

fn fetch(repository: &Repository, file: &str) -> Result<()> {
    if !repository.has(file) {
        return Err(Error::Hub(format!(
            "{} has no {file}; a model needs config.json, tokenizer.json and safetensors weights",
            repository.name()
        )));
    }
    repository.fetch(file).map(drop)
}

/// Fetches all but the config.
fn fetch_rest(repository: &Repository) -> Result<()> {
    let fetch = |file: &str| fetch(repository, file);
    fetch(files::TOKENIZER)?;
    [files::GENERATION_CONFIG, files::TOKENIZER_CONFIG, files::CHAT_TEMPLATE]
        .into_iter()
        .filter(|file| repository.has(file))
        .try_for_each(fetch)?;
    if repository.has(files::WEIGHTS) || !repository.has(files::WEIGHTS_INDEX) {
        fetch(files::WEIGHTS)?;
    } else {
        fetch(files::WEIGHTS_INDEX)?;
        files::shards(repository.folder())?.iter().flatten().try_for_each(|shard| fetch(shard))?;
    }
    repository.keep()
}
