//! Runs the cases that `checks/onnx_cases.py` writes.
//!
//! `TILEWRIGHT_ONNX_CASES` names a folder with `node` and `runtime` written already, `TILEWRIGHT_ONNX_SHARD=3/16` runs
//! a share of the cases, and `TILEWRIGHT_ONNX_FILTER` those whose names hold some text.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value as Json;
use tempfile::TempDir;
use tilewright_onnx::{Model, Options, Value};
use tilewright_tensor::{DType, Device, MappedFile, Tensor};

pub struct Cases {
    pub folder: PathBuf,
    pub list: Vec<Json>,
    /// Whether the list is whole.
    pub is_whole: bool,
    arrays: MappedFile,
    _written: TempDir,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Passed,
    /// When the file was opened, for this reason.
    Refused(String),
    /// With an error, in a run.
    Failed(String),
    Wrong(String),
}

impl Cases {
    pub fn load(kind: &str) -> Cases {
        let (written, given) = (tempfile::tempdir().unwrap(), env::var_os("TILEWRIGHT_ONNX_CASES"));
        let folder = given.as_ref().map_or(written.path(), Path::new).join(kind);
        if given.is_none() {
            let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../checks/onnx_cases.py");
            assert!(Command::new("python3").arg(script).arg(kind).arg(&folder).status().unwrap().success());
        }
        let all: Vec<Json> = serde_json::from_slice(&std::fs::read(folder.join("cases.json")).unwrap()).unwrap();
        let shard = env::var("TILEWRIGHT_ONNX_SHARD").unwrap_or("0/1".into());
        let (share, shares) = shard.split_once('/').map(|(a, b)| (a.parse().unwrap(), b.parse().unwrap())).unwrap();
        let filter = env::var("TILEWRIGHT_ONNX_FILTER").unwrap_or_default();
        let list = all.iter().filter(|case| name(case).contains(&filter)).skip(share).step_by(shares);
        let (list, arrays) = (Vec::from_iter(list.cloned()), MappedFile::open(folder.join("arrays.bin")).unwrap());
        Cases { is_whole: list.len() == all.len(), folder, list, arrays, _written: written }
    }

    fn tensor(&self, stored: &Json) -> Tensor {
        let numbers =
            |key| Vec::from_iter(stored[key].as_array().unwrap().iter().map(|n| n.as_u64().unwrap() as usize));
        let dtype = DType::ALL.into_iter().find(|dtype| stored["dtype"] == dtype.to_string()).unwrap();
        self.arrays.tensor(dtype, numbers("shape"), numbers("bytes")[0]..numbers("bytes")[1]).unwrap()
    }

    pub fn values(&self, list: &Json) -> Vec<Value> {
        let value = |stored: &Json| match stored {
            Json::Null => Value::Absent,
            Json::Array(list) => Value::Sequence(list.iter().map(|each| self.tensor(each)).collect()),
            _ => Value::Tensor(self.tensor(stored)),
        };
        list.as_array().unwrap().iter().map(value).collect()
    }

    pub fn path(&self, case: &Json) -> PathBuf {
        self.folder.join(format!("{}.onnx", name(case)))
    }

    /// The case's model with nothing said of its inputs' types and shapes.
    pub fn untyped(&self, case: &Json) -> PathBuf {
        self.folder.join(format!("{}.untyped.onnx", name(case)))
    }

    /// Runs a case twice: to make its plans, and to replay them.
    pub fn run(&self, case: &Json, device: &Device, options: Options) -> Outcome {
        let model = match Model::open(self.path(case), device, options) {
            Ok(model) => model,
            Err(error) => {
                let text = error.to_string();
                return text
                    .split_once("not supported: ")
                    .map_or(Outcome::Failed(text.clone()), |(_, what)| Outcome::Refused(what.into()));
            }
        };
        for _ in 0..2 {
            let outputs = match model.run_values(&self.values(&case["inputs"])) {
                Ok(outputs) => outputs,
                Err(error) => return Outcome::Failed(error.to_string()),
            };
            let wanted = self.values(&case["outputs"]);
            assert_eq!(outputs.len(), wanted.len());
            for (index, (got, want)) in outputs.iter().zip(&wanted).enumerate() {
                let (got, want) = (tensors(got), tensors(want));
                let differs = got.iter().zip(want).find_map(|(got, want)| difference(case, got, want));
                if let Some(how) = differs.or((got.len() != want.len()).then(|| format!("{got:?}, not {want:?}"))) {
                    return Outcome::Wrong(format!("output {index}: {how}"));
                }
            }
        }
        Outcome::Passed
    }
}

pub fn name(case: &Json) -> &str {
    case["name"].as_str().unwrap()
}

fn tensors(value: &Value) -> &[Tensor] {
    match value {
        Value::Tensor(tensor) => std::slice::from_ref(tensor),
        Value::Sequence(tensors) => tensors,
        Value::Absent => &[],
    }
}

/// By the rule of the `onnx` package's runner, which allows bf16 two of its steps. Integers must be equal.
fn difference(case: &Json, got: &Tensor, want: &Tensor) -> Option<String> {
    if (got.dtype(), got.shape()) != (want.dtype(), want.shape()) {
        return Some(format!("{got:?}, not {want:?}"));
    }
    let [rtol, atol] = ["rtol", "atol"].map(|key| case[key].as_f64().unwrap());
    let rtol = if want.dtype() == DType::BF16 { rtol.max(1.0 / 64.0) } else { rtol };
    let is_close = |(a, b): (f64, f64)| match want.dtype().is_float() {
        true => a == b || a.is_nan() && b.is_nan() || b.is_finite() && (a - b).abs() <= atol + rtol * b.abs(),
        false => a == b || (a - b).abs() <= atol.floor(),
    };
    let pairs = got.to_f64().unwrap().into_iter().zip(want.to_f64().unwrap());
    let first = pairs.enumerate().find(|&(_, pair)| !is_close(pair));
    let is_inexact = !want.dtype().is_float() && atol < 1.0 && got.to_bytes().unwrap() != want.to_bytes().unwrap();
    let first = first.map(|(at, (a, b))| format!("element {at} of {got:?} is {a}, not {b}"));
    first.or(is_inexact.then(|| "the integers differ".into()))
}
