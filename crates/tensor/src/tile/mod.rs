//! Your own kernels, over tiles and in safe Rust.
//!
//! A kernel is a function that computes one tile of its outputs. Inside it a tile is a [`Tensor`](crate::Tensor) with no
//! value yet, so it has the arithmetic, views, reductions and products that tensors have.
//!
//! ```
//! use tilewright_tensor::Tensor;
//! use tilewright_tensor::tile::{Input, Kernel, Output, Partition};
//!
//! fn add(z: Output, x: Input, y: Input) {
//!     z.store(x.load_like(&z) + y.load_like(&z));
//! }
//!
//! let x = Tensor::from([1f32, 2.0, 3.0]);
//! let z = Kernel::new(add).call(Partition::like(&x, [4096]), (&x, &x));
//! assert_eq!(z.to_vec::<f32>()?, [2.0, 4.0, 6.0]);
//! # Ok::<(), tilewright_tensor::Error>(())
//! ```

mod arguments;
mod control;
pub mod examples;
mod handles;
mod kernel;
mod key;
mod listing;
mod partition;
mod tune;

pub use self::arguments::{Argument, Arguments, Const, Function};
pub use self::control::{fold, mma, quick_exp};
pub use self::handles::{Index, Input, Output};
pub use self::kernel::Kernel;
pub(crate) use self::kernel::Launch;
pub use self::listing::{Form, listing};
pub use self::partition::{Partition, Partitions};
pub use self::tune::tune;
