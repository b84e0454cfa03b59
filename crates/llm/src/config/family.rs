//! The families of models: what each assumes where its config is silent, and which layers have a window.

use serde_json::{Value, json};

use crate::keys::{Keys, Outcome, merged};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Llama,
    Mistral,
    Qwen2,
    Qwen3,
    Qwen3Moe,
    Gemma2,
    Gemma3,
    Phi3,
    Gpt2,
}

const MODEL_TYPES: [(&str, Family); 10] = [
    ("llama", Family::Llama),
    ("mistral", Family::Mistral),
    ("qwen2", Family::Qwen2),
    ("qwen3", Family::Qwen3),
    ("qwen3_moe", Family::Qwen3Moe),
    ("gemma2", Family::Gemma2),
    ("gemma3", Family::Gemma3),
    ("gemma3_text", Family::Gemma3),
    ("phi3", Family::Phi3),
    ("gpt2", Family::Gpt2),
];

/// GPT-2's own words for the usual keys.
const GPT2_KEYS: [(&str, &str); 7] = [
    ("n_layer", "num_hidden_layers"),
    ("n_embd", "hidden_size"),
    ("n_head", "num_attention_heads"),
    ("n_inner", "intermediate_size"),
    ("n_positions", "max_position_embeddings"),
    ("layer_norm_epsilon", "rms_norm_eps"),
    ("activation_function", "hidden_act"),
];

/// Settings that make another model of it.
const REFUSED: [(&str, bool); 4] = [
    ("use_bidirectional_attention", true),
    ("add_cross_attention", true),
    ("scale_attn_by_inverse_layer_idx", true),
    ("scale_attn_weights", false),
];

impl Family {
    /// A config's family, and its text model's keys with the family's defaults filled in.
    pub fn identify(config: &Value) -> Outcome<(Family, Value)> {
        let name: &str = config.required("model_type")?;
        let Some(&(_, family)) = MODEL_TYPES.iter().find(|(known, _)| *known == name) else {
            let known = MODEL_TYPES.map(|(name, _)| name).join(", ");
            return Err(format!("the model type `{name}` is not supported; these are: {known}"));
        };
        let common = json!({ "rms_norm_eps": 1e-6, "hidden_act": "silu", "max_position_embeddings": 32_768 });
        let mut json = merged([&common, &family.defaults(), config, &config["text_config"]]);
        // A model that also sees images lists all its end tokens outside the text model's keys.
        if !config["eos_token_id"].is_null() {
            json["eos_token_id"] = config["eos_token_id"].clone();
        }
        if family == Family::Gpt2 {
            for (own, usual) in GPT2_KEYS.into_iter().filter(|(own, _)| !config[own].is_null()) {
                json[usual] = config[own].clone();
            }
            if json["intermediate_size"].is_null() {
                json["intermediate_size"] = json.required::<usize>("hidden_size")?.saturating_mul(4).into();
            }
        }
        if let Some(method) = json["quantization_config"]["quant_method"].as_str() {
            return Err(format!("a model quantised by `{method}` is not supported; GGUF and MLX's affine format are"));
        } else if json["quantization"].is_null() && !json["quantization_config"].is_null() {
            return Err("a model quantised in this way is not supported; GGUF and MLX's affine format are".into());
        }
        match REFUSED.into_iter().find(|&(key, value)| json[key] == value) {
            Some((key, value)) => Err(format!("`{key}: {value}` is not supported")),
            None => Ok((family, json)),
        }
    }

    /// As in `transformers`.
    fn defaults(self) -> Value {
        let gemma = json!({
            "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
            "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26, "sliding_window": 4096,
            "hidden_activation": "gelu_pytorch_tanh", "tie_word_embeddings": true,
        });
        let qwen = json!({ "sliding_window": 4096, "max_window_layers": 28 });
        let own = match self {
            Family::Llama => json!({ "max_position_embeddings": 2048 }),
            Family::Mistral => {
                json!({ "num_key_value_heads": 8, "max_position_embeddings": 131_072, "sliding_window": 4096 })
            }
            Family::Qwen2 => qwen,
            Family::Qwen3 => merged([&qwen, &json!({ "head_dim": 128 })]),
            Family::Qwen3Moe => json!({
                "num_key_value_heads": 4, "sliding_window": 4096, "num_experts": 128, "num_experts_per_tok": 8,
                "moe_intermediate_size": 768, "intermediate_size": 6144, "decoder_sparse_step": 1,
            }),
            Family::Gemma2 => json!({
                "vocab_size": 256_000, "max_position_embeddings": 8192, "sliding_window_pattern": 2,
                "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
            }),
            Family::Gemma3 => json!({
                "vocab_size": 262_208, "max_position_embeddings": 131_072, "sliding_window_pattern": 6,
                "rope_theta": 1e6,
            }),
            Family::Phi3 => json!({
                "rms_norm_eps": 1e-5, "max_position_embeddings": 4096, "original_max_position_embeddings": 4096,
            }),
            Family::Gpt2 => json!({
                "rms_norm_eps": 1e-5, "max_position_embeddings": 1024, "hidden_act": "gelu_new",
                "tie_word_embeddings": true,
            }),
        };
        if self.is_gemma() { merged([&gemma, &own]) } else { own }
    }

    pub fn is_gemma(self) -> bool {
        matches!(self, Family::Gemma2 | Family::Gemma3)
    }

    /// Whether it heeds `attention_bias`.
    pub fn may_have_bias(self) -> bool {
        !matches!(self, Family::Mistral | Family::Qwen2 | Family::Phi3)
    }

    /// Each layer's window.
    pub fn windows(self, json: &Value, layers: usize) -> Outcome<Vec<Option<usize>>> {
        let is_used = match self {
            Family::Llama | Family::Gpt2 => false,
            Family::Qwen2 | Family::Qwen3 | Family::Qwen3Moe => json.flag("use_sliding_window")?,
            _ => true,
        };
        let window = if is_used { json.size("sliding_window", usize::MAX)? } else { None };
        let slides: Vec<bool> = match (json.optional::<Vec<&str>>("layer_types")?, self) {
            (Some(types), _) if types.len() != layers => {
                return Err(format!("`layer_types` has {} entries for {layers} layers", types.len()));
            }
            (Some(types), _) => {
                let slides = types.into_iter().map(|name| match name {
                    "sliding_attention" => Ok(true),
                    "full_attention" => Ok(false),
                    other => Err(format!("the layer type `{other}` is not supported")),
                });
                slides.collect::<Outcome<_>>()?
            }
            (None, Family::Qwen2 | Family::Qwen3) if is_used => {
                let first: usize = json.required("max_window_layers")?;
                (0..layers).map(|layer| layer >= first).collect()
            }
            (None, Family::Gemma2 | Family::Gemma3) => {
                let period = json.required_size("sliding_window_pattern", usize::MAX)?;
                (0..layers).map(|layer| !(layer + 1).is_multiple_of(period)).collect()
            }
            (None, _) => vec![true; layers],
        };
        Ok(slides.into_iter().map(|slides| window.filter(|_| slides)).collect())
    }
}
