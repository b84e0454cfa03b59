//! Writes small ONNX files.

use std::path::{Path, PathBuf};

use super::{DType, Tensor};

/// A protobuf message.
#[derive(Clone, Default)]
pub struct Message(pub Vec<u8>);

impl Message {
    fn varint(mut self, mut value: u64) -> Message {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.0.push(value as u8);
        self
    }

    pub fn int(self, tag: u64, value: i64) -> Message {
        self.varint(tag << 3).varint(value as u64)
    }

    pub fn part(self, tag: u64, bytes: impl AsRef<[u8]>) -> Message {
        let mut message = self.varint(tag << 3 | 2).varint(bytes.as_ref().len() as u64);
        message.0.extend(bytes.as_ref());
        message
    }

    pub fn parts(self, tag: u64, list: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Message {
        list.into_iter().fold(self, |message, bytes| message.part(tag, bytes))
    }
}

impl AsRef<[u8]> for Message {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

pub fn new() -> Message {
    Message::default()
}

fn type_number(name: &str) -> i64 {
    let names = "- f32 u8 i8 u16 i16 i32 i64 string bool f16 f64 u32 u64 - - bf16";
    names.split(' ').position(|known| known == name).unwrap() as i64
}

/// A tensor's name, type and shape, without its elements.
pub fn header(name: &str, dtype: DType, shape: &[usize]) -> Message {
    shape.iter().fold(new().part(8, name).int(2, type_number(&dtype.to_string())), |m, &size| m.int(1, size as i64))
}

pub fn stored(name: &str, tensor: impl Into<Tensor>) -> Message {
    let tensor = tensor.into();
    header(name, tensor.dtype(), tensor.shape()).part(9, tensor.to_bytes().unwrap())
}

/// From `name`, `name:f32` or `name:f32[batch,3]`.
fn port(text: &str) -> Message {
    let Some((name, rest)) = text.split_once(':') else { return new().part(1, text) };
    let (dtype, dims) = rest.split_once('[').map_or((rest, None), |(dtype, dims)| (dtype, dims.strip_suffix(']')));
    let dim = |dim: &str| dim.parse().map_or_else(|_| new().part(2, dim), |size| new().int(1, size));
    let shape = dims.map(|dims| new().parts(1, dims.split_terminator(',').map(dim)));
    new().part(1, name).part(2, new().part(1, new().int(1, type_number(dtype)).parts(2, shape)))
}

/// From `name=1`, `name=1.5`, `name=[1,2]`, `name=word`, or `name=@other` for an attribute of the function's call.
fn attribute(text: &str) -> Message {
    let (name, value) = text.split_once('=').unwrap();
    let message = new().part(1, name);
    if let Some(list) = value.strip_prefix('[') {
        list.trim_end_matches(']').split(',').fold(message.int(20, 7), |m, int| m.int(8, int.parse().unwrap()))
    } else if let Some(other) = value.strip_prefix('@') {
        message.part(21, other)
    } else if let Ok(int) = value.parse() {
        message.int(20, 2).int(3, int)
    } else if let Ok(float) = value.parse::<f32>() {
        Message([&message.int(20, 1).varint(2 << 3 | 5).0[..], &float.to_le_bytes()].concat())
    } else {
        message.int(20, 3).part(4, value)
    }
}

/// From `a,b = domain.Op(x,,y) name=value ...`.
pub fn node(text: &str) -> Message {
    let (outputs, rest) = text.trim().split_once(" = ").unwrap();
    let (op, (inputs, attributes)) =
        rest.split_once('(').map(|(op, rest)| (op, rest.split_once(')').unwrap())).unwrap();
    let (domain, op) = op.rsplit_once('.').unwrap_or(("", op));
    let message = new().parts(1, inputs.split_terminator(',')).parts(2, outputs.split(',')).part(4, op).part(7, domain);
    message.parts(5, attributes.split_whitespace().map(attribute))
}

/// A node with graphs among its attributes.
pub fn control(text: &str, graphs: &[(&str, Message)]) -> Message {
    node(text).parts(5, graphs.iter().map(|(name, graph)| new().part(1, name).int(20, 5).part(6, graph)))
}

/// From `inputs -> outputs`, each apart by spaces, and nodes apart by semicolons. Nodes are its field 1, and stored
/// tensors its field 5.
pub fn graph(ports: &str, nodes: &str) -> Message {
    let (inputs, outputs) = ports.split_once("->").unwrap();
    let message = new().parts(11, inputs.split_whitespace().map(port)).parts(12, outputs.split_whitespace().map(port));
    message.parts(1, nodes.split_terminator(';').map(node))
}

pub fn model(graph: &Message, opset: i64) -> Message {
    new().int(1, 10).part(7, graph).part(8, new().int(2, opset))
}

pub fn save(folder: &Path, model: &Message) -> PathBuf {
    let path = folder.join("model.onnx");
    std::fs::write(&path, model).unwrap();
    path
}
