use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tilewright_llm::{Config, Settings};

use crate::fixture::{id, scripted, set};
use crate::text::answer;

#[track_caller]
fn assert_refused(want: &str, damage: impl FnOnce(&Path)) {
    let model = scripted(&[id("</s>")]);
    damage(model.path());
    let message = answer(model.path(), ":", &Settings::default()).unwrap_err().to_string();
    assert!(message.contains(want) && !message.contains('\n'), "{message}");
}

#[test]
fn missing_and_cut_off_files_are_named() {
    for name in ["config.json", "tokenizer.json", "model.safetensors"] {
        assert_refused(&format!("there is no {name}"), |folder| fs::remove_file(folder.join(name)).unwrap());
        let halve = |folder: &Path| {
            let bytes = fs::read(folder.join(name)).unwrap();
            fs::write(folder.join(name), &bytes[..bytes.len() / 8]).unwrap();
        };
        assert_refused(&format!("{name}: "), halve);
    }
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let cases: [(&str, Value, &str); 10] = [
        ("model_type", json!("mamba"), "`mamba` is not supported"),
        ("hidden_act", json!("relu2"), "`relu2` is not supported"),
        ("quantization_config", json!({ "bits": 4 }), "quantised"),
        ("layer_types", json!(["linear_attention"]), "`linear_attention` is not supported"),
        ("rope_scaling", json!({ "type": "dynamic", "factor": 4.0 }), "`dynamic` is not supported"),
        ("rope_scaling", json!({ "rope_type": "llama3", "factor": 4.0 }), "lacks `original_max_position_embeddings`"),
        ("num_attention_heads", json!(0), "`num_attention_heads` is 0"),
        ("num_hidden_layers", json!(1u64 << 40), "it must be from 1 to 1024"),
        ("num_hidden_layers", json!(2), "the weights lack `model.layers.1."),
        ("intermediate_size", json!(5), "is f32[4, 264], but config.json calls for floats [5, 264]"),
    ];
    for (key, value, want) in cases {
        assert_refused(want, |folder| set(folder, "config.json", key, value));
    }
}

#[test]
fn shards_load_and_cannot_lie_outside_the_folder() {
    let shard = |folder: &Path, listed: &str| {
        fs::rename(folder.join("model.safetensors"), folder.join("part.safetensors")).unwrap();
        set(folder, "model.safetensors.index.json", "weight_map", json!({ "lm_head.weight": listed }));
    };
    let model = scripted(&["a", "</s>"].map(id));
    shard(model.path(), "part.safetensors");
    assert_eq!(answer(model.path(), ":", &Settings::default()).unwrap().0.text, "a");
    assert_refused("is not the name of a safetensors file in this folder", |folder| {
        shard(folder, "../part.safetensors")
    });
    assert_refused("other.safetensors: ", |folder| shard(folder, "other.safetensors"));
}

#[test]
fn weights_that_are_not_numbers_give_an_error_and_no_text() {
    assert_refused("not a number", |folder| {
        let mut bytes = fs::read(folder.join("model.safetensors")).unwrap();
        let end = bytes.len();
        bytes[end - 4..].copy_from_slice(&f32::NAN.to_le_bytes());
        fs::write(folder.join("model.safetensors"), bytes).unwrap();
    });
}

#[test]
fn both_generations_of_config_give_the_same_model() {
    let (old, new) = (scripted(&[]), scripted(&[]));
    set(old.path(), "config.json", "rope_theta", json!(100));
    set(old.path(), "config.json", "rope_scaling", json!({ "type": "linear", "factor": 2 }));
    set(
        new.path(),
        "config.json",
        "rope_parameters",
        json!({ "rope_type": "linear", "factor": 2.0, "rope_theta": 100.0 }),
    );
    let config = Config::read(old.path()).unwrap();
    assert_eq!(config.rope_frequencies, [0.5, 0.05]);
    assert_eq!(config, Config::read(new.path()).unwrap());
}
