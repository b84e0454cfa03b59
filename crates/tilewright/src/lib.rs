//! Tensor programs and language models, compiled whole for CPUs and GPUs.
//!
//! ```
//! use tilewright::{DType, Device, DeviceName, Tensor};
//!
//! let device = Device::open(DeviceName::Auto, None)?;
//! let weight = (Tensor::uniform([64, 32], 1) - 0.5).cast(DType::BF16).into_weight();
//! let x = Tensor::uniform([4, 32], 2);
//! let y = x.linear(&weight).silu().to(&device)?;
//! assert_eq!(y.to_vec::<f32>()?.len(), 4 * 64);
//! # Ok::<(), tilewright::Error>(())
//! ```
//!
//! The [`guide`] builds a small model and lists the operations. Language models are in [`llm`], behind the default feature of that name.

// Naming the guide as the readme puts it in a package.
#[doc = include_str!(concat!("../", env!("CARGO_PKG_README")))]
pub mod guide {}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/kernels.md")]
mod kernels {}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/kernel-cache.md")]
mod kernel_cache {}

#[cfg(doctest)]
#[doc = include_str!("../../../docs/devices.md")]
mod devices {}

#[cfg(all(doctest, feature = "tasks"))]
#[doc = include_str!("../../../docs/embeddings.md")]
#[doc = include_str!("../../../docs/photos.md")]
mod task_guides {}

#[cfg(feature = "llm")]
pub use tilewright_llm as llm;
#[cfg(feature = "onnx")]
pub use tilewright_onnx as onnx;
#[cfg(feature = "tasks")]
pub use tilewright_tasks as tasks;
pub use tilewright_tensor::*;
