//! `run`, `inspect` and `bench` on ONNX models, as scripts see them.

#[allow(dead_code)]
#[path = "../../onnx/tests/suite/build.rs"]
mod build;

use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;
use tilewright::{DType, Tensor, load_npz, save_npy};

use self::build::{graph, model, save, stored};

/// A folder with a model of these nodes, which may read `x` and `w`.
fn folder(nodes: &str) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    let weight = stored("w", Tensor::arange(32).cast(DType::F32).reshape([4, 8]) / 7.0);
    save(folder.path(), &model(&graph("x:f32[batch,4] -> y:f32 z:f32", nodes).part(5, weight), 21));
    folder
}

const LAYER: &str = "p = MatMul(x,w); y = Relu(p); z = Neg(x)";

/// The exit code, standard output and standard error.
fn run(folder: &Path, arguments: &str) -> (i32, String, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_tilewright"));
    command.args(arguments.split(' ')).arg("--offline").current_dir(folder).env("CUDA_VISIBLE_DEVICES", "");
    let output = command.env("TILEWRIGHT_CACHE_DIR", folder.join("cache")).output().unwrap();
    let [out, errors] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    (output.status.code().unwrap(), out, errors)
}

fn parsed(folder: &Path, arguments: &str, wanted_code: i32) -> Value {
    let (code, out, errors) = run(folder, &format!("{arguments} --json"));
    assert_eq!(code, wanted_code, "{errors}");
    serde_json::from_str(&out).unwrap()
}

#[test]
fn a_profile_times_each_step_and_writes_a_trace() {
    let folder = folder(LAYER);
    for device in ["cpu", "sim"] {
        let all = parsed(folder.path(), &format!("inspect model.onnx --plan --trace t.json --device {device}"), 0);
        let mut profiled = Vec::from_iter(all["profile"].as_array().unwrap().iter().map(|row| &row["step"]));
        profiled.dedup();
        let steps = all["plans"][0]["steps"].as_array().unwrap();
        assert!(steps.len() == 2 && steps.iter().all(|step| profiled.contains(&step)), "{all}");
        let trace: Value = serde_json::from_slice(&std::fs::read(folder.path().join("t.json")).unwrap()).unwrap();
        assert_eq!(trace["traceEvents"][1]["name"], steps[0]);
    }
}

#[test]
fn run_writes_an_array_for_each_output_or_says_what_is_wrong() {
    let folder = folder(LAYER);
    let at = folder.path();
    save_npy(at.join("a=1.npy"), &Tensor::from([[7f32, 0.0, 0.0, 0.0]])).unwrap();
    save_npy(at.join("wide.npy"), &Tensor::from([[0f64; 4]])).unwrap();
    let done = run(at, "run model.onnx --input x=a=1.npy --output out.npz");
    assert_eq!(done, (0, "y: f32[1, 8]\nz: f32[1, 4]\n".into(), String::new()));
    let arrays = load_npz(at.join("out.npz")).unwrap();
    assert_eq!(arrays["y"].round().to_f64().unwrap(), [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 6.0, 7.0]);
    assert_eq!(parsed(at, "run . --input x=a=1.npy", 0)["outputs"][1]["values"][0], -7.0);

    for (inputs, cause) in [("--input y=wide.npy", "`y=wide.npy`"), ("--input wide.npy", "f64"), ("--json", "missing")]
    {
        let (code, _, errors) = run(at, &format!("run model.onnx --output out.npz {inputs}"));
        assert!(code == 1 && errors.contains(cause) && errors.contains("x: f32[batch, 4]"), "{errors}");
    }
    assert_eq!(load_npz(at.join("out.npz")).unwrap().len(), 2);
}

#[test]
fn inspect_lists_what_cannot_run_and_the_plans_of_what_can() {
    let unknown = parsed(folder("y = Odd(x); z = my.Odder(x)").path(), "inspect model.onnx", 0);
    assert_eq!(unknown["unsupported"], json!({ "Odd": 1, "my.Odder": 1 }));
    assert_eq!(unknown["inputs"][0]["shape"], json!(["batch", 4]));

    let mixed = folder("y = MatMul(x,w); d = Cast(y) to=11; z = Cast(d) to=1");
    let plans = &parsed(mixed.path(), "inspect model.onnx --plan --shape x=3x4 --device sim", 0)["plans"];
    assert_eq!((&plans[0]["device"], &plans[1]["device"]), (&json!("sim"), &json!("cpu")));
    assert!(plans[0]["steps"][0].as_str().unwrap().starts_with("matmul [3, 4]"));
    assert!(plans[0]["ends_because"].as_str().unwrap().contains("Cast `d` has f64"));
}

#[test]
fn bench_times_one_way_or_compares_three() {
    let layer = folder(LAYER);
    let rows = parsed(layer.path(), "bench model.onnx --shape x=5x4 --iterations 3", 0);
    assert_eq!((&rows[0]["name"], &rows[0]["outputs"][0]["shape"]), (&json!("run"), &json!([5, 8])));
    assert!(rows[0]["min_us"].as_f64() <= rows[0]["p99_us"].as_f64() && rows[0]["min_us"].as_f64() > Some(0.0));

    let compare = "bench model.onnx --compare --iterations 1";
    let rows = parsed(layer.path(), &format!("{compare} --device sim --precision f16"), 0);
    assert!(
        rows[1]["kernels"]["map"].as_u64() > rows[2]["kernels"]["map"].as_u64() && rows[2]["kernels"]["matmul"] == 1
    );
    assert!((1e-6..1e-2).contains(&rows[2]["outputs"][0]["relative_error"].as_f64().unwrap()));
    let (code, out, errors) = run(layer.path(), &format!("{compare} --device sim --precision f16 --tolerance 1e-7"));
    assert!(code == 1 && out.contains("as fast as op by op") && errors.contains("graph gives `y`"), "{errors}");

    // Without a GPU the CPU still runs.
    let rows = parsed(layer.path(), compare, 1);
    assert!(rows[0]["median_us"].is_number() && rows[1]["error"].is_string() && rows[2]["error"].is_string());
    let (code, _, errors) = run(folder("z = Neg(x); y = Log(z)").path(), "bench model.onnx");
    assert!(code == 1 && errors.contains("`y` holds NaN"), "{errors}");
}

/// A quick share of `checks/onnx_models.py`.
#[test]
#[ignore = "needs Python with onnxruntime, timm and transformers, and downloads"]
fn whole_models_agree_with_onnx_runtime() {
    let (script, folder) =
        (Path::new(env!("CARGO_MANIFEST_DIR")).join("../../checks/onnx_models.py"), tempfile::tempdir().unwrap());
    let mut command = Command::new("python3");
    command.arg(script).arg(env!("CARGO_BIN_EXE_tilewright")).arg(folder.path());
    assert!(command.args(["minilm", "minilm-int8", "piper", "efficientnet", "llama"]).status().unwrap().success());
}
