//! Layers, and finding their weights.

use DType::{BF16, F32};
use tilewright_tensor::nn::{Embedding, KvCache, LayerNorm, Linear, MultiHeadAttention, RmsNorm, Rope, Weights};
use tilewright_tensor::{Attention, DType, Device, Tensor, reference, save_npz, save_safetensors};

use crate::compare::{assert_close, error, random, values};

/// Four heads of 6 values, which share two heads of keys.
fn tensors() -> Vec<(&'static str, Tensor)> {
    let shapes: [(_, &[usize]); 9] = [
        ("embed.weight", &[11, 10]),
        ("norm.weight", &[10]),
        ("layers.0.norm.weight", &[10]),
        ("layers.0.norm.bias", &[10]),
        ("layers.0.attn.q_proj.weight", &[24, 10]),
        ("layers.0.attn.q_proj.bias", &[24]),
        ("layers.0.attn.k_proj.weight", &[12, 10]),
        ("layers.0.attn.v_proj.weight", &[12, 10]),
        ("layers.0.attn.o_proj.weight", &[10, 24]),
    ];
    (0..).zip(shapes).map(|(seed, (name, shape))| (name, random(F32, shape, seed) * 0.5)).collect()
}

fn attention(weights: &Weights) -> MultiHeadAttention {
    MultiHeadAttention::load(&weights.at("layers").at(0).at("attn"), 4, Some(Rope::new(6, Default::default()))).unwrap()
}

fn a_loaded_model_matches_its_formulas(device: &Device) {
    let folder = tempfile::tempdir().unwrap();
    let ids = Tensor::integers(0..11, [2, 5], 1);
    let w = std::collections::BTreeMap::from_iter(tensors());
    let x = w["embed.weight"].take(&ids).layer_norm(&w["layers.0.norm.weight"], &w["layers.0.norm.bias"], 1e-5);
    let matrix = |name: &str| &w[&format!("layers.0.attn.{name}_proj.weight")[..]];
    let heads = |name| Tensor::einsum("blw,hdw->bhld", &[&x, &matrix(name).reshape([tilewright_tensor::INFER, 6, 10])]);
    let rope = Rope::new(6, Default::default());
    let q = rope.forward(&(heads("q") + w["layers.0.attn.q_proj.bias"].reshape([4, 1, 6])), 0);
    let scores = Tensor::einsum("bhqd,bhkd->bhqk", &[q, rope.forward(&heads("k"), 0).repeat(1, 2)]) / 6f32.sqrt();
    let odds = Tensor::ones(F32, [5, 5]).tril(0).select(scores, f32::NEG_INFINITY).softmax(-1);
    let x = Tensor::einsum("bhqk,bhkd,whd->bqw", &[odds, heads("v").repeat(1, 2), matrix("o").reshape([10, 4, 6])]);
    let want = reference(&[&x.rms_norm(&w["norm.weight"], 1e-5).linear(&w["embed.weight"])]).unwrap().remove(0);

    let paths = ["model.npz", "model.safetensors"].map(|name| folder.path().join(name));
    save_npz(&paths[0], &w).and(save_safetensors(&paths[1], &w)).unwrap();
    for weights in paths.map(|path| Weights::load(path).unwrap()) {
        let embedding = Embedding::load(&weights.at("embed")).unwrap();
        let x = LayerNorm::load(&weights.at("layers.0.norm"), 1e-5).unwrap().forward(&embedding.forward(&ids));
        let x = attention(&weights).forward(&x, &Attention::causal());
        let logits = embedding.as_linear().forward(&RmsNorm::load(&weights.at("norm"), 1e-5).unwrap().forward(&x));
        assert_close("logits", &values(&logits.to(device).unwrap()), &want, 2e-6);
    }
}

fn steps_through_a_cache_match_the_whole_sequence(device: &Device) {
    let (layer, x, causal) = (attention(&Weights::new(tensors())), random(F32, &[2, 6, 10], 9), Attention::causal());
    let (mut cache, mut steps) = (KvCache::default(), Vec::new());
    for part in x.split(1, [3, 1, 2]) {
        assert!(error(layer.attend(&part.at(..1), &part, &causal, &mut cache)).contains("attention cannot take"));
        let step = layer.attend(&part, &part, &causal, &mut cache);
        device.eval(&Vec::from_iter(cache.tensors().chain([&step]))).unwrap();
        steps.push(step);
    }
    assert_eq!(cache.positions(), 6);
    assert_close("steps", &values(&Tensor::concat(&steps, 1)), &values(&layer.forward(&x, &causal)), 2e-6);
}

#[test]
fn weights_say_what_is_missing_or_misshapen() {
    let weights = Weights::new(tensors());
    for (result, want) in [
        (
            Linear::load(&weights.at("model.embed")).map(drop),
            "lack `model.embed.weight`; the closest name is `embed.weight`",
        ),
        (Linear::load(&weights.at("norm")).map(drop), "`norm.weight` has the shape [10], not [_, _]"),
        (MultiHeadAttention::load(&weights.at("layers.0.attn"), 5, None).map(drop), "do not divide into 5 heads"),
        (MultiHeadAttention::load(&weights.at("layers.0.attn"), 0, None).map(drop), "do not divide into 0 heads"),
    ] {
        let message = result.unwrap_err().to_string();
        assert!(message.contains(want), "{message}");
    }
    assert_eq!(Vec::from_iter(weights.at("layers.0.norm").names()), ["bias", "weight"]);
    assert_eq!(weights.at("norm").cast(BF16).get("weight", [10]).unwrap().dtype(), BF16);
}

crate::on_every_device!(a_loaded_model_matches_its_formulas, steps_through_a_cache_match_the_whole_sequence);
