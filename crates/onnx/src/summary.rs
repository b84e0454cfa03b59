//! What a file says about itself.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use tilewright_tensor::{DType, Device, Result, Tensor};

use crate::call::Context;
use crate::import;

/// A model's interface and contents.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Summary {
    /// The program that wrote it.
    pub producer: String,
    /// The version of each domain; the standard one is `ai.onnx`.
    pub opsets: BTreeMap<String, i64>,
    /// The inputs that have no stored value, in order.
    pub inputs: Vec<Port>,
    /// The outputs, in order.
    pub outputs: Vec<Port>,
    /// The file's `metadata_props`.
    pub metadata: BTreeMap<String, String>,
    /// How many nodes each operator has, with functions inlined.
    pub operators: BTreeMap<String, usize>,
    /// The same once constants are folded and decomposed forms are recovered.
    pub rewritten: BTreeMap<String, usize>,
    /// The size of the stored tensors.
    pub weight_bytes: usize,
    /// Each operator, type or option that cannot be run, and how often it occurs.
    pub unsupported: BTreeMap<String, usize>,
}

impl Summary {
    /// Reads a file, even one that cannot be run.
    pub fn read(path: impl AsRef<Path>) -> Result<Summary> {
        Ok(import::read(path.as_ref(), &Context { host: Device::cpu()?, is_for_gpu: false, precision: None })?.summary)
    }
}

/// An input or an output.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Port {
    /// Its name.
    pub name: String,
    /// Its element type, if the file gives one that is supported.
    pub dtype: Option<DType>,
    /// Its shape, if the file gives one.
    pub shape: Option<Vec<Dim>>,
    /// It is a list of tensors.
    pub is_sequence: bool,
    /// It may be empty.
    pub is_optional: bool,
}

/// The size of an axis.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Dim {
    /// Always this.
    Fixed(usize),
    /// Any, with a name such as `batch`.
    Named(String),
    /// Any.
    Any,
}

impl Port {
    /// Whether a tensor has its type, its rank and its fixed sizes. The shapes in a sequence are free.
    pub fn accepts(&self, tensor: &Tensor) -> bool {
        let fits = |(dim, &size): (&Dim, &usize)| !matches!(*dim, Dim::Fixed(fixed) if fixed != size);
        let is_shaped = |dims: &Vec<Dim>| dims.len() == tensor.rank() && dims.iter().zip(tensor.shape()).all(fits);
        self.dtype.is_none_or(|dtype| dtype == tensor.dtype())
            && (self.is_sequence || self.shape.as_ref().is_none_or(is_shaped))
    }
}

impl fmt::Display for Dim {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Dim::Fixed(size) => size.fmt(f),
            Dim::Named(name) => name.fmt(f),
            Dim::Any => "?".fmt(f),
        }
    }
}

/// As in `input_ids: i64[batch, length]`.
impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let optional = if self.is_optional { "optional " } else { "" };
        let sequence = if self.is_sequence { "sequence of " } else { "" };
        let dtype = self.dtype.map_or("?".into(), |dtype| dtype.to_string());
        let dims = self.shape.as_ref().map(|dims| Vec::from_iter(dims.iter().map(Dim::to_string)).join(", "));
        write!(f, "{}: {optional}{sequence}{dtype}[{}]", self.name, dims.as_deref().unwrap_or("..."))
    }
}
