//! The one decoder. It knows nothing of kernels: its speed is the compiler's.

mod build;
mod layer;

use std::path::Path;
use std::sync::{Arc, Mutex, PoisonError};

use tilewright_tensor::select::{Bytes, Workload};
use tilewright_tensor::{DType, Device, DeviceName, Format, Pages, Rope, Rotation, Tensor, ensure};

use self::layer::{Layer, Norm};
use crate::files::Files;
use crate::{Config, Engine, Error, Result};

/// The fused steps of a layer in decoding, and about how many kernels a prompt and its answer take.
const STEPS_PER_LAYER: usize = 5;
const KERNELS: f64 = 24.0;

/// How a model is held in memory. The default is as it is stored.
#[derive(Clone, Copy, Debug, Default)]
pub struct Storage {
    /// The type of the KV cache. f16 and bf16 also convert matrices that are stored as other floats.
    pub precision: Option<DType>,
    /// Quantises the matrices, which must be stored as floats.
    pub quant: Option<Format>,
}

/// A transformer's config and weights. Clones share the weights.
#[derive(Clone)]
pub struct Decoder(Arc<Body>);

struct Body {
    config: Config,
    cache_dtype: DType,
    weight_bytes: usize,
    /// Those that hold the weights already.
    devices: Mutex<Vec<Device>>,
    embedding: Tensor,
    positions: Option<Tensor>,
    layers: Vec<Layer>,
    norm: Norm,
    output: Tensor,
}

impl Decoder {
    /// Maps the weights of a folder or a GGUF file; see [`Storage::precision`].
    pub fn load(model: &Path, precision: Option<DType>) -> Result<Decoder> {
        Decoder::load_with(model, Storage { precision, quant: None })
    }

    /// The same, with every choice of how to hold them.
    pub fn load_with(model: &Path, storage: Storage) -> Result<Decoder> {
        Decoder::of(&Files::open(model)?, storage)
    }

    pub(crate) fn of(files: &Files, storage: Storage) -> Result<Decoder> {
        Ok(Decoder(Arc::new(build::stored(files, storage)?)))
    }

    /// Random weights of the config's shapes and type, made when they are first used.
    pub fn random(config: Config, precision: Option<DType>, seed: u64) -> Result<Decoder> {
        Decoder::random_with(config, Storage { precision, quant: None }, seed)
    }

    /// The same, with every choice of how to hold them.
    pub fn random_with(config: Config, storage: Storage, seed: u64) -> Result<Decoder> {
        Ok(Decoder(Arc::new(build::random(&config, storage, seed)?)))
    }

    /// Its shape.
    pub fn config(&self) -> &Config {
        &self.0.config
    }

    /// The type in which keys and values are cached.
    pub fn cache_dtype(&self) -> DType {
        self.0.cache_dtype
    }

    /// The memory that the weights take on a device.
    pub fn weight_bytes(&self) -> usize {
        self.0.weight_bytes
    }

    /// The memory that one token's keys and values take.
    pub fn cache_bytes_per_token(&self) -> usize {
        let Config { layers, kv_heads, head_dim, .. } = *self.config();
        2 * layers * kv_heads * head_dim * self.cache_dtype().size()
    }

    /// For `auto`, the device that is fastest at decoding and has room for the weights; any other device itself.
    pub fn place(&self, device: &Device) -> Result<Device> {
        let (config, bytes) = (self.config(), self.weight_bytes() as f64);
        let has_weights = |gpu: &&Device| device.kind() == DeviceName::Auto && gpu.is_real_gpu();
        let holder = self.0.devices.lock().unwrap_or_else(PoisonError::into_inner).iter().find(has_weights).cloned();
        let step = Workload {
            read: bytes,
            footprint: bytes + (Engine::LEAST_CACHE * self.cache_bytes_per_token()) as f64,
            steps: (STEPS_PER_LAYER * config.layers) as f64,
            kernels: KERNELS,
            weights: Bytes { on_host: bytes, on_gpu: 0.0 },
            ..Workload::default()
        };
        Ok(holder.map_or_else(|| device.for_work(&step.repeated()), Ok)?)
    }

    /// Whether the device has room for this many more tokens in a cache, and for the weights if it lacks them.
    pub(crate) fn check_fit(&self, device: &Device, tokens: usize) -> Result<()> {
        let is_placed = self.0.devices.lock().unwrap_or_else(PoisonError::into_inner).contains(device);
        let weights = if is_placed { 0 } else { self.weight_bytes() };
        let cache = tokens.saturating_mul(self.cache_bytes_per_token());
        match device.free_memory().filter(|&free| weights.saturating_add(cache) > free) {
            Some(free) => Err(Error::DoesNotFit { device: device.name().into(), weights, cache, free }),
            None => Ok(()),
        }
    }

    /// Notes that a program has put the weights on the device.
    pub(crate) fn mark_placed(&self, device: &Device) {
        let mut devices = self.0.devices.lock().unwrap_or_else(PoisonError::into_inner);
        if !devices.contains(device) {
            devices.push(device.clone());
        }
    }

    /// The logits that follow the tokens at the indices `wanted`. All tokens' keys and values go into `pools`, one for
    /// each layer. With [`Config::long_rope`], the latest of the positions decides how all these tokens turn.
    pub fn logits(&self, tokens: &Tensor, pages: &Pages, pools: &[Tensor], wanted: &Tensor) -> Result<Tensor> {
        let after = self.config().long_rope.as_ref().map_or(0, |long| long.after);
        self.forward(tokens, pages, pools, wanted, &pages.positions.max(0).ge(after))
    }

    /// The same, where `is_long` says for each token, or for all, whether its sequence uses [`Config::long_rope`].
    pub(crate) fn forward(
        &self,
        tokens: &Tensor,
        pages: &Pages,
        pools: &[Tensor],
        wanted: &Tensor,
        is_long: &Tensor,
    ) -> Result<Tensor> {
        let Body { config, embedding, positions, layers, norm, output, .. } = &*self.0;
        ensure!(pools.len() == layers.len(), "{} layers cannot use {} pools", layers.len(), pools.len());
        let [full, windowed] = self.rotations(&pages.positions, is_long);
        let mut x = embedding.take(tokens).cast(DType::F32);
        if config.embedding_scale != 1.0 {
            x *= config.embedding_scale;
        }
        if let Some(positions) = positions {
            x += positions.take(&pages.positions).cast(DType::F32);
        }
        // The last layer of a prompt drops the other tokens as early as it can.
        let is_early = !layers.is_empty() && 2 * wanted.count() <= tokens.count();
        for (index, (layer, pool)) in layers.iter().zip(pools).enumerate() {
            let rotation = layer.window.and(windowed.as_ref()).or(full.as_ref());
            x = layer.apply(
                config,
                (x, (is_early && index + 1 == layers.len()).then_some(wanted)),
                rotation,
                pages,
                pool,
            );
        }
        let logits = norm.apply(&if is_early { x } else { x.take(wanted) }).linear(output);
        let logits = config.logit_cap.iter().fold(logits, |logits, &cap| (logits / cap).tanh() * cap);
        Ok(logits.check().map(|()| logits)?)
    }

    /// The turns for all layers, and for those with a window if theirs differ.
    fn rotations(&self, positions: &Tensor, is_long: &Tensor) -> [Option<Rotation>; 2] {
        let (config, positions) = (self.config(), positions.reshape([positions.count(), 1]));
        let turn =
            |frequencies: &Vec<f32>| Rope::with_frequencies(frequencies, config.rope_pairing).rotation(&positions);
        let full = (!config.rope_frequencies.is_empty()).then(|| {
            let (short, is_long) = (turn(&config.rope_frequencies), is_long.reshape([is_long.count(), 1, 1]));
            let chosen =
                config.long_rope.iter().fold(short, |short, long| turn(&long.frequencies).or(&is_long, &short));
            if config.rope_scale == 1.0 { chosen } else { chosen.scaled(config.rope_scale) }
        });
        [full, config.window_frequencies.as_ref().map(turn)]
    }
}
