//! The files of a model folder, as `transformers` saves them.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{ErrorKind, Read};
use std::path::Path;

use serde::Deserialize;
use serde::de::DeserializeOwned;

use crate::{Error, Result};

/// The architecture and its sizes.
pub const CONFIG: &str = "config.json";
/// How to generate.
pub const GENERATION_CONFIG: &str = "generation_config.json";
/// The whole tokenizer.
pub const TOKENIZER: &str = "tokenizer.json";
/// Its special tokens and limits.
pub const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The layout of a conversation.
pub const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// All weights in one file.
pub const WEIGHTS: &str = "model.safetensors";
/// Which shard has each weight.
pub const WEIGHTS_INDEX: &str = "model.safetensors.index.json";

/// The largest text file that is read. The largest tokenizers take about 35 MB.
const MAX_TEXT_BYTES: u64 = 256 << 20;

/// A text file without its byte-order mark, or `None` if there is no such file.
pub fn read_text(path: &Path) -> Result<Option<String>> {
    let mut text = String::new();
    let read = std::fs::File::open(path).and_then(|file| {
        if file.metadata()?.len() > MAX_TEXT_BYTES {
            return Err(std::io::Error::other(format!("it is larger than the limit of {} MiB", MAX_TEXT_BYTES >> 20)));
        }
        file.take(MAX_TEXT_BYTES).read_to_string(&mut text)
    });
    match read {
        Ok(_) => Ok(Some(text.strip_prefix('\u{feff}').map(str::to_owned).unwrap_or(text))),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::file(path, error)),
    }
}

/// A JSON file, or `None` if there is no such file.
pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    let describe = |error: serde_json::Error| {
        if error.is_eof() { format!("the file is cut off ({error})") } else { error.to_string() }
    };
    read_text(path)?
        .map(|text| serde_json::from_str(&text).map_err(|error| Error::file(path, describe(error))))
        .transpose()
}

/// A folder's tokenizer, or `None` if it has none.
pub fn read_tokenizer(folder: &Path) -> Result<Option<tokenizers::Tokenizer>> {
    let path = folder.join(TOKENIZER);
    read_text(&path)?.map(|json| tokenizers::from_str(&json).map_err(|error| Error::file(&path, error))).transpose()
}

/// The error for a language model's folder that lacks a file.
pub fn missing(folder: &Path, name: &str) -> Error {
    Error::file(folder, format!("there is no {name}; a model needs {CONFIG}, {TOKENIZER} and safetensors weights"))
}

/// The files named by a folder's index of shards, if it has one.
pub fn shards(folder: &Path) -> Result<Option<BTreeSet<String>>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let path = folder.join(WEIGHTS_INDEX);
    let Some(index) = read_json::<Index>(&path)? else { return Ok(None) };
    let is_plain = |name: &str| name.ends_with(".safetensors") && !name.contains(['/', '\\', ':', '?', '#', '%']);
    match index.weight_map.values().find(|name| !is_plain(name)) {
        Some(name) => Err(Error::file(path, format!("`{name}` is not the name of a safetensors file in this folder"))),
        None => Ok(Some(index.weight_map.into_values().collect())),
    }
}
