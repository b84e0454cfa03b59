//! Photos to classes or boxes.

mod classify;
mod detect;
mod draw;
mod letterbox;
mod photo;

use std::collections::BTreeMap;

use py_literal::Value;
use tilewright_onnx::{Model, Port};
use tilewright_tensor::{DType, Tensor, ensure};

pub use self::classify::{Class, Classifier};
pub use self::detect::{DetectOptions, Detection, Detector};
pub use self::photo::{Frame, Photo};
use crate::files::fixed;
use crate::{Error, Result};

/// The longest side of a model's input.
const MAX_SIDE: usize = 16_384;

/// A model's only input, which takes RGB images as [batch, 3, height, width].
fn image_input(model: &Model) -> Result<&Port> {
    let takes_images = |port: &Port| {
        port.dtype.is_none_or(DType::is_float)
            && port.shape.as_ref().is_none_or(|shape| shape.len() == 4)
            && fixed(port, 1).is_none_or(|channels| channels == 3)
            && fixed(port, 3) != Some(3)
    };
    match model.inputs() {
        [port] if takes_images(port) && !model.outputs().is_empty() => Ok(port),
        ports => {
            let ports = Vec::from_iter(ports.iter().map(Port::to_string)).join(", ");
            Err(Error::invalid(format!("the model takes {ports}, not one float image as [batch, 3, height, width]")))
        }
    }
}

/// The height and width that the model fixes, or else that its metadata or the caller give.
fn image_size(model: &Model, usual: [usize; 2]) -> Result<[usize; 2]> {
    let noted = model.metadata().get("imgsz").and_then(|text| serde_json::from_str(text).ok()).unwrap_or(usual);
    let input = image_input(model)?;
    let size = [0, 1].map(|axis| fixed(input, 2 + axis).unwrap_or(noted[axis]));
    ensure!(
        size.iter().all(|side| (1..=MAX_SIDE).contains(side)),
        "the model's image size {size:?} is not within 1 to {MAX_SIDE}"
    );
    Ok(size)
}

/// The model's first output for one image, given as floats [height, width, 3], without its batch axis.
fn run(model: &Model, image: &Tensor) -> Result<Tensor> {
    let input = image_input(model)?;
    let planes = image.permute([2, 0, 1]).cast(input.dtype.unwrap_or(DType::F32));
    let batch = planes.broadcast([&[fixed(input, 0).unwrap_or(1)], planes.shape()].concat());
    Ok(model.run(&[batch])?.swap_remove(0).at(0).cast(DType::F32))
}

/// The classes' names in the file's metadata, where Ultralytics' exporter writes a Python dict.
fn names(model: &Model) -> Result<BTreeMap<usize, String>> {
    let Some(text) = model.metadata().get("names") else { return Ok(BTreeMap::new()) };
    let name = |value: &Value| value.as_string().cloned().unwrap_or_else(|| value.to_string());
    let numbered = |(key, value): &(Value, Value)| Some((name(key).parse().ok()?, name(value)));
    // The parser recurses, and only a name may hold more brackets.
    let mut depth = 0usize;
    let is_flat = text.bytes().all(|byte| {
        depth = if b"([{".contains(&byte) { depth + 1 } else { depth.saturating_sub(b")]}".contains(&byte).into()) };
        depth < 8
    });
    let names = match is_flat.then(|| text.parse()) {
        Some(Ok(Value::Dict(entries))) => entries.iter().map(numbered).collect(),
        Some(Ok(Value::List(entries))) => Some(entries.iter().map(name).enumerate().collect()),
        _ => None,
    };
    names.ok_or_else(|| Error::invalid("the model's metadata `names` is not a dict or list of class names"))
}
