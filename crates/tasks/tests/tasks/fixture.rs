//! Tiny ONNX models, each in a folder of its own.

#[path = "../../../onnx/tests/suite/build.rs"]
#[allow(dead_code)]
mod build;

use serde_json::json;
use tempfile::TempDir;

use self::build::{Message, graph, model, new, stored};
use super::{DType, Tensor};

fn save(graph: &Message, metadata: &[(&str, &str)]) -> TempDir {
    let (metadata, folder) =
        (metadata.iter().map(|(key, value)| new().part(1, key).part(2, value)), TempDir::new().unwrap());
    build::save(folder.path(), &model(graph, 17).parts(14, metadata));
    folder
}

/// The words `a`, `b` and `c` become (1, 0), (0, 2) and (3, -4). `[CLS]` comes first and is (1, 1); any other is zero.
pub fn encoder(shape: &str) -> TempDir {
    let ports = format!("input_ids:i64[{shape}] attention_mask:i64[{shape}] -> last_hidden_state");
    let table = [[9f32, 9.0], [0.0, 0.0], [1.0, 1.0], [1.0, 0.0], [0.0, 2.0], [3.0, -4.0]];
    let graph = graph(&ports, "last_hidden_state = Gather(table,input_ids)").part(5, stored("table", table));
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

const COLOURS: &str = "images:f32[1,3,32,32] -> output0";

/// Scores each colour by its mean.
pub fn classifier(metadata: &[(&str, &str)]) -> TempDir {
    save(&graph(COLOURS, "means = GlobalAveragePool(images); output0 = Flatten(means)"), metadata)
}

/// Finds the strongest colour in three boxes, with 1, 0.9 and 0.8 of its mean. The second covers 7/8 of the first.
pub fn detector(metadata: &[(&str, &str)]) -> TempDir {
    let nodes = "means = GlobalAveragePool(images); column = Flatten(means) axis=2; scores = Mul(column,shares);
        output0 = Concat(boxes,scores) axis=1";
    let boxes = Tensor::from([[16f32, 16.0, 2.0], [16.0, 16.0, 9.0], [16.0, 14.0, 8.0], [8.0, 8.0, 6.0]]).unsqueeze(0);
    let shares = Tensor::from([[1f32, 0.9, 0.8]]).unsqueeze(0);
    save(&graph(COLOURS, nodes).parts(5, [stored("boxes", boxes), stored("shares", shares)]), metadata)
}

/// As Python prints a dict.
pub const NAMES: (&str, &str) = ("names", r#"{0: 'red', 1: "it's green", 2: 'bl\xe5'}"#);
