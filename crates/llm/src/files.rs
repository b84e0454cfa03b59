//! A model on disk.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use serde_json::Value;
pub use tilewright_hub::files::*;
use tilewright_tensor::{Tensor, load_safetensors};

use crate::gguf::Gguf;
use crate::{Error, Result};

pub enum Files {
    /// As `transformers` or MLX saves it.
    Folder(PathBuf),
    Gguf(Gguf),
}

impl Files {
    pub fn open(model: &Path) -> Result<Files> {
        if model.is_file() { Gguf::open(model).map(Files::Gguf) } else { Ok(Files::Folder(model.to_owned())) }
    }
}

/// A folder's `config.json`.
pub fn read_config(folder: &Path) -> Result<Value> {
    match read_json(&folder.join(CONFIG))?.ok_or_else(|| missing(folder, CONFIG))? {
        json @ Value::Object(_) => Ok(json),
        _ => Err(Error::file(folder.join(CONFIG), "it does not hold an object")),
    }
}

/// Every weight in a folder, mapped.
pub fn weights(folder: &Path) -> Result<BTreeMap<String, Tensor>> {
    let single = folder.join(WEIGHTS);
    if single.exists() {
        return Ok(load_safetensors(single)?);
    }
    let mut weights = BTreeMap::new();
    for shard in shards(folder)?.ok_or_else(|| missing(folder, WEIGHTS))? {
        weights.append(&mut load_safetensors(folder.join(shard))?);
    }
    Ok(weights)
}
