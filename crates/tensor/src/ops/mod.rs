//! The operations on tensors.

mod arithmetic;
mod layers;
mod random;
mod reduce;
mod shape;

pub use self::layers::{MAX_POSITION, Pages, Rotation};
pub use self::random::{Draw, random_key};
