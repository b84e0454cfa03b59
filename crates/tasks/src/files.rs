//! An ONNX file and the settings that come with it.

use std::path::{Path, PathBuf};

use serde_json::Value;
use tilewright_hub::{Hub, Repository, files};
use tilewright_onnx::{Dim, Model, Options, Port};
use tilewright_tensor::Device;

use crate::Result;

pub(crate) struct Files<'a> {
    pub repository: Repository<'a>,
    /// Whether it was asked for by its name on the hub.
    pub is_named: bool,
    /// Where settings are sought: beside the ONNX file, and then above it.
    places: Vec<String>,
}

impl<'a> Files<'a> {
    pub fn open(hub: &'a Hub, model: &Path) -> Result<Self> {
        let repository = hub.open(model)?;
        let places = match repository.onnx_file()?.rsplit_once('/') {
            Some((folder, _)) => vec![format!("{folder}/"), String::new()],
            None if repository.folder().canonicalize().is_ok_and(|folder| folder.ends_with("onnx")) => {
                vec![String::new(), "../".into()]
            }
            None => vec![String::new()],
        };
        Ok(Files { repository, is_named: !model.exists(), places })
    }

    /// A repository that only gives settings.
    pub fn settings(hub: &'a Hub, name: &str) -> Result<Self> {
        Ok(Files { repository: hub.open(name)?, is_named: true, places: vec![String::new()] })
    }

    pub fn path(&self, name: &str) -> Result<Option<PathBuf>> {
        let file = self.places.iter().map(|place| format!("{place}{name}")).find(|file| self.repository.has(file));
        Ok(file.map(|file| self.repository.fetch(&file)).transpose()?)
    }

    /// Null if there is no such file.
    pub fn json(&self, name: &str) -> Result<Value> {
        Ok(self.path(name)?.map(|path| files::read_json(&path)).transpose()?.flatten().unwrap_or_default())
    }

    /// Opens the model, which comes after its settings.
    pub fn model(&self, device: &Device, options: Options) -> Result<Model> {
        let path = self.repository.fetch_onnx(&self.repository.onnx_file()?)?;
        self.repository.keep()?;
        Ok(Model::open(&path, device, options)?)
    }
}

/// The size of an axis, if the file fixes it.
pub(crate) fn fixed(port: &Port, axis: usize) -> Option<usize> {
    match port.shape.as_ref()?.get(axis)? {
        Dim::Fixed(size) => Some(*size),
        _ => None,
    }
}
