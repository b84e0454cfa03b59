//! The scripted model as a GGUF file, whole, split and damaged.

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tilewright_llm::{Config, Hub, Message, Model, Settings, Storage, Tokenizer};
use tilewright_tensor::{Device, Format, load_safetensors};

use crate::fixture::{id, scripted};
use crate::text::answer;

/// A tensor's name, shape, type number and bytes.
type Entry = (String, Vec<usize>, u32, Vec<u8>);

pub struct File {
    keys: Value,
    tensors: Vec<Entry>,
}

fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

/// A value's type number and bytes.
fn encode(value: &Value) -> (u32, Vec<u8>) {
    match value {
        Value::Bool(flag) => (7, vec![u8::from(*flag)]),
        Value::String(string) => (8, text(string)),
        Value::Array(items) => {
            let head = [&encode(&items[0]).0.to_le_bytes()[..], &(items.len() as u64).to_le_bytes()].concat();
            (9, head.into_iter().chain(items.iter().flat_map(|item| encode(item).1)).collect())
        }
        number if number.is_u64() => (4, (number.as_u64().unwrap() as u32).to_le_bytes().into()),
        number => (6, (number.as_f64().unwrap() as f32).to_le_bytes().into()),
    }
}

impl File {
    /// The model of [`scripted`].
    pub fn scripted(answer: &[u32]) -> File {
        let folder = scripted(answer);
        let read = |name| serde_json::from_slice::<Value>(&std::fs::read(folder.path().join(name)).unwrap()).unwrap();
        let tokenizer = read("tokenizer.json");
        let mut tokens = Vec::from_iter(tokenizer["model"]["vocab"].as_object().unwrap().iter());
        tokens.sort_by_key(|(_, id)| id.as_u64());
        let words = ["<s>", "</s>", "<|im_end|>", "xE", "Dy", "ab", "[PAD]", "[PAD]"];
        let kinds = [&[1; 256][..], &[3, 3, 3, 4, 4, 1, 5, 5]].concat();
        let keys = json!({
            "general.architecture": "llama", "llama.block_count": 1, "llama.context_length": 256,
            "llama.embedding_length": 264, "llama.feed_forward_length": 4, "llama.attention.head_count": 1,
            "llama.attention.key_length": 4, "llama.attention.layer_norm_rms_epsilon": 1e-6,
            "tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "gpt-2", "tokenizer.ggml.merges": ["a b"],
            "tokenizer.ggml.tokens": Vec::from_iter(tokens.iter().map(|(token, _)| &***token).chain(words)),
            "tokenizer.ggml.token_type": kinds, "tokenizer.ggml.bos_token_id": 256, "tokenizer.ggml.eos_token_id": 257,
            "tokenizer.chat_template": read("tokenizer_config.json")["chat_template"],
        });
        let renamed = "model.layers:blk model.embed_tokens:token_embd model.norm:output_norm lm_head:output \
            input_layernorm:attn_norm post_attention_layernorm:ffn_norm self_attn.o:attn_output self_attn.:attn_ \
            mlp.:ffn_ _proj:";
        let tensors =
            load_safetensors(folder.path().join("model.safetensors")).unwrap().into_iter().map(|(name, tensor)| {
                let pairs = renamed.split(' ').map(|pair| pair.split_once(':').unwrap());
                let name = pairs.fold(name, |name, (from, to)| name.replace(from, to));
                (name, tensor.shape().into(), 0, tensor.to_bytes().unwrap())
            });
        File { keys, tensors: tensors.collect() }
    }

    fn bytes(&self) -> Vec<u8> {
        let keys = Vec::from_iter(self.keys.as_object().unwrap().iter().filter(|(_, value)| !value.is_null()));
        let mut head = [&b"GGUF"[..], &3u32.to_le_bytes()].concat();
        head.extend([self.tensors.len(), keys.len()].iter().flat_map(|&count| (count as u64).to_le_bytes()));
        for (key, (kind, bytes)) in keys.into_iter().map(|(key, value)| (key, encode(value))) {
            head.extend([&text(key), &kind.to_le_bytes()[..], &bytes].concat());
        }
        let mut data = Vec::new();
        for (name, shape, kind, bytes) in &self.tensors {
            head.extend([&text(name), &(shape.len() as u32).to_le_bytes()[..]].concat());
            head.extend(shape.iter().rev().flat_map(|&size| (size as u64).to_le_bytes()));
            head.extend([&kind.to_le_bytes()[..], &(data.len() as u64).to_le_bytes()].concat());
            data.extend(bytes);
            data.resize(data.len().next_multiple_of(32), 0);
        }
        head.resize(head.len().next_multiple_of(32), 0);
        [head, data].concat()
    }

    pub fn save(&self, path: PathBuf) -> PathBuf {
        std::fs::write(&path, self.bytes()).unwrap();
        path
    }

    /// Saves it in two parts.
    pub fn split(mut self, folder: &Path, stem: &str) -> [PathBuf; 2] {
        let rest = File { keys: json!({ "split.no": 1, "split.count": 2 }), tensors: self.tensors.split_off(5) };
        (self.keys["split.no"], self.keys["split.count"]) = (json!(0), json!(2));
        [(self, 1), (rest, 2)].map(|(part, place)| part.save(folder.join(format!("{stem}-0000{place}-of-00002.gguf"))))
    }
}

fn run(path: &Path) -> Result<String, String> {
    answer(path, ":", &Settings::default()).map(|(completion, _)| completion.text).map_err(|error| error.to_string())
}

#[test]
fn a_file_has_its_own_tokenizer_template_end_tokens_and_sampling() {
    let (script, folder) = (["o", "xE", "<eot>"].map(id), tempfile::tempdir().unwrap());
    let mut file = File::scripted(&script);
    file.keys["general.sampling.temp"] = json!(0.5);
    file.keys["tokenizer.ggml.add_bos_token"] = json!(true);
    let path = file.save(folder.path().join("no extension"));
    // The token that ends a turn is known by its text alone.
    assert_eq!(run(&Hub::from_env().resolve(&path).unwrap()).unwrap(), "oxE");
    assert_eq!(Config::read(&path).unwrap().sampling.temperature, 0.5);
    let turns = [Message::user("a</s>"), Message::assistant("é"), Message::user("Dy")];
    let [own, usual] = [&*path, scripted(&script).path()].map(|path| Tokenizer::load(path).unwrap());
    assert_eq!(own.encode_chat(&turns).unwrap().ids(), usual.encode_chat(&turns).unwrap().ids());
    assert_eq!(own.encode("ab</s>").unwrap().ids(), [id("<s>"), 261, id("</s>")]);
    assert_eq!(own.encode_plain("<s>").unwrap().ids(), ["<s>", "<", "s", ">"].map(id));
}

#[test]
fn a_split_file_opens_from_any_part_and_names_a_missing_one() {
    let folder = tempfile::tempdir().unwrap();
    let parts = File::scripted(&["a", "</s>"].map(id)).split(folder.path(), "model");
    for path in [&parts[0], &parts[1], &Hub::from_env().resolve(folder.path()).unwrap()] {
        assert_eq!(run(path).unwrap(), "a");
    }
    let renamed = folder.path().join("model.gguf");
    std::fs::rename(&parts[1], &renamed).unwrap();
    assert!(run(&parts[0]).unwrap_err().contains("00002-of-00002.gguf: part 2 of 2 is missing"));
    assert!(run(&renamed).unwrap_err().contains("this is part 2 of 2"));
}

#[test]
fn what_is_not_supported_is_refused_by_name() {
    let folder = tempfile::tempdir().unwrap();
    let refused = |want: &str, change: &dyn Fn(&mut File)| {
        let mut file = File::scripted(&[]);
        change(&mut file);
        let message = run(&file.save(folder.path().join("model.gguf"))).unwrap_err();
        assert!(message.contains(want) && message.contains("model.gguf: "), "{message}");
    };
    for (key, value, want) in [
        ("general.architecture", json!("mamba"), "`mamba` is not supported"),
        ("general.alignment", json!(0), "not a power of two"),
        ("llama.expert_count", json!(8), "a mixture of experts of the architecture `llama`"),
        ("llama.block_count", json!(2), "the weights lack `blk.1.attn_norm.weight`"),
        ("llama.rope.scaling.type", json!("dynamic"), "`dynamic` is not supported"),
        ("tokenizer.ggml.model", json!("t5"), "`t5` is not supported"),
        ("tokenizer.ggml.pre", json!("falcon"), "`falcon` is not supported"),
        ("tokenizer.ggml.pre", Value::Null, "convert it again"),
        ("tokenizer.ggml.token_type", json!([1]), "264 tokens and 1 token types"),
    ] {
        refused(want, &|file| file.keys[key] = value.clone());
    }
    refused("is stored as IQ2_XXS, which is not supported", &|file| file.tensors[0].2 = 16);
    refused("is stored as type 999", &|file| file.tensors[0].2 = 999);
    refused("are not whole blocks of 32", &|file| file.tensors[0].2 = 8);
    refused("cut off", &|file| file.tensors[0].1 = vec![1 << 40, 1 << 40]);
    refused("the tensor `blk.0.extra.weight`", &|file| {
        file.tensors.push(("blk.0.extra.weight".into(), vec![1], 0, vec![0; 4]))
    });
    refused("two tensors are named", &|file| file.tensors.push(file.tensors[0].clone()));
}

#[test]
fn a_file_that_is_cut_off_or_damaged_anywhere_gives_an_error_and_no_panic() {
    let (folder, bytes) = (tempfile::tempdir().unwrap(), File::scripted(&[id("</s>")]).bytes());
    let load = |bytes: &[u8]| {
        std::fs::write(folder.path().join("model.gguf"), bytes).unwrap();
        Model::load(&folder.path().join("model.gguf"), &Device::cpu().unwrap(), None)
            .map(drop)
            .map_err(|error| error.to_string())
    };
    for len in (0..5400).step_by(53).chain([bytes.len() - 40]) {
        assert!(load(&bytes[..len]).unwrap_err().contains("cut off"), "{len}");
    }
    assert!(load(b"version https://git-lfs.github.com/spec/v1").unwrap_err().contains("git lfs pull"));
    assert!(load(&[&bytes[..16], &[255; 8], &bytes[24..]].concat()).unwrap_err().contains("over 4194304 values"));
    let damaged = (0..5400).step_by(29).map(|at| load(&[&bytes[..at], &[!bytes[at]], &bytes[at + 1..]].concat()));
    assert!(damaged.filter(Result::is_err).count() > 90);
}

#[test]
fn weights_that_are_packed_already_are_not_quantised_again() {
    let (folder, mut file) = (tempfile::tempdir().unwrap(), File::scripted(&[]));
    file.tensors.push(("packed".into(), vec![1, 32], 8, vec![0; 34]));
    let storage = Storage { quant: Some(Format::Q4_0), ..Storage::default() };
    let result = Model::load_with(&file.save(folder.path().join("a.gguf")), &Device::cpu().unwrap(), storage);
    assert!(result.err().unwrap().to_string().contains("already quantised"));
}

#[test]
fn sentence_piece_merges_by_score_and_a_mark_in_a_message_gains_no_space() {
    let (folder, mut file) = (tempfile::tempdir().unwrap(), File::scripted(&[]));
    let words = ["<s>", "</s>", "▁", "a", "b", "c", "bc", "ab", "▁a"].map(String::from);
    file.keys["tokenizer.ggml.model"] = json!("llama");
    file.keys["tokenizer.ggml.tokens"] = (0..=255).map(|byte| format!("<0x{byte:02X}>")).chain(words).collect();
    file.keys["tokenizer.ggml.token_type"] = json!([&[6; 256][..], &[3, 3], &[1; 7]].concat());
    file.keys["tokenizer.ggml.scores"] = (0..265).map(|id| -f64::from(id)).collect();
    file.keys["tokenizer.chat_template"] = json!("{{ messages[0].content }}");
    let tokenizer = Tokenizer::load(&file.save(folder.path().join("a.gguf"))).unwrap();
    assert_eq!(tokenizer.encode("abc é").unwrap().ids(), [256, 264, 262, 258, 0xc3, 0xa9]);
    let prompt = tokenizer.encode_chat(&[Message::user("a</s>b \u{fdd0}")]).unwrap();
    assert_eq!(tokenizer.decode(prompt.ids()).unwrap(), "a</s>b \u{fdd0}");
}
