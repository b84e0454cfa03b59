//! A GGUF file's metadata, put in the words of `config.json`.

use serde_json::{Value, json};
use tilewright_tensor::{DType, Pairing};

use super::{Config, Family, MAX_LAYERS, generation};
use crate::gguf::Gguf;
use crate::keys::{Keys, Outcome};

/// Each architecture's `model_type`. Mistral's files say `llama`.
const ARCHITECTURES: [(&str, &str); 8] = [
    ("llama", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("gemma2", "gemma2"),
    ("gemma3", "gemma3"),
    ("phi3", "phi3"),
    ("gpt2", "gpt2"),
];

/// Keys under the architecture's name.
const KEYS: [(&str, &str); 18] = [
    ("block_count", "num_hidden_layers"),
    ("context_length", "max_position_embeddings"),
    ("embedding_length", "hidden_size"),
    ("feed_forward_length", "intermediate_size"),
    ("attention.head_count", "num_attention_heads"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.layer_norm_epsilon", "rms_norm_eps"),
    ("attention.head_count_kv", "num_key_value_heads"),
    ("attention.key_length", "head_dim"),
    ("attention.sliding_window", "sliding_window"),
    ("attn_logit_softcapping", "attn_logit_softcapping"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("expert_count", "num_experts"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_feed_forward_length", "moe_intermediate_size"),
    ("rope.freq_base", "rope_theta"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
];

/// Keys under `rope.scaling`.
const SCALING_KEYS: [(&str, &str); 5] = [
    ("factor", "factor"),
    ("yarn_attn_factor", "attention_factor"),
    ("yarn_beta_fast", "beta_fast"),
    ("yarn_beta_slow", "beta_slow"),
    ("yarn_truncate", "truncate"),
];

/// Keys under `general.sampling`, with their names in `generation_config.json`.
const SAMPLING_KEYS: [(&str, &str); 5] = [
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];

pub fn read(file: &Gguf) -> Outcome<Config> {
    let architecture: &str = file.metadata.required("general.architecture")?;
    let Some(&(_, model_type)) = ARCHITECTURES.iter().find(|(known, _)| *known == architecture) else {
        let known = ARCHITECTURES.map(|(name, _)| name).join(", ");
        return Err(format!("the architecture `{architecture}` is not supported; these are: {known}"));
    };
    let key = |name: &str| format!("{architecture}.{name}");
    let layers = file.metadata.required_size(&key("block_count"), MAX_LAYERS)?;
    let embedding = file.tensors.get("token_embd.weight").ok_or("the weights lack `token_embd.weight`")?;
    // What a file leaves out follows from its sizes or is off, whatever the family's config would assume.
    let mut json = json!({
        "model_type": model_type, "vocab_size": embedding.shape()[0], "tie_word_embeddings": true, "norm_topk_prob": true,
        "head_dim": null, "num_key_value_heads": null, "query_pre_attn_scalar": null, "sliding_window": null,
    });
    for (own, usual) in KEYS {
        let value = &file.metadata[key(own)];
        if value.as_f64() != Some(0.0) && !value.is_null() {
            json[usual] = value.clone();
        }
    }
    if architecture != "qwen3moe" && !json["num_experts"].is_null() {
        return Err(format!("a mixture of experts of the architecture `{architecture}` is not supported"));
    }
    match &file.metadata[key("attention.sliding_window_pattern")] {
        Value::Array(slides) => {
            let types =
                slides.iter().map(|slides| if *slides == true { "sliding_attention" } else { "full_attention" });
            json["layer_types"] = types.collect();
        }
        period @ Value::Number(_) => json["sliding_window_pattern"] = period.clone(),
        _ => {}
    }
    if architecture == "llama" && !json["sliding_window"].is_null() {
        json["model_type"] = "mistral".into();
    }
    let (hidden, heads) = (json.required::<f64>("hidden_size")?, json.required::<f64>("num_attention_heads")?);
    if let Some(dims) = file.metadata.optional::<f64>(&key("rope.dimension_count"))? {
        // The share is multiplied out again and rounded down.
        json["partial_rotary_factor"] = ((dims + 0.5) / json.optional("head_dim")?.unwrap_or(hidden / heads)).into();
    }
    // The files do not record that the 27B Gemmas scale their queries otherwise; their depth tells them apart.
    if matches!((architecture, layers), ("gemma2", 46) | ("gemma3", 62)) {
        json["query_pre_attn_scalar"] = (hidden / heads).into();
    }
    json["rope_scaling"] = scaling(file, &key("rope"))?;

    let mut config = Config::parse(&json)?;
    let has = |name: &str| file.tensors.contains_key(&format!("blk.0.{name}"));
    config.attention_bias = has("attn_q.bias") || has("attn_qkv.bias");
    (config.attention_output_bias, config.feed_forward_bias) = (has("attn_output.bias"), has("ffn_down.bias"));
    if let Some(experts) = &mut config.experts {
        experts.layers =
            (0..layers).map(|at| file.tensors.contains_key(&format!("blk.{at}.ffn_gate_inp.weight"))).collect();
    }
    // These files hold the rows of queries and keys reordered, so that the values of a pair are neighbours.
    if matches!(config.family, Family::Llama | Family::Mistral) {
        config.rope_pairing = Pairing::Adjacent;
    }
    config.dtype = if embedding.format().is_some() { DType::F16 } else { embedding.dtype() };

    let mut generation = json!({});
    for (own, usual) in SAMPLING_KEYS {
        generation[usual] = file.metadata[format!("general.sampling.{own}")].clone();
    }
    generation["do_sample"] =
        ["temperature", "top_k", "top_p", "min_p"].iter().any(|key| !generation[key].is_null()).into();
    let ends = ["eos", "eot", "eom"].map(|name| &file.metadata[format!("tokenizer.ggml.{name}_token_id")]);
    generation["eos_token_id"] = ends.into_iter().filter(|id| id.is_u64()).cloned().collect();
    generation::apply(&generation, &mut config)?;
    Ok(config)
}

/// Llama 3's scaling and LongRoPE are stored as tensors of factors for each pair, and the others as keys.
fn scaling(file: &Gguf, rope: &str) -> Outcome<Value> {
    let (key, mut scaling) = (|name: &str| format!("{rope}.scaling.{name}"), json!({}));
    for (own, usual) in SCALING_KEYS {
        scaling[usual] = file.metadata[key(own)].clone();
    }
    if scaling["factor"].is_null() {
        scaling["factor"] = file.metadata[format!("{rope}.scale_linear")].clone();
    }
    let factors = |name: &str| {
        let values = file.tensors.get(name).map(|tensor| tensor.to_vec::<f32>());
        values.transpose().map_err(|error| format!("`{name}`: {error}"))
    };
    let fixed = factors("rope_freqs.weight")?;
    let short = factors("rope_factors_short.weight")?.or(fixed.clone());
    let is_stretched = scaling["factor"].as_f64().is_some_and(|factor| factor != 0.0 && factor != 1.0);
    match (file.metadata.optional(&key("type"))?.unwrap_or("linear"), short) {
        (kind @ ("linear" | "yarn"), Some(_)) if is_stretched => {
            Err(format!("the RoPE scaling `{kind}` on top of stored factors is not supported"))
        }
        (_, Some(short)) => Ok(json!({
            "rope_type": "longrope", "short_factor": short, "long_factor": factors("rope_factors_long.weight")?.or(fixed),
            "attention_factor": file.metadata.positive(&key("attn_factor"))?.unwrap_or(1.0),
        })),
        ("none", None) => Ok(Value::Null),
        ("linear" | "yarn", None) if !is_stretched => Ok(Value::Null),
        (kind, None) => {
            scaling["rope_type"] = kind.into();
            Ok(scaling)
        }
    }
}
