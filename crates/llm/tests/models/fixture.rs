//! A model folder whose answers are known: its layers do nothing, and each token is followed by a scripted one.

use std::collections::BTreeMap;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};
use tempfile::TempDir;

/// Tokens 0 to 255 are bytes, and these follow. Those in angle brackets are special.
const WORDS: [&str; 5] = ["<s>", "</s>", "<eot>", "xE", "Dy"];
const SIZE: usize = 256 + WORDS.len() + 3;

/// The id of a byte or a word.
pub fn id(token: &str) -> u32 {
    WORDS.iter().position(|word| *word == token).map_or(token.as_bytes()[0].into(), |index| 256 + index as u32)
}

/// Changes one entry of a JSON file.
pub fn set(folder: &Path, file: &str, key: &str, value: Value) {
    let mut json: Value =
        std::fs::read(folder.join(file)).map_or(json!({}), |bytes| serde_json::from_slice(&bytes).unwrap());
    json[key] = value;
    std::fs::write(folder.join(file), json.to_string()).unwrap();
}

/// A model that answers a chat, or a prompt that ends in a colon, with these distinct tokens and then repeats `z`.
pub fn scripted(answer: &[u32]) -> TempDir {
    let folder = tempfile::Builder::new().prefix("a mödel ").tempdir().unwrap();
    let write = |name, json: Value| std::fs::write(folder.path().join(name), json.to_string()).unwrap();
    let config = json!({
        "model_type": "llama", "num_hidden_layers": 1, "hidden_size": SIZE, "num_attention_heads": 1, "head_dim": 4,
        "intermediate_size": 4, "vocab_size": SIZE, "max_position_embeddings": 256, "eos_token_id": id("</s>"),
    });
    write("config.json", config);
    write("tokenizer.json", tokenizer());
    let template = "{{ bos_token }}{% for m in messages %}\n  {% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}\n\
                    {{ m.role.upper() }} {{ m.content.strip() }}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}:{% endif %}";
    write(
        "tokenizer_config.json",
        json!({ "bos_token": "<s>", "eos_token": { "content": "</s>" }, "chat_template": template }),
    );

    let mut next = [id("z"); SIZE];
    [id(":")].iter().chain(answer).zip(answer).for_each(|(&token, &following)| next[token as usize] = following);
    let matrix = |is_one: &dyn Fn(usize, usize) -> bool| {
        (0..SIZE * SIZE).map(|i| f32::from(is_one(i / SIZE, i % SIZE))).collect()
    };
    let mut tensors: BTreeMap<String, (Vec<usize>, Vec<f32>)> = BTreeMap::new();
    tensors.insert("model.embed_tokens.weight".into(), (vec![SIZE, SIZE], matrix(&|row, column| row == column)));
    tensors.insert("lm_head.weight".into(), (vec![SIZE, SIZE], matrix(&|row, column| next[column] as usize == row)));
    for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
        tensors.insert(format!("model.{norm}.weight"), (vec![SIZE], vec![1.0; SIZE]));
    }
    for name in ["self_attn.q", "self_attn.k", "self_attn.v", "self_attn.o", "mlp.gate", "mlp.up", "mlp.down"] {
        let shape = if name.ends_with(".o") || name.ends_with("down") { vec![SIZE, 4] } else { vec![4, SIZE] };
        tensors.insert(format!("model.layers.0.{name}_proj.weight"), (shape, vec![0.0; 4 * SIZE]));
    }
    let views = tensors.iter().map(|(name, (shape, values))| {
        (name, TensorView::new(Dtype::F32, shape.clone(), bytemuck::cast_slice(values)).unwrap())
    });
    safetensors::serialize_to_file(views, None, &folder.path().join("model.safetensors")).unwrap();
    folder
}

fn tokenizer() -> Value {
    // Byte-level vocabularies spell the bytes that do not print as the characters from 256 on.
    let mut spare = '\u{100}'..;
    let spell =
        |byte: u8| if matches!(byte, 33..=126 | 161..=172 | 174..) { char::from(byte) } else { spare.next().unwrap() };
    let vocab: BTreeMap<String, u32> = (0..=255).map(spell).map(String::from).zip(0..).collect();
    let added = WORDS.map(|word| {
        json!({ "id": id(word), "content": word, "special": word.starts_with('<'), "single_word": false, "lstrip": false, "rstrip": false, "normalized": false })
    });
    let bytes = json!({ "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true });
    json!({ "version": "1.0", "added_tokens": added, "pre_tokenizer": bytes, "decoder": bytes, "model": { "type": "BPE", "vocab": vocab, "merges": [] } })
}
