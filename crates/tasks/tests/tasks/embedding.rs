use std::path::Path;

use serde_json::{Value, json};
use tilewright_tasks::{EmbedOptions, Embedder, Hub, Pooling, Result};
use tilewright_tensor::Device;

use crate::fixture::encoder;
use crate::{assert_close, assert_refused, devices};

fn load(folder: &Path, device: &Device, options: EmbedOptions) -> Result<Embedder> {
    Embedder::load(&Hub { offline: true, ..Hub::from_env() }, folder, device, options)
}

fn write(folder: &Path, name: &str, json: Value) {
    std::fs::create_dir_all(folder.join(name).parent().unwrap()).unwrap();
    std::fs::write(folder.join(name), format!("\u{feff}{json}")).unwrap();
}

fn configure(folder: &Path, pooling: Value, more: &[&str]) {
    let names = ["Transformer", "Pooling"].iter().chain(more);
    let modules = names.map(|name| json!({ "type": format!("sentence_transformers.models.{name}"), "path": name }));
    write(folder, "modules.json", modules.collect());
    write(folder, "Pooling/config.json", pooling);
}

fn vectors(embedder: &Embedder, texts: &[impl AsRef<str>]) -> Vec<f32> {
    embedder.embed(texts).unwrap().into_iter().flat_map(|embedding| embedding.vector).collect()
}

pub fn pools_in_every_way(device: &Device) {
    let ways = [
        (
            json!({ "pooling_mode_mean_tokens": true, "pooling_mode_cls_token": false }),
            [1.0, 0.5, 1.0, 1.0, 1.25, -0.25],
        ),
        (json!({ "pooling_mode": "cls" }), [1.0; 6]),
        (json!({ "pooling_mode": ["lasttoken"] }), [1.0, 0.0, 1.0, 1.0, 3.0, -4.0]),
        (json!({ "pooling_mode_max_tokens": true }), [1.0, 1.0, 1.0, 1.0, 3.0, 2.0]),
    ];
    for folder in ["batch,length", "2,5"].map(encoder) {
        for (pooling, want) in &ways {
            configure(folder.path(), pooling.clone(), &[]);
            let embedder = load(folder.path(), device, EmbedOptions::default()).unwrap();
            assert_close(&vectors(&embedder, &["a", "", "a b c"]), want, 1e-6);
        }
    }
}

#[test]
fn pooling_follows_the_config_and_ignores_padding() {
    devices().iter().for_each(pools_in_every_way);
}

#[test]
fn a_text_gets_the_same_vector_in_any_company_and_on_any_thread() {
    let (folder, device) = (encoder("batch,length"), Device::cpu().unwrap());
    let embedder = load(folder.path(), &device, EmbedOptions::default()).unwrap();
    assert!(embedder.assumes_pooling() && embedder.embed(&[""; 0]).unwrap().is_empty());
    let counts: Vec<_> = (0..300).map(|index| [index * 7 % 90, index * 5 % 13]).collect();
    let texts: Vec<_> = counts.iter().map(|&[a, b]| "a ".repeat(a) + &"b ".repeat(b)).collect();
    let unit = |&[a, b]: &[usize; 2]| {
        [1 + a, 1 + 2 * b].map(|sum| sum as f32 / f32::hypot((1 + a) as f32, (1 + 2 * b) as f32))
    };
    let want: Vec<_> = counts.iter().flat_map(unit).collect();
    std::thread::scope(|scope| {
        for start in [0, 100, 250, 299] {
            let (embedder, texts, want) = (&embedder, &texts[start..], &want[2 * start..]);
            scope.spawn(move || assert_close(&vectors(embedder, texts), want, 1e-6));
        }
    });
}

#[test]
fn the_config_gives_the_limit_the_case_the_prompt_and_the_norm() {
    let (folder, device) = (encoder("batch,length"), Device::cpu().unwrap());
    configure(folder.path(), json!({ "pooling_mode": "lasttoken" }), &["Normalize"]);
    write(folder.path(), "sentence_bert_config.json", json!({ "max_seq_length": 4, "do_lower_case": true }));
    write(
        folder.path(),
        "config_sentence_transformers.json",
        json!({ "prompts": { "q": "b " }, "default_prompt_name": "q" }),
    );
    let embedder = load(folder.path(), &device, EmbedOptions::default()).unwrap();
    let texts = ["A C", "a c b", "", "[CLS]"];
    assert_close(&vectors(&embedder, &texts), &[0.6, -0.8, 0.6, -0.8, 0.0, 1.0, 0.0, 0.0], 1e-6);
    let counts = embedder.embed(&texts).unwrap().into_iter().map(|embedding| (embedding.tokens, embedding.truncated));
    assert_eq!(Vec::from_iter(counts), [(4, false), (4, true), (2, false), (4, true)]);

    let own =
        EmbedOptions { pooling: Some(Pooling::Max), normalize: Some(false), max_tokens: Some(9), ..Default::default() };
    assert_close(&vectors(&load(folder.path(), &device, own).unwrap(), &["a a a c"]), &[3.0, 2.0], 0.0);
}

#[test]
fn a_special_token_that_is_spelled_out_stays_text() {
    let options = EmbedOptions { pooling: Some(Pooling::Last), ..Default::default() };
    let embedder = load(encoder("batch,length").path(), &Device::cpu().unwrap(), options).unwrap();
    assert_eq!(vectors(&embedder, &["[CLS]"]), [0.0, 0.0]);
}

#[test]
fn what_cannot_be_embedded_rightly_is_refused() {
    let (folder, device) = (encoder("1,8"), Device::cpu().unwrap());
    let open = |max_tokens| load(folder.path(), &device, EmbedOptions { max_tokens, ..Default::default() });
    assert_refused(open(Some(9)), "at most 8 tokens");
    assert_refused(open(Some(1)), "no room");
    configure(folder.path(), json!({ "pooling_mode": ["cls", "mean"] }), &[]);
    assert_refused(open(None), "`cls and mean` is not supported");
    configure(folder.path(), json!({ "pooling_mode": "mean" }), &["Dense"]);
    assert_refused(open(None), "Dense module");
    std::fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    assert_refused(open(None), "no tokenizer.json");
}
