//! What the commands for ONNX models share: opening one, and its inputs.

use std::path::{Path, PathBuf};

use clap::Args;
use tilewright::onnx::{self, Dim, Model, Port, Value};
use tilewright::{DType, Device, Tensor, load_npy};

use crate::{Options, Result};

/// The size of an open axis when nothing gives it: for the first axis, for the last two of an image, and for others.
const DEFAULT_SIZES: [usize; 3] = [1, 224, 128];

#[derive(Args)]
#[group(id = "onnx_inputs")]
pub struct Inputs {
    /// An ONNX model's input, from a NumPy file; others are made up
    #[arg(long = "input", value_name = "NAME=FILE.npy")]
    files: Vec<String>,
    /// The shape of an ONNX model's input that is made up, such as input_ids=1x128 [default: the model's own]
    #[arg(long = "shape", value_name = "NAME=SIZES")]
    shapes: Vec<String>,
}

pub fn open(path: &Path, device: &Device, options: &Options, op_by_op: bool) -> Result<Model> {
    Ok(Model::open(path, device, onnx::Options { op_by_op, ..self::options(options) })?)
}

/// How a model runs, as the command's options say.
pub fn options(options: &Options) -> onnx::Options {
    onnx::Options { precision: options.precision(), op_by_op: false }
}

/// The model's file, which is downloaded if need be.
pub fn locate(model: &Path, options: &Options) -> Result<PathBuf> {
    Ok(options.hub().resolve_onnx(model)?)
}

fn listed(ports: &[Port]) -> String {
    Vec::from_iter(ports.iter().map(Port::to_string)).join("; ")
}

/// For each input, what an argument `NAME=TEXT` says of it. A model with one input needs no name.
fn assign<'a>(ports: &[Port], arguments: &'a [String]) -> Result<Vec<Option<&'a str>>> {
    let mut texts = vec![None; ports.len()];
    for argument in arguments {
        let after =
            |(index, port): (usize, &Port)| Some((index, argument.strip_prefix(&port.name)?.strip_prefix('=')?));
        let found = ports.iter().enumerate().filter_map(after).min_by_key(|(_, text)| text.len());
        let alone = (ports.len() == 1 && !argument.contains('=')).then_some((0, argument.as_str()));
        let unknown =
            || format!("`{argument}` does not start with an input's name and `=`; the model takes {}", listed(ports));
        let (index, text) = found.or(alone).ok_or_else(unknown)?;
        if texts[index].replace(text).is_some() {
            return Err(format!("the input `{}` is given twice", ports[index].name).into());
        }
    }
    Ok(texts)
}

/// For each input, the array in the file that an argument names.
pub fn load(ports: &[Port], arguments: &[String]) -> Result<Vec<Option<Tensor>>> {
    Ok(assign(ports, arguments)?
        .into_iter()
        .map(|file| file.map(load_npy).transpose())
        .collect::<tilewright::Result<_>>()?)
}

impl Inputs {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty() && self.shapes.is_empty()
    }

    /// The given inputs, and random ones for the rest. Axes with one name get one size.
    pub fn make(&self, ports: &[Port]) -> Result<Vec<Value>> {
        let (files, mut shapes) = (load(ports, &self.files)?, Vec::new());
        for (text, file) in assign(ports, &self.shapes)?.into_iter().zip(&files) {
            let parse = |text: &str| {
                let sizes = text.split('x').filter(|_| !text.is_empty()).map(str::parse::<usize>);
                sizes
                    .collect::<std::result::Result<Vec<_>, _>>()
                    .map_err(|_| format!("`{text}` is not a shape such as 1x128"))
            };
            shapes.push(file.as_ref().map(|file| file.shape().to_vec()).or(text.map(parse).transpose()?));
        }
        let given = ports
            .iter()
            .zip(&shapes)
            .filter_map(|(port, shape)| Some(port.shape.as_ref()?.iter().zip(shape.as_ref()?)));
        let named = Vec::from_iter(given.flatten().filter(|(dim, _)| matches!(dim, Dim::Named(_))));

        let mut values = Vec::new();
        for (((port, file), shape), seed) in ports.iter().zip(files).zip(&shapes).zip(0..) {
            let own = |dims: &Vec<Dim>| {
                let size = |(axis, dim): (usize, &Dim)| match (dim, named.iter().find(|(other, _)| *other == dim)) {
                    (Dim::Fixed(size), _) | (_, Some(&(_, size))) => *size,
                    _ => {
                        DEFAULT_SIZES[if axis == 0 {
                            0
                        } else if dims.len() == 4 && axis > 1 {
                            1
                        } else {
                            2
                        }]
                    }
                };
                Vec::from_iter(dims.iter().enumerate().map(size))
            };
            let shape = shape.clone().or(port.shape.as_ref().map(own));
            let shape =
                shape.ok_or_else(|| format!("the model gives `{0}` no shape; add --shape {0}=SIZES", port.name))?;
            let tensor = file.unwrap_or_else(|| made_up(port, &shape, seed)).to(&Device::cpu()?)?;
            values.push(if port.is_sequence { Value::Sequence(vec![tensor]) } else { Value::Tensor(tensor) });
        }
        Ok(values)
    }
}

/// Floats between 0 and 1. Masks hide nothing, token ids are small, and other integers are 0 or 1.
fn made_up(port: &Port, shape: &[usize], seed: u64) -> Tensor {
    let dtype = port.dtype.unwrap_or(DType::F32);
    let below = match port.name.as_str() {
        name if name.contains("mask") => return Tensor::ones(dtype, shape),
        _ if dtype.is_float() => return Tensor::uniform(shape, seed).cast(dtype),
        name if name.ends_with("input_ids") || dtype == DType::U8 => 100,
        _ => 2,
    };
    Tensor::integers(0u8..below, shape, seed).cast(dtype)
}

/// Every tensor among a model's inputs or outputs, by name; those of a sequence are `NAME.0` and so on.
pub fn by_name(ports: &[Port], values: &[Value]) -> Vec<(String, Tensor)> {
    let named = |(port, value): (&Port, &Value)| match value {
        Value::Tensor(tensor) => vec![(port.name.clone(), tensor.clone())],
        Value::Sequence(list) => (0..).zip(list).map(|(at, x)| (format!("{}.{at}", port.name), x.clone())).collect(),
        Value::Absent => Vec::new(),
    };
    ports.iter().zip(values).flat_map(named).collect()
}

/// A tensor's name, type and shape.
#[derive(Clone, serde::Serialize)]
pub struct Described {
    pub name: String,
    dtype: String,
    shape: Vec<usize>,
}

impl Described {
    pub fn new((name, tensor): &(String, Tensor)) -> Described {
        Described { name: name.clone(), dtype: tensor.dtype().to_string(), shape: tensor.shape().to_vec() }
    }
}

impl std::fmt::Display for Described {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{}: {}{:?}", self.name, self.dtype, self.shape)
    }
}
