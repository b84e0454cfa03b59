//! ONNX models, run as they were downloaded.
//!
//! ```no_run
//! use tilewright_onnx::{Model, Options};
//! use tilewright_tensor::{Device, DeviceName, Tensor};
//!
//! let model = Model::open("resnet50.onnx", &Device::open(DeviceName::Auto, None)?, Options::default())?;
//! let outputs = model.run(&[Tensor::uniform([1, 3, 224, 224], 0)])?;
//! println!("class {}", outputs[0].argmax(..).item::<u32>()?);
//! # Ok::<(), tilewright_tensor::Error>(())
//! ```
//!
//! Opening a file turns it into a list of nodes, with functions inlined, constants folded and exporters' decomposed
//! forms recovered. The first run with some input shapes *walks* those nodes, building tensors, and records the plans
//! that compute them; later runs replay the plans.

mod array;
mod call;
mod graph;
mod import;
mod model;
mod ops;
mod summary;
mod walk;

pub use self::model::{Model, Options, Value};
pub use self::ops::{NEWEST_OPSET, operators};
pub use self::summary::{Dim, Port, Summary};
pub use self::walk::Planned;

/// An [`tilewright_tensor::Error::Invalid`] with the formatted message.
macro_rules! invalid {
    ($($message:tt)+) => { tilewright_tensor::Error::Invalid(format!($($message)+)) };
}
use invalid;
