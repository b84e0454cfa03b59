//! Downloads, against a stand-in for the hub on the loopback address.

use std::io::{BufRead, BufReader, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use tilewright_llm::{Config, Hub, Settings};

use crate::fixture::{id, scripted, set};
use crate::gguf::File;
use crate::text::answer;

const NAME: &str = "owner/model";

/// What happens to the weights on their way.
#[derive(Clone, Copy, Default, PartialEq)]
enum Fault {
    #[default]
    None,
    CutOff,
    Damaged,
    ErrorPage,
}

#[derive(Default)]
struct State {
    fault: Fault,
    /// Each request's method, path and first byte wanted.
    log: Vec<String>,
}

struct Mock {
    model: TempDir,
    cache: TempDir,
    state: Arc<Mutex<State>>,
    endpoint: String,
}

impl Mock {
    fn start() -> Mock {
        let (model, listener) = (scripted(&["a", "</s>"].map(id)), TcpListener::bind("127.0.0.1:0").unwrap());
        let (endpoint, state) = (format!("http://{}", listener.local_addr().unwrap()), Arc::new(Mutex::default()));
        let (folder, shared) = (model.path().to_owned(), state.clone());
        std::thread::spawn(move || {
            listener
                .incoming()
                .take(100)
                .for_each(|stream| serve(stream.unwrap(), &folder, &mut shared.lock().unwrap()))
        });
        Mock { model, cache: tempfile::tempdir().unwrap(), state, endpoint }
    }

    fn hub(&self, offline: bool) -> Hub {
        Hub {
            endpoint: self.endpoint.clone(),
            cache: self.cache.path().into(),
            token: None,
            offline,
            on_progress: Box::new(|_| ()),
        }
    }

    /// Resolves the model, and returns the requests that it took.
    fn resolve(&self, fault: Fault) -> (Result<PathBuf, String>, Vec<String>) {
        *self.state.lock().unwrap() = State { fault, log: Vec::new() };
        let result = self.hub(false).resolve_if(NAME, Config::read).map_err(|error| error.to_string());
        (result, self.state.lock().unwrap().log.clone())
    }
}

fn serve(mut stream: TcpStream, folder: &Path, state: &mut State) {
    let lines: Vec<_> =
        BufReader::new(&stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
    let [method, path, _] = lines[0].split(' ').collect::<Vec<_>>()[..] else { panic!("{lines:?}") };
    let start = lines
        .iter()
        .find_map(|line| line.strip_prefix("range: bytes=")?.trim_end_matches('-').parse().ok())
        .unwrap_or(0);
    state.log.push(format!("{method} {path} {start}"));
    let file = || std::fs::read(folder.join(path.rsplit('/').next().unwrap().replace("%20", " "))).unwrap();
    let fault = if path.ends_with(".safetensors") { state.fault } else { Fault::None };

    let (status, header, mut body) = if path == format!("/api/models/{NAME}/revision/main") {
        let names = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
        let names = names
            .map(|name| json!({ "rfilename": if name.contains(".onnx") { format!("onnx/{name}") } else { name } }));
        (200, String::new(), json!({ "sha": "c0ffee", "siblings": Vec::from_iter(names) }).to_string().into_bytes())
    } else if path.starts_with(&format!("/{NAME}/resolve/c0ffee/")) {
        (
            302,
            format!(
                "location: /store{path}\r\nx-linked-etag: \"{}\"\r\n",
                base16ct::lower::encode_string(&Sha256::digest(file()))
            ),
            Vec::new(),
        )
    } else if !path.starts_with("/store/") {
        (401, String::new(), Vec::new())
    } else if fault == Fault::ErrorPage {
        (503, String::new(), b"<html>busy</html>".to_vec())
    } else {
        let len = file().len();
        (
            if start > 0 { 206 } else { 200 },
            format!("content-range: bytes {start}-{}/{len}\r\n", len - 1),
            file()[start..].to_vec(),
        )
    };
    let head = format!("HTTP/1.1 {status} -\r\nconnection: close\r\n{header}content-length: {}\r\n\r\n", body.len());
    match fault {
        Fault::CutOff => body.truncate(1000),
        Fault::Damaged => body.reverse(),
        _ => {}
    }
    _ = stream.write_all(&[head.as_bytes(), &body].concat());
}

fn assert_works(folder: &Path) {
    assert_eq!(answer(folder, ":", &Settings::default()).unwrap().0.text, "a");
}

#[test]
fn a_model_is_downloaded_once_and_then_works_without_the_hub() {
    let mock = Mock::start();
    let folder = mock.resolve(Fault::None).0.unwrap();
    assert_eq!(folder, mock.cache.path().join("models--owner--model/snapshots/c0ffee"));
    assert_works(&folder);
    assert_eq!(mock.resolve(Fault::None).1.len(), 1);
    assert_eq!(mock.hub(true).resolve(NAME).unwrap(), folder);
    assert_eq!(
        Hub { endpoint: format!("{}/elsewhere", mock.endpoint), ..mock.hub(false) }.resolve(NAME).unwrap(),
        folder
    );
}

#[test]
fn a_failed_download_is_never_taken_for_whole() {
    for (fault, want, resumed_at) in
        [(Fault::CutOff, "stopped at 1000 of", 1000), (Fault::Damaged, "came damaged", 0), (Fault::ErrorPage, "503", 0)]
    {
        let mock = Mock::start();
        let message = mock.resolve(fault).0.unwrap_err();
        assert!(message.contains(want), "{message}");
        assert!(mock.hub(true).resolve(NAME).unwrap_err().to_string().contains("nor in the cache"));
        assert!(!mock.cache.path().join("models--owner--model/snapshots/c0ffee/model.safetensors").exists());
        let (folder, log) = mock.resolve(Fault::None);
        assert_works(&folder.unwrap());
        assert!(log.last().unwrap().ends_with(&format!("model.safetensors {resumed_at}")), "{log:?}");
    }
}

#[test]
fn an_unsupported_model_is_refused_before_its_weights_are_fetched() {
    let mock = Mock::start();
    set(mock.model.path(), "config.json", "model_type", json!("bert"));
    let (result, log) = mock.resolve(Fault::None);
    assert!(result.unwrap_err().contains("`bert` is not supported"));
    assert!(log.iter().all(|request| !request.contains("safetensors")), "{log:?}");
}

#[test]
fn names_that_lead_nowhere_say_why() {
    let mock = Mock::start();
    for (name, want) in [
        ("owner/other", "missing, private or gated"),
        ("../x", "no such file or folder"),
        ("a/b:Q4_K_M", "missing, private or gated"),
    ] {
        let message = mock.hub(false).resolve(name).unwrap_err().to_string();
        assert!(message.contains(want), "{message}");
    }
    assert_eq!(mock.hub(true).resolve(mock.model.path().join("model.safetensors")).unwrap(), mock.model.path());
}

#[test]
fn an_onnx_file_comes_with_its_external_data_and_nothing_else() {
    let mock = Mock::start();
    for name in ["a b.onnx", "a b.onnx_data", "other.onnx"] {
        std::fs::write(mock.model.path().join(name), name).unwrap();
    }
    let message = mock.hub(false).resolve_onnx(NAME).unwrap_err().to_string();
    assert!(message.contains("owner/model/onnx/a b.onnx\n  owner/model/onnx/other.onnx"), "{message}");
    let path = mock.hub(false).resolve_onnx("owner/model/onnx/a b.onnx").unwrap();
    assert_eq!(std::fs::read(path.with_extension("onnx_data")).unwrap(), b"a b.onnx_data");
    assert_eq!(std::fs::read_dir(path.parent().unwrap()).unwrap().count(), 2);
    assert_eq!(mock.hub(true).resolve_onnx("owner/model/onnx/a b.onnx").unwrap(), path);
    for (name, want) in [("owner/model/onnx/other.onnx", "nor in the cache"), ("models/a.onnx", "no such file")] {
        let message = mock.hub(true).resolve_onnx(name).unwrap_err().to_string();
        assert!(message.contains(want), "{message}");
    }
}

#[test]
fn a_gguf_file_is_picked_by_its_type_and_comes_with_its_parts_alone() {
    let (mock, file) = (Mock::start(), || File::scripted(&["a", "</s>"].map(id)));
    std::fs::remove_file(mock.model.path().join("model.safetensors")).unwrap();
    file().split(mock.model.path(), "m-Q4_K_M");
    for name in ["m-q4_k.gguf", "m.BF16.gguf", "mmproj-F16.gguf"] {
        file().save(mock.model.path().join(name));
    }
    let resolve =
        |offline, rest: &str| mock.hub(offline).resolve(format!("{NAME}{rest}")).map_err(|error| error.to_string());
    let all = "\n  owner/model/m-Q4_K_M-00001-of-00002.gguf\n  owner/model/m-q4_k.gguf\n  owner/model/m.BF16.gguf";
    for (rest, want) in [("", "several GGUF files"), (":F16", "has no F16 file")] {
        assert!(resolve(false, rest).is_err_and(|message| message.contains(want) && message.ends_with(all)));
    }
    let path = resolve(false, ":q4_k_m").unwrap();
    assert_works(&path);
    assert_eq!(std::fs::read_dir(path.parent().unwrap()).unwrap().count(), 2);
    assert_eq!(resolve(true, ":Q4_K_M").unwrap(), path);
    assert_eq!(resolve(false, ":Q4_K").unwrap(), resolve(true, "/m-q4_k.gguf").unwrap());
}
