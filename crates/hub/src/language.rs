//! The files that a language model needs.

use std::path::{Path, PathBuf};

use crate::repository::split;
use crate::{Error, Hub, Repository, Result, files};

impl Hub {
    /// The folder of a language model, given as a folder, a file in one, or `owner/name`, which is downloaded if need be.
    pub fn resolve(&self, model: impl AsRef<Path>) -> Result<PathBuf> {
        self.resolve_if(model, |_| Ok(()))
    }

    /// The same, but a download stops after the config unless `accept` takes the folder that holds it.
    pub fn resolve_if<T, E: From<Error>>(
        &self,
        model: impl AsRef<Path>,
        accept: impl FnOnce(&Path) -> Result<T, E>,
    ) -> Result<PathBuf, E> {
        let repository = self.open_language(model.as_ref())?;
        if repository.is_remote() {
            fetch(&repository, files::CONFIG)?;
            accept(repository.folder())?;
            fetch_rest(&repository)?;
        }
        Ok(repository.folder().to_owned())
    }

    /// The same, but only the config is downloaded.
    pub fn resolve_config(&self, model: impl AsRef<Path>) -> Result<PathBuf> {
        let repository = self.open_language(model.as_ref())?;
        if repository.is_remote() {
            fetch(&repository, files::CONFIG)?;
        }
        Ok(repository.folder().to_owned())
    }

    fn open_language(&self, model: &Path) -> Result<Repository<'_>> {
        let text = model.to_string_lossy();
        let names_quantisation = text.rsplit_once(':').is_some_and(|(name, _)| split(name).is_some());
        let is_known = model.extension().is_some_and(|end| end == "safetensors" || end == "json");
        if !model.is_dir() && (model.is_file() && !is_known || text.ends_with(".gguf") || names_quantisation) {
            return Err(Error::file(
                model,
                "only safetensors models are supported; give the folder that has config.json",
            ));
        }
        let repository = self.open(model)?;
        let Some(name) = repository.file() else { return Ok(repository) };
        let is_shard = !repository.has(files::WEIGHTS)
            && files::shards(repository.folder())?.is_some_and(|shards| shards.contains(name));
        if is_shard || [files::CONFIG, files::WEIGHTS, files::WEIGHTS_INDEX].contains(&name) {
            return Ok(repository);
        }
        Err(Error::file(
            model,
            format!("a model's weights must be in {} or listed in {}", files::WEIGHTS, files::WEIGHTS_INDEX),
        ))
    }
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
