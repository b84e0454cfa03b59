//! The files that an ONNX model needs.

use std::path::{Path, PathBuf};

use crate::{Error, Hub, Repository, Result};

/// Where exporters put a model at full precision.
const USUAL: [&str; 2] = ["model.onnx", "onnx/model.onnx"];
/// The most choices that a message lists.
const LISTED: usize = 20;

impl Hub {
    /// The path of an ONNX model, given as [`Hub::open`] takes it. It is downloaded if need be.
    pub fn resolve_onnx(&self, model: impl AsRef<Path>) -> Result<PathBuf> {
        let repository = self.open(model)?;
        let path = repository.fetch_onnx(&repository.onnx_file()?)?;
        repository.keep().map(|()| path)
    }
}

impl Repository<'_> {
    /// The file that was named, or else `model.onnx`, `onnx/model.onnx` or the only ONNX file.
    pub fn onnx_file(&self) -> Result<String> {
        if let Some(file) = self.file().or_else(|| USUAL.into_iter().find(|file| self.has(file))) {
            return Ok(file.into());
        }
        let mut choices = self.files();
        choices.retain(|file| file.ends_with(".onnx"));
        let name = self.name();
        match &choices[..] {
            [] => Err(Error::Hub(format!("{name} has no .onnx file"))),
            [only] => Ok(only.clone()),
            _ => {
                let listed = choices.iter().take(LISTED).map(|file| format!("\n  {name}/{file}"));
                let (count, more) = (choices.len(), if choices.len() > LISTED { "\n  ..." } else { "" });
                Err(Error::Hub(format!("{name} has {count} models; name one:{}{more}", String::from_iter(listed))))
            }
        }
    }

    /// Fetches an ONNX file, after the external data that exporters name for it, such as `model.onnx_data`.
    pub fn fetch_onnx(&self, file: &str) -> Result<PathBuf> {
        if self.is_remote() && self.has(file) {
            let stem = file.strip_suffix(".onnx").unwrap_or(file);
            let is_data = |other: &&String| {
                let end = other.strip_prefix(stem).unwrap_or_default();
                [".onnx_data", ".onnx.data", ".data"].iter().any(|start| end.starts_with(start))
            };
            self.files().iter().filter(is_data).try_for_each(|data| self.fetch(data).map(drop))?;
        }
        self.fetch(file)
    }
}
