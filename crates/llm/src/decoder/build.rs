//! Puts a decoder together from weights, stored or made up.

use tilewright_tensor::{DType, Format, Tensor, ensure};

use super::layer::{FeedForward, Layer, Linear, Norm};
use super::{Body, Storage};
use crate::files::Files;
use crate::weights::{Part, Stored, Wanted};
use crate::{Config, Result};

pub fn stored(files: &Files, storage: Storage) -> Result<Body> {
    let config = Config::of(files)?;
    let mut stored = Stored::open(files, &config)?;
    ensure!(
        storage.quant.is_none() || !stored.is_packed(),
        "the model is already quantised; only weights that are stored as floats can be quantised on loading"
    );
    let has_output = stored.output().is_some();
    let body = Builder::new(&config, storage, |wanted| stored.find(wanted))?.body(has_output)?;
    stored.check_all_used().map(|()| body)
}

pub fn random(config: &Config, storage: Storage, mut seed: u64) -> Result<Body> {
    let make = |wanted: Wanted| {
        seed = seed.wrapping_add(1);
        // Matrices keep the size of what passes through them.
        let deviation = (wanted.shape[wanted.shape.len() - 1] as f32).powf(-0.5);
        if let Some(format) = format_for(storage, wanted) {
            return Ok(Tensor::random_packed(format, wanted.shape, deviation, seed));
        }
        let is_scale = wanted.part.is_norm() && !wanted.is_bias;
        let (centre, spread) = if is_scale { (1.0, 0.2) } else { (0.0, 12f32.sqrt() * deviation) };
        Ok(((Tensor::uniform(wanted.shape, seed) - 0.5) * spread + centre).cast(config.dtype))
    };
    Builder::new(config, storage, make)?.body(false)
}

/// The format that a weight is to be quantised to. A router is small, and its errors change which experts run.
fn format_for(storage: Storage, wanted: Wanted) -> Option<Format> {
    let is_packed = wanted.shape.len() > 1 && !matches!(wanted.part, Part::Router | Part::Positions);
    storage.quant.filter(|_| is_packed)?.for_depth(wanted.shape[wanted.shape.len() - 1])
}

struct Builder<'a, F> {
    config: &'a Config,
    storage: Storage,
    find: F,
    layer: usize,
    /// The memory that the weights so far take on a device.
    bytes: usize,
    /// The type that the embedding is stored in, unless it is packed.
    stored_dtype: Option<DType>,
}

impl<'a, F: FnMut(Wanted) -> Result<Tensor>> Builder<'a, F> {
    fn new(config: &'a Config, storage: Storage, find: F) -> Result<Self> {
        let is_float = |dtype: DType| dtype.computed() == DType::F32;
        ensure!(storage.precision.is_none_or(is_float), "the precision must be f32, f16 or bf16");
        ensure!(config.windows.len() == config.layers, "the config must have a window, or none, for each layer");
        Ok(Builder { config, storage, find, layer: 0, bytes: 0, stored_dtype: None })
    }

    fn body(mut self, has_output: bool) -> Result<Body> {
        let config @ &Config { vocabulary, hidden, context, .. } = self.config;
        let embedding = self.weight(Part::Embedding, &[vocabulary, hidden])?;
        let positions = config.rope_frequencies.is_empty().then(|| self.weight(Part::Positions, &[context, hidden]));
        let layers = (0..config.layers).map(|layer| self.layer(layer)).collect::<Result<_>>()?;
        let norm = self.norm(Part::Norm, hidden)?;
        let is_tied = config.tied_embeddings && !has_output;
        let output = if is_tied { embedding.clone() } else { self.weight(Part::Output, &[vocabulary, hidden])? };
        Ok(Body {
            config: config.clone(),
            cache_dtype: self.storage.precision.or(self.stored_dtype).unwrap_or(DType::BF16),
            weight_bytes: self.bytes,
            devices: Default::default(),
            embedding,
            positions: positions.transpose()?,
            layers,
            norm,
            output,
        })
    }

    fn layer(&mut self, layer: usize) -> Result<Layer> {
        self.layer = layer;
        let config @ &Config { hidden, head_dim, attention_bias, .. } = self.config;
        let (q, kv) = (config.heads * head_dim, config.kv_heads * head_dim);
        Ok(Layer {
            attention_norm: self.norm(Part::AttentionNorm, hidden)?,
            q: self.linear(Part::Q, [q, hidden], attention_bias)?,
            k: self.linear(Part::K, [kv, hidden], attention_bias)?,
            v: self.linear(Part::V, [kv, hidden], attention_bias)?,
            head_norms: self.norms(config.head_norms, [Part::QNorm, Part::KNorm], head_dim)?,
            o: self.linear(Part::O, [hidden, q], config.attention_output_bias)?,
            feed_forward_norm: self.norm(Part::FeedForwardNorm, hidden)?,
            feed_forward: self.feed_forward()?,
            result_norms: self.norms(
                config.result_norms,
                [Part::AttentionResultNorm, Part::FeedForwardResultNorm],
                hidden,
            )?,
            window: config.windows[layer],
        })
    }

    fn feed_forward(&mut self) -> Result<FeedForward> {
        let Config { hidden, feed_forward: width, feed_forward_bias: has_bias, gated, .. } = *self.config;
        Ok(match self.config.experts.as_ref().filter(|experts| experts.layers.get(self.layer) == Some(&true)) {
            Some(experts) => FeedForward::Mixture {
                router: self.weight(Part::Router, &[experts.count, hidden])?,
                gates: self.weight(Part::Gates, &[experts.count, experts.width, hidden])?,
                ups: self.weight(Part::Ups, &[experts.count, experts.width, hidden])?,
                downs: self.weight(Part::Downs, &[experts.count, hidden, experts.width])?,
                chosen: experts.chosen,
                normalised: experts.normalised,
            },
            None => FeedForward::Plain {
                gate: gated.then(|| self.linear(Part::Gate, [width, hidden], has_bias)).transpose()?,
                up: self.linear(Part::Up, [width, hidden], has_bias)?,
                down: self.linear(Part::Down, [hidden, width], has_bias)?,
            },
        })
    }

    fn linear(&mut self, part: Part, shape: [usize; 2], has_bias: bool) -> Result<Linear> {
        let weight = self.weight(part, &shape)?;
        // f16 would serve as well, but some models' activations overflow it.
        let takes_bf16 = weight.dtype() == DType::BF16 && self.storage.precision != Some(DType::F32);
        Ok(Linear { weight, bias: self.bias(has_bias, part, shape[0])?, takes_bf16 })
    }

    fn norm(&mut self, part: Part, width: usize) -> Result<Norm> {
        let (weight, bias) = (self.weight(part, &[width])?, self.bias(self.config.layer_norm, part, width)?);
        Ok(Norm { weight, bias, epsilon: self.config.norm_epsilon })
    }

    fn norms(&mut self, are_there: bool, [a, b]: [Part; 2], width: usize) -> Result<Option<[Norm; 2]>> {
        are_there.then(|| Ok([self.norm(a, width)?, self.norm(b, width)?])).transpose()
    }

    fn bias(&mut self, is_there: bool, part: Part, width: usize) -> Result<Option<Tensor>> {
        is_there.then(|| self.tensor(Wanted { part, layer: self.layer, is_bias: true, shape: &[width] })).transpose()
    }

    fn weight(&mut self, part: Part, shape: &[usize]) -> Result<Tensor> {
        self.tensor(Wanted { part, layer: self.layer, is_bias: false, shape })
    }

    fn tensor(&mut self, wanted: Wanted) -> Result<Tensor> {
        let found = (self.find)(wanted)?;
        if wanted.part == Part::Embedding && found.format().is_none() {
            self.stored_dtype = Some(found.dtype());
        }
        let tensor = match (format_for(self.storage, wanted), self.storage.precision) {
            _ if found.format().is_some() => found,
            (Some(format), _) => found.quantize(format),
            // Kernels widen to f32 exactly as they load, so for f32 the weights stay as they are.
            (None, Some(dtype)) if dtype != DType::F32 && wanted.shape.len() > 1 => found.cast(dtype),
            _ => found,
        };
        tensor.check()?;
        let bytes =
            tensor.format().map_or(tensor.count() * tensor.dtype().size(), |format| format.stored_bytes(wanted.shape));
        self.bytes = self.bytes.saturating_add(bytes);
        Ok(tensor.into_weight())
    }
}
