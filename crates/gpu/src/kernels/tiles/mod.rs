//! Getting tiles of matrices to where they are multiplied, for matmul and attention alike.

pub mod ahead;
pub mod fragment;
pub mod operand;
pub mod packed;
pub mod planes;
pub mod ring;
pub mod staged;
pub mod windows;
