//! The one decoder. It knows nothing of devices or kernels: its speed is the compiler's.

use std::path::Path;

use tilewright_tensor::{DType, Pages, Rotation, Tensor};

use crate::{Config, Error, Result, files};

const EMBEDDING: &str = "model.embed_tokens.weight";

/// A transformer's config and weights. Clones share the weights.
#[derive(Clone)]
pub struct Decoder {
    config: Config,
    cache_dtype: DType,
    embedding: Tensor,
    layers: Vec<Layer>,
    norm: Tensor,
    output: Tensor,
}

#[derive(Clone)]
struct Layer {
    attention_norm: Tensor,
    q: Linear,
    k: Linear,
    v: Linear,
    /// For queries and for keys.
    head_norms: Option<[Tensor; 2]>,
    o: Linear,
    feed_forward_norm: Tensor,
    gate: Linear,
    up: Linear,
    down: Linear,
}

#[derive(Clone)]
struct Linear {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Linear {
    fn apply(&self, x: &Tensor) -> Tensor {
        self.bias.iter().fold(x.linear(&self.weight), |y, bias| y + bias)
    }
}

impl Decoder {
    /// Maps a folder's weights.
    ///
    /// Activations are always f32. `precision` is the type of the KV cache, by default the weights' own; f16 and bf16
    /// also convert weights that are stored otherwise.
    pub fn load(folder: &Path, precision: Option<DType>) -> Result<Decoder> {
        let (config, stored) = (Config::read(folder)?, files::weights(folder)?);
        Decoder::assemble(config, precision, |name, shape| {
            let tensor = stored.get(name).ok_or_else(|| Error::file(folder, format!("the weights lack `{name}`")))?;
            tensor.check()?;
            if tensor.shape() != shape || !tensor.dtype().is_float() {
                let found = format!("{}{:?}", tensor.dtype(), tensor.shape());
                return Err(Error::file(
                    folder,
                    format!("`{name}` is {found}, but {} calls for floats {shape:?}", files::CONFIG),
                ));
            }
            Ok(tensor.clone())
        })
    }

    /// Random weights of the config's shapes and type, made on the device that first uses them.
    pub fn random(config: Config, precision: Option<DType>, seed: u64) -> Result<Decoder> {
        let (dtype, mut seed) = (config.dtype, seed);
        Decoder::assemble(config, precision, |name, shape| {
            seed = seed.wrapping_add(1);
            // Matrices keep the size of what passes through them.
            let (centre, spread) =
                if name.contains("norm") { (1.0, 0.2) } else { (0.0, (12.0 / shape[shape.len() - 1] as f32).sqrt()) };
            Ok(((Tensor::uniform(shape, seed) - 0.5) * spread + centre).cast(dtype))
        })
    }

    fn assemble(
        config: Config,
        precision: Option<DType>,
        mut find: impl FnMut(&str, &[usize]) -> Result<Tensor>,
    ) -> Result<Decoder> {
        tilewright_tensor::ensure!(precision.is_none_or(DType::is_float), "the precision must be f32, f16 or bf16");
        let mut weight = |name: &str, shape: &[usize]| -> Result<Tensor> {
            let tensor = find(name, shape)?;
            // Kernels widen to f32 exactly as they load, so for f32 the weights stay as they are.
            Ok(precision
                .filter(|&dtype| dtype != DType::F32)
                .map_or(tensor.clone(), |dtype| tensor.cast(dtype))
                .into_weight())
        };
        let Config { hidden, head_dim, feed_forward, vocabulary, .. } = config;
        let (q_width, kv_width) = (config.heads * head_dim, config.kv_heads * head_dim);
        let embedding = weight(EMBEDDING, &[vocabulary, hidden])?;

        let mut layers = Vec::new();
        for index in 0..config.layers {
            let mut norm = |name: &str, width| weight(&format!("model.layers.{index}.{name}.weight"), &[width]);
            let (attention_norm, feed_forward_norm) =
                (norm("input_layernorm", hidden)?, norm("post_attention_layernorm", hidden)?);
            let head_norms = if config.head_norms {
                Some([norm("self_attn.q_norm", head_dim)?, norm("self_attn.k_norm", head_dim)?])
            } else {
                None
            };
            let mut linear = |name: &str, outputs, inputs| -> Result<Linear> {
                let has_bias = if name.starts_with("mlp") { config.feed_forward_bias } else { config.attention_bias };
                Ok(Linear {
                    weight: weight(&format!("model.layers.{index}.{name}.weight"), &[outputs, inputs])?,
                    bias: has_bias
                        .then(|| weight(&format!("model.layers.{index}.{name}.bias"), &[outputs]))
                        .transpose()?,
                })
            };
            layers.push(Layer {
                attention_norm,
                q: linear("self_attn.q_proj", q_width, hidden)?,
                k: linear("self_attn.k_proj", kv_width, hidden)?,
                v: linear("self_attn.v_proj", kv_width, hidden)?,
                head_norms,
                o: linear("self_attn.o_proj", hidden, q_width)?,
                feed_forward_norm,
                gate: linear("mlp.gate_proj", feed_forward, hidden)?,
                up: linear("mlp.up_proj", feed_forward, hidden)?,
                down: linear("mlp.down_proj", hidden, feed_forward)?,
            });
        }
        let norm = weight("model.norm.weight", &[hidden])?;
        let output =
            if config.tied_embeddings { embedding.clone() } else { weight("lm_head.weight", &[vocabulary, hidden])? };
        Ok(Decoder { cache_dtype: precision.unwrap_or(embedding.dtype()), config, embedding, layers, norm, output })
    }

    /// Its shape.
    pub fn config(&self) -> &Config {
        &self.config
    }

    /// The type in which keys and values are cached.
    pub fn cache_dtype(&self) -> DType {
        self.cache_dtype
    }

    /// The logits that follow the tokens at the indices `wanted`. All tokens' keys and values go into `pools`, one for
    /// each layer.
    pub fn logits(&self, tokens: &Tensor, pages: &Pages, pools: &[Tensor], wanted: &Tensor) -> Result<Tensor> {
        let Config { heads, kv_heads, head_dim, norm_epsilon, .. } = self.config;
        tilewright_tensor::ensure!(
            pools.len() == self.layers.len(),
            "{} layers cannot use {} pools",
            self.layers.len(),
            pools.len()
        );
        let (count, rotation) = (tokens.count(), Rotation::new(&pages.positions, &self.config.rope_frequencies));
        let mut x = self.embedding.take(tokens).cast(DType::F32);
        for (layer, pool) in self.layers.iter().zip(pools) {
            let h = x.rms_norm(&layer.attention_norm, norm_epsilon);
            let mut q = layer.q.apply(&h).reshape([count, heads, head_dim]);
            let mut k = layer.k.apply(&h).reshape([count, kv_heads, head_dim]);
            let v = layer.v.apply(&h).reshape([count, kv_heads, head_dim]);
            if let Some([q_norm, k_norm]) = &layer.head_norms {
                (q, k) = (q.rms_norm(q_norm, norm_epsilon), k.rms_norm(k_norm, norm_epsilon));
            }
            let attended =
                q.rope(&rotation).paged_attention(&k.rope(&rotation), &v, pool, pages, (head_dim as f32).powf(-0.5));
            x += layer.o.apply(&attended.reshape([count, heads * head_dim]));

            let h = x.rms_norm(&layer.feed_forward_norm, norm_epsilon);
            x += layer.down.apply(&(layer.gate.apply(&h).silu() * layer.up.apply(&h)));
        }
        let logits = x.take(wanted).rms_norm(&self.norm, norm_epsilon).linear(&self.output);
        Ok(logits.check().map(|()| logits)?)
    }
}
