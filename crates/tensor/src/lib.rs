//! Lazy tensors. Operations build a graph; evaluating it compiles the whole for one device.
//!
//! ```
//! use tilewright_tensor::Tensor;
//!
//! let x = Tensor::from([[1f32, 2.0], [3.0, 4.0]]);
//! let y = (x.matmul(&x) + 1.0).sum(-1);
//! assert_eq!(y.to_vec::<f32>()?, [19.0, 39.0]);
//! # Ok::<(), tilewright_tensor::Error>(())
//! ```

mod compile;
mod composite;
mod derived;
mod device;
mod element;
mod eval;
mod files;
mod lending;
pub mod nn;
mod operand;
mod ops;
mod packed;
mod plans;
mod print;
mod profile;
mod program;
pub mod select;
mod tape;
mod tensor;
pub mod tile;
mod trace;
mod warm;

pub use half::{bf16, f16};
pub use tilewright_cpu::Isa;
pub use tilewright_graph::packed::Format;
pub use tilewright_graph::{
    Counters, DType, Engine, Error, Fusion, HostBytes, Lent, Limits, Plan, ReduceOp, Result, Tiling, Timed, ensure,
};
pub use tilewright_kernel::{CacheEntry, Capabilities, DiskCache, EntryKind, Hardware, SquareUnit};
pub use tilewright_wgpu::{Adapter, Extra};

pub use self::compile::{Compiled, Tensors, compile};
pub use self::device::{Device, DeviceName};
pub use self::element::Element;
pub use self::eval::{eval, plan, reference};
pub use self::files::{
    MappedFile, load_npy, load_npz, load_safetensors, save_npy, save_npz, save_safetensors, write_whole,
};
pub use self::operand::{Operand, Scalar};
pub use self::ops::{Attention, Draw, MAX_POSITION, Pages, Rotation, random_key};
pub use self::ops::{Axes, INFER, Keep, Pairing, Rope, RopeOptions, Span, Spans};
pub use self::ops::{Coordinates, Filter, Padding, Resize, Rounding, Window};
pub use self::ops::{Sampler, SamplerLayout, SamplerRow, Sampling, Stage};
pub use self::profile::profile;
pub use self::program::Program;
pub use self::tape::{Memory, Segment, Tape};
pub use self::tensor::Tensor;
