//! `embed`, `classify`, `detect`, `warmup` and `cache`, as scripts see them.

#[path = "../../llm/tests/models/fixture.rs"]
#[allow(dead_code)]
mod language;
#[path = "../../tasks/tests/tasks/fixture.rs"]
mod models;

use std::fs;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::tempdir;
use tilewright::tasks::{Frame, Photo};
use tilewright::{DType, Tensor};

const BINARY: &str = env!("CARGO_BIN_EXE_tilewright");

/// Runs in `folder`, with the kernel cache there too. Gives the exit code, the lines of JSON and standard error.
fn run(folder: &Path, verb: &str, target: impl AsRef<Path>, arguments: &[&str]) -> (i32, Vec<Value>, String) {
    let mut command = Command::new(BINARY);
    command.arg(verb).arg(target.as_ref()).args(["--offline", "--json"]).args(arguments).current_dir(folder);
    command.env("CUDA_VISIBLE_DEVICES", "").env("TILEWRIGHT_CACHE_DIR", "cache").env("TILEWRIGHT_LOG", "debug");
    let output = command.env_remove("TILEWRIGHT_CACHE_MIB").output().unwrap();
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter().map(Result::unwrap).collect();
    (output.status.code().unwrap(), lines, String::from_utf8(output.stderr).unwrap())
}

/// The lines of the log that tell of a compile.
fn compiles(log: &str) -> Vec<&str> {
    log.lines().filter(|line| line.contains(" compiled kernel=")).collect()
}

#[test]
fn after_a_warm_up_a_language_model_compiles_nothing() {
    let (folder, model) = (tempdir().unwrap(), language::scripted(&["o", "k", "</s>"].map(language::id)));
    let warm_up = || run(folder.path(), "warmup", &model, &["--device=sim"]);
    let (code, cold, log) = warm_up();
    assert_eq!(
        (code, &cold[0]["compiles"], &cold[0]["disk_hits"]),
        (0, &json!(compiles(&log).len()), &json!(0)),
        "{log}"
    );
    for reason in ["no kernel of this name is loaded", "the nearest of this name", "it is not on disk"] {
        assert!(log.contains(reason), "{log}");
    }
    for prompt in ["a:", &"a:".repeat(11)] {
        let (_, answer, log) = run(folder.path(), "generate", &model, &["--device=sim", "--raw", "--prompt", prompt]);
        assert_eq!((&answer[0]["text"], compiles(&log)), (&json!("ok"), vec![]));
        assert!(log.contains("disk hit"), "{log}");
    }

    let listed = run(folder.path(), "cache", "list", &[]).1.remove(0);
    assert_eq!(listed["entries"].as_array().unwrap().len(), cold[0]["compiles"]);
    let entries = fs::read_dir(listed["folder"].as_str().unwrap()).unwrap().map(|file| file.unwrap().path());
    let mut kernels = entries.filter(|path| path.extension().unwrap() == "kernel");
    fs::write(kernels.next().unwrap(), "cut").unwrap();
    let (_, warm, log) = warm_up();
    assert!(warm[0]["compiles"] == 1 && compiles(&log)[0].contains("its file is damaged"), "{log}");
    assert_eq!(run(folder.path(), "cache", "clear", &[]).1[0]["removed"], cold[0]["compiles"]);
    assert_eq!(run(folder.path(), "cache", "list", &[]).1[0]["entries"], json!([]));
}

#[test]
fn after_a_warm_up_an_onnx_model_compiles_nothing() {
    let (folder, model) = (tempdir().unwrap(), models::detector(&[]));
    let model = model.path().join("model.onnx");
    let (code, report, log) = run(folder.path(), "warmup", &model, &["--device=sim"]);
    assert!(code == 0 && report[0]["compiles"].as_u64() > Some(0) && !log.contains("run once"), "{log}");
    tilewright::save_npy(folder.path().join("x.npy"), &Tensor::uniform([1, 3, 32, 32], 1)).unwrap();
    let (code, _, log) = run(folder.path(), "run", &model, &["--device=sim", "--input=images=x.npy", "--output=y.npz"]);
    assert_eq!((code, compiles(&log)), (0, vec![]), "{log}");

    let other = tempdir().unwrap();
    fs::write(other.path().join("cache"), "").unwrap();
    let (code, _, log) = run(other.path(), "warmup", &model, &["--device=sim"]);
    assert!(code == 1 && log.contains("cannot be kept"), "{log}");
}

#[test]
fn embed_keeps_ids_and_goes_on_past_a_bad_line() {
    let (folder, model) = (tempdir().unwrap(), models::encoder("batch,length"));
    let embed = |arguments: &[&str]| {
        run(folder.path(), "embed", &model, &[&["--pooling=last", "--max-tokens=3"], arguments].concat())
    };
    let line = |id: Value, vector: [f64; 2], tokens: usize, truncated| json!({ "id": id, "embedding": vector, "tokens": tokens, "truncated": truncated });
    let (code, lines, _) = embed(&["--text", "a", "b", "--normalize=false"]);
    assert_eq!((code, lines), (0, vec![line(json!(1), [1.0, 0.0], 2, false), line(json!(2), [0.0, 2.0], 2, false)]));

    let file = "\u{feff}{\"id\": \"x\", \"text\": \"b\"}\r\n\r\n{\"text\": 5}\r\n{\"text\": \"b a c\"}";
    fs::write(folder.path().join("texts.jsonl"), file).unwrap();
    let (code, lines, log) = embed(&["--input-file", "texts.jsonl"]);
    let bad = json!({ "id": 3, "error": "it has no string `text`" });
    assert_eq!(
        (code, lines),
        (1, vec![line(json!("x"), [0.0, 1.0], 2, false), bad, line(json!(4), [1.0, 0.0], 3, true)])
    );
    assert!(log.contains("1 of 3 texts were cut to 3 tokens") && log.contains("1 of 3 lines failed"), "{log}");
    assert!(embed(&["--input-file", "missing.jsonl"]).2.contains("error: missing.jsonl: "));
}

#[test]
fn a_bad_photo_is_reported_and_the_rest_are_done() {
    let (folder, detector) = (tempdir().unwrap(), models::detector(&[models::NAMES]));
    let at = |name: &str| folder.path().join(name);
    ["photos", "empty"].iter().for_each(|name| fs::create_dir(at(name)).unwrap());
    for (name, colour) in [("photos/a.JPG", [255, 0, 0]), ("photos/a-boxes.jpg", [0, 0, 255]), ("a.jpg", [0, 255, 0])] {
        Photo::from(Frame::new(&colour.repeat(64 * 64), 64, 64).unwrap()).save_jpeg(at(name)).unwrap();
    }
    ["photos/0.png", "photos/notes.txt", "photos/._a.JPG"].iter().for_each(|name| fs::write(at(name), "text").unwrap());
    let blue = fs::read(at("photos/a-boxes.jpg")).unwrap();

    let (code, lines, log) =
        run(folder.path(), "classify", &models::classifier(&[models::NAMES]), &["photos", "empty", "--top=1"]);
    assert!(code == 1 && log.contains("2 of 4 photos failed") && log.contains("no photos"), "{log}");
    assert_eq!([1, 2].map(|line| &lines[line]["classes"][0]["name"]), ["blå", "red"]);

    let (code, lines, _) =
        run(folder.path(), "detect", &detector, &["photos", "a.jpg", "--output-dir=photos", "--conf=0.85"]);
    assert!(code == 1 && lines[0]["error"].as_str().unwrap().contains("0.png: it is not a JPEG"));
    let found =
        lines[1..].iter().map(|line| (&line["detections"][0]["name"], Path::new(line["output"].as_str().unwrap())));
    let want = [("blå", "a-boxes-boxes.jpg"), ("red", "a-boxes-2.jpg"), ("it's green", "a-boxes-3.jpg")];
    assert!(
        found.map(|(name, path)| (name.as_str().unwrap(), path.file_name().unwrap().to_str().unwrap())).eq(want),
        "{lines:?}"
    );
    assert_eq!((&lines[3]["width"], &lines[3]["detections"][0]["box"]), (&json!(64), &json!([16.0, 24.0, 48.0, 40.0])));
    assert!(Photo::open(at("photos/a-boxes-3.jpg")).is_ok() && fs::read(at("photos/a-boxes.jpg")).unwrap() == blue);
    assert_eq!(run(folder.path(), "detect", &detector, &["a.jpg", "--conf=25"]).0, 2);
}

fn check(script: &str) {
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../checks").join(script);
    assert!(Command::new("python3").arg(script).arg(BINARY).status().unwrap().success());
}

#[test]
#[ignore = "needs Python with sentence-transformers, and downloads a model"]
fn vectors_match_sentence_transformers() {
    check("embeddings.py");
}

#[test]
#[ignore = "needs Python with timm and transformers, and downloads a model"]
fn classes_match_timm_and_transformers() {
    check("classes.py");
}
