//! The importer, on files that the tests write and on those of the `onnx` package.

mod build;
mod cases;
mod conformance;
mod files;
mod pitfalls;
mod running;

use tilewright_onnx::{Model, Options};
use tilewright_tensor::{DType, Device, DeviceName, Result, Tensor};

use self::build::Message;

fn devices() -> [Device; 2] {
    [Device::cpu().unwrap(), Device::open(DeviceName::Sim, None).unwrap()]
}

fn open(model: &Message, device: &Device, options: Options) -> Result<Model> {
    Model::open(build::save(tempfile::tempdir().unwrap().path(), model), device, options)
}

fn on_cpu(graph: &Message) -> Model {
    open(&build::model(graph, 21), &Device::cpu().unwrap(), Options::default()).unwrap()
}

/// The elements of the first output.
fn first(model: &Model, inputs: &[Tensor]) -> Vec<f64> {
    model.run(inputs).unwrap()[0].to_f64().unwrap()
}

#[track_caller]
fn assert_says<T>(result: Result<T>, parts: &[&str]) {
    let text = result.err().expect("it should have failed").to_string();
    assert!(parts.iter().all(|part| text.contains(part)), "`{text}` lacks one of {parts:?}");
}
