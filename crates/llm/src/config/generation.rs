//! What `generation_config.json` says.

use serde_json::Value;
use tilewright_tensor::Sampling;

use super::Config;
use crate::keys::{Keys, Outcome};

pub fn end_tokens(json: &Value) -> Outcome<Option<Vec<u32>>> {
    if json["eos_token_id"].is_array() {
        json.optional("eos_token_id")
    } else {
        Ok(json.optional("eos_token_id")?.map(|id| vec![id]))
    }
}

pub fn apply(json: &Value, config: &mut Config) -> Outcome<()> {
    if let Some(tokens) = end_tokens(json)? {
        config.end_tokens = tokens;
    }
    let off = Sampling::default();
    config.sampling = Sampling {
        temperature: if json.flag("do_sample")? { json.optional("temperature")?.unwrap_or(1.0) } else { 0.0 },
        // Some write -1 for off.
        top_k: json.optional::<isize>("top_k")?.map_or(off.top_k, |k| k.max(0) as usize),
        top_p: json.optional("top_p")?.unwrap_or(off.top_p),
        min_p: json.optional("min_p")?.unwrap_or(off.min_p),
        repetition_penalty: json.optional("repetition_penalty")?.unwrap_or(off.repetition_penalty),
        ..off
    };
    config.sampling.check(config.vocabulary).map_err(|error| error.to_string())
}
