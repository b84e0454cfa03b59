//! Tiny ONNX models, each in a folder of its own.

use serde_json::json;
use tempfile::TempDir;

const F32: u64 = 1;
const I64: u64 = 7;

fn varint(value: u64) -> Vec<u8> {
    if value < 128 { vec![value as u8] } else { [vec![value as u8 | 128], varint(value >> 7)].concat() }
}

/// A protobuf field that holds a number.
fn number(tag: u64, value: u64) -> Vec<u8> {
    [varint(tag << 3), varint(value)].concat()
}

/// One that holds text or a message.
fn field(tag: u64, bytes: impl AsRef<[u8]>) -> Vec<u8> {
    [varint(tag << 3 | 2), varint(bytes.as_ref().len() as u64), bytes.as_ref().into()].concat()
}

/// An input (11) or output (12) of a graph. A size of 0 is left open.
fn port(tag: u64, name: &str, dtype: u64, shape: &[u64]) -> Vec<u8> {
    let dim =
        |(axis, &size): (usize, &u64)| field(1, if size == 0 { field(2, format!("d{axis}")) } else { number(1, size) });
    let shape = field(2, Vec::from_iter(shape.iter().enumerate().flat_map(dim)));
    field(tag, [field(1, name), field(2, field(1, [number(1, dtype), shape].concat()))].concat())
}

fn constant(name: &str, shape: &[u64], values: &[f32]) -> Vec<u8> {
    let (dims, data) =
        (shape.iter().flat_map(|&size| number(1, size)), values.iter().flat_map(|value| value.to_le_bytes()));
    field(5, [dims.collect(), number(2, F32), field(8, name), field(9, Vec::from_iter(data))].concat())
}

fn node(op: &str, inputs: &[&str], output: &str, integers: &[(&str, u64)]) -> Vec<u8> {
    let integers =
        integers.iter().flat_map(|&(name, value)| field(5, [field(1, name), number(3, value), number(20, 2)].concat()));
    let inputs = inputs.iter().flat_map(|input| field(1, input));
    field(1, [inputs.collect(), field(2, output), field(4, op), integers.collect()].concat())
}

fn save(graph: &[Vec<u8>], metadata: &[(&str, &str)]) -> TempDir {
    let metadata = metadata.iter().flat_map(|(key, value)| field(14, [field(1, key), field(2, value)].concat()));
    let (model, folder) = (
        [number(1, 8), field(8, number(2, 17)), field(7, graph.concat()), metadata.collect()],
        TempDir::new().unwrap(),
    );
    std::fs::write(folder.path().join("model.onnx"), model.concat()).unwrap();
    folder
}

/// The words `a`, `b` and `c` become (1, 0), (0, 2) and (3, -4). `[CLS]` comes first and is (1, 1); any other is zero.
pub fn encoder(shape: [u64; 2]) -> TempDir {
    let graph = [
        port(11, "input_ids", I64, &shape),
        port(11, "attention_mask", I64, &shape),
        constant("table", &[6, 2], &[9.0, 9.0, 0.0, 0.0, 1.0, 1.0, 1.0, 0.0, 0.0, 2.0, 3.0, -4.0]),
        node("Gather", &["table", "input_ids"], "last_hidden_state", &[]),
        port(12, "last_hidden_state", F32, &[shape[0], shape[1], 2]),
    ];
    let (first, text) = (
        json!({ "SpecialToken": { "id": "[CLS]", "type_id": 0 } }),
        json!({ "Sequence": { "id": "A", "type_id": 0 } }),
    );
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": [{
            "id": 2, "content": "[CLS]", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
        "pre_tokenizer": { "type": "Whitespace" },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, text],
            "pair": [first, text, { "Sequence": { "id": "B", "type_id": 1 } }],
            "special_tokens": { "[CLS]": { "id": "[CLS]", "ids": [2], "tokens": ["[CLS]"] } },
        },
        "model": {
            "type": "WordLevel",
            "unk_token": "[UNK]",
            "vocab": { "[PAD]": 0, "[UNK]": 1, "[CLS]": 2, "a": 3, "b": 4, "c": 5 },
        },
    });
    let folder = save(&graph, &[]);
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    folder
}

fn colours() -> Vec<u8> {
    [port(11, "images", F32, &[1, 3, 32, 32]), node("GlobalAveragePool", &["images"], "means", &[])].concat()
}

/// Scores each colour by its mean.
pub fn classifier(metadata: &[(&str, &str)]) -> TempDir {
    save(&[colours(), node("Flatten", &["means"], "scores", &[]), port(12, "scores", F32, &[1, 3])], metadata)
}

/// Finds the strongest colour in three boxes, with 1, 0.9 and 0.8 of its mean. The second covers 7/8 of the first.
pub fn detector(metadata: &[(&str, &str)]) -> TempDir {
    let graph = [
        colours(),
        constant("boxes", &[1, 4, 3], &[16.0, 16.0, 2.0, 16.0, 16.0, 9.0, 16.0, 14.0, 8.0, 8.0, 8.0, 6.0]),
        constant("shares", &[1, 1, 3], &[1.0, 0.9, 0.8]),
        node("Flatten", &["means"], "column", &[("axis", 2)]),
        node("Mul", &["column", "shares"], "scores", &[]),
        node("Concat", &["boxes", "scores"], "output0", &[("axis", 1)]),
        port(12, "output0", F32, &[1, 7, 3]),
    ];
    save(&graph, metadata)
}

/// As Python prints a dict.
pub const NAMES: (&str, &str) = ("names", r#"{0: 'red', 1: "it's green", 2: 'bl\xe5'}"#);
