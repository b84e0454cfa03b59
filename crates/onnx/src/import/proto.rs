//! The fields of ONNX's protobuf messages that the importer reads. Bulk data stays in the mapped file.

use prost::Message;
use prost::bytes::Bytes;

/// Declares messages from lines of `tag name: type as kind`.
macro_rules! messages {
    ($($message:ident { $($tag:literal $field:ident: $rust:ty as ($($kind:tt)+),)* })*) => {$(
        #[derive(Clone, PartialEq, Message)]
        pub struct $message {
            $(#[prost($($kind)+, tag = $tag)] pub $field: $rust,)*
        }
    )*};
}

messages! {
    Model {
        "2" producer: String as (string),
        "3" producer_version: String as (string),
        "7" graph: Option<Graph> as (message, optional),
        "8" opsets: Vec<Opset> as (message, repeated),
        "14" metadata: Vec<Entry> as (message, repeated),
        "25" functions: Vec<Function> as (message, repeated),
    }
    Opset {
        "1" domain: String as (string),
        "2" version: i64 as (int64),
    }
    Entry {
        "1" key: String as (string),
        "2" value: String as (string),
    }
    Graph {
        "1" nodes: Vec<Node> as (message, repeated),
        "5" initializers: Vec<Tensor> as (message, repeated),
        "11" inputs: Vec<ValueInfo> as (message, repeated),
        "12" outputs: Vec<ValueInfo> as (message, repeated),
        "15" sparse_initializers: Vec<SparseTensor> as (message, repeated),
    }
    Function {
        "1" name: String as (string),
        "4" inputs: Vec<String> as (string, repeated),
        "5" outputs: Vec<String> as (string, repeated),
        "7" nodes: Vec<Node> as (message, repeated),
        "9" opsets: Vec<Opset> as (message, repeated),
        "10" domain: String as (string),
        "11" defaults: Vec<Attribute> as (message, repeated),
        "13" overload: String as (string),
    }
    Node {
        "1" inputs: Vec<String> as (string, repeated),
        "2" outputs: Vec<String> as (string, repeated),
        "3" name: String as (string),
        "4" op_type: String as (string),
        "5" attributes: Vec<Attribute> as (message, repeated),
        "7" domain: String as (string),
        "8" overload: String as (string),
    }
    Attribute {
        "1" name: String as (string),
        "2" float: f32 as (float),
        "3" int: i64 as (int64),
        "4" text: Bytes as (bytes = "bytes"),
        "5" tensor: Option<Box<Tensor>> as (message, optional, boxed),
        "6" graph: Option<Box<Graph>> as (message, optional, boxed),
        "7" floats: Vec<f32> as (float, repeated),
        "8" ints: Vec<i64> as (int64, repeated),
        "9" texts: Vec<Bytes> as (bytes = "bytes", repeated),
        "20" kind: i32 as (int32),
        "21" reference: String as (string),
        "22" sparse: Option<Box<SparseTensor>> as (message, optional, boxed),
    }
    Tensor {
        "1" dims: Vec<i64> as (int64, repeated),
        "2" data_type: i32 as (int32),
        "4" floats: Vec<f32> as (float, repeated),
        "5" int32s: Vec<i32> as (int32, repeated),
        "7" int64s: Vec<i64> as (int64, repeated),
        "8" name: String as (string),
        "9" raw: Bytes as (bytes = "bytes"),
        "10" doubles: Vec<f64> as (double, repeated),
        "11" uint64s: Vec<u64> as (uint64, repeated),
        "13" external: Vec<Entry> as (message, repeated),
        "14" location: i32 as (int32),
    }
    SparseTensor {
        "1" values: Option<Tensor> as (message, optional),
        "2" indices: Option<Tensor> as (message, optional),
        "3" dims: Vec<i64> as (int64, repeated),
    }
    ValueInfo {
        "1" name: String as (string),
        "2" ty: Option<Type> as (message, optional),
    }
    Type {
        "1" tensor: Option<TensorType> as (message, optional),
        "4" sequence: Option<Box<Container>> as (message, optional, boxed),
        "9" optional: Option<Box<Container>> as (message, optional, boxed),
    }
    Container {
        "1" element: Option<Type> as (message, optional),
    }
    TensorType {
        "1" element: i32 as (int32),
        "2" shape: Option<Shape> as (message, optional),
    }
    Shape {
        "1" dims: Vec<Dimension> as (message, repeated),
    }
    Dimension {
        "1" size: Option<i64> as (int64, optional),
        "2" name: String as (string),
    }
}
