//! What a decoder computes. What would change the result and is not implemented is refused.

mod family;
mod generation;
mod gguf;
mod rope;

use std::path::Path;

use serde_json::Value;
use tilewright_tensor::{DType, MAX_POSITION, Pairing, Sampling};

pub(crate) use self::family::Family;
pub use self::rope::LongRope;
use crate::files::Files;
use crate::keys::{Keys, Outcome};
use crate::{Error, Result, files};

/// The largest width or vocabulary, the most layers or experts, and the largest head.
const MAX_WIDTH: usize = 1 << 22;
const MAX_LAYERS: usize = 1024;
const MAX_EXPERTS: usize = 1024;
const MAX_HEAD_DIM: usize = 512;

/// All that decides what a decoder computes, apart from its weights.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub struct Config {
    pub(crate) family: Family,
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
    /// Norms take the mean away and add a bias. Otherwise they are RMS norms.
    pub layer_norm: bool,
    /// Queries and keys are normalised per head.
    pub head_norms: bool,
    /// What attention and the feed-forward block give is normalised before it is added.
    pub result_norms: bool,
    /// For queries, keys and values.
    pub attention_bias: bool,
    pub attention_output_bias: bool,
    pub feed_forward_bias: bool,
    pub activation: Activation,
    /// The activation of one projection multiplies another.
    pub gated: bool,
    pub experts: Option<Experts>,
    /// The embedding is also the output matrix, unless one is stored.
    pub tied_embeddings: bool,
    pub embedding_scale: f32,
    /// What the products of queries and keys are multiplied by.
    pub attention_scale: f32,
    /// Soft caps on attention's scores, and on the logits.
    pub attention_cap: Option<f32>,
    pub logit_cap: Option<f32>,
    /// For each layer, how many positions a token sees, its own included, if not all.
    pub windows: Vec<Option<usize>>,
    /// Radians per position, for each pair of a head's values that turns. With none, positions have an embedding.
    pub rope_frequencies: Vec<f32>,
    /// Those of the layers that have a window, where they differ.
    pub window_frequencies: Option<Vec<f32>>,
    pub long_rope: Option<LongRope>,
    /// What the values that turn are multiplied by.
    pub rope_scale: f32,
    pub rope_pairing: Pairing,
    /// The type that the config says its weights have.
    pub dtype: DType,
    /// Tokens that end an answer.
    pub end_tokens: Vec<u32>,
    /// How the model's makers say to draw tokens; greedy if they do not say.
    pub sampling: Sampling,
}

/// The function in the feed-forward block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
}

/// A mixture of feed-forward blocks, of which a router chooses a few for each token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Experts {
    /// How many there are in a layer.
    pub count: usize,
    /// How many a token uses.
    pub chosen: usize,
    /// The inner width of each.
    pub width: usize,
    /// The chosen ones' shares add up to 1.
    pub normalised: bool,
    /// For each layer, whether it has experts or one plain block.
    pub layers: Vec<bool>,
}

impl Config {
    /// Reads a GGUF file's metadata, or a folder's `config.json` and `generation_config.json`.
    pub fn read(model: &Path) -> Result<Config> {
        Config::of(&Files::open(model)?)
    }

    pub(crate) fn of(files: &Files) -> Result<Config> {
        let folder = match files {
            Files::Gguf(file) => return gguf::read(file).map_err(|cause| file.error(cause)),
            Files::Folder(folder) => folder,
        };
        let json = files::read_config(folder)?;
        let mut config = Config::parse(&json).map_err(|cause| Error::file(folder.join(files::CONFIG), cause))?;
        let path = folder.join(files::GENERATION_CONFIG);
        if let Some(json) = files::read_json(&path)? {
            generation::apply(&json, &mut config).map_err(|cause| Error::file(path, cause))?;
        }
        Ok(config)
    }

    /// From the keys of `config.json`.
    fn parse(json: &Value) -> Outcome<Config> {
        let (family, json) = Family::identify(json)?;
        let (layers, hidden) =
            (json.required_size("num_hidden_layers", MAX_LAYERS)?, json.required_size("hidden_size", MAX_WIDTH)?);
        let heads = json.required_size("num_attention_heads", MAX_WIDTH)?;
        let kv_heads = json.size("num_key_value_heads", heads)?.unwrap_or(heads);
        let head_dim = json.size("head_dim", MAX_HEAD_DIM)?.unwrap_or(hidden / heads);
        if !heads.is_multiple_of(kv_heads) || !(1..=MAX_HEAD_DIM).contains(&head_dim) {
            return Err(format!("{heads} heads of {head_dim} values on {kv_heads} key heads are not supported"));
        }
        let (is_gemma, is_gpt2) = (family.is_gemma(), family == Family::Gpt2);
        let attention_bias = is_gpt2 || (family.may_have_bias() && json.flag("attention_bias")?);
        let query_scalar = json.positive("query_pre_attn_scalar")?.filter(|_| is_gemma);
        let mut config = Config {
            family,
            layers,
            hidden,
            heads,
            kv_heads,
            head_dim,
            feed_forward: json.required_size("intermediate_size", MAX_WIDTH)?,
            vocabulary: json.required_size("vocab_size", MAX_WIDTH)?,
            context: json.required_size("max_position_embeddings", usize::MAX)?.min(MAX_POSITION),
            norm_epsilon: json.required("rms_norm_eps")?,
            layer_norm: is_gpt2,
            head_norms: matches!(family, Family::Qwen3 | Family::Qwen3Moe | Family::Gemma3),
            result_norms: is_gemma,
            attention_bias: attention_bias || family == Family::Qwen2,
            attention_output_bias: attention_bias,
            feed_forward_bias: is_gpt2 || (family == Family::Llama && json.flag("mlp_bias")?),
            activation: activation(json.required(if is_gemma { "hidden_activation" } else { "hidden_act" })?)?,
            gated: !is_gpt2,
            experts: (family == Family::Qwen3Moe).then(|| experts(&json, layers)).transpose()?,
            tied_embeddings: json.flag("tie_word_embeddings")?,
            embedding_scale: if is_gemma { (hidden as f32).sqrt() } else { 1.0 },
            attention_scale: query_scalar.unwrap_or(head_dim as f32).powf(-0.5),
            attention_cap: json.positive("attn_logit_softcapping")?.filter(|_| family == Family::Gemma2),
            logit_cap: json.positive("final_logit_softcapping")?.filter(|_| is_gemma),
            windows: family.windows(&json, layers)?,
            rope_frequencies: Vec::new(),
            window_frequencies: None,
            long_rope: None,
            rope_scale: 1.0,
            rope_pairing: Pairing::HalfSplit,
            dtype: match json.optional("dtype")?.or(json.optional("torch_dtype")?) {
                Some("bfloat16") => DType::BF16,
                Some("float16") => DType::F16,
                _ => DType::F32,
            },
            end_tokens: generation::end_tokens(&json)?.unwrap_or_default(),
            sampling: Sampling::default(),
        };
        if !is_gpt2 {
            rope::apply(&json, &mut config)?;
        }
        Ok(config)
    }

    /// Whether a sequence of this many tokens turns by the frequencies of [`Config::long_rope`].
    pub(crate) fn is_long(&self, tokens: usize) -> bool {
        self.long_rope.as_ref().is_some_and(|long| tokens > long.after)
    }
}

fn activation(name: &str) -> Outcome<Activation> {
    match name {
        "silu" | "swish" => Ok(Activation::Silu),
        "gelu" => Ok(Activation::Gelu),
        "gelu_new" | "gelu_fast" | "gelu_pytorch_tanh" => Ok(Activation::GeluTanh),
        other => Err(format!("the activation `{other}` is not supported")),
    }
}

fn experts(json: &Value, layers: usize) -> Outcome<Experts> {
    let count = json.size("num_local_experts", MAX_EXPERTS)?;
    let count = count.map_or_else(|| json.required_size("num_experts", MAX_EXPERTS), Ok)?;
    let step = json.required_size("decoder_sparse_step", usize::MAX)?;
    let plain: Vec<usize> = json.optional("mlp_only_layers")?.unwrap_or_default();
    Ok(Experts {
        count,
        chosen: json.required_size("num_experts_per_tok", count)?,
        width: json.required_size("moe_intermediate_size", MAX_WIDTH)?,
        normalised: json.flag("norm_topk_prob")?,
        layers: (0..layers).map(|layer| (layer + 1).is_multiple_of(step) && !plain.contains(&layer)).collect(),
    })
}
