//! The GPU back end: each kernel written once, and plans that run on any [`tilewright_kernel::Driver`].

mod arena;
mod backend;
mod kernels;
mod replay;
mod schedule;

pub use backend::Gpu;
pub use kernels::kernel_names;
pub use schedule::kernels_of;
