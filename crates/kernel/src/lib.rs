//! GPU kernels as Rust functions.
//!
//! Running a function over a [`Builder`] records a [`Kernel`] in a typed SSA form, which [`ptx`] and [`wgsl`] print
//! and the [`Simulator`] runs. A [`Driver`] is the little that a device must offer to run kernels.
//!
//! ```
//! use tilewright_graph::DType;
//! use tilewright_kernel::{Builder, Capabilities, Usage, ptx};
//!
//! let k = Builder::new("double", 128, Capabilities::cuda(90, 132));
//! let (x, y) = (k.buffer(DType::F32, Usage::READ), k.buffer(DType::F32, Usage::WRITE));
//! k.wait();
//! let i = k.block() * 128 + k.thread();
//! k.when(i.lt(k.argument(DType::U32, 1000)), || y.set(i, x.get(i) * 2.0));
//! let (kernel, arguments) = k.finish()?;
//! assert_eq!(arguments, [1000]);
//! assert!(ptx::emit(&kernel, 90).contains("mul.rn.f32"));
//! # Ok::<(), tilewright_graph::Error>(())
//! ```

mod cache;
mod driver;
pub mod ir;
mod lang;
mod passes;
pub mod ptx;
mod sim;
pub mod tile;
mod verify;
pub mod wgsl;

pub use cache::{CacheEntry, Choices, DiskCache, EntryKind, KernelCache, Recent, Tally};
pub use driver::{Binding, Capabilities, Driver, Hardware, Launch, MatrixUnit, Residence, SquareUnit, size_class};
pub use ir::{Kernel, Usage};
pub use lang::{Array, Builder, Operand, Val, Variable};
pub use sim::Simulator;
