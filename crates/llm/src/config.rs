//! A decoder's shape, read from `config.json`. What would change the result and is not implemented is refused.

use std::f32::consts::TAU;
use std::path::Path;

use serde::Deserialize;
use serde_json::Value;
use tilewright_tensor::{DType, MAX_POSITION};

use crate::{Error, Result, files};

/// The largest width or vocabulary, the most layers, and the largest head.
const MAX_WIDTH: usize = 1 << 22;
const MAX_LAYERS: usize = 1024;
const MAX_HEAD_DIM: usize = 512;

/// All that decides what a decoder computes, apart from its weights.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Config {
    pub layers: usize,
    pub hidden: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub feed_forward: usize,
    pub vocabulary: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    pub norm_epsilon: f32,
    /// Queries and keys are normalised per head.
    pub head_norms: bool,
    pub attention_bias: bool,
    pub feed_forward_bias: bool,
    /// The embedding is also the output matrix.
    pub tied_embeddings: bool,
    /// Radians per position, for each pair of a head's values.
    pub rope_frequencies: Vec<f32>,
    /// The type that the config says its weights have.
    pub dtype: DType,
    /// Tokens that end an answer.
    pub end_tokens: Vec<u32>,
}

#[derive(Deserialize)]
struct Stored {
    num_hidden_layers: usize,
    hidden_size: usize,
    num_attention_heads: usize,
    num_key_value_heads: Option<usize>,
    head_dim: Option<usize>,
    intermediate_size: usize,
    vocab_size: usize,
    max_position_embeddings: Option<usize>,
    rms_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    attention_bias: Option<bool>,
    mlp_bias: Option<bool>,
    tie_word_embeddings: Option<bool>,
    use_sliding_window: Option<bool>,
    quantization_config: Option<Value>,
    quantization: Option<Value>,
    /// `transformers` 4 writes these three, and 5 the two after.
    rope_theta: Option<f32>,
    rope_scaling: Option<Rope>,
    torch_dtype: Option<String>,
    rope_parameters: Option<Rope>,
    dtype: Option<String>,
    #[serde(flatten)]
    ends: Ends,
}

#[derive(Default, Deserialize)]
struct Rope {
    rope_type: Option<String>,
    r#type: Option<String>,
    rope_theta: Option<f32>,
    factor: Option<f32>,
    low_freq_factor: Option<f32>,
    high_freq_factor: Option<f32>,
    original_max_position_embeddings: Option<f32>,
}

#[derive(Deserialize)]
struct Ends {
    eos_token_id: Option<OneOrMany>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum OneOrMany {
    One(u32),
    Many(Vec<u32>),
}

impl Ends {
    fn ids(self) -> Option<Vec<u32>> {
        self.eos_token_id.map(|ids| match ids {
            OneOrMany::One(id) => vec![id],
            OneOrMany::Many(ids) => ids,
        })
    }
}

impl Config {
    /// Reads a model folder's `config.json`, and its `generation_config.json` if it has one.
    pub fn read(folder: &Path) -> Result<Config> {
        let path = folder.join(files::CONFIG);
        let json = files::read_json(&path)?.ok_or_else(|| files::missing(folder, files::CONFIG))?;
        let mut config = Config::parse(json).map_err(|cause| Error::file(path, cause))?;
        let ends = files::read_json::<Ends>(&folder.join(files::GENERATION_CONFIG))?.and_then(Ends::ids);
        config.end_tokens = ends.unwrap_or(config.end_tokens);
        Ok(config)
    }

    fn parse(json: Value) -> Result<Config, String> {
        let is_qwen3 = match json["model_type"].as_str() {
            Some("llama") => false,
            Some("qwen3") => true,
            Some(other) => return Err(format!("the model type `{other}` is not supported; `llama` and `qwen3` are")),
            None => return Err("it has no `model_type`".into()),
        };
        let stored = Stored::deserialize(json).map_err(|error| error.to_string())?;
        let unsupported = match stored.hidden_act.as_deref() {
            _ if stored.quantization_config.is_some() || stored.quantization.is_some() => {
                Some("a quantised model".into())
            }
            _ if stored.use_sliding_window == Some(true) => Some("sliding-window attention".into()),
            None | Some("silu" | "swish") => None,
            Some(other) => Some(format!("the activation `{other}`")),
        };
        if let Some(what) = unsupported {
            return Err(format!("{what} is not supported"));
        }

        let heads = stored.num_attention_heads;
        let kv_heads = stored.num_key_value_heads.unwrap_or(heads);
        let head_dim = stored.head_dim.unwrap_or(if is_qwen3 { 128 } else { stored.hidden_size / heads.max(1) });
        let context = stored.max_position_embeddings.unwrap_or(if is_qwen3 { 32_768 } else { 2048 }).min(MAX_POSITION);
        for (name, size, limit) in [
            ("num_hidden_layers", stored.num_hidden_layers, MAX_LAYERS),
            ("hidden_size", stored.hidden_size, MAX_WIDTH),
            ("num_attention_heads", heads, MAX_WIDTH),
            ("num_key_value_heads", kv_heads, heads),
            ("head_dim", head_dim, MAX_HEAD_DIM),
            ("intermediate_size", stored.intermediate_size, MAX_WIDTH),
            ("vocab_size", stored.vocab_size, MAX_WIDTH),
            ("max_position_embeddings", context, MAX_POSITION),
        ] {
            if !(1..=limit).contains(&size) {
                return Err(format!("`{name}` is {size}; it must be from 1 to {limit}"));
            }
        }
        if !heads.is_multiple_of(kv_heads) || !head_dim.is_multiple_of(2) {
            return Err(format!(
                "{heads} heads of {head_dim} values cannot share {kv_heads} key heads and turn in pairs"
            ));
        }

        let rope = stored.rope_scaling.or(stored.rope_parameters).unwrap_or_default();
        Ok(Config {
            layers: stored.num_hidden_layers,
            hidden: stored.hidden_size,
            heads,
            kv_heads,
            head_dim,
            feed_forward: stored.intermediate_size,
            vocabulary: stored.vocab_size,
            context,
            norm_epsilon: stored.rms_norm_eps.unwrap_or(1e-6),
            head_norms: is_qwen3,
            attention_bias: stored.attention_bias == Some(true),
            feed_forward_bias: stored.mlp_bias == Some(true) && !is_qwen3,
            tied_embeddings: stored.tie_word_embeddings == Some(true),
            rope_frequencies: rope.frequencies(stored.rope_theta, head_dim)?,
            dtype: match stored.dtype.or(stored.torch_dtype).as_deref() {
                Some("bfloat16") => DType::BF16,
                Some("float16") => DType::F16,
                _ => DType::F32,
            },
            end_tokens: stored.ends.ids().unwrap_or_default(),
        })
    }
}

impl Rope {
    /// In f32 throughout, as the models were trained: at a late position the last bit of a frequency shows.
    fn frequencies(&self, theta: Option<f32>, head_dim: usize) -> Result<Vec<f32>, String> {
        let theta = self.rope_theta.or(theta).unwrap_or(10_000.0);
        let base = (0..head_dim).step_by(2).map(|i| 1.0 / theta.powf(i as f32 / head_dim as f32));
        let need = |value: Option<f32>, name| value.ok_or(format!("the RoPE scaling lacks `{name}`"));
        let frequencies: Vec<f32> = match self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default") {
            "default" => base.collect(),
            "linear" => need(self.factor, "factor").map(|factor| base.map(|frequency| frequency / factor).collect())?,
            "llama3" => {
                let (factor, trained) = (
                    need(self.factor, "factor")?,
                    need(self.original_max_position_embeddings, "original_max_position_embeddings")?,
                );
                let (low, high) =
                    (need(self.low_freq_factor, "low_freq_factor")?, need(self.high_freq_factor, "high_freq_factor")?);
                // Pairs that turn few times over the trained length are slowed by the factor; fast ones are kept.
                let blend = |frequency: f32| {
                    let kept = ((trained / (TAU / frequency) - low) / (high - low)).clamp(0.0, 1.0);
                    (1.0 - kept) * frequency / factor + kept * frequency
                };
                base.map(blend).collect()
            }
            other => return Err(format!("the RoPE scaling `{other}` is not supported; `linear` and `llama3` are")),
        };
        let is_sane = frequencies.iter().all(|frequency| (0.0..=1.0).contains(frequency));
        if is_sane { Ok(frequencies) } else { Err("`rope_theta` and the RoPE factor must be at least 1".into()) }
    }
}
