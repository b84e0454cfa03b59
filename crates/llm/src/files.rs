//! The files of a model folder, as `transformers` saves them.

use std::collections::BTreeMap;
use std::path::Path;

pub use tilewright_hub::files::*;
use tilewright_tensor::{Tensor, load_safetensors};

use crate::Result;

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
