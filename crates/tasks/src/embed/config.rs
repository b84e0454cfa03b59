//! How a model makes one vector of a text, as `sentence-transformers` saves it.

use std::str::FromStr;

use serde_json::Value;
use tilewright_hub::{Hub, files};
use tilewright_tensor::ensure;

use crate::files::Files;
use crate::{Error, Result};

const MODULES: &str = "modules.json";
/// The most tokens where no file says.
const USUAL_TOKENS: usize = 512;

/// How the tokens' vectors become the text's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    /// Their mean.
    Mean,
    /// The first token's.
    Cls,
    /// The last token's.
    Last,
    /// The highest value in each position.
    Max,
}

impl FromStr for Pooling {
    type Err = Error;

    fn from_str(name: &str) -> Result<Pooling> {
        match name {
            "mean" | "mean_tokens" => Ok(Pooling::Mean),
            "cls" | "cls_token" => Ok(Pooling::Cls),
            "last" | "lasttoken" => Ok(Pooling::Last),
            "max" | "max_tokens" => Ok(Pooling::Max),
            _ => {
                Err(Error::invalid(format!("pooling by `{name}` is not supported; there are mean, cls, last and max")))
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Config {
    /// There is none without `modules.json`.
    pub pooling: Option<Pooling>,
    pub normalize: bool,
    /// A module that only the ONNX file itself could compute.
    pub other_module: Option<String>,
    /// What the model was trained to embed, and what its positions allow.
    pub max_tokens: usize,
    pub positions: Option<usize>,
    pub lowercase: bool,
    /// Comes before every text.
    pub prompt: String,
}

impl Config {
    /// An export on the hub often leaves these settings with the model that its card names as `base_model`. They are
    /// fetched from there unless the caller `has_pooling` of their own.
    pub fn read(hub: &Hub, own: &Files, has_pooling: bool) -> Result<Config> {
        let has_modules = own.path(MODULES)?.is_some();
        let base = if has_modules || !own.is_named { None } else { base_model(own)? };
        let base = match base.map(|name| Files::settings(hub, &name)).transpose() {
            Err(error) if !has_pooling => {
                let name = own.repository.name();
                return Err(Error::invalid(format!(
                    "{name} leaves its pooling to its base model, but {error}; or name the pooling yourself"
                )));
            }
            base => base.unwrap_or_default(),
        };
        let (mut config, source) = (Config::default(), base.as_ref().unwrap_or(own));
        let (encoder, texts) =
            (source.json("sentence_bert_config.json")?, source.json("config_sentence_transformers.json")?);
        config.lowercase = encoder["do_lower_case"] == true;
        let prompt = texts["default_prompt_name"].as_str().and_then(|name| texts["prompts"][name].as_str());
        config.prompt = prompt.unwrap_or_default().into();
        for module in source.json(MODULES)?.as_array().into_iter().flatten() {
            match module["type"].as_str().and_then(|name| name.rsplit('.').next()).unwrap_or("unnamed") {
                "Transformer" => {}
                "Normalize" => config.normalize = true,
                "Pooling" if has_pooling => config.pooling = Some(Pooling::Mean),
                "Pooling" => {
                    let file = format!("{}/config.json", module["path"].as_str().unwrap_or_default());
                    let settings = source.json(&file)?;
                    ensure!(settings.is_object(), "{} has no {file}, which {MODULES} names", source.repository.name());
                    let pools_prompt = config.prompt.is_empty() || settings["include_prompt"] != false;
                    ensure!(pools_prompt, "pooling that leaves out the prompt is not supported");
                    config.pooling = Some(modes(&settings).join(" and ").parse()?);
                }
                other => config.other_module = Some(other.into()),
            }
        }
        let size = |value: &Value| value.as_u64().filter(|&size| size < 1 << 32).map(|size| size as usize);
        let (architecture, tokenizer) = (own.json(files::CONFIG)?, own.json(files::TOKENIZER_CONFIG)?);
        // RoBERTa and its kin number their positions from 2.
        let kind = architecture["model_type"].as_str().unwrap_or_default();
        let reserved = if ["roberta", "camembert", "mpnet"].iter().any(|kin| kind.contains(kin)) { 2 } else { 0 };
        config.positions = size(&architecture["max_position_embeddings"]).map(|size| size.saturating_sub(reserved));
        let limits = [size(&tokenizer["model_max_length"]), config.positions].into_iter().flatten();
        config.max_tokens = size(&encoder["max_seq_length"]).or(limits.min()).unwrap_or(USUAL_TOKENS);
        base.map_or(Ok(()), |base| base.repository.keep())?;
        Ok(config)
    }
}

/// The pooling modes that are on, in the present form or the older one of flags.
fn modes(settings: &Value) -> Vec<&str> {
    match &settings["pooling_mode"] {
        Value::String(mode) => vec![mode],
        Value::Array(modes) => modes.iter().filter_map(Value::as_str).collect(),
        _ => {
            let flags = settings.as_object().into_iter().flatten().filter(|(_, is_on)| **is_on == true);
            flags.filter_map(|(flag, _)| flag.strip_prefix("pooling_mode_")).collect()
        }
    }
}

/// The first `base_model` at the head of the model's card.
fn base_model(own: &Files) -> Result<Option<String>> {
    let card = own.path("README.md")?.map(|path| files::read_text(&path)).transpose()?.flatten().unwrap_or_default();
    let head = card.strip_prefix("---").and_then(|rest| rest.split("\n---").next()).unwrap_or_default();
    let value =
        head.split_once("\nbase_model:").and_then(|(_, rest)| rest.split_whitespace().find(|word| *word != "-"));
    let name = value.map(|name| name.trim_matches(['"', '\'', '[', ']', ',']));
    Ok(name.filter(|name| name.matches('/').count() == 1 && !name.starts_with(['.', '/'])).map(str::to_owned))
}
